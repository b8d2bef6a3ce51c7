// A user's store keeps tensors on a server's disk, for any later session. Each function takes a
// Remote device, and uses the store on its server. The entries are those of the PyTorch device and
// of `teletensor store`.
#pragma once

#include <chrono>
#include <functional>

#include "teletensor/safetensors.h"

namespace teletensor::store {

// Takes the values that the tensors have at this point, and doesn't wait. Those on that server
// don't cross the link. It replaces the entry whole, or else the next wait throws why not.
TELETENSOR_API void save(std::string_view name, const TensorsByName& tensors, const Device& device,
                         const Metadata& metadata = {});

// Waits. Names that shared one tensor share one again. A nest that PyTorch saved has its tensors'
// paths as names, such as "model.fc.weight".
TELETENSOR_API TensorsByName load(std::string_view name, const Device& device,
                                  Metadata* metadata = nullptr);

struct EntryInfo {
  std::string name;
  std::uint64_t size_bytes = 0;
  std::chrono::system_clock::time_point saved_at;
};

// These wait.
TELETENSOR_API std::vector<EntryInfo> list(const Device& device);
TELETENSOR_API void remove(std::string_view name, const Device& device);

struct PullOptions {
  std::string revision = "main";
  std::string token;  // The server uses it for this pull alone.
  std::function<void(std::uint64_t done_bytes, std::uint64_t total_bytes)> progress;
};

// Has the server fetch a model's safetensors from its hub, unless the store has them. Returns the
// name to load.
TELETENSOR_API std::string pull(std::string_view repository, const Device& device,
                                const PullOptions& options = {});

// Leaves the server to finish the session's queue, and returns the id by which `teletensor
// sessions` lists it. Only what the queue saves is kept, and the device is of no more use.
TELETENSOR_API std::string detach(const Device& device);

}  // namespace teletensor::store
