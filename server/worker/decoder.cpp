#include "server/worker/decoder.h"

#include "shared/ops/relative_ids.h"

namespace teletensor::server {
namespace {

StorageId plain_id(ByteReader& code) {
  return StorageId(code.get_below(kMaxStorages, "storage id"));
}

}  // namespace

StorageId Decoder::decode_id(ByteReader& code, StorageId& last) const {
  return ids_are_relative_ ? apply_difference(last, code.get_uint()) : plain_id(code);
}

template <class Field>
void Decoder::read(Field& field, std::uint64_t opcode, ByteReader& code) {
  if constexpr (std::is_same_v<Field, RelativeId>) {
    field.value = decode_id(code, last_ids_.at(opcode));
  } else if constexpr (std::is_same_v<Field, StorageId>) {
    field = plain_id(code);
  } else if constexpr (std::is_same_v<Field, DeviceId>) {
    field = DeviceId(code.get_below(device_count_, "device"));
  } else if constexpr (std::is_same_v<Field, std::string_view>) {
    field = code.get_bytes();
  } else if constexpr (std::is_same_v<Field, bool>) {
    field = code.get_uint() != 0;
  } else {
    field = code.get_uint();
  }
}

template <std::size_t kIndex>
instruction::Any Decoder::decode(std::uint64_t opcode, ByteReader& code) {
  if constexpr (kIndex == std::variant_size_v<instruction::Any>) {
    throw Error(ErrorKind::kProtocol, "there is no instruction ", opcode);
  } else {
    using Instruction = std::variant_alternative_t<kIndex, instruction::Any>;
    if (opcode != Instruction::kFormat.opcode) return decode<kIndex + 1>(opcode, code);
    Instruction decoded;
    std::apply([&](auto&... fields) { (this->read(fields, opcode, code), ...); }, decoded.fields());
    return decoded;
  }
}

std::variant<OpCall*, instruction::Any> Decoder::next(ByteReader& code, ByteReader& data) {
  const std::uint64_t opcode = code.get_uint();
  if (opcode < instruction::kFirstSignature || opcode >= instruction::kEndOfSignatures) {
    instruction::Any decoded = decode(opcode, code);
    if (auto* const write = std::get_if<instruction::Write>(&decoded))
      write->bytes = data.get_raw(write->size_bytes);
    const auto* const allocate = std::get_if<instruction::Allocate>(&decoded);
    if (allocate != nullptr && allocate->size_bytes >= INT64_MAX)
      throw Error(ErrorKind::kProtocol, "size ", allocate->size_bytes, " is out of range");
    return decoded;
  }
  decode_operands(opcode - instruction::kFirstSignature, code, ids_are_relative_);
  Definition& definition = *call_.definition;
  if (!definition.signature.declares_outputs)
    throw Error(ErrorKind::kProtocol, "a signature without outputs can only be asked");
  std::size_t role = definition.operand_arguments.size();
  for (const auto& layout : definition.signature.outputs) {
    if (layout) call_.outputs.push_back(decode_id(code, definition.last_ids[role++]));
  }
  return &call_;
}

OpCall& Decoder::asked(std::string_view bytes) {
  ByteReader code(bytes);
  decode_operands(code.get_uint(), code, /*relative=*/false);
  if (call_.definition->signature.declares_outputs)
    throw Error(ErrorKind::kProtocol, "a signature with outputs can't be asked");
  call_.outputs.resize(code.get_below(code.remaining(), "id count"));
  for (StorageId& id : call_.outputs) id = plain_id(code);
  return call_;
}

void Decoder::decode_operands(std::uint64_t signature, ByteReader& code, bool relative) {
  if (signature >= definitions_.size())
    throw Error(ErrorKind::kProtocol, "signature ", signature, " is not defined");
  Definition& definition = *(call_.definition = &definitions_[signature]);
  call_.tensors.clear();
  call_.outputs.clear();
  call_.operands.resize(definition.operand_arguments.size());
  for (std::size_t i = 0; i < call_.operands.size(); ++i) {
    const Argument& argument = *definition.operand_arguments[i];
    Operand& operand = call_.operands[i];
    if (argument.kind == ArgumentKind::kTensor) {
      const std::uint64_t tagged =
          relative ? code.get_uint() : code.get_below(2 * kMaxStorages, "storage id");
      const StorageId id =
          relative ? apply_difference(definition.last_ids[i], tagged / 2) : StorageId(tagged / 2);
      operand = View{nullptr, tagged % 2 == 1 ? code.get_uint() : 0};
      call_.tensors.push_back({id, i});
    } else if (argument.kind == ArgumentKind::kHostTensor) {
      operand = code.get_raw(argument.layout().extent_bytes());
    } else if (argument.kind == ArgumentKind::kBoolScalar) {
      operand = code.get_below(2, "boolean") != 0;
    } else if (argument.kind == ArgumentKind::kIntScalar) {
      operand = code.get_int();
    } else if (const auto real = code.get_fixed<double>(); argument.kind == ArgumentKind::kReal) {
      operand = real;
    } else {
      operand = std::complex(real, code.get_fixed<double>());
    }
  }
  if (definition.signature.seeded) call_.seed = code.get_fixed<std::uint64_t>();
}

void Decoder::define(std::string_view signature) {
  definition_bytes_ += signature.size();
  if (definitions_.size() == kMaxSignatures || definition_bytes_ > kMaxSignatureTableBytes)
    throw Error(ErrorKind::kProtocol, "the table of signatures is full");
  Definition& added = definitions_.emplace_back(Definition{Signature::decode(signature)});
  if (std::size_t(added.signature.device) >= device_count_)
    throw Error(ErrorKind::kProtocol, "a signature names a device that this session lacks");
  added.operand_arguments = added.signature.operand_arguments();
  added.last_ids.resize(added.operand_arguments.size() + added.signature.outputs.size());
}

void Decoder::forget() {
  definitions_.clear();
  definition_bytes_ = 0;
}

}  // namespace teletensor::server
