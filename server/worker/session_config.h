// This is what the supervisor has granted a session: its devices, its limits and its names.
#pragma once

#include "schema/local.capnp.h"
#include "server/settings/limits.h"
#include "server/worker/quota.h"

namespace teletensor::server {

struct SessionConfig {
  // `all` is the server's devices.
  SessionConfig(wire::SessionStart::Reader start, const std::vector<DeviceName>& all, Ledger ledger,
                std::chrono::seconds after);

  std::vector<DeviceName> device_names() const;
  // Keeps this thread, and those that it starts, to the cores that all the user's sessions share.
  void keep_to_cores() const;

  // Whether it is parked before its linger time is up. The supervisor then keeps that time.
  bool outlasts_linger() const { return server::outlasts_linger(limits, park_after); }

  std::string secret_hash;
  std::string peer_address;
  std::string peer_name;
  std::vector<SessionDevice> devices;
  Limits limits;  // With 0 threads, it has the server's default, on any cores.
  Quota quota;
  unsigned first_core;
  std::chrono::seconds park_after;
};

void write_devices(capnp::List<wire::Device>::Builder out, const std::vector<DeviceName>& devices);

}  // namespace teletensor::server
