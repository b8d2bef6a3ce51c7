// A checkpoint is a folder of files. This is format version 1.
//
// teletensor-checkpoint.json says which save is the current one. It is replaced last, so a save
// that is cut short leaves the one before it whole.
//
//   {"version": 1, "save": ID, "world": RANKS, "parameters": "all", "optimizer": false}
//
// ID is 16 hex digits, and "parameters" may also be "floats", "packed" or "adapters". Each rank has
// a file shard-ID-RANK-of-RANKS.safetensors. Its tensors are flat runs of whole ones, without
// padding, and runs may overlap. Its metadata has "save", "rank", and for each tensor
// "place:NAME", which is {"shape": [the whole one's], "start": the run's first element}.
//
// An optimizer's state for a parameter is NAME:steps, and NAME:moment0 and so on in its shape.
#pragma once

#include "client/cpp/state.h"
#include "teletensor/nn.h"

namespace teletensor::detail {

struct Manifest {
  std::uint64_t save = 0;
  std::int64_t world = 0;
  nn::Selection parameters = nn::Selection::kAll;
  bool optimizer = false;
};

// Part of the flattened tensor of that shape.
struct Place {
  Shape shape;
  std::int64_t start = 0;
  std::int64_t count = 0;
};

struct Piece {
  Place place;
  Tensor values;  // Flat.
};

// Makes the folder. Throws if the new checkpoint may not replace the one that is there.
void prepare_folder(const std::filesystem::path& folder, const Manifest& manifest);
void write_shard(const std::filesystem::path& folder, const Manifest& manifest, std::int64_t rank,
                 const std::map<std::string, Piece>& pieces);
// For a save that will never be committed.
void discard_shard(const std::filesystem::path& folder, const Manifest& manifest,
                   std::int64_t rank);
// Makes the save the current one, and removes the shards of all others.
void commit_save(const std::filesystem::path& folder, const Manifest& manifest);

class CheckpointReader {
 public:
  struct Run {
    std::int64_t rank = 0;
    Place place;
    DType dtype{};
    std::uint64_t position = 0;  // In its file.
  };

  // Checks the header of every shard. Where several have the same elements, `rank`'s are read.
  CheckpointReader(std::filesystem::path folder, std::int64_t rank);

  const Manifest& manifest() const { return manifest_; }
  const std::map<std::string, std::vector<Run>>& runs() const { return runs_; }

  // Those elements, and then zeros up to `length`.
  Tensor read(const std::string& name, const Place& place, std::int64_t length, DType dtype,
              const Device& device) const;

  template <class... Parts>
  Error refusal(ErrorKind kind, const Parts&... why) const {
    return Error(kind, "can't load the checkpoint in '", printable(folder_.native()),
                 "': ", why...);
  }

 private:
  void add_shard(std::int64_t rank);
  const Run& run_with(const std::string& name, std::int64_t element) const;

  std::filesystem::path folder_;
  std::int64_t rank_;
  Manifest manifest_;
  std::map<std::string, std::vector<Run>> runs_;
};

}  // namespace teletensor::detail
