// A checkpoint of a sharded module is a folder with a safetensors file from each rank. It loads at
// any world size, under any ownership of the experts, and into a module that is not sharded.
//
// Every rank of the context calls, and must see the same folder. For a mesh, pass `mesh.all`. A
// failure reaches all the ranks and changes nothing, and their group goes on.
#pragma once

#include "teletensor/optimizers.h"
#include "teletensor/sharding.h"

namespace teletensor::sharding {

struct CheckpointOptions {
  // Such as kAdapters, for those alone.
  nn::Selection parameters = nn::Selection::kAll;
  // Its state for those parameters goes along.
  nn::Optimizer* optimizer = nullptr;
  // On loading, ignores parameters that the module lacks.
  bool allow_extra = false;
};

// Replaces the folder's checkpoint whole or not at all, and leaves its other files alone.
TELETENSOR_API void save_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                                    const Context& context, const CheckpointOptions& options = {});

// Each rank reads only the bytes of its own slices. Shapes and dtypes must match.
TELETENSOR_API void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                                    const Context& context, const CheckpointOptions& options = {});
// By itself, with no group.
TELETENSOR_API void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                                    const CheckpointOptions& options = {});

// A name in the stores of the ranks' own servers, in place of a folder. No shard crosses a client's
// link. A rank can load only from the shards that its server has, so a checkpoint from several
// servers needs the same layout again, or its shards copied.
struct InStore {
  explicit InStore(std::string called) : name(std::move(called)) {}

  std::string name;
};

TELETENSOR_API void save_checkpoint(const InStore& place, const nn::Module& module,
                                    const Context& context, const CheckpointOptions& options = {});
TELETENSOR_API void load_checkpoint(const InStore& place, const nn::Module& module,
                                    const Context& context, const CheckpointOptions& options = {});
// From the server that the module is on.
TELETENSOR_API void load_checkpoint(const InStore& place, const nn::Module& module,
                                    const CheckpointOptions& options = {});

}  // namespace teletensor::sharding
