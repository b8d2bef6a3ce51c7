#include "shared/tensor/quantization.h"

#include <numeric>

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

void check_scheme(std::string_view op, const QuantScheme& scheme) {
  require(int(scheme.format) < kQuantFormatCount, op, "there is no format ", int(scheme.format));
  require(scheme.block_size >= 0, op, "the block size ", scheme.block_size, " is negative");
}

// As the kernels take it.
std::int64_t block_of(const QuantScheme& scheme) {
  return scheme.block_size == 0 ? INT64_MAX : scheme.block_size;
}

std::int64_t count_blocks(const QuantScheme& scheme, std::int64_t count) {
  return count == 0 ? 0 : ((count - 1) / block_of(scheme)) + 1;
}

const Codes& codes_of(std::string_view op, const Tensor& x) {
  if (x.is_quantized()) return *state_of(x).codes;
  throw Error(ErrorKind::kType, op, ": ", describe(x), " is not quantized");
}

Tensor decode(const Tensor& x, const Tensor& scales, std::int64_t block, DType dtype) {
  const TensorState& view = state_of(x);
  const QuantizedParts& parts = view.codes->parts;
  return run("dequantize", {parts.packed, scales, int(parts.scheme.format), block, view.shape,
                            view.strides, view.offset, dtype})
      .with_context(x.context());
}

Tensor scales_for(const Tensor& flat, const QuantScheme& scheme) {
  const std::int64_t blocks = count_blocks(scheme, flat.numel());
  if (blocks == 0) return zeros({0}, flat.device());
  const std::int64_t block = std::min(block_of(scheme), flat.numel());
  Tensor magnitudes = abs(flat);
  if (blocks * block > flat.numel())
    magnitudes = pad(magnitudes, {{0, (blocks * block) - flat.numel()}});
  return max(magnitudes.reshape({blocks, block}), 1).astype(DType::kF32) /
         Codebook::of(scheme.format).reach();
}

// The longest run of the view's elements, in row-major order, that never straddles two blocks.
std::int64_t shared_run(const TensorState& view, std::int64_t block) {
  std::int64_t run = 1;
  std::int64_t alignment = std::gcd(block, view.offset);
  bool consecutive = true;
  for (auto axis = view.shape.size(); axis-- > 0;) {
    if (view.shape[axis] == 1) continue;
    consecutive &= view.strides[axis] == run;
    if (consecutive) {
      run *= view.shape[axis];
    } else {
      alignment = std::gcd(alignment, view.strides[axis]);
    }
  }
  return std::gcd(run, alignment);
}

// Which of the source's codes each element of the view is.
Tensor positions_of(const Tensor& x) {
  const TensorState& view = state_of(x);
  Tensor positions = full({}, view.offset, x.device(), DType::kI64);
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    positions =
        positions.unsqueeze(-1) + (arange(view.shape[axis], x.device()) * view.strides[axis]);
  }
  return positions;
}

bool covers_storage(const Tensor& x) {
  return x.is_contiguous() && state_of(x).offset == 0 && x.numel() == state_of(x).codes->count;
}

Tensors straight_through(const Saved& s) { return {s.grad}; }

}  // namespace

Tensor detail::with_parts(const Tensor& model, const Tensor& packed, const Tensor& scales) {
  TensorState state = untracked(model);
  state.storage = state_of(packed).storage;
  state.codes = std::make_shared<Codes>(
      Codes{{packed.with_context({}), scales.with_context({}), state.codes->parts.scheme},
            state.codes->count});
  return Internals::make(std::move(state));
}

Tensor detail::repacked(const Tensor& quantized, const Shape& reversed) {
  const QuantizedParts& parts = state_of(quantized).codes->parts;
  if (covers_storage(quantized) && reversed.empty())
    return with_parts(quantized, parts.packed.clone(), parts.scales.clone());
  const auto in_order = [&](const Tensor& values) {
    return (reversed.empty() ? values : flip(values, reversed)).flatten();
  };
  // With a scale of 1, decoding and encoding again is exact.
  const Tensor one = ones({1}, quantized.device());
  const Tensor numbers = in_order(decode(quantized, one, INT64_MAX, DType::kF32));
  QuantizedParts anew{
      run("quantize", {numbers, one, int(parts.scheme.format), INT64_MAX}), {}, parts.scheme};
  if (quantized.numel() == 0 || parts.scheme.block_size == 0) {
    anew.scales = parts.scales[Slice(0, count_blocks(parts.scheme, quantized.numel()))].clone();
  } else {
    anew.scheme.block_size =
        reversed.empty() ? shared_run(state_of(quantized), parts.scheme.block_size) : 1;
    const Tensor firsts = in_order(positions_of(quantized))[Slice({}, {}, anew.scheme.block_size)];
    anew.scales = select(parts.scales, 0, floor_divide(firsts, parts.scheme.block_size));
  }
  return from_quantized_parts(anew, quantized.shape(), quantized.dtype())
      .with_context(quantized.context());
}

Tensor quantize(const Tensor& x, const QuantScheme& scheme) {
  require_floats("quantize", x);
  check_scheme("quantize", scheme);
  if (x.is_quantized()) return quantize(dequantize(x), scheme);
  return record(
      "quantize", Cost::kCostly, ops::kNothing, {x},
      [scheme](const Tensors& in) {
        const Tensor flat = in[0].detach().flatten();
        const Tensor scales = scales_for(flat, scheme);
        const Tensor packed = run("quantize", {flat, scales, int(scheme.format), block_of(scheme)});
        return from_quantized_parts({packed, scales, scheme}, in[0].shape(), flat.dtype());
      },
      straight_through);
}

Tensor dequantize(const Tensor& x) {
  codes_of("dequantize", x);
  return record(
      "dequantize", Cost::kCheap, ops::kNothing, {x},
      [](const Tensors& in) {
        const QuantizedParts& parts = state_of(in[0]).codes->parts;
        return decode(in[0], parts.scales, block_of(parts.scheme), in[0].dtype());
      },
      straight_through);
}

QuantizedParts quantized_parts(const Tensor& x) {
  const Codes& codes = codes_of("quantized_parts", x);
  return covers_storage(x) ? codes.parts : state_of(repacked(x)).codes->parts;
}

Tensor from_quantized_parts(const QuantizedParts& parts, const Shape& shape, DType dtype) {
  constexpr std::string_view kOp = "from_quantized_parts";
  check_scheme(kOp, parts.scheme);
  const std::int64_t count = naming(kOp, [&] { return count_elements(shape); });
  const auto check = [&](const Tensor& part, DType expected, std::int64_t length) {
    require(part.dtype() == expected && part.shape() == Shape{length} && !part.is_quantized(), kOp,
            "the shape ", Listed{shape}, " in this scheme needs ", expected, "[", length, "], not ",
            Described{part});
  };
  check(parts.packed, DType::kU8, Codebook::of(parts.scheme.format).packed_bytes(count));
  check(parts.scales, DType::kF32, count_blocks(parts.scheme, count));
  require(kFloats.contains(dtype), kOp, "it can't dequantize to ", dtype);
  require(parts.packed.device() == parts.scales.device(), kOp,
          "the parts are on different devices; move one with to_device");
  const QuantizedParts plain{parts.packed.with_context({}), parts.scales.with_context({}),
                             parts.scheme};
  return Internals::make({.storage = state_of(parts.packed).storage,
                          .dtype = dtype,
                          .shape = shape,
                          .strides = contiguous_strides(shape),
                          .codes = std::make_shared<Codes>(Codes{plain, count}),
                          .context = parts.packed.context()});
}

}  // namespace teletensor
