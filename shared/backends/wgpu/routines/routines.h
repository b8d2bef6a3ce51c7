// A routine adds one core op's dispatches to a plan. Every op of the table has a `plan_op`, or the
// backend doesn't compile. At least one of the tensors that the op writes has elements.
#pragma once

#include "shared/backends/wgpu/plan.h"
#include "shared/backends/wgpu/shader/symbol.h"
#include "shared/kernels/elementwise.h"
#include "shared/kernels/random.h"
#include "shared/kernels/reductions.h"
#include "shared/kernels/resampling.h"

namespace teletensor::wgpu {

// elementwise.cpp

// The expression is in `u` and `v`, and may divide only by a `v` that is not 0 if `divides` is set.
void plan_map(Plan& plan, const Symbol& result, bool divides);
void plan_map(Plan& plan, const Truth& result, bool divides);

template <ops::Unary Op>
void plan_op(Op op, Plan& plan) {
  plan_map(plan, op(Symbol::spelled("u")), false);
}

template <ops::Binary Op>
void plan_op(Op op, Plan& plan) {
  plan_map(plan, op(Symbol::spelled("u"), Symbol::spelled("v")), kernels::kDividesIntegers<Op>);
}

// `from` is broadcast. Within one dtype it is bit for bit.
void convert(Plan& plan, const Array& to, const Array& from);
void fill(Plan& plan, const Array& to, Dispatch::Bits bits);
// Each element of the contiguous `to` is what that function of wgsl/ gives for its number.
Dispatch& generate(Plan& plan, const Array& to, DType dtype, const char* element);

void plan_op(ops::Where op, Plan& plan);
void plan_op(ops::Full op, Plan& plan);
void plan_op(ops::Arange op, Plan& plan);
void plan_op(ops::Rand op, Plan& plan);
void plan_op(ops::Randn op, Plan& plan);
void plan_op(ops::Randint op, Plan& plan);
void plan_op(ops::Cast op, Plan& plan);
void plan_op(ops::Assign op, Plan& plan);
void plan_op(ops::Flip op, Plan& plan);
void plan_op(ops::Concatenate op, Plan& plan);

// fibers.cpp

// How two elements make one: with `combine` of `u` and `v`, or by whether `u` `replaces` `v`.
struct Fold {
  std::string expression;
  bool searches = false;
  bool averages = false;
  int of_none = 0;
};

template <class Op>
Fold fold_of() {
  const Symbol u = Symbol::spelled("u");
  const Symbol v = Symbol::spelled("v");
  if constexpr (kernels::Searching<Op>) {
    return {Op::replaces(u, v).text, true};
  } else {
    return {Op::combine(u, v).text(), false, std::is_same_v<Op, ops::Mean>,
            kernels::identity_of<Op>()};
  }
}

void plan_fold(Plan& plan, const Fold& fold);
void plan_scan(Plan& plan, const Fold& fold);
// Sums `parts` along its first axis, into the contiguous `to`.
void add_parts(Plan& plan, const Array& to, const Array& parts);

// Sets the names that `join_team` needs, and ends the description of a kernel with `p.tasks`.
void in_teams(const Traits& traits, Dispatch& dispatch, Index tasks, int team, Index steps = 1);
// The threads for a fiber of that many packs, which lie side by side.
int team_for(const Traits& traits, Index length);

template <class Op>
  requires kernels::Folding<Op> || kernels::Searching<Op>
void plan_op(Op /*op*/, Plan& plan) {
  const bool keeps_axis =
      Op::info.shape == ops::same_along_axis || Op::info.shape == ops::indices_along_axis;
  (keeps_axis ? plan_scan : plan_fold)(plan, fold_of<Op>());
}

// normalizing.cpp

void plan_op(ops::Softmax op, Plan& plan);
void plan_op(ops::LogSoftmax op, Plan& plan);
void plan_op(ops::LayerNorm op, Plan& plan);
void plan_op(ops::RmsNorm op, Plan& plan);
void plan_op(ops::Attention op, Plan& plan);

// indexing.cpp

void plan_op(ops::Argsort op, Plan& plan);
void plan_op(ops::Gather op, Plan& plan);
void plan_op(ops::Scatter op, Plan& plan);

// products.cpp

struct Product {
  Index rows = 0;
  Index columns = 0;
  Index depth = 0;
  // The batches, with their offsets in the left matrix, the right one, the result and the bias.
  Walk origins = walk_of({}, {});

  Array left;
  Index left_row = 0;
  Walk left_depths = walk_of({}, {});

  // It chooses RIGHT, and binds what that reads. Its walks are unrolled if the flag is set.
  std::function<void(Dispatch&, bool)> bind_right;
  bool is_right_along_depth = false;

  // A row of the result has `run` columns side by side, and then goes on at `run_step`.
  Index run = 0;
  Index run_step = 0;
  Array bias;
};

// The result is the op's.
void multiply(Plan& plan, const Product& product);
// The product of `left`, which is a batch of matrices, and a right one that is still to be set.
Product product_of(const Array& left, const Array& result);

void plan_op(ops::Matmul op, Plan& plan);

// convolution.cpp

void plan_op(ops::Conv op, Plan& plan);
void plan_op(ops::ConvTranspose op, Plan& plan);
void plan_op(ops::ConvWeightGradient op, Plan& plan);

// packed.cpp

void plan_op(ops::Quantize op, Plan& plan);
void plan_op(ops::Dequantize op, Plan& plan);
void plan_op(ops::Nf4Unpack op, Plan& plan);
void plan_op(ops::Nf4Linear op, Plan& plan);
void plan_op(ops::AwqUnpack op, Plan& plan);
void plan_op(ops::AwqLinear op, Plan& plan);

// windows.cpp

// The last three of an image's values, with `absent` for the spatial axes that it lacks.
std::array<Index, 3> spatial(Sizes values, Index absent);
// One field of each axis, which is refused if a shader's arithmetic on it could overflow.
std::array<Index, 3> each_axis(const ops::Windows& windows, Index ops::Window::* field);

void plan_pooling(Plan& plan, const ops::Windows& windows);
void plan_spreading(Plan& plan, const ops::Windows& windows);

template <kernels::Resampling Op>
void plan_op(Op /*op*/, Plan& plan) {
  plan_pooling(plan, Op::geometry(plan.arguments(), plan.arguments().sizes(0)));
}

template <class Op>
void plan_op(ops::GradientOf<Op> /*op*/, Plan& plan) {
  plan_spreading(plan, Op::geometry(plan.arguments(), plan.output().sizes));
}

// fft.cpp

void plan_op(ops::Fft op, Plan& plan);

}  // namespace teletensor::wgpu
