#include "shared/backends/libtorch/triangles.h"

#include <ATen/core/boxing/impl/make_boxed_from_unboxed_functor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tril.h>
#include <ATen/ops/triu.h>

namespace teletensor::libtorch {
namespace {

template <bool kUpper>
at::Tensor& triangle(const at::Tensor& self, std::int64_t diagonal, at::Tensor& out) {
  const auto run = [diagonal](const at::Tensor& from, at::Tensor& to) -> at::Tensor& {
    return kUpper ? at::triu_out(to, from, diagonal) : at::tril_out(to, from, diagonal);
  };
  if (self.dim() <= 3 || self.is_same(out)) return run(self, out);
  if (out.sizes() != self.sizes()) return run(self, out);  // It is new, and the kernel lays it out.
  at::Tensor dense = at::empty(out.sizes(), out.options());
  return out.copy_(run(self, dense));
}

}  // namespace

const c10::KernelFunction* find_triangle_kernel(std::string_view name) {
  static const auto kLower =
      c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(triangle<false>));
  static const auto kUpper = c10::KernelFunction::makeFromUnboxedFunction(TORCH_FN(triangle<true>));
  if (name == "aten::tril.out") return &kLower;
  return name == "aten::triu.out" ? &kUpper : nullptr;
}

}  // namespace teletensor::libtorch
