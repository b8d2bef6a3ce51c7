#include "server/cli/serve_settings.h"

#include <algorithm>
#include <fstream>

#include "server/worker/sandbox.h"
#include "shared/backends/device_list.h"
#include "shared/base/settings.h"

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20;

bool is_among(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, lowercase(text)) > 0;
}

bool means_no(std::string_view text) {
  return is_among(text, {"off", "no", "false", "none", "null", "nil", "disabled"});
}

bool means_default(std::string_view text) {
  return is_among(text, {"on", "yes", "true", "auto", "default", "enabled"});
}

// These words have the form of a host's name, but nobody means one by them.
void refuse_word(std::string_view text) {
  if (!means_no(text) && !means_default(text) && !is_among(text, {"all", "any"})) return;
  throw Error(ErrorKind::kValue, "'", printable(text),
              "' is not an address, and leaving the setting out gives its default");
}

net::Endpoint parse_endpoint(const std::string& text, std::uint16_t default_port) {
  try {
    refuse_word(text.substr(0, text.find(':')));
    if (parse_number(text)) throw Error(ErrorKind::kValue, "the host is missing");
    return net::Endpoint::parse(text, default_port);
  } catch (const Error& error) {
    throw Error(ErrorKind::kValue, error.what(), "; write HOST:PORT");
  }
}

net::Endpoint parse_listen(const std::string& text) {
  return parse_endpoint(text, net::kDefaultPort);
}

net::Endpoint parse_public(const std::string& text) {
  net::Endpoint address = parse_endpoint(text, 0);
  if (!address.is_wildcard()) return address;
  throw Error(ErrorKind::kValue, "nobody can dial ", address.host,
              "; give the name or address by which others reach this machine");
}

Allowlist parse_peers(const std::string& text) {
  const std::vector<std::string> entries = split_list(means_no(text) ? "" : text);
  std::ranges::for_each(entries, refuse_word);
  return Allowlist(entries);
}

std::optional<net::Endpoint> parse_metrics(const std::string& text) {
  if (means_no(text)) return std::nullopt;
  return parse_endpoint(means_default(text) ? "127.0.0.1" : text, kMetricsPort);
}

bool parse_log_format(const std::string& text) {
  const std::string typed = lowercase(text);
  if (typed != "text" && typed != "json")
    throw Error(ErrorKind::kValue, "'", printable(typed), "' is not text or json");
  return typed == "json";
}

std::chrono::seconds parse_drain(const std::string& text) {
  const std::string typed = lowercase(text);
  return typed == "none" || typed == "off" || typed == "0" ? std::chrono::seconds(0)
                                                           : parse_duration(text);
}

void check_path(const std::string& text) {
  if (text.empty()) throw Error(ErrorKind::kValue, "it is empty; name a file");
}

void check_from(const std::string& source, const SettingField& field, const std::string& text) try {
  field.check(text);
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

const std::vector<SettingField>& setting_fields() {
  static const std::vector<SettingField> kFields = [] {
    std::vector<SettingField> fields = {
        {"listen", "HOST:PORT", "Where to listen; port 0 picks a free port [127.0.0.1:7447]",
         parse_listen},
        {"advertise", "HOST[:PORT]", "The address to put in links", parse_public},
        {"peer_address", "HOST[:PORT]", "Where other servers reach this one", parse_public},
        {"peers", "LIST", "The servers that this one may dial, such as gpu2,10.0.0.0/24",
         parse_peers},
        {"devices", "LIST", "cpu:N, cuda:0,1 or cuda:all [every GPU, else one CPU]", parse_devices},
        {"isolation", "MODE", "How workers are confined: auto, uid or off [auto]", parse_isolation},
        {"certificate", "FILE", "A chain of certificates, for links that need no pin", check_path},
        {"private_key", "FILE", "The certificate's key [in the same file]", check_path},
        {"metrics", "HOST:PORT", "Where /metrics and /health are, or off [127.0.0.1:9447]",
         parse_metrics},
        {"log_format", "FORMAT", "text or json [text]", parse_log_format},
        {"drain", "TIME", "How long SIGTERM waits for sessions to end [none]", parse_drain},
    };
    for (const LimitField& limit : kLimitFields) {
      fields.push_back({limit.key, std::array{"SIZE", "N", "TIME"}.at(std::size_t(limit.unit)),
                        limit.help, [&limit](const std::string& text) { limit.parse(text); }});
    }
    return fields;
  }();
  return kFields;
}

std::filesystem::path expand_home(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

void ServeSettings::check_flags() const {
  for (const SettingField& field : setting_fields()) {
    const auto found = typed.find(field.key);
    if (found != typed.end() && found->second) check_from(field.flag(), field, get(field.key));
  }
}

ServeSettings ServeSettings::over(const ConfigFile& file) const {
  check_flags();
  std::vector<std::string_view> keys;
  for (const SettingField& field : setting_fields()) keys.emplace_back(field.key);
  const Settings found(read_config(file), printable(file.path.native()), keys);
  ServeSettings merged = *this;
  for (const SettingField& field : setting_fields()) {
    std::optional<std::string>& value = merged.typed[field.key];
    const char* const variable = std::getenv(field.variable().c_str());
    if (const std::string text(strip_pasted(variable != nullptr ? variable : ""));
        !value && !text.empty()) {
      check_from(field.variable(), field, text);
      value = text;
    }
    // A value is checked here, where its line is known.
    const auto in_file = found.parsed(field.key, [&](const std::string& text) {
      field.check(text);
      return field.form == "FILE" ? (file.path.parent_path() / expand_home(text)).native() : text;
    });
    if (!value) value = in_file;
    // They mean what leaving them out does.
    if (value &&
        (field.key == "metrics" ? means_default(*value) : field.key == "peers" && means_no(*value)))
      value.reset();
  }
  return merged;
}

std::string ServeSettings::get(const std::string& key, const std::string& otherwise) const {
  const auto found = typed.find(key);
  return found != typed.end() ? found->second.value_or(otherwise) : otherwise;
}

Allowlist ServeSettings::allowlist() const { return parse_peers(get("peers")); }

Limits ServeSettings::limits() const {
  Limits limits;
  for (const LimitField& field : kLimitFields)
    limits.*field.member = field.parse(get(field.key, "default"));
  return limits;
}

std::optional<net::Endpoint> ServeSettings::public_address(const std::string& key) const {
  return get(key).empty() ? std::nullopt : std::optional(parse_public(get(key)));
}

std::vector<std::filesystem::path> ServeSettings::secrets(const StateFolder& state) const {
  std::vector<std::filesystem::path> paths = {state.path()};
  if (const std::string key = get("private_key", get("certificate")); !key.empty())
    paths.push_back(std::filesystem::absolute(expand_home(key)));
  return paths;
}

ServeOptions ServeSettings::options(const StateFolder& state) const {
  if (get("certificate").empty() && !get("private_key").empty())
    throw Error(ErrorKind::kValue, "there is a private_key but no certificate; give both");
  ServeOptions options{.listen = parse_listen(get("listen", "127.0.0.1")),
                       .advertise = public_address("advertise"),
                       .peer_address = public_address("peer_address"),
                       .peers = [list = allowlist()] { return list; },
                       .devices = get("devices", "auto"),
                       .worker_arguments = {"worker", "--devices=" + get("devices", "auto"),
                                            concat("--threads=", limits().threads.value_or(0)),
                                            "--isolation=" + get("isolation", "auto")},
                       .limits = limits(),
                       .certificate = {expand_home(get("certificate")),
                                       expand_home(get("private_key", get("certificate")))},
                       .drain = parse_drain(get("drain", "none")),
                       .metrics_required = !get("metrics").empty(),
                       .json_log = parse_log_format(get("log_format", "text"))};
  options.metrics =
      parse_metrics(get("metrics", options.listen.port == 0 ? "127.0.0.1:0" : "127.0.0.1"));
  for (const std::filesystem::path& secret : secrets(state))
    options.worker_arguments.push_back("--hide=" + secret.native());
  return options;
}

std::string ServeSettings::to_toml() const {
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
