// A checkpoint is a manifest and a shard from each rank. A Shelf is where those are kept: a folder,
// or the stores of the ranks' servers. This is format version 1.
//
// The manifest says which save is the current one. It is replaced last, so a save that is cut short
// leaves the one before it whole.
//
//   {"version": 1, "save": ID, "world": RANKS, "parameters": "all", "optimizer": false}
//
// ID is 16 hex digits, and "parameters" may also be "floats", "packed" or "adapters". Each rank has
// a file shard-ID-RANK-of-RANKS.safetensors. Its tensors are flat runs of whole ones, without
// padding, and runs may overlap. Its metadata has "save", "rank", and for each tensor
// "place:NAME", which is {"shape": [the whole one's], "start": the run's first element}.
//
// An optimizer's state for a parameter is NAME:steps, and NAME:moment0 and so on in its shape.
//
// In a folder the manifest is teletensor-checkpoint.json. In a store it is the metadata
// "checkpoint" of the entry NAME, and a shard is the entry NAME/ and its file's name. Each server
// has a manifest and its own ranks' shards. Rank 0's manifest counts, and old shards go only once
// all have the new one.
#pragma once

#include "client/cpp/state.h"
#include "shared/files/safetensors_index.h"
#include "teletensor/nn.h"
#include "teletensor/safetensors.h"

namespace teletensor::detail {

struct Manifest {
  // Throws why the text is not one.
  static Manifest parse(const std::string& text);
  std::string encode() const;

  std::string id() const;
  std::string shard_name(std::int64_t rank) const;
  std::string_view describe_parameters() const;

  std::uint64_t save = 0;
  std::int64_t world = 0;
  nn::Selection parameters = nn::Selection::kAll;
  bool optimizer = false;
};

// The save that a file of that name belongs to, if it is a shard.
std::optional<std::uint64_t> save_of(std::string_view name);

class Shard {
 public:
  virtual ~Shard() = default;
  virtual const SafetensorsIndex& index() const = 0;
  // Fills a contiguous tensor from that offset among the shard's tensors.
  virtual void copy_to(const Tensor& to, std::uint64_t offset) const = 0;
};

class Shelf {
 public:
  virtual ~Shelf() = default;

  // Completes "the checkpoint ...".
  virtual std::string describe() const = 0;
  // Whether every rank sees the same one. If not, each has a manifest, and may lack others' shards.
  virtual bool is_shared() const = 0;

  // Comes before a save.
  virtual void prepare() = 0;
  virtual std::optional<Manifest> find_manifest() = 0;
  // Why there is none.
  virtual std::string explain_absence() = 0;
  virtual void write_manifest(const Manifest& manifest) = 0;

  // The names of the shards, and perhaps of other files.
  virtual std::vector<std::string> list() = 0;
  virtual std::unique_ptr<Shard> open(const std::string& name) = 0;
  // It returns once the shard is on the disk.
  virtual void write(const std::string& name, const TensorsByName& tensors,
                     const Metadata& metadata) = 0;
  // What can't be removed now, the next save will try again.
  virtual void remove(const std::string& name) = 0;

  template <class... Parts>
  Error refusal(ErrorKind kind, const Parts&... why) const {
    return Error(kind, "can't load the checkpoint ", describe(), ": ", why...);
  }
  template <class... Parts>
  Error unsaved(const Parts&... why) const {
    return Error(ErrorKind::kFile, "can't save a checkpoint ", describe(), ": ", why...);
  }
};

std::unique_ptr<Shelf> folder_shelf(const std::filesystem::path& folder);
std::unique_ptr<Shelf> store_shelf(const std::string& name, const Device& device);

}  // namespace teletensor::detail
