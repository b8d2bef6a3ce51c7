#include "shared/backends/libtorch/packed.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

namespace teletensor::libtorch {
namespace {

using Results = std::vector<at::Tensor>;

template <class T, std::size_t N>
at::Tensor table_on(const CoreCall& in, const std::array<T, N>& values) {
  return at::tensor(at::ArrayRef<T>(values)).to(in.options.device(), /*non_blocking=*/true);
}

// The arguments from `first` on. Values are float32.
class Nf4 {
 public:
  Nf4(const CoreCall& in, std::size_t first)
      : codes_(in[first]),
        absmax_(in[first + 1]),
        block_(in.integer(first + 2)),
        offset_(in.integer(first + 3)) {
    std::array<float, 512> pairs{};
    for (std::size_t i = 0; i < pairs.size(); ++i)
      pairs[i] = ops::kNf4Levels[i % 2 == 0 ? i / 32 : i / 2 % 16];
    levels_by_byte_ = table_on(in, pairs).view({256, 2});
  }

  at::Tensor values(std::int64_t first, std::int64_t count) const {
    const std::int64_t begin = offset_ + first;
    const std::int64_t end = begin + count;
    const at::Tensor bytes = codes_.slice(0, begin / 2, (end / 2) + (end % 2));
    const at::Tensor levels =
        levels_by_byte_.index_select(0, bytes.to(at::kInt)).flatten().narrow(0, begin % 2, count);
    if (count > 0 && begin % block_ == 0 && count % block_ == 0) {
      const at::Tensor scales = absmax_.slice(0, begin / block_, end / block_);
      return levels.view({-1, block_}).mul_(scales.unsqueeze(1)).flatten();
    }
    const at::Tensor positions = at::arange(begin, end, codes_.options().dtype(at::kLong));
    return levels.mul_(absmax_.index_select(0, positions.floor_divide_(block_)));
  }

 private:
  at::Tensor codes_, absmax_, levels_by_byte_;
  std::int64_t block_, offset_;
};

class Awq {
 public:
  Awq(const CoreCall& in, std::size_t first)
      : weights_(in[first]), zeros_(in[first + 1]), scales_(in[first + 2]) {
    std::array<int, 8> shifts{};
    for (int column = 0; column < 8; ++column) shifts.at(column) = ops::awq_shift(column);
    shifts_ = table_on(in, shifts);
  }

  // Both are multiples of 8.
  at::Tensor columns(std::int64_t first, std::int64_t count) const {
    const auto by_group = [&](const at::Tensor& words) {
      return words.narrow(1, first / 8, count / 8)
          .unsqueeze(2)
          .bitwise_right_shift(shifts_)
          .bitwise_and_(15)
          .reshape({zeros_.size(0), -1, count});
    };
    const at::Tensor steps = by_group(weights_).sub_(by_group(zeros_)).to(at::kFloat);
    return steps.mul_(scales_.narrow(1, first, count).unsqueeze(1)).flatten(0, 1);
  }

 private:
  at::Tensor weights_, zeros_, scales_, shifts_;
};

// `columns(first, count)` is that part of the matrix on the right.
template <class Columns>
Results multiply_by_tiles(const CoreCall& in, std::int64_t outputs, const Columns& columns) {
  const at::Tensor x = in[0].to(at::kFloat);
  const at::Tensor y = at::empty({x.size(0), outputs}, in.options);
  const std::int64_t tile = ops::outputs_per_tile(outputs, x.size(1));
  for (std::int64_t first = 0; first < outputs; first += tile) {
    const std::int64_t count = std::min(tile, outputs - first);
    y.narrow(1, first, count).copy_(x.mm(columns(first, count)));
  }
  return {y};
}

}  // namespace

Results nf4_unpack(const CoreCall& in) {
  const std::int64_t count = count_elements(in.integers(4));
  if (count == 0) return {at::empty(in.integers(4), in.options)};
  return {Nf4(in, 0).values(0, count).reshape(in.integers(4))};
}

Results nf4_linear(const CoreCall& in) {
  const Nf4 weight(in, 1);
  const std::int64_t inputs = in[0].size(1);
  return multiply_by_tiles(in, in.integer(5), [&](std::int64_t first, std::int64_t count) {
    return weight.values(first * inputs, count * inputs).reshape({count, inputs}).t();
  });
}

Results awq_unpack(const CoreCall& in) { return {Awq(in, 0).columns(0, in[2].size(1))}; }

Results awq_linear(const CoreCall& in) {
  const Awq weight(in, 1);
  return multiply_by_tiles(in, in[3].size(1), std::bind_front(&Awq::columns, &weight));
}

}  // namespace teletensor::libtorch
