// The Encoder writes instructions as the schema's `Batch.code` specifies them. It picks the ids of
// storages, and mirrors the server's table of signatures. The stream's lock guards it.
#pragma once

#include <queue>
#include <span>

#include "shared/ops/call_writer.h"
#include "shared/ops/relative_ids.h"

namespace teletensor::client {

// An encoded signature, and where one stream has last defined it.
struct EncodedSignature {
  std::string bytes;
  double guessed_seconds = 0;  // See OpTime.
  std::uint32_t number = 0;
  std::uint64_t table = 0;
  std::vector<StorageId> last_ids;  // Of its tensors and then its outputs, since then.
};

class Encoder {
 public:
  Encoder() { put(instruction::Relative()); }

  // The version that both sides speak. Until it is known, that is the first.
  void set_protocol(std::uint16_t version) { protocol_ = version; }
  template <class Instruction>
  bool can_put() const {
    return protocol_ >= Instruction::kFormat.since;
  }

  // An instruction that the server is too old for is left out.
  template <class Instruction>
  void put(Instruction instruction) {
    if (!can_put<Instruction>()) return;
    constexpr std::uint16_t kOpcode = Instruction::kFormat.opcode;
    code_.put_uint(kOpcode);
    std::apply([&](const auto&... fields) { (this->put_field(fields, kOpcode), ...); },
               instruction.fields());
  }

  // The lowest free id is used first, which keeps ids short and makes steps repeat exactly.
  StorageId new_id();
  void free(StorageId id);
  // For a new id that the server has never heard of.
  void take_back(StorageId id) { free_ids_.push(id); }

  // Says whose the next instructions are, unless that has not changed.
  void enter_thread(std::uint64_t thread);
  std::uint64_t thread() const { return thread_; }

  // Whether the table can take it without being emptied.
  bool has_room_for(const EncodedSignature& signature) const {
    return defined_count_ < kMaxSignatures &&
           defined_bytes_ + signature.bytes.size() <= kMaxSignatureTableBytes;
  }
  // Adds the signature to the server's table unless it is there, and says whether it has done so.
  bool define(EncodedSignature& signature);
  // These two take a signature that is defined, and fill `outputs` with new ids. The second returns
  // the bytes of an `ask` wait.
  void put_call(EncodedSignature& signature, const Operands& operands,
                std::span<StorageId> outputs);
  std::string encode_ask(const EncodedSignature& signature, const Operands& operands,
                         std::span<StorageId> outputs);

  // The code since the last `take`.
  std::size_t size() const { return code_.size(); }
  std::string take();
  // That of the last byte so far, among all of the session's code.
  std::uint64_t position() const { return taken_bytes_ + code_.size(); }

 private:
  template <class Field>
  void put_field(const Field& field, std::uint16_t opcode) {
    if constexpr (std::is_same_v<Field, RelativeId>) {
      code_.put_uint(difference_from(last_ids_.at(opcode), field.value));
    } else if constexpr (std::is_same_v<Field, std::string_view>) {
      code_.put_bytes(field);
    } else {
      code_.put_uint(std::uint64_t(field));
    }
  }

  ByteWriter code_;
  std::uint64_t taken_bytes_ = 0;
  std::uint16_t protocol_ = 1;
  std::uint64_t thread_ = 0;

  std::priority_queue<StorageId, std::vector<StorageId>, std::greater<>> free_ids_;
  std::uint32_t highest_id_ = 0;
  std::array<StorageId, instruction::kFirstSignature> last_ids_{};  // By opcode.

  std::uint64_t table_ = 1;  // It counts how often the table has been begun.
  std::uint32_t defined_count_ = 0;
  std::size_t defined_bytes_ = 0;
};

}  // namespace teletensor::client
