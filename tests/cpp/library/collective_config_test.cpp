#include <capnp/message.h>

#include "shared/collective/wire.h"
#include "tests/cpp/library/groups.h"

namespace teletensor::testing {
namespace {

using namespace collective;

const std::string& link() {
  static const std::string kLink =
      concat("teletensor://", std::string(32, 'a'), "@gpu-box:7447#", std::string(64, 'b'));
  return kLink;
}

CollectiveConfig every_field_changed() {
  return CollectiveConfig()
      .with_num_devices(3)
      .with_local_all_reduce_strategy(Strategy::ring())
      .with_local_reduce_strategy(Strategy::tree(3))
      .with_local_broadcast_strategy(Strategy::centralized())
      .with_global_all_reduce_strategy(Strategy::tree(4))
      .with_global_reduce_strategy(Strategy::automatic())
      .with_global_broadcast_strategy(Strategy::tree(1))
      .with_num_nodes(2)
      .with_global_address(link())
      .with_node_address("10.0.0.2")
      .with_data_service_port(7000);
}

TEST(CollectiveConfig, PrintsItsDefaultsAndEachBuildersField) {
  EXPECT_EQ(concat(CollectiveConfig()),
            "CollectiveConfig(num_devices=1, local_all_reduce_strategy=Tree(2), "
            "local_reduce_strategy=Tree(2), local_broadcast_strategy=Tree(2), "
            "global_all_reduce_strategy=Ring, global_reduce_strategy=Tree(2), "
            "global_broadcast_strategy=Tree(2))");
  EXPECT_EQ(concat(every_field_changed()),
            "CollectiveConfig(num_devices=3, local_all_reduce_strategy=Ring, "
            "local_reduce_strategy=Tree(3), local_broadcast_strategy=Centralized, "
            "global_all_reduce_strategy=Tree(4), global_reduce_strategy=Auto, "
            "global_broadcast_strategy=Tree(1), num_nodes=2, global_address=gpu-box:7447, "
            "node_address=10.0.0.2, data_service_port=7000)");
  EXPECT_NE(every_field_changed(), every_field_changed().with_data_service_port(1));
}

TEST(CollectiveConfig, ComesBackFromTheSchemaAndFromToml) {
  for (const CollectiveConfig& config : {CollectiveConfig(), every_field_changed()}) {
    capnp::MallocMessageBuilder message;
    wire::write(message.initRoot<wire::CollectiveConfig>(), config);
    EXPECT_EQ(wire::read(message.getRoot<wire::CollectiveConfig>().asReader()), config);
    EXPECT_EQ(CollectiveConfig::from_toml(config.to_toml()), config);
  }
}

TEST(CollectiveConfig, TomlIsReadAsPeopleTypeIt) {
  EXPECT_EQ(
      CollectiveConfig::from_toml("\xef\xbb\xbf# mine\r\nNum-Devices = \" 4 \"\r\n"
                                  "global_all_reduce_strategy = 'TREE( 3 )'\r\n"),
      CollectiveConfig().with_num_devices(4).with_global_all_reduce_strategy(Strategy::tree(3)));
  const auto refuses = [](ErrorKind kind, std::string_view text, std::string_view why) {
    expect_error(kind, why, [&] { CollectiveConfig::from_toml(text); });
  };
  refuses(ErrorKind::kValue, "\nnum_device = 2", "line 2: num_device: there is no such setting");
  refuses(ErrorKind::kValue, "num_devices = -1", "whole number from 0 to 1024");
  refuses(ErrorKind::kValue, "local_reduce_strategy = 'star'", "'star' is not a strategy");
  refuses(ErrorKind::kValue, "num_nodes = 2", "num_nodes is set but global_address is not");
  refuses(ErrorKind::kFormat, "local_reduce_strategy = Ring", "line 1");
}

TEST(CollectiveConfig, EachWrongValueHasItsOwnRefusal) {
  const CollectiveConfig plain;
  EXPECT_TRUE(plain.with_global_all_reduce_strategy(Strategy::centralized()).is_valid());
  EXPECT_TRUE(every_field_changed().is_valid());
  for (const auto& [config, why] : std::vector<std::pair<CollectiveConfig, std::string>>{
           {plain.with_num_devices(0), "num_devices is 0"},
           {every_field_changed().with_num_nodes(0), "num_nodes is 0"},
           {every_field_changed().with_data_service_port(0), "data_service_port is 0"},
           {plain.with_num_devices(1025), "at most 1024 peers"},
           {plain.with_local_reduce_strategy(Strategy::tree(0)),
            "local_reduce_strategy is Tree(0)"},
           {plain.with_global_broadcast_strategy(Strategy::ring()), "only for all-reduce"},
           {plain.with_node_address("a"), "node_address is set but num_nodes is not"},
           {plain.with_num_nodes(2).with_global_address(link()).with_node_address("a"),
            "num_nodes is set but data_service_port is not"}}) {
    EXPECT_FALSE(config.is_valid());
    expect_error(ErrorKind::kValue, why,
                 [&] { register_peer({}, device_named("Remote"), config); });
  }
}

TEST(CollectiveConfig, OneFunctionFillsTheGlobalFieldsFromDevices) {
  const Devices devices = devices_in("ThreeServers", 6);
  const auto configs =
      configs_for(devices, CollectiveConfig().with_local_reduce_strategy(Strategy::tree(5)));
  const std::array<std::uint32_t, 6> neighbours = {3, 2, 1, 3, 2, 3};
  for (std::size_t i = 0; i < devices.size(); ++i) {
    EXPECT_TRUE(configs[i].is_valid());
    EXPECT_EQ(configs[i].num_devices, neighbours.at(i));
    EXPECT_EQ(configs[i].num_nodes, 3U);
    EXPECT_EQ(configs[i].global_address, configs[0].global_address);
    EXPECT_EQ(configs[i].local_reduce_strategy, Strategy::tree(5));
  }
  EXPECT_EQ(configs[0], configs[3]);
  EXPECT_NE(configs[0].data_service_port, configs[1].data_service_port);
}

}  // namespace
}  // namespace teletensor::testing
