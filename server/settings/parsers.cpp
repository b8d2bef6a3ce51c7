#include "server/settings/parsers.h"

#include <algorithm>
#include <regex>

#include "shared/base/settings.h"

namespace teletensor::server {
namespace {

bool is_among(std::string_view text, std::initializer_list<std::string_view> words) {
  return std::ranges::count(words, lowercase(text)) > 0;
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

}  // namespace

bool means_no(std::string_view text) {
  return is_among(text, {"off", "no", "false", "none", "null", "nil", "disabled"});
}

bool means_default(std::string_view text) {
  return is_among(text, {"on", "yes", "true", "auto", "default", "enabled"});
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

MetricsSetting parse_metrics(const std::string& text) {
  if (means_no(text) || means_default(text)) return {.enabled = means_default(text)};
  return {.address = parse_endpoint(text, kMetricsPort)};
}

std::string parse_hub(const std::string& text) {
  if (means_no(text)) return "";
  if (means_default(text)) return kUsualHub;
  const std::regex form(R"((https?://)?([\w.:\[\]-]+(/[\w.~%-]+)*)/?)", std::regex::icase);
  std::smatch parts;
  if (text.size() > 1024 || !std::regex_match(text, parts, form)) {
    // It is not quoted, since it may hold a password.
    throw Error(ErrorKind::kValue, "it must be an address like ", kUsualHub,
                ", with no user or query, or off");
  }
  return (parts[1].matched ? lowercase(parts[1].str()) : "https://") + parts[2].str();
}

OpLibraries parse_op_libraries(const std::string& text) {
  OpLibraries libraries;
  std::istringstream items(text);
  for (std::string typed; std::getline(items, typed, ',');) {
    const std::string item = expand_home(std::string(strip_pasted(typed)));
    if (item.empty() || means_default(item)) continue;
    const bool is_package = std::ranges::all_of(
        item, [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c == '-'; });
    if (means_no(item)) {
      libraries.has_defaults = false;
    } else if (is_package || item.starts_with('/')) {
      libraries.listed.push_back(item);
    } else {
      throw Error(ErrorKind::kValue, "'", printable(item),
                  "' is neither a package's name nor an absolute path; write the list like "
                  "torchaudio,/opt/ops/libfused.so");
    }
  }
  return libraries;
}

bool parse_log_format(const std::string& text) {
  const std::string typed = lowercase(text);
  if (typed != "text" && typed != "json")
    throw Error(ErrorKind::kValue, "'", printable(typed), "' is not text or json");
  return typed == "json";
}

std::chrono::seconds parse_time_or_none(const std::string& text) {
  const std::string typed = lowercase(text);
  return typed == "none" || typed == "off" || typed == "0" ? std::chrono::seconds(0)
                                                           : parse_duration(text);
}

std::filesystem::path parse_path(const std::string& text) {
  if (text.empty()) throw Error(ErrorKind::kValue, "it is empty; name a file");
  return expand_home(text);
}

std::filesystem::path expand_home(const std::string& path) {
  const char* const home = std::getenv("HOME");
  return path.starts_with("~/") && home != nullptr ? home + path.substr(1) : path;
}

}  // namespace teletensor::server
