#include "client/cpp/sharding/checkpoint_shelf.h"

#include <charconv>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "shared/collective/roster.h"

namespace teletensor::detail {
namespace {

using nlohmann::json;

constexpr int kVersion = 1;
constexpr std::string_view kShardPrefix = "shard-";
constexpr std::size_t kIdDigits = 16;
// In the order of nn::Selection.
constexpr auto kSelections =
    std::to_array<std::string_view>({"all", "floats", "packed", "adapters"});

std::optional<std::uint64_t> parse_id(std::string_view text) {
  std::uint64_t id = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), id, 16);
  return failure == std::errc() && end == text.data() + kIdDigits ? std::optional(id)
                                                                  : std::nullopt;
}

}  // namespace

Manifest Manifest::parse(const std::string& text) try {
  const json fields = json::parse(text);
  if (const auto version = fields.at("version").get<std::int64_t>(); version != kVersion)
    throw Error(ErrorKind::kFormat, "it has version ", version, ", which needs a newer teletensor");
  const std::optional<std::uint64_t> save = parse_id(fields.at("save").get<std::string>());
  const auto world = fields.at("world").get<std::int64_t>();
  const auto* const selection =
      std::ranges::find(kSelections, fields.at("parameters").get<std::string>());
  if (!save || world < 1 || std::cmp_greater(world, collective::kMaxPeers) ||
      selection == kSelections.end())
    throw Error(ErrorKind::kFormat, "its save, world or parameters is not valid");
  return {*save, world, nn::Selection(selection - kSelections.begin()),
          fields.at("optimizer").get<bool>()};
} catch (const json::exception& error) {
  throw Error(ErrorKind::kFormat, "it is damaged: ", printable(error.what()));
}

std::string Manifest::encode() const {
  const json fields = {{"version", kVersion},
                       {"save", id()},
                       {"world", world},
                       {"parameters", describe_parameters()},
                       {"optimizer", optimizer}};
  return fields.dump(2) + "\n";
}

std::string Manifest::id() const {
  return concat(std::hex, std::setfill('0'), std::setw(kIdDigits), save);
}

std::string Manifest::shard_name(std::int64_t rank) const {
  return concat(kShardPrefix, id(), "-", rank, "-of-", world, ".safetensors");
}

std::string_view Manifest::describe_parameters() const {
  return kSelections.at(std::size_t(parameters));
}

std::optional<std::uint64_t> save_of(std::string_view name) {
  if (!name.starts_with(kShardPrefix) || !name.ends_with(".safetensors") ||
      name.find("-of-") == std::string_view::npos)
    return std::nullopt;
  return parse_id(name.substr(kShardPrefix.size()));
}

}  // namespace teletensor::detail
