// Transforms of real signals, on the core op's complex one.

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

// The transform is linear, and its adjoint is the transform in the other direction.
Tensor transform(const Tensor& pairs, bool inverse) {
  return record(
      "fft", Cost::kCostly, ops::kNothing, {pairs},
      [inverse](const Tensors& in) { return run("fft", {in[0], inverse}); },
      [inverse](const Saved& s) { return Tensors{transform(s.grad, !inverse)}; });
}

// With the axis last, cut or padded to that length.
Tensor as_fibers(std::string_view op, const Tensor& x, std::int64_t axis, std::int64_t length) {
  require_floats(op, x);
  const Tensor fibers = widened(x).transpose(axis, -1);
  return fibers.size(-1) == length ? fibers : pad(fibers, {{0, length - fibers.size(-1)}});
}

}  // namespace

Spectrum rfft(const Tensor& x, std::int64_t axis, std::optional<std::int64_t> n) {
  axis = axis_of("rfft", x, axis);
  const std::int64_t length = n.value_or(x.size(axis));
  require(length > 0, "rfft", "the length ", length, " is not positive");
  const Tensor real = as_fibers("rfft", x, axis, length);
  const Tensor pairs = transform(stack({real, zeros_like(real)}, -1), false);
  const auto part = [&](int which) {
    return pairs[{kEllipsis, Slice(0, (length / 2) + 1), which}]
        .transpose(axis, -1)
        .contiguous()
        .astype(x.dtype());
  };
  return {part(0), part(1)};
}

Tensor irfft(const Spectrum& spectrum, std::int64_t axis, std::optional<std::int64_t> n) {
  const Tensor& x = spectrum.real;
  require(x.shape() == spectrum.imaginary.shape() && x.dtype() == spectrum.imaginary.dtype(),
          "irfft", "the parts ", Described{x}, " and ", Described{spectrum.imaginary}, " differ");
  axis = axis_of("irfft", x, axis);
  const std::int64_t length = n.value_or(checked_multiply(2, x.size(axis) - 1));
  require(length > 0, "irfft", "the length ", length, " is not positive");
  // The missing frequencies mirror the given ones, conjugated.
  const auto entire = [&](const Tensor& part, int mirror_sign) {
    const Tensor given = as_fibers("irfft", part, axis, (length / 2) + 1);
    return concatenate({given, given.slice(-1, {(length - 1) / 2, 0, -1}) * mirror_sign}, -1);
  };
  const Tensor pairs = transform(stack({entire(x, 1), entire(spectrum.imaginary, -1)}, -1), true);
  return (pairs[{kEllipsis, 0}].transpose(axis, -1) / length).astype(x.dtype());
}

}  // namespace teletensor
