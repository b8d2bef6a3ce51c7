// A signature is the part of an op call that repeats: the op, its tensors' layouts and its constant
// arguments. It crosses the wire once. What changes between calls (storages, offsets, numbers, a
// seed) travels as operands. This is the checked form that a server decodes; CallWriter encodes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "shared/ops/instruction.h"
#include "shared/tensor/layout.h"

namespace teletensor {

// Numbered as in the schema.
enum class ArgumentKind : std::uint8_t {
  kNone,
  kBoolean,
  kInteger,
  kIntegers,
  kText,
  kDType,
  kDevice,
  kList,
  kTensor,
  kHostTensor,
  kFresh,
  kBoolScalar,
  kIntScalar,
  kReal,
  kComplex,
};

// What an op does with a tensor. Overwriting doesn't depend on the old values.
enum class Access : std::uint8_t { kRead, kUpdate, kOverwrite };

struct TensorFlags {
  Access access = Access::kRead;
  bool conjugated = false;
  bool negated = false;
};

// Only the fields that its kind has in the schema are set.
struct Argument {
  ArgumentKind kind = ArgumentKind::kNone;
  TensorFlags flags;
  DType dtype = DType::kBool;
  std::int64_t integer = 0;  // Also a boolean, and whether a host tensor is a wrapped number.
  std::vector<std::int64_t> integers;
  std::string text;
  std::optional<Layout> tensor;
  std::vector<Argument> elements;

  // Its value if it is a constant, and otherwise its type.
  std::string describe() const;

  const Layout& layout() const { return tensor.value(); }  // NOLINT(*-optional-access): it throws
};

class ByteReader;
Layout decode_layout(ByteReader& in);

// Whether the argument's value travels with each call, rather than in the signature.
inline bool takes_operand(const Argument& argument) {
  return argument.kind >= ArgumentKind::kTensor && argument.kind != ArgumentKind::kFresh;
}

// The new tensors that an op returns; an absent one has no layout.
using Outputs = std::vector<std::optional<Layout>>;

struct Signature {
  // Throws a protocol error for anything that the schema doesn't allow.
  static Signature decode(std::string_view bytes);

  // The inverse of `decode`.
  std::string encode() const;

  // The arguments that take an operand, in the order of their operands.
  std::vector<const Argument*> operand_arguments() const;

  // "aten::add.Tensor(float32[2, 3], float32[3], number)".
  std::string describe() const;

  std::string op;
  DeviceId device{};
  DType default_float = DType::kF32;
  bool seeded = false;
  std::uint32_t settings = 0;  // Of PyTorch; see shared/backends/libtorch/settings.h.
  std::vector<Argument> arguments;
  bool declares_outputs = false;
  Outputs outputs;
  std::optional<std::uint64_t> schema_digest;
};

// One thing that an op returned when the client had to ask. A list is its length, followed by its
// elements.
struct ListOf {
  std::uint32_t length = 0;
};
using Result = std::variant<std::monostate, Layout, bool, std::int64_t, double, ListOf>;

}  // namespace teletensor
