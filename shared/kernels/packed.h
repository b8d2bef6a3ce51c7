// These kernels unpack NF4 and AWQ weights, or multiply by them where they lie.
#pragma once

#include "shared/kernels/frame.h"
#include "shared/ops/core/packed.h"

namespace teletensor::kernels {

// Each of the two readers takes its op's arguments from `first` on. Its `dot` is the product of one
// output's weights with `x(k)`, for the inputs k from `begin` to `end` of `inputs`.

struct Nf4Reader {
  Nf4Reader(const Frame& frame, std::size_t first)
      : codes(static_cast<const std::uint8_t*>(frame.array(first).data)),
        absmax(static_cast<const float*>(frame.array(first + 1).data)),
        code_stride(frame.array(first).strides[0]),
        absmax_stride(frame.array(first + 1).strides[0]),
        block(frame.integer(first + 2)),
        offset(frame.integer(first + 3)) {
    std::copy(ops::kNf4Levels.begin(), ops::kNf4Levels.end(), levels);
  }

  // These count from the start of the codes.
  TT_HOST_DEVICE float level(Index i) const {
    const std::uint8_t byte = codes[(i >> 1) * code_stride];
    return levels[(i & 1) == 0 ? byte >> 4 : byte & 15];
  }
  TT_HOST_DEVICE float scale(Index i) const { return absmax[i / block * absmax_stride]; }

  template <class Input>
  TT_HOST_DEVICE float dot(const Input& x, Index output, Index inputs, Index begin,
                           Index end) const {
    const Index row = offset + (output * inputs);
    float total = 0;
    for (Index k = begin; k < end;) {
      const Index rest = block - ((row + k) % block);
      const Index stop = rest < end - k ? k + rest : end;
      const float factor = scale(row + k);
      float sum = 0;
      for (; k < stop; ++k) sum += x(k) * level(row + k);
      total += sum * factor;
    }
    return total;
  }

  const std::uint8_t* codes;
  const float* absmax;
  Index code_stride, absmax_stride, block, offset;
  float levels[16] = {};
};

struct AwqReader {
  struct Words {
    explicit Words(const Array& array)
        : data(static_cast<const std::uint32_t*>(array.data)),
          steps{{array.strides[0], array.strides[1]}} {}

    TT_HOST_DEVICE int code(Index row, Index column) const {
      const std::uint32_t word = data[(row * steps[0]) + ((column >> 3) * steps[1])];
      return int((word >> ops::awq_shift(int(column & 7))) & 15);
    }

    const std::uint32_t* data;
    Offsets<2> steps;
  };

  AwqReader(const Frame& frame, std::size_t first)
      : weights(frame.array(first)),
        zeros(frame.array(first + 1)),
        scales(frame.array(first + 2)),
        scale_steps{{frame.array(first + 2).strides[0], frame.array(first + 2).strides[1]}},
        group(frame.array(first).sizes[0] / std::max<Index>(frame.array(first + 1).sizes[0], 1)) {}

  TT_HOST_DEVICE float scale(Index of_group, Index output) const {
    return scales[(of_group * scale_steps[0]) + (output * scale_steps[1])];
  }

  template <class Input>
  TT_HOST_DEVICE float dot(const Input& x, Index output, Index /*inputs*/, Index begin,
                           Index end) const {
    float total = 0;
    for (Index k = begin; k < end;) {
      const Index g = k / group;
      const Index stop = (g + 1) * group < end ? (g + 1) * group : end;
      const int zero = zeros.code(g, output);
      float sum = 0;
      for (; k < stop; ++k) sum += x(k) * float(weights.code(k, output) - zero);
      total += sum * scale(g, output);
    }
    return total;
  }

  Words weights, zeros;
  Elements<float> scales;
  Offsets<2> scale_steps;
  Index group;
};

// The operands of nf4_linear or awq_linear.
template <class Reader>
struct PackedProduct {
  explicit PackedProduct(const Frame& frame)
      : weight(frame, 1),
        x(frame.array(0)),
        y(frame.outputs[0]),
        x_steps{{frame.array(0).strides[0], frame.array(0).strides[1]}},
        inputs(frame.array(0).sizes[1]),
        outputs(frame.outputs[0].sizes[1]) {}

  // What those inputs add to one element of the result.
  TT_HOST_DEVICE float part(Index element, Index begin, Index length) const {
    const Index row = element / outputs * x_steps[0];
    return weight.dot([&](Index k) { return x[row + (k * x_steps[1])]; }, element % outputs, inputs,
                      begin, length < inputs - begin ? begin + length : inputs);
  }

  TT_HOST_DEVICE void operator()(Offsets<1> at) const { y.set(at[0], part(at[0], 0, inputs)); }

  Reader weight;
  Elements<float> x, y;
  Offsets<2> x_steps;
  Index inputs, outputs;
};

template <class W, class Launch>
void compute(ops::Nf4Linear /*op*/, const Frame& frame, Launch& launch) {
  const PackedProduct<Nf4Reader> product(frame);
  launch(counting(frame.outputs[0].count()), product.inputs, product);
}

template <class W, class Launch>
void compute(ops::AwqLinear /*op*/, const Frame& frame, Launch& launch) {
  const PackedProduct<AwqReader> product(frame);
  launch(counting(frame.outputs[0].count()), product.inputs, product);
}

template <class W, class Launch>
void compute(ops::Nf4Unpack /*op*/, const Frame& frame, Launch& launch) {
  const Nf4Reader weight(frame, 0);
  const Elements<float> y(frame.outputs[0]);
  launch(counting(frame.outputs[0].count()), 8, [=] TT_HOST_DEVICE(Offsets<1> at) {
    y.set(at[0], weight.level(weight.offset + at[0]) * weight.scale(weight.offset + at[0]));
  });
}

template <class W, class Launch>
void compute(ops::AwqUnpack /*op*/, const Frame& frame, Launch& launch) {
  const AwqReader awq(frame, 0);
  const Array& result = frame.outputs[0];
  const Elements<float> y(result);
  launch(walk(result.sizes, result.strides, position_along(0, 2), position_along(1, 2)), 8,
         [=] TT_HOST_DEVICE(Offsets<3> at) {
           const Index g = at[1] / awq.group;
           y.set(at[0], float(awq.weights.code(at[1], at[2]) - awq.zeros.code(g, at[2])) *
                            awq.scale(g, at[2]));
         });
}

}  // namespace teletensor::kernels
