// Products that are worth the millisecond in which oneDNN generates code for their shape.

#include "shared/backends/cpu/matmul.h"
#include "shared/backends/cpu/onednn.h"
#include "shared/backends/cpu/routines.h"

namespace teletensor::cpu {
namespace {

using dnnl::memory;

bool is_plain(const Array& array) {
  const Matrix matrix = Matrix::in(array, 0);
  return matrix.by_rows() || matrix.transposed().by_rows();
}

// As it is once it has been staged in that dtype.
memory::desc describe(const Array& array, DType dtype) {
  const Matrix m = Matrix::in(array, 0);
  const auto type = dtype == DType::kF32    ? memory::data_type::f32
                    : dtype == DType::kBF16 ? memory::data_type::bf16
                                            : memory::data_type::f16;
  if (dtype != array.dtype || !is_plain(array))
    return {{m.rows, m.columns}, type, memory::format_tag::ab};
  return {{m.rows, m.columns},
          type,
          m.by_rows() ? Shape{m.leading(), 1} : Shape{1, m.transposed().leading()}};
}

Routine in_dtype(const Frame& shapes, DType dtype) {
  const dnnl::matmul::primitive_desc plan(engine(), describe(shapes.array(0), dtype),
                                          describe(shapes.array(1), dtype),
                                          describe(shapes.outputs[0], dtype), own_scratch(), true);
  // Its fallbacks are slower than our own loops.
  if (!plan || !std::string_view(plan.impl_info_str()).starts_with("brg")) return {};
  return [dtype, product = Primitive(plan),
          layouts = std::array{plan.src_desc(), plan.weights_desc(), plan.dst_desc()}](
             const Frame& frame) {
    const Staged a(frame.array(0), dtype, is_plain(frame.array(0)), Staged::kBatchedInput);
    const Staged b(frame.array(1), dtype, is_plain(frame.array(1)), Staged::kBatchedInput);
    const Staged y(frame.outputs[0], dtype, true, Staged::kResult);
    const auto batch = kernels::walk(ops::batch_of(y->sizes), a->strides, b->strides, y->strides);
    batch.points(0, batch.count, [&](kernels::Offsets<3> at) {
      product.run({{DNNL_ARG_SRC, {layouts[0], engine(), address(*a, at[0])}},
                   {DNNL_ARG_WEIGHTS, {layouts[1], engine(), address(*b, at[1])}},
                   {DNNL_ARG_DST, {layouts[2], engine(), address(*y, at[2])}}});
    });
    y.commit();
  };
}

}  // namespace

Routine large_matmul_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!is<ops::Matmul>(call) || !kSimdFloats.contains(call.dtype)) return {};
  const Matrix a = Matrix::in(shapes.array(0), 0);
  const Matrix b = Matrix::in(shapes.array(1), 0);
  const auto extent = [](const Matrix& m) {
    return double(m.rows) * double(std::max(m.row_stride, m.columns)) +
           (double(m.columns) * double(m.column_stride));
  };
  // It works out some offsets in 32 bits.
  const bool huge = std::max({extent(a), extent(b), double(a.rows) * double(b.columns)}) > 0x1p29;
  if (huge || a.rows <= kFewRows || double(a.rows) * double(a.columns) * double(b.columns) < 0x1p22)
    return {};
  try {
    Routine native = in_dtype(shapes, call.dtype);
    return native ? native : in_dtype(shapes, DType::kF32);
  } catch (const dnnl::error&) {
    return {};
  }
}

}  // namespace teletensor::cpu
