#include "shared/ops/signature.h"

#include <limits>

#include "shared/base/error.h"
#include "shared/ops/call_writer.h"

namespace teletensor {
namespace {

// Bounds what a signature can take in memory once decoded, against its size on the wire.
constexpr std::size_t kMaxElements = 65536;

DType decode_dtype(ByteReader& in) { return DType(in.get_below(kDTypes.size(), "dtype")); }

Layout decode_dense_layout(ByteReader& in) {
  Layout layout = decode_layout(in);
  if (!layout.dense()) throw Error(ErrorKind::kProtocol, layout, " has gaps or overlaps");
  return layout;
}

std::vector<Argument> decode_arguments(ByteReader& in, bool in_list);

Argument decode_argument(ByteReader& in, bool in_list) {
  Argument argument;
  argument.kind = ArgumentKind(in.get_below(int(ArgumentKind::kComplex) + 1, "argument kind"));
  switch (argument.kind) {
    case ArgumentKind::kBoolean:
      argument.integer = static_cast<std::int64_t>(in.get_below(2, "boolean"));
      break;
    case ArgumentKind::kInteger:
      argument.integer = in.get_int();
      break;
    case ArgumentKind::kIntegers:
      argument.integers.resize(in.get_below(in.remaining(), "list length"));
      for (std::int64_t& value : argument.integers) value = in.get_int();
      break;
    case ArgumentKind::kText:
      argument.text = in.get_bytes();
      break;
    case ArgumentKind::kDType:
    case ArgumentKind::kFresh:
      argument.dtype = decode_dtype(in);
      break;
    case ArgumentKind::kList:
      if (in_list) throw Error(ErrorKind::kProtocol, "lists can't nest");
      argument.elements = decode_arguments(in, true);
      break;
    case ArgumentKind::kTensor: {
      const std::uint64_t flags = in.get_below(16, "tensor flags");
      if ((flags & 3) == 3) throw Error(ErrorKind::kProtocol, "access 3 is out of range");
      argument.flags = {Access(flags & 3), (flags & 4) != 0, (flags & 8) != 0};
      argument.tensor = decode_layout(in);
      break;
    }
    case ArgumentKind::kHostTensor:
      argument.integer = static_cast<std::int64_t>(in.get_below(2, "wrapped flag"));
      argument.tensor = decode_dense_layout(in);
      break;
    default:
      break;
  }
  return argument;
}

std::vector<Argument> decode_arguments(ByteReader& in, bool in_list) {
  std::vector<Argument> arguments;
  const std::uint64_t count = in.get_below(in_list ? kMaxElements + 1 : 65, "argument count");
  while (arguments.size() < count) arguments.push_back(decode_argument(in, in_list));
  return arguments;
}

std::string describe_all(const std::vector<Argument>& arguments);

std::string describe_one(const Argument& argument) {
  switch (argument.kind) {
    case ArgumentKind::kNone:
      return "None";
    case ArgumentKind::kBoolean:
      return argument.integer != 0 ? "True" : "False";
    case ArgumentKind::kInteger:
      return concat(argument.integer);
    case ArgumentKind::kIntegers:
      return format_list(argument.integers);
    case ArgumentKind::kText:
      return concat("'", printable(argument.text), "'");
    case ArgumentKind::kDType:
    case ArgumentKind::kFresh:
      return std::string(info(argument.dtype).name);
    case ArgumentKind::kDevice:
      return "device";
    case ArgumentKind::kList:
      return concat("[", describe_all(argument.elements), "]");
    case ArgumentKind::kTensor:
      return concat(argument.layout());
    case ArgumentKind::kHostTensor:
      return argument.integer != 0 ? "number" : concat(argument.layout());
    default:
      return "number";
  }
}

std::string describe_all(const std::vector<Argument>& arguments) {
  constexpr std::size_t kLongest = 200;
  std::string text;
  for (const Argument& argument : arguments) {
    if (text.size() > kLongest) return text + ", ...";
    text += concat(text.empty() ? "" : ", ", describe_one(argument).substr(0, 2 * kLongest));
  }
  return text;
}

void encode_layout(ByteWriter& out, const Layout& layout) { put_layout(out, layout.view()); }

void encode_arguments(ByteWriter& out, const std::vector<Argument>& arguments) {
  out.put_uint(arguments.size());
  for (const Argument& argument : arguments) {
    out.put_enum(argument.kind);
    switch (argument.kind) {
      case ArgumentKind::kBoolean:
      case ArgumentKind::kHostTensor:
        out.put_uint(argument.integer);
        break;
      case ArgumentKind::kInteger:
        out.put_int(argument.integer);
        break;
      case ArgumentKind::kIntegers:
        out.put_uint(argument.integers.size());
        for (const std::int64_t value : argument.integers) out.put_int(value);
        break;
      case ArgumentKind::kText:
        out.put_bytes(argument.text);
        break;
      case ArgumentKind::kDType:
      case ArgumentKind::kFresh:
        out.put_enum(argument.dtype);
        break;
      case ArgumentKind::kList:
        encode_arguments(out, argument.elements);
        break;
      case ArgumentKind::kTensor:
        put_flags(out, argument.flags);
        break;
      default:
        break;
    }
    if (argument.tensor) encode_layout(out, argument.layout());
  }
}

}  // namespace

Layout decode_layout(ByteReader& in) {
  const DType dtype = decode_dtype(in);
  std::vector<std::int64_t> sizes(in.get_below(kMaxRank + 1, "rank"));
  std::vector<std::int64_t> strides(sizes.size());
  for (std::int64_t& size : sizes) size = static_cast<std::int64_t>(in.get_uint());
  for (std::int64_t& stride : strides) stride = static_cast<std::int64_t>(in.get_uint());
  try {
    return {dtype, std::move(sizes), std::move(strides)};
  } catch (const Error& error) {
    throw Error(ErrorKind::kProtocol, error.what());
  }
}

std::string Argument::describe() const { return describe_one(*this); }

Signature Signature::decode(std::string_view bytes) {
  if (bytes.size() > kMaxCallBytes) throw Error(ErrorKind::kProtocol, "a signature is too large");
  ByteReader in(bytes);
  Signature signature;
  signature.op = in.get_bytes();
  signature.device = DeviceId(in.get_below(std::numeric_limits<std::uint32_t>::max(), "device"));
  signature.default_float = decode_dtype(in);
  const std::uint64_t flags = in.get_below(std::uint64_t{1} << 32, "a signature's flags");
  signature.seeded = flags % 2 == 1;
  signature.settings = flags / 2;
  signature.arguments = decode_arguments(in, false);
  const std::uint64_t outputs = in.get_below(kMaxElements + 2, "output count");
  signature.declares_outputs = outputs > 0;
  while (signature.outputs.size() + 1 < outputs) {
    auto& output = signature.outputs.emplace_back();
    if (in.get_below(2, "output flag") != 0) output = decode_dense_layout(in);
  }
  if (!in.done()) signature.schema_digest = in.get_fixed<std::uint64_t>();
  if (!in.done()) throw Error(ErrorKind::kProtocol, "a signature has bytes left over");
  return signature;
}

std::string Signature::encode() const {
  ByteWriter out;
  out.put_bytes(op);
  out.put_enum(device);
  out.put_enum(default_float);
  out.put_uint((2 * settings) + (seeded ? 1 : 0));
  encode_arguments(out, arguments);
  put_tail(out, declares_outputs ? &outputs : nullptr, schema_digest);
  return std::string(out.view());
}

std::vector<const Argument*> Signature::operand_arguments() const {
  std::vector<const Argument*> found;
  for (const Argument& argument : arguments) {
    if (takes_operand(argument)) found.push_back(&argument);
    for (const Argument& element : argument.elements) {
      if (takes_operand(element)) found.push_back(&element);
    }
  }
  return found;
}

std::string Signature::describe() const {
  return concat(printable(op.substr(0, 200)), "(", describe_all(arguments), ")");
}

}  // namespace teletensor
