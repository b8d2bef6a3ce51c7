// This routine is the Fourier transform, with a pass for each prime factor of the length.

#include "shared/kernels/fft.h"

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {

void plan_op(ops::Fft /*op*/, Plan& plan) {
  const DType dtype = plan.dtype();
  Array from = plan.output();
  const Index length = from.size_back(2);
  const Shape factors = kernels::prime_factors(length);

  const Array roots = plan.scratch(dtype, {length, 2});
  generate(plan, roots, dtype, "root_element")
      .integer("length", length)
      .real("angle_step", (plan.arguments().flag(1) ? 2 : -2) * std::numbers::pi / double(length))
      .for_each(roots.count());

  // The passes go back and forth, and the last one must land in the result.
  Array to = plan.scratch(dtype, from.sizes);
  if (factors.size() % 2 == 1) std::swap(from, to);
  convert(plan, from, plan.input(0));
  Index done = 1;
  for (const Index radix : factors) {
    plan.add("join_transforms", dtype)
        .read("x", from)
        .read("roots", roots)
        .write("y", to)
        .integer("length", length)
        .integer("done", done)
        .integer("radix", radix)
        .for_each(to.count() / 2, 4 * radix);
    std::swap(from, to);
    done *= radix;
  }
}

}  // namespace teletensor::wgpu
