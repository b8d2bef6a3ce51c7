// A CheckpointReader finds the elements of whole tensors among a checkpoint's shards.
#pragma once

#include "client/cpp/sharding/checkpoint_shelf.h"

namespace teletensor::detail {

// Part of the flattened tensor of that shape.
struct Place {
  Shape shape;
  std::int64_t start = 0;
  std::int64_t count = 0;
};

// Its value in a shard's metadata.
std::string encode_place(const Place& place);

class CheckpointReader {
 public:
  struct Run {
    std::int64_t rank = 0;
    Place place;
    DType dtype{};
    std::uint64_t offset = 0;  // Among its shard's tensors.
  };

  // Checks the header of every shard. Where several have the same elements, `rank`'s are read.
  CheckpointReader(Shelf& shelf, const Manifest& manifest, std::int64_t rank);

  const Manifest& manifest() const { return manifest_; }
  const std::map<std::string, std::vector<Run>>& runs() const { return runs_; }

  // Those elements, and then zeros up to `length`.
  Tensor read(const std::string& name, const Place& place, std::int64_t length, DType dtype,
              const Device& device) const;

  template <class... Parts>
  Error refusal(ErrorKind kind, const Parts&... why) const {
    return shelf_.refusal(kind, why...);
  }

 private:
  void add_shard(std::int64_t rank);
  const Run& run_with(const std::string& name, std::int64_t element) const;
  Error elsewhere(const std::string& name) const;

  Shelf& shelf_;
  Manifest manifest_;
  std::int64_t rank_;
  std::map<std::int64_t, std::unique_ptr<Shard>> shards_;
  std::vector<std::string> missing_;  // They are on other servers.
  std::map<std::string, std::vector<Run>> runs_;
};

}  // namespace teletensor::detail
