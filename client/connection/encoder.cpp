#include "client/connection/encoder.h"

#include <utility>

namespace teletensor::client {

StorageId Encoder::new_id() {
  if (free_ids_.empty()) {
    if (highest_id_ + 1 < kMaxStorages) return StorageId(++highest_id_);
    throw Error(ErrorKind::kOutOfMemory, "a session can hold at most ", kMaxStorages - 1,
                " tensors; free some");
  }
  const StorageId id = free_ids_.top();
  free_ids_.pop();
  return id;
}

void Encoder::free(StorageId id) {
  put(instruction::Free{{id}});
  take_back(id);
}

void Encoder::enter_thread(std::uint64_t thread) {
  if (std::exchange(thread_, thread) != thread) put(instruction::Thread{thread});
}

bool Encoder::define(EncodedSignature& signature) {
  if (signature.table == table_) return false;
  if (!has_room_for(signature)) {
    // Those still in use are sent again as they come up, which costs less than tracking their ages.
    put(instruction::Forget());
    ++table_;
    defined_count_ = 0;
    defined_bytes_ = 0;
  }
  put(instruction::Define{signature.bytes});
  defined_bytes_ += signature.bytes.size();
  signature.table = table_;
  signature.last_ids.clear();
  signature.number = defined_count_++;
  return true;
}

void Encoder::put_call(EncodedSignature& signature, const Operands& operands,
                       std::span<StorageId> outputs) {
  for (StorageId& id : outputs) id = new_id();
  code_.put_uint(instruction::kFirstSignature + std::uint64_t{signature.number});
  std::vector<StorageId>& last_ids = signature.last_ids;
  std::size_t role = 0;
  const auto difference = [&](StorageId id) {
    if (role == last_ids.size()) last_ids.emplace_back();
    return difference_from(last_ids[role++], id);
  };
  operands.copy_to(code_, difference);
  for (const StorageId id : outputs) code_.put_uint(difference(id));
}

std::string Encoder::encode_ask(const EncodedSignature& signature, const Operands& operands,
                                std::span<StorageId> outputs) {
  ByteWriter bytes;
  bytes.put_uint(signature.number);
  bytes.put_raw(operands.bytes.view());
  bytes.put_uint(outputs.size());
  for (StorageId& id : outputs) bytes.put_enum(id = new_id());
  return std::string(bytes.view());
}

std::string Encoder::take() {
  std::string code(code_.view());
  taken_bytes_ += code.size();
  code_.clear();
  return code;
}

}  // namespace teletensor::client
