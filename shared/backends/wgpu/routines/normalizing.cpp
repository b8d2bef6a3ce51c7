// These routines are softmax, the norms and attention. Each is one dispatch.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

// It binds `x` and `y`, and `bind_rest` is then to add whatever else the kernel has.
void along_axis(Plan& plan, const char* kernel, std::size_t axis,
                const std::function<void(Dispatch&)>& bind_rest) {
  const Array x = plan.input(0);
  const Array y = plan.output();
  const Index length = x.sizes[axis];
  const Walk kept = walk_of(with_axis(x.sizes, axis, 1), {x.strides, y.strides});
  const bool is_along_rows = x.strides[axis] == 1 || kept.count < 32;
  const int width = is_along_rows && x.count() >= 4096 && length % 4 == 0 ? 4 : 1;
  const auto packing = [&](int tensor, Index step) {
    return Packing{step, packing_in(kept, tensor).is_aligned && kept.step()[tensor] % 4 == 0};
  };
  Dispatch& dispatch = plan.add(kernel, plan.dtype(), width)
                           .read("x", x, packing(0, x.strides[axis]))
                           .write("y", y, packing(1, y.strides[axis]))
                           .walk("kept", kept, false)
                           .integer("length", length)
                           .integer("x_step", x.strides[axis])
                           .integer("y_step", y.strides[axis])
                           .choose("JOIN", "staged_item");
  bind_rest(dispatch);
  in_teams(plan.traits(), dispatch, kept.count,
           is_along_rows ? team_for(plan.traits(), length / width) : 1);
}

void softmax(Plan& plan, bool logarithm) {
  along_axis(plan, "softmax_fibers", plan.arguments().integer(1),
             [&](Dispatch& dispatch) { dispatch.choose("LOGARITHM", logarithm); });
}

void normalize(Plan& plan, bool centres) {
  const Array weight = plan.input(2);
  const Array bias = plan.input(3);
  along_axis(plan, "normalize_fibers", plan.input(0).rank() - 1, [&](Dispatch& dispatch) {
    dispatch.read("weight", weight, {weight.step(), true})
        .read("bias", bias, {bias.step(), true})
        .integer("weight_step", weight.step())
        .integer("bias_step", bias.step())
        .number("epsilon", 1)
        .choose("CENTRES", centres)
        .choose("HAS_WEIGHT", weight.place.has_value());
  });
}

}  // namespace

void plan_op(ops::Softmax /*op*/, Plan& plan) { softmax(plan, false); }
void plan_op(ops::LogSoftmax /*op*/, Plan& plan) { softmax(plan, true); }
void plan_op(ops::LayerNorm /*op*/, Plan& plan) { normalize(plan, true); }
void plan_op(ops::RmsNorm /*op*/, Plan& plan) { normalize(plan, false); }

void plan_op(ops::Attention /*op*/, Plan& plan) {
  const Array y = plan.output();
  const std::array<const char*, 4> names = {"queries", "keys", "values", "mask"};
  Dispatch& dispatch = plan.add("attend", plan.dtype());
  std::vector<Shape> strides;
  for (std::size_t i = 0; i < names.size(); ++i) {
    Array array = plan.input(i);
    array.strides.resize(y.rank());  // An absent mask has none.
    dispatch.read(names.at(i), array)
        .integer(concat(names.at(i), "_row"), array.strides[y.rank() - 2])
        .integer(concat(names.at(i), "_step"), array.strides.back());
    strides.push_back(array.strides);
  }
  const Walk batches = walk_of(ops::batch_of(y.sizes), strides);
  const bool is_flags = plan.input(3).dtype == DType::kBool;
  const int threads = y.size_back(1) > 64 ? 128 : 64;
  const Index across = divide_up(y.size_back(1), threads);
  const Index down = divide_up(y.size_back(2), 4);
  const Index steps =
      4 * plan.input(1).size_back(2) * (1 + divide_up(plan.input(1).size_back(1), threads));
  dispatch.write("y", y)
      .walk("origins", batches, false)
      .integer("rows", y.size_back(2))
      .integer("width", y.size_back(1))
      .integer("length", plan.input(1).size_back(2))
      .integer("depth", plan.input(1).size_back(1))
      .integer("causal", plan.arguments().flag(4) ? 1 : 0)
      .integer("across", across)
      .integer("down", down)
      .number("scale", 5)
      .choose("MASK_FORBIDS", is_flags ? "given.x == 0u" : "false")
      .choose("MASK_BIAS", is_flags ? "0.0" : "given")
      .in_workgroups(batches.count * down * across, threads, steps);
}

}  // namespace teletensor::wgpu
