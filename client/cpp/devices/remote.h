// The Remote device is a Backend that forwards each call over a connection.
#pragma once

#include "client/cpp/state.h"
#include "client/group/remote_group.h"

namespace teletensor::detail {

// Of a Remote device.
std::shared_ptr<client::Connection> connection_of(const DeviceState& device);
bool uses_libtorch(const DeviceState& device);
// Whether no other Device can ever be on its session.
bool is_only_device(const DeviceState& device);

// Of a Remote device's memory.
StorageId id_of(const Buffer* buffer);
// Takes ownership of a storage that the server has made.
std::unique_ptr<Buffer> adopt_remote(const DeviceState& device, StorageId id,
                                     std::uint64_t size_bytes);
client::Place place_of(const Region& region);

}  // namespace teletensor::detail
