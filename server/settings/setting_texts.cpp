#include "server/settings/setting_texts.h"

#include <algorithm>
#include <fstream>

#include "shared/base/settings.h"

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20;

void set_from(const std::string& source, ServerSettings& settings, const SettingField& field,
              const std::string& text) try {
  field.set(settings, text);
} catch (const Error& error) {
  throw Error(ErrorKind::kValue, source, ": ", error.what());
}

std::string read_config(const ConfigFile& file) {
  std::ifstream stream(file.path, std::ios::binary);
  if (!stream && errno == ENOENT && !file.required) return "";
  std::string text(kMaxFileBytes + 1, '\0');
  if (stream) text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  if (!stream.is_open() || stream.bad() || text.size() > kMaxFileBytes) {
    throw Error(ErrorKind::kFile, "can't read the config file ", printable(file.path.native()),
                ": ",
                stream.is_open() && !stream.bad() ? "it is over 1 MiB" : describe_errno(errno),
                "; give --config a TOML file of settings");
  }
  return text;
}

}  // namespace

std::string SettingField::flag() const {
  std::string name = "--" + key;
  std::ranges::replace(name, '_', '-');
  return name;
}

std::string SettingField::variable() const {
  std::string name = "TELETENSOR_" + key;
  for (char& letter : name) letter = char(std::toupper(letter));
  return name;
}

ServerSettings SettingTexts::parse() const {
  ServerSettings settings;
  for (const SettingField& field : setting_fields()) {
    const auto found = typed.find(field.key);
    if (found != typed.end() && found->second)
      set_from(field.flag(), settings, field, get(field.key));
  }
  if (settings.private_key.empty()) settings.private_key = settings.certificate;
  return settings;
}

SettingTexts SettingTexts::over(const ConfigFile& file) const {
  ServerSettings checked = parse();
  std::vector<std::string_view> keys;
  for (const SettingField& field : setting_fields()) keys.emplace_back(field.key);
  const Settings found(read_config(file), printable(file.path.native()), keys);
  SettingTexts merged = *this;
  for (const SettingField& field : setting_fields()) {
    std::optional<std::string>& value = merged.typed[field.key];
    const char* const variable = std::getenv(field.variable().c_str());
    if (const std::string text(strip_pasted(variable != nullptr ? variable : ""));
        !value && !text.empty()) {
      set_from(field.variable(), checked, field, text);
      value = text;
    }
    // A value is checked here, where its line is known.
    const auto in_file = found.parsed(field.key, [&](const std::string& text) {
      field.set(checked, text);
      return field.form == "FILE" ? (file.path.parent_path() / expand_home(text)).native() : text;
    });
    if (!value) value = in_file;
    // They mean what leaving them out does.
    if (value &&
        (field.key == "metrics" ? means_default(*value) : field.key == "peers" && means_no(*value)))
      value.reset();
  }
  if (merged.get("certificate").empty() && !merged.get("private_key").empty())
    throw Error(ErrorKind::kValue, "there is a private_key but no certificate; give both");
  return merged;
}

std::string SettingTexts::get(const std::string& key) const {
  const auto found = typed.find(key);
  return found != typed.end() ? found->second.value_or("") : "";
}

std::vector<std::string> SettingTexts::worker_arguments(
    const std::filesystem::path& state_folder) const {
  std::vector<std::string> arguments = {"worker", "--hide=" + state_folder.native()};
  if (const std::filesystem::path key = parse().private_key; !key.empty())
    arguments.push_back("--hide=" + std::filesystem::absolute(key).native());
  for (const SettingField& field : setting_fields()) {
    if (field.reaches_workers && !get(field.key).empty())
      arguments.push_back(field.flag() + "=" + get(field.key));
  }
  return arguments;
}

std::string SettingTexts::to_toml() const {
  std::string text;
  for (const SettingField& field : setting_fields()) {
    const std::string value = get(field.key);
    if (field.key == "peers" || value.empty()) continue;
    text += concat(field.key, " = ",
                   field.form == "N" && parse_number(value) ? value : toml_quoted(value), "\n");
  }
  std::string list;
  for (const std::string& peer : split_list(get("peers")))
    list += (list.empty() ? "" : ", ") + toml_quoted(peer);
  return concat(text, "peers = [", list, "]\n");
}

}  // namespace teletensor::server
