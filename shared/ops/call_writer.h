// A CallWriter encodes an op call in one pass over its arguments, into its signature and its
// operands. The signature's bytes, less its outputs, also serve a client as the key of its shape
// cache.
#pragma once

#include <complex>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "shared/ops/bytes.h"
#include "shared/ops/signature.h"

namespace teletensor {

inline void put_layout(ByteWriter& out, LayoutView layout) {
  if (layout.sizes.size() > kMaxRank) {
    throw Error(ErrorKind::kValue, "a remote tensor can have at most ", kMaxRank, " axes, not ",
                layout.sizes.size());
  }
  out.put_enum(layout.dtype);
  out.put_uint(layout.sizes.size());
  for (const std::int64_t size : layout.sizes) out.put_uint(size);
  for (const std::int64_t stride : layout.strides) out.put_uint(stride);
}

inline void put_flags(ByteWriter& out, TensorFlags flags) {
  out.put_uint(unsigned(flags.access) + (flags.conjugated ? 4 : 0) + (flags.negated ? 8 : 0));
}

// What follows a signature's arguments. `outputs` is null if they are not declared.
inline void put_tail(ByteWriter& out, const Outputs* outputs,
                     std::optional<std::uint64_t> schema_digest) {
  out.put_uint(outputs != nullptr ? outputs->size() + 1 : 0);
  for (const auto& output :
       outputs != nullptr ? std::span(*outputs) : std::span<const Outputs::value_type>()) {
    out.put_uint(output ? 1 : 0);
    if (output) put_layout(out, output->view());
  }
  if (schema_digest) out.put_fixed(*schema_digest);
}

// A call's operands, and where among them the storage ids are.
struct Operands {
  void put_view(StorageId storage, std::uint64_t offset) {
    view_starts.put_uint(bytes.size());
    bytes.put_uint((2 * std::uint64_t(storage)) + (offset != 0 ? 1 : 0));
    if (offset != 0) bytes.put_uint(offset);
  }

  // Copies the operands as they are, but that `change` gives the number for each storage's id.
  // `starts`, if there is one, gets the places of the ids in the copy.
  template <class Change>
  void copy_to(ByteWriter& out, const Change& change, ByteWriter* starts = nullptr) const {
    ByteReader rest(bytes.view());
    for (ByteReader own(view_starts.view()); !own.done();) {
      out.put_raw(rest.get_raw(own.get_uint() - (bytes.size() - rest.remaining())));
      const std::uint64_t tagged = rest.get_uint();
      if (starts != nullptr) starts->put_uint(out.size());
      out.put_uint((2 * std::uint64_t(change(StorageId(tagged / 2)))) + (tagged % 2));
    }
    out.put_raw(rest.get_raw(rest.remaining()));
  }

  ByteWriter bytes;
  ByteWriter view_starts;
};

class CallWriter {
 public:
  // One method call for each of the `count` arguments must follow, then `seed` if it is `seeded`.
  CallWriter(std::string_view op, DeviceId device, DType default_float, bool seeded,
             std::size_t count, std::uint32_t settings = 0) {
    head_.put_bytes(op);
    head_.put_enum(device);
    head_.put_enum(default_float);
    head_.put_uint((2 * settings) + (seeded ? 1 : 0));
    head_.put_uint(count);
  }

  // Constants, which become part of the signature.
  void none() { begin(ArgumentKind::kNone); }
  void device() { begin(ArgumentKind::kDevice); }
  void boolean(bool value) { begin(ArgumentKind::kBoolean).put_uint(value ? 1 : 0); }
  void integer(std::int64_t value) { begin(ArgumentKind::kInteger).put_int(value); }
  void text(std::string_view value) { begin(ArgumentKind::kText).put_bytes(value); }
  void dtype(DType value) { begin(ArgumentKind::kDType).put_enum(value); }
  void fresh(DType value) { begin(ArgumentKind::kFresh).put_enum(value); }
  void integers(std::span<const std::int64_t> values) {
    begin(ArgumentKind::kIntegers).put_uint(values.size());
    for (const std::int64_t value : values) head_.put_int(value);
  }

  // The next `count` arguments are the list's elements.
  void list(std::size_t count) { begin(ArgumentKind::kList).put_uint(count); }

  void tensor(LayoutView layout, TensorFlags flags, StorageId storage, std::uint64_t offset) {
    put_flags(begin(ArgumentKind::kTensor), flags);
    put_layout(head_, layout);
    operands_.put_view(storage, offset);
  }

  void host_tensor(LayoutView layout, bool wrapped, std::string_view bytes) {
    begin(ArgumentKind::kHostTensor).put_uint(wrapped ? 1 : 0);
    put_layout(head_, layout);
    operands_.bytes.put_raw(bytes);
  }

  // Numbers, which may differ between calls of one signature.
  void bool_scalar(bool value) {
    begin(ArgumentKind::kBoolScalar);
    operands_.bytes.put_uint(value ? 1 : 0);
  }
  void int_scalar(std::int64_t value) {
    begin(ArgumentKind::kIntScalar);
    operands_.bytes.put_int(value);
  }
  void real(double value) {
    begin(ArgumentKind::kReal);
    operands_.bytes.put_fixed(value);
  }
  void complex(std::complex<double> value) {
    begin(ArgumentKind::kComplex);
    operands_.bytes.put_fixed(value.real());
    operands_.bytes.put_fixed(value.imag());
  }

  void seed(std::uint64_t value) { operands_.bytes.put_fixed(value); }

  std::string_view head() const { return head_.view(); }
  const Operands& operands() const { return operands_; }

  // For an op of PyTorch's; see shared/backends/libtorch/schema_digest.h.
  void set_schema_digest(std::uint64_t digest) { schema_digest_ = digest; }

  // The whole signature of a call whose results will be asked for.
  std::string signature() const { return with_outputs(nullptr); }

  // The whole signature of a call with known outputs.
  std::string signature(const Outputs& outputs) const { return with_outputs(&outputs); }

 private:
  ByteWriter& begin(ArgumentKind kind) {
    head_.put_enum(kind);
    return head_;
  }

  std::string with_outputs(const Outputs* outputs) const {
    ByteWriter out;
    out.put_raw(head());
    put_tail(out, outputs, schema_digest_);
    return std::string(out.view());
  }

  std::optional<std::uint64_t> schema_digest_;
  ByteWriter head_;
  Operands operands_;
};

}  // namespace teletensor
