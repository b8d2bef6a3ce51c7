// A GroupCall is one peer's part in a collective: what it declares to the others, and where its
// memory is. The C++ library and the PyTorch device each fill one in from their own tensors.
#pragma once

#include "shared/backends/backend.h"
#include "shared/collective/declaration.h"

namespace teletensor::client {

// Where some bytes start: in a storage on a server, or else in a buffer of this process.
struct Place {
  StorageId storage = StorageId::kEmpty;
  std::uint64_t offset_bytes = 0;
  Buffer* buffer = nullptr;
};

struct GroupCall {
  // These add parts of so many items, which lie one after the other. The declaration must have its
  // dtype and shape by then.
  void add_inputs(Place first, const Shape& counts) {
    add(first, counts, declaration.inputs, inputs);
  }
  void add_outputs(Place first, const Shape& counts) {
    add(first, counts, declaration.outputs, outputs);
  }

  // A peer whose own arguments are wrong makes this call instead, so that it fails for all.
  GroupCall refused(const Error& why) const {
    return {.declaration = {.operation = declaration.operation,
                            .root = declaration.root,
                            .tag = declaration.tag,
                            .failure = why}};
  }

  collective::Declaration declaration;
  std::vector<Place> inputs;
  std::vector<Place> outputs;

  // The next two are for a device in this process. The first keeps the memory until the call has
  // ended, and the second makes that of the outputs which the call discovers.
  std::shared_ptr<void> owner;
  std::function<Region(std::uint64_t size_bytes)> allocate;

  // The rest is for a device on a server. This is a new storage for the discovered outputs.
  StorageId discovered = StorageId::kEmpty;
  // Whether its failure is like an op's, and `synchronize` waits for it. All the peers in this
  // process must have made the call before any uses its outputs.
  bool in_stream = false;
  // Whether the server says when it has ended. Otherwise it seems to end at once, and the server
  // holds back whatever uses its outputs.
  bool reported = false;
  // Whether it leaves now, rather than with the next batch.
  bool flushes = false;

 private:
  void add(Place next, const Shape& counts, Shape& declared, std::vector<Place>& places) const {
    for (const std::int64_t count : counts) {
      declared.push_back(count);
      places.push_back(next);
      next.offset_bytes += count * declaration.item_bytes();
    }
  }
};

// A float16 mean is taken in float32, since the sum could overflow where the mean does not.
inline DType dtype_for_reducing(collective::Reduction reduction, DType dtype) {
  return reduction == collective::Reduction::kMean && dtype == DType::kF16 ? DType::kF32 : dtype;
}

}  // namespace teletensor::client
