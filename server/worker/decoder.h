// The Decoder turns a batch's untrusted bytes into checked values, and runs nothing. It keeps what
// the encoding refers back to, which is the table of signatures and the last id in each role. Bytes
// that it can't decode are a protocol error. It is used by the executor's thread.
#pragma once

#include <deque>

#include "shared/backends/backend.h"
#include "shared/ops/bytes.h"

namespace teletensor::server {

// An entry of the table of signatures. It stays at its address until the table is emptied.
struct Definition {
  Signature signature;
  std::vector<const Argument*> operand_arguments;
  std::vector<StorageId> last_ids;  // Of its operands and then its outputs.
  std::unique_ptr<Kernel> kernel;   // The interpreter prepares it on first use.
};

// One call of a signature.
struct OpCall {
  struct Tensor {
    StorageId id{};
    std::size_t operand = 0;  // Its place in `operands`, where its View has no buffer yet.
  };

  Definition* definition = nullptr;
  std::vector<Operand> operands;
  std::vector<Tensor> tensors;
  std::uint64_t seed = 0;
  std::vector<StorageId> outputs;
};

class Decoder {
 public:
  explicit Decoder(std::size_t device_count) : device_count_(device_count) {}

  // A call belongs to the decoder, which uses its memory again for the next one. Both kinds may
  // refer to the bytes that they were decoded from.
  std::variant<OpCall*, instruction::Any> next(ByteReader& code, ByteReader& data);
  // The op of an `ask` wait.
  OpCall& asked(std::string_view bytes);

  // The effects of the instructions that bear on decoding.
  void define(std::string_view signature);
  void forget();
  void use_relative_ids() { ids_are_relative_ = true; }

 private:
  friend class ParkedState;

  template <std::size_t kIndex = 0>
  instruction::Any decode(std::uint64_t opcode, ByteReader& code);
  template <class Field>
  void read(Field& field, std::uint64_t opcode, ByteReader& code);
  void decode_operands(std::uint64_t signature, ByteReader& code, bool relative);
  StorageId decode_id(ByteReader& code, StorageId& last) const;

  std::size_t device_count_;
  std::deque<Definition> definitions_;
  std::size_t definition_bytes_ = 0;
  bool ids_are_relative_ = false;
  std::array<StorageId, instruction::kFirstSignature> last_ids_{};  // By opcode.
  OpCall call_;
};

}  // namespace teletensor::server
