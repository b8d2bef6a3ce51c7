// The ProgramTable mirrors a server's table of programs, and knows which storages they are bound
// to. One that was made in a capture stays for as long as a program uses it, as in a CUDA graph's
// pool. If any other is freed, its programs can't run again. The stream's lock guards it.
#pragma once

#include <bitset>
#include <functional>

#include "client/connection/capture.h"

namespace teletensor::client {

class ProgramTable {
 public:
  explicit ProgramTable(Encoder& encoder) : encoder_(encoder) {}

  // As in Stream, for a thread that has that capture.
  StorageId allocate(Capture& capture, DeviceId device, std::uint64_t size_bytes);
  void run(Capture& capture, const EncodedSignature& signature, const Operands& operands,
           std::span<StorageId> outputs);

  // Comes when the client frees a storage. False if the server should now be told of that.
  bool absorbs_release(StorageId id) { return !ties_.empty() && absorb_release(id); }

  // Allocates what the capture has left alive, and defines its program. `flush` is called wherever
  // the batch may end. If the program can't be defined, it has a fault and no size.
  std::unique_ptr<Program> define(Capture& capture, const std::function<void()>& flush);
  void drop(Program& program);

 private:
  struct Tie {
    Capture* maker = nullptr;  // Until that ends, the server has never heard of the storage.
    bool is_kept = false;      // It was made in a capture.
    bool is_released = false;
    std::vector<Program*> programs;
  };

  bool absorb_release(StorageId id);
  void allocate_survivors(Capture& capture, const std::function<void()>& flush);

  Encoder& encoder_;
  std::unordered_map<StorageId, Tie> ties_;
  std::map<const Program*, Capture*> unfinished_;
  std::bitset<kMaxPrograms> is_taken_;
  std::size_t size_bytes_ = 0;
};

}  // namespace teletensor::client
