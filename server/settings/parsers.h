// These turn the text of a setting, as an operator types it, into its value. Each throws an Error
// that says what is wrong, and its caller adds where the text came from.
#pragma once

#include <chrono>
#include <filesystem>
#include <optional>

#include "server/cluster/allowlist.h"
#include "shared/backends/plugin.h"

namespace teletensor::server {

// Whether it is a word such as "off", or one such as "auto".
bool means_no(std::string_view text);
bool means_default(std::string_view text);

net::Endpoint parse_listen(const std::string& text);
// An address for others to dial. Its port is 0 if the text has none.
net::Endpoint parse_public(const std::string& text);
Allowlist parse_peers(const std::string& text);

inline constexpr std::uint16_t kMetricsPort = 9447;

struct MetricsSetting {
  bool enabled = true;
  std::optional<net::Endpoint> address;  // With none, the server picks one.
};

MetricsSetting parse_metrics(const std::string& text);

inline constexpr const char* kUsualHub = "https://huggingface.co";
// Empty for "off". A bare host means HTTPS.
std::string parse_hub(const std::string& text);

// Its items have commas between them, since a path may have spaces. "off" leaves out the defaults.
OpLibraries parse_op_libraries(const std::string& text);

// Gives true for JSON.
bool parse_log_format(const std::string& text);
// "none" and "off" are 0.
std::chrono::seconds parse_time_or_none(const std::string& text);
std::filesystem::path parse_path(const std::string& text);

// A shell leaves the tilde of --state=~/folder alone.
std::filesystem::path expand_home(const std::string& path);

}  // namespace teletensor::server
