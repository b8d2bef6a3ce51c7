// A DeviceLoad says how busy one of a server's devices is, as the schema's struct of that name
// does.
#pragma once

#include "schema/teletensor.capnp.h"
#include "shared/base/text.h"

namespace teletensor::net {

struct DeviceLoad {
  static DeviceLoad read(wire::DeviceLoad::Reader in) {
    return {in.getName(),      in.getModel(),      in.getUtilization(),
            in.getUsedBytes(), in.getTotalBytes(), in.getOwnBytes()};
  }

  void write(wire::DeviceLoad::Builder out) const {
    out.setName(name);
    out.setModel(model);
    out.setUtilization(utilization);
    out.setUsedBytes(used_bytes);
    out.setTotalBytes(total_bytes);
    out.setOwnBytes(own_bytes);
  }

  // For people to read.
  std::string utilization_text() const { return utilization < 0 ? "?" : concat(utilization, "%"); }
  std::string memory_text() const {
    return total_bytes == 0 ? "?"
                            : concat(format_bytes(used_bytes), " of ", format_bytes(total_bytes));
  }

  std::string name;
  std::string model;
  std::int16_t utilization = -1;
  std::uint64_t used_bytes = 0;
  std::uint64_t total_bytes = 0;
  std::uint64_t own_bytes = 0;
};

}  // namespace teletensor::net
