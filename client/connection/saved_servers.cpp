#include "client/connection/saved_servers.h"

#include <algorithm>
#include <cstdlib>

#include "shared/base/settings.h"
#include "shared/files/file.h"
#include "shared/net/redaction.h"

namespace teletensor::client {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxNameChars = 30;  // So a token can't be one.
constexpr std::uint64_t kMaxFileBytes = 65536;
constexpr const char* kExtension = ".toml";

bool is_name(std::string_view text) {
  constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyz0123456789-_.";
  return !text.empty() && text.size() <= kMaxNameChars && text[0] != '.' && text[0] != '-' &&
         text.find_first_not_of(kLetters) == std::string_view::npos;
}

// Empty if the user has no home.
fs::path folder() {
  const char* const config = std::getenv("XDG_CONFIG_HOME");
  if (config != nullptr && fs::path(config).is_absolute())
    return fs::path(config) / "teletensor/servers";
  const char* const home = std::getenv("HOME");
  return home != nullptr && *home != '\0' ? fs::path(home) / ".config/teletensor/servers" : "";
}

std::string listed(const std::vector<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

void require_saved(const std::string& name) {
  const std::vector<std::string> names = saved_names();
  if (std::ranges::count(names, name) > 0) return;
  throw Error(ErrorKind::kBadLink,
              "that is not a saved server's name, and it does not start with teletensor:// as a "
              "link does; ",
              names.empty() ? "none is saved, and `teletensor login NAME LINK` saves one"
                            : "the saved servers are " + listed(names));
}

}  // namespace

std::optional<std::string> server_variable() {
  const char* const value = std::getenv("TELETENSOR_SERVER");
  if (value == nullptr || strip_pasted(value).empty()) return std::nullopt;
  return std::string(strip_pasted(value));
}

net::Link find_link(std::optional<std::string_view> given) {
  if (const auto text = given ? std::optional<std::string>(*given) : server_variable()) {
    const std::string name = lowercase(strip_pasted(*text));
    return is_name(name) ? saved_link(name) : net::Link::parse(*text);
  }
  const std::vector<std::string> names = saved_names();
  if (names.size() == 1) return saved_link(names.front());
  if (names.empty()) {
    throw Error(ErrorKind::kBadLink,
                "there is no link; give the one that `teletensor invite` printed, or put it in "
                "TELETENSOR_SERVER, or save it with `teletensor login NAME LINK`");
  }
  throw Error(ErrorKind::kBadLink, "several servers are saved: ", listed(names),
              "; name one, or put its name in TELETENSOR_SERVER");
}

std::string parse_server_name(std::string_view text) {
  std::string name = lowercase(strip_pasted(text));
  if (is_name(name)) return name;
  throw Error(ErrorKind::kValue, "a server's name comes before its link, and is up to ",
              kMaxNameChars, " of a-z, 0-9, '-', '_' and '.', such as lab");
}

std::vector<std::string> saved_names() {
  std::vector<std::string> names;
  std::error_code none;
  for (const fs::path& path : fs::directory_iterator(folder(), none)) {
    if (path.extension() == kExtension && is_name(path.stem().native()))
      names.push_back(path.stem());
  }
  std::ranges::sort(names);
  return names;
}

fs::path saved_path(const std::string& name) {
  if (folder().empty())
    throw Error(ErrorKind::kValue, "HOME is not set; set it, or XDG_CONFIG_HOME");
  return folder() / (name + kExtension);
}

net::Link saved_link(const std::string& name) {
  require_saved(name);
  const fs::path path = saved_path(name);
  try {
    detail::InputFile file(path, "a saved server");
    const Settings settings(file.read(std::min(file.remaining_bytes(), kMaxFileBytes), "its link"),
                            printable(path.native()), {"version", "link"});
    if (settings.number("version", UINT32_MAX).value_or(1) != 1)
      throw settings.refusal("version", "a later teletensor has written it, so upgrade this one");
    if (const auto link = settings.parsed("link", net::Link::parse)) return *link;
    throw file.malformed("it has no link");
  } catch (const Error& error) {
    throw Error(ErrorKind::kBadLink, net::without_tokens(error.what()),
                "; `teletensor login --force ", name, " LINK` writes it anew");
  }
}

void save_link(const std::string& name, const net::Link& link) {
  const fs::path path = saved_path(name);
  std::error_code ignored;  // Writing the file says what is wrong.
  if (fs::create_directories(path.parent_path(), ignored))
    fs::permissions(path.parent_path(), fs::perms::owner_all, ignored);
  detail::Replacement file(path, /*is_secret=*/true);
  file.write(concat("version = 1\nlink = ", toml_quoted(link.reveal()), "\n"));
  file.commit();
}

void forget_link(const std::string& name) {
  require_saved(name);
  if (std::error_code error; !fs::remove(saved_path(name), error) && error) {
    throw Error(ErrorKind::kFile, "can't delete ", printable(saved_path(name).native()), ": ",
                describe_errno(error.value()));
  }
}

}  // namespace teletensor::client
