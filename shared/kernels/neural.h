// These kernels do matrix products, softmax, the norms and attention.
#pragma once

#include "shared/kernels/reductions.h"
#include "shared/ops/core/neural.h"

namespace teletensor::kernels {

template <class W, class Launch>
void compute(ops::Matmul /*op*/, const Frame& frame, Launch& launch) {
  const Array& left = frame.array(0);
  const Array& right = frame.array(1);
  const Array& result = frame.outputs[0];
  const Index depth = left.size_back(1);
  const Index a_step = left.stride_back(1);
  const Index b_step = right.stride_back(2);
  const Elements<W> a(left);
  const Elements<W> b(right);
  const Elements<W> y(result);
  launch(walk(result.sizes, result.strides, with_axis(left.strides, left.rank() - 1, 0),
              with_axis(right.strides, right.rank() - 2, 0)),
         depth, [=] TT_HOST_DEVICE(Offsets<3> at) {
           W total = 0;
           for (Index k = 0; k < depth; ++k) {
             total = ops::plus(total, ops::times(a[at[1] + (k * a_step)], b[at[2] + (k * b_step)]));
           }
           y.set(at[0], total);
         });
}

template <class W, class Launch>
void softmax(const Frame& frame, bool logarithm, Launch& launch) {
  const Fibers fibers(frame, frame.integer(1));
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  launch(Fibers::starts(frame, frame.integer(1)), fibers.length, [=] TT_HOST_DEVICE(Offsets<2> at) {
    const auto input = [&](Index i) { return x[at[1] + (i * fibers.stride)]; };
    W top = input(0);
    for (Index i = 1; i < fibers.length; ++i) top = ops::larger(top, input(i));
    double total = 0;
    for (Index i = 0; i < fibers.length; ++i) total += std::exp(input(i) - top);
    const W divisor = W(logarithm ? std::log(total) : total);
    for (Index i = 0; i < fibers.length; ++i) {
      const W shifted = input(i) - top;
      y.set(at[0] + (i * fibers.result_stride),
            logarithm ? shifted - divisor : std::exp(shifted) / divisor);
    }
  });
}

template <class W, class Launch>
void compute(ops::Softmax /*op*/, const Frame& frame, Launch& launch) {
  softmax<W>(frame, false, launch);
}

template <class W, class Launch>
void compute(ops::LogSoftmax /*op*/, const Frame& frame, Launch& launch) {
  softmax<W>(frame, true, launch);
}

template <class W, class Launch>
void normalize(const Frame& frame, bool centre, Launch& launch) {
  const std::size_t axis = frame.array(0).rank() - 1;
  const Fibers fibers(frame, axis);
  const auto epsilon = frame.number<double>(1);
  const Array shift = centre ? frame.array(3) : Array();
  const Source<W> weight{Elements<W>(frame.array(2)), 1};
  const Source<W> bias{Elements<W>(shift), 0};
  const Index weight_step = weight.tensor ? frame.array(2).strides[0] : 0;
  const Index bias_step = bias.tensor ? shift.strides[0] : 0;
  const Elements<W> x(frame.array(0));
  const Elements<W> y(frame.outputs[0]);
  launch(Fibers::starts(frame, axis), fibers.length, [=] TT_HOST_DEVICE(Offsets<2> at) {
    const auto input = [&](Index i) { return double(x[at[1] + (i * fibers.stride)]); };
    double mean = 0;
    for (Index i = 0; centre && i < fibers.length; ++i) mean += input(i);
    mean /= double(fibers.length);
    double squares = 0;
    for (Index i = 0; i < fibers.length; ++i) squares += (input(i) - mean) * (input(i) - mean);
    const double scale = 1 / std::sqrt((squares / double(fibers.length)) + epsilon);
    for (Index i = 0; i < fibers.length; ++i) {
      y.set(at[0] + i,
            (W((input(i) - mean) * scale) * weight[i * weight_step]) + bias[i * bias_step]);
    }
  });
}

template <class W, class Launch>
void compute(ops::LayerNorm /*op*/, const Frame& frame, Launch& launch) {
  normalize<W>(frame, true, launch);
}

template <class W, class Launch>
void compute(ops::RmsNorm /*op*/, const Frame& frame, Launch& launch) {
  normalize<W>(frame, false, launch);
}

// Attention for one query, by the running softmax: no score is stored. Its offsets are those of the
// result, the query, the keys, the values and the mask, then the query's position.
template <class W>
struct AttendOne {
  static constexpr Index kColumns = 64;  // Of the result at a time; the scores are redone for each.

  TT_HOST_DEVICE W score(const Offsets<6>& at, Index key) const {
    W added = 0;
    if (allowed && allowed[at[4] + (key * mask_step)] == 0) return -INFINITY;
    if (bias) added = bias[at[4] + (key * mask_step)];
    W dot = 0;
    for (Index d = 0; d < depth; ++d) {
      dot += queries[at[1] + (d * query_step)] *
             keys[at[2] + (key * key_steps[0]) + (d * key_steps[1])];
    }
    return (dot * scale) + added;
  }

  TT_HOST_DEVICE void operator()(Offsets<6> at) const {
    const Index visible = causal && at[5] < length ? at[5] + 1 : length;
    for (Index first = 0; first < width; first += kColumns) {
      const Index columns = width - first < kColumns ? width - first : kColumns;
      W sums[kColumns] = {};
      W top = -INFINITY;
      W total = 0;
      for (Index key = 0; key < visible; ++key) {
        const W next = score(at, key);
        if (next == -INFINITY) continue;
        const W kept = next > top ? std::exp(top - next) : 1;
        top = ops::larger(top, next);
        const W share = std::exp(next - top);
        total = (total * kept) + share;
        for (Index c = 0; c < columns; ++c) {
          const W value = values[at[3] + (key * value_steps[0]) + ((first + c) * value_steps[1])];
          sums[c] = (sums[c] * kept) + (share * value);
        }
      }
      for (Index c = 0; c < columns; ++c)
        y.set(at[0] + first + c, total == 0 ? 0 : sums[c] / total);
    }
  }

  Elements<W> y, queries, keys, values, bias;
  Elements<Index> allowed;
  Index length = 0, depth = 0, width = 0, query_step = 0, mask_step = 0;
  Offsets<2> key_steps, value_steps;
  bool causal = false;
  W scale = 1;
};

// Gives the offsets that AttendOne describes.
inline Walk<6> each_query(const Frame& frame) {
  const Array& result = frame.outputs[0];
  const std::size_t rows = result.rank() - 2;
  return walk(with_axis(result.sizes, rows + 1, 1), result.strides, frame.array(0).strides,
              with_axis(frame.array(1).strides, rows, 0),
              with_axis(frame.array(2).strides, rows, 0),
              frame.is_tensor(3) ? frame.array(3).strides : Sizes(result.strides),
              position_along(rows, result.rank()));
}

template <class W, class Launch>
void compute(ops::Attention /*op*/, const Frame& frame, Launch& launch) {
  const Array& keys = frame.array(1);
  const Array& values = frame.array(2);
  const Array& mask = frame.array(3);
  const bool is_bias = mask.dtype != DType::kBool;
  const AttendOne<W> body{
      .y = Elements<W>(frame.outputs[0]),
      .queries = Elements<W>(frame.array(0)),
      .keys = Elements<W>(keys),
      .values = Elements<W>(values),
      .bias = Elements<W>(is_bias ? mask : Array()),
      .allowed = Elements<Index>(is_bias ? Array() : mask),
      .length = keys.size_back(2),
      .depth = keys.size_back(1),
      .width = values.size_back(1),
      .query_step = frame.array(0).stride_back(1),
      .mask_step = frame.is_tensor(3) ? mask.stride_back(1) : 0,
      .key_steps = {{keys.stride_back(2), keys.stride_back(1)}},
      .value_steps = {{values.stride_back(2), values.stride_back(1)}},
      .causal = frame.flag(4),
      .scale = frame.number<W>(5),
  };
  launch(each_query(frame), body.length * body.depth, body);
}

}  // namespace teletensor::kernels
