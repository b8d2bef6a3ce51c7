#include "shared/backends/wgpu/shader/linker.h"

#include <cctype>
#include <set>
#include <sstream>

#include "shared/base/error.h"
#include "shared/tensor/dtype.h"

namespace teletensor::wgpu {
namespace {

using Declarations = std::map<std::string, std::string, std::less<>>;

bool is_in_name(char c) { return std::isalnum(static_cast<unsigned char>(c)) != 0 || c == '_'; }

std::string_view name_at(std::string_view text, std::size_t start) {
  std::size_t end = start;
  while (end < text.size() && is_in_name(text[end])) ++end;
  return text.substr(start, end - start);
}

// It comes after the keyword, which may have attributes before it and an address space after it.
std::string_view declared_name(std::string_view line) {
  for (const std::string_view keyword : {"fn ", "struct ", "alias ", "const "}) {
    if (line.starts_with(keyword)) return name_at(line, keyword.size());
  }
  const std::size_t variable = line.find("var<");
  return variable != std::string_view::npos ? name_at(line, line.find("> ", variable) + 2) : "main";
}

Declarations split(std::string_view text) {
  Declarations declarations;
  std::string* current = nullptr;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    line.resize(std::min(line.find("//"), line.size()));
    if (line.empty()) continue;
    if (current == nullptr || (line[0] != ' ' && line[0] != '}')) {
      const auto [place, is_new] = declarations.try_emplace(std::string(declared_name(line)));
      if (!is_new) throw Error(ErrorKind::kRuntime, "a shader declares ", place->first, " twice");
      current = &place->second;
    }
    *current += line + '\n';
  }
  return declarations;
}

const Declarations& library() {
  static const Declarations& declarations = *new Declarations(split(library_text()));
  return declarations;
}

// Of a name such as Float_exp: the group whose declaration will do if there is none of its own.
std::string_view group_of(std::string_view type) {
  if (type == "Float" || type == "Double") return "Real";
  return type == "Long" || type == "ULong" ? "Integer" : "";
}

class Linker {
 public:
  explicit Linker(const Shader& shader) : shader_(shader), own_(split(shader.declarations)) {}

  std::string link() {
    need("main");
    return std::move(linked_);
  }

 private:
  // Most names are local or WGSL's own, and have no declaration.
  void need(const std::string& name) {
    if (!seen_.insert(name).second) return;
    const std::string_view prefix = std::string_view(name).substr(0, name.find('_'));
    const std::string_view group = group_of(prefix);
    const std::string_view type = group.empty() ? shader_.type : prefix;
    for (const Declarations* const declarations : {&own_, &library()}) {
      if (const auto found = declarations->find(name); found != declarations->end())
        return add(found->second, type);
    }
    for (const std::string_view wider : {group, std::string_view("Any")}) {
      const auto found = library().find(concat(wider, name.substr(prefix.size())));
      if (group.empty() || found == library().end()) continue;
      std::string text = found->second;
      return add(text.replace(text.find(found->first), found->first.size(), name), type);
    }
  }

  void add(const std::string& declaration, std::string_view type) {
    const std::string text = resolve(unroll(declaration, type), type);
    linked_ += text;
  }

  std::string resolve(std::string_view text, std::string_view type) {
    std::string resolved;
    for (std::size_t i = 0; i < text.size();) {
      const std::string_view name = name_at(text, i);
      if (name.empty()) {
        resolved += text[i++];
        continue;
      }
      const bool is_member = i > 0 && text[i - 1] == '.';
      resolved += is_member ? std::string(name) : resolve_name(name, type);
      i += name.size();
    }
    return resolved;
  }

  std::string resolve_name(std::string_view name, std::string_view type) {
    if (const auto given = shader_.names.find(name); given != shader_.names.end())
      return resolve(given->second, type);
    std::string typed(name);
    if (name == "T" || name.starts_with("T_")) typed.replace(0, 1, type);
    if (name.ends_with("_T")) typed.replace(typed.size() - 1, 1, type);
    need(typed);
    return typed;
  }

  // The last loop has none inside it.
  std::string unroll(std::string text, std::string_view type) {
    constexpr std::string_view kStart = "#for ";
    constexpr std::string_view kEnd = "#end";
    for (std::size_t start = 0; (start = text.rfind(kStart)) != std::string::npos;) {
      const std::string variable = {'$', text[start + kStart.size()]};
      const std::uint64_t count = count_named(name_at(text, start + kStart.size() + 2), type);
      const std::size_t body = text.find('\n', start);
      const std::size_t end = text.find(kEnd, body);
      std::string copies;
      for (std::uint64_t i = 0; i < count; ++i)
        copies += replaced(text.substr(body, end - body), variable, concat(i));
      text.replace(start, end + kEnd.size() - start, copies);
    }
    return text;
  }

  // It is a number, an open name or a constant.
  std::uint64_t count_named(std::string_view name, std::string_view type) {
    std::string text = resolve_name(name, type);
    if (const auto constant = library().find(text); constant != library().end())
      text = name_at(constant->second, constant->second.find("= ") + 2);
    if (const std::optional<std::uint64_t> count = parse_number(text)) return *count;
    throw Error(ErrorKind::kRuntime, "a shader repeats lines ", text, " times");
  }

  const Shader& shader_;
  const Declarations own_;
  std::set<std::string> seen_;
  std::string linked_;
};

}  // namespace

std::string_view type_for(DType dtype) {
  if (dtype == DType::kF64) return "Double";
  if (dtype == DType::kU64) return "ULong";
  return kFloats.contains(dtype) ? "Float" : "Long";
}

std::string replaced(std::string text, std::string_view old, std::string_view with) {
  for (std::size_t i = 0; (i = text.find(old, i)) != std::string::npos; i += with.size())
    text.replace(i, old.size(), with);
  return text;
}

std::string Shader::key() const {
  std::string key = declarations;
  key += type;
  for (const auto& [name, text] : names) key.append("\n").append(name).append(" ").append(text);
  return key;
}

std::string link(const Shader& shader) { return Linker(shader).link(); }

}  // namespace teletensor::wgpu
