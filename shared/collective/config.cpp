#include <array>
#include <limits>

#include "shared/base/settings.h"
#include "shared/collective/roster.h"

namespace teletensor::collective {
namespace {

struct StrategyField {
  const char* name;
  Strategy CollectiveConfig::* member;
  bool allows_ring;
};

constexpr std::array<StrategyField, 6> kStrategyFields = {{
    {"local_all_reduce_strategy", &CollectiveConfig::local_all_reduce_strategy, true},
    {"local_reduce_strategy", &CollectiveConfig::local_reduce_strategy, false},
    {"local_broadcast_strategy", &CollectiveConfig::local_broadcast_strategy, false},
    {"global_all_reduce_strategy", &CollectiveConfig::global_all_reduce_strategy, true},
    {"global_reduce_strategy", &CollectiveConfig::global_reduce_strategy, false},
    {"global_broadcast_strategy", &CollectiveConfig::global_broadcast_strategy, false},
}};

template <class Field, class Value>
CollectiveConfig with(CollectiveConfig config, Field CollectiveConfig::* field, Value value) {
  config.*field = std::move(value);
  return config;
}

// Calls `line` with the name of each field that is set, its value, and whether that is text.
template <class Line>
void list_fields(const CollectiveConfig& config, const Line& line) {
  line("num_devices", concat(config.num_devices), false);
  for (const StrategyField& field : kStrategyFields)
    line(field.name, concat(config.*field.member), true);
  if (config.num_nodes) line("num_nodes", concat(*config.num_nodes), false);
  if (config.global_address) line("global_address", *config.global_address, true);
  if (config.node_address) line("node_address", *config.node_address, true);
  if (config.data_service_port) line("data_service_port", concat(*config.data_service_port), false);
}

// A link's host and port. Text that is no link may still be a token, so none of it is shown.
std::string without_secrets(std::string_view link) {
  const std::size_t at = link.rfind('@');
  if (at == std::string_view::npos) return "(not a link)";
  return std::string(link.substr(at + 1, link.find('#', at) - at - 1));
}

}  // namespace

Strategy Strategy::parse(std::string_view text) {
  std::string typed = lowercase(strip_pasted(text));
  std::erase(typed, ' ');
  for (std::size_t i = 0; i < kKindNames.size(); ++i) {
    if (Kind(i) != Kind::kTree && typed == lowercase(kKindNames.at(i))) return {Kind(i)};
  }
  if (typed.starts_with("tree(") && typed.ends_with(')')) {
    const auto arity = parse_number(typed.substr(5, typed.size() - 6));
    if (arity && *arity <= std::numeric_limits<std::uint32_t>::max()) return tree(*arity);
  }
  throw Error(ErrorKind::kValue, "'", printable(text),
              "' is not a strategy; write Centralized, Tree(2), Ring or Auto");
}

CollectiveConfig CollectiveConfig::with_num_devices(std::uint32_t count) const {
  return with(*this, &CollectiveConfig::num_devices, count);
}
CollectiveConfig CollectiveConfig::with_local_all_reduce_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::local_all_reduce_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_local_reduce_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::local_reduce_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_local_broadcast_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::local_broadcast_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_global_all_reduce_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::global_all_reduce_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_global_reduce_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::global_reduce_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_global_broadcast_strategy(Strategy strategy) const {
  return with(*this, &CollectiveConfig::global_broadcast_strategy, strategy);
}
CollectiveConfig CollectiveConfig::with_num_nodes(std::uint32_t count) const {
  return with(*this, &CollectiveConfig::num_nodes, count);
}
CollectiveConfig CollectiveConfig::with_global_address(std::string link) const {
  return with(*this, &CollectiveConfig::global_address, std::move(link));
}
CollectiveConfig CollectiveConfig::with_node_address(std::string host) const {
  return with(*this, &CollectiveConfig::node_address, std::move(host));
}
CollectiveConfig CollectiveConfig::with_data_service_port(std::uint16_t port) const {
  return with(*this, &CollectiveConfig::data_service_port, port);
}

void CollectiveConfig::validate() const {
  const auto require = [](bool condition, const auto&... why) {
    if (!condition) throw Error(ErrorKind::kValue, "CollectiveConfig: ", why...);
  };
  require(num_devices > 0, "num_devices is 0; a node needs at least one peer");
  require(num_nodes != 0U, "num_nodes is 0; a group needs at least one node");
  require(std::max(num_devices, num_nodes.value_or(1)) <= kMaxPeers, "a group can have at most ",
          kMaxPeers, " peers");
  for (const StrategyField& field : kStrategyFields) {
    const Strategy strategy = this->*field.member;
    require(strategy.kind <= Strategy::kLastKind, field.name, " is of no known kind");
    require(strategy != Strategy::tree(0), field.name,
            " is Tree(0); a tree needs an arity of 1 or more");
    require(field.allows_ring || strategy.kind != Strategy::Kind::kRing, field.name,
            " is Ring, which is only for all-reduce; use Centralized, Tree(arity) or Auto");
  }
  const std::array<std::pair<const char*, bool>, 4> global = {{
      {"num_nodes", num_nodes.has_value()},
      {"global_address", global_address.has_value()},
      {"node_address", node_address.has_value()},
      {"data_service_port", data_service_port.has_value()},
  }};
  for (const auto& [name, is_set] : global) {
    require(is_set == global[0].second, is_set ? name : global[0].first, " is set but ",
            is_set ? global[0].first : name,
            " is not; set all of num_nodes, global_address, node_address and data_service_port, as "
            "configs_for does, or none");
  }
  require(data_service_port != 0, "data_service_port is 0; give the port of this node's server");
}

bool CollectiveConfig::is_valid() const {
  try {
    validate();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::string CollectiveConfig::to_toml() const {
  std::string text;
  list_fields(*this, [&](std::string_view name, const std::string& value, bool is_text) {
    text += concat(name, " = ", is_text ? toml_quoted(value) : value, "\n");
  });
  return text;
}

CollectiveConfig CollectiveConfig::from_toml(std::string_view text) {
  std::vector<std::string_view> keys = {"num_devices", "num_nodes", "global_address",
                                        "node_address", "data_service_port"};
  for (const StrategyField& field : kStrategyFields) keys.emplace_back(field.name);
  const Settings settings(text, "CollectiveConfig", keys);
  CollectiveConfig config;
  config.num_devices = settings.number("num_devices", kMaxPeers).value_or(config.num_devices);
  for (const StrategyField& field : kStrategyFields) {
    if (const auto strategy = settings.parsed(field.name, Strategy::parse))
      config.*field.member = *strategy;
  }
  config.num_nodes = settings.number("num_nodes", kMaxPeers);
  config.global_address = settings.text("global_address");
  config.node_address = settings.text("node_address");
  config.data_service_port = settings.number("data_service_port", 65535);
  config.validate();
  return config;
}

std::ostream& operator<<(std::ostream& out, PeerId id) { return out << std::uint32_t(id); }

std::ostream& operator<<(std::ostream& out, Reduction reduction) {
  constexpr std::array kNames = {"Sum", "Mean", "Product", "Min", "Max", "And", "Or", "Xor"};
  return out << kNames.at(std::size_t(reduction));
}

std::ostream& operator<<(std::ostream& out, Strategy strategy) {
  out << Strategy::kKindNames.at(std::size_t(strategy.kind));
  return strategy.kind == Strategy::Kind::kTree ? out << '(' << strategy.arity << ')' : out;
}

std::ostream& operator<<(std::ostream& out, const CollectiveConfig& config) {
  std::string_view separator = "CollectiveConfig(";
  list_fields(config, [&](std::string_view name, const std::string& value, bool) {
    out << std::exchange(separator, ", ") << name << '='
        << printable(name == "global_address" ? without_secrets(value) : value);
  });
  return out << ')';
}

}  // namespace teletensor::collective
