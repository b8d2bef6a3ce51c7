// Sums and extremes. A long fiber is folded in pieces of a fixed size, which threads can share and
// which keep float's rounding small, and the pieces' results are then folded in double.

#include <algorithm>

#include "shared/backends/cpu/routines.h"
#include "shared/kernels/reductions.h"

namespace teletensor::cpu {
namespace {

using kernels::Offsets;

// Sorts the axes by falling stride, since a fold may take its elements in any order.
kernels::Walk<1> in_memory_order(const kernels::Split& split) {
  std::vector<std::pair<Index, Index>> axes(split.folded_sizes.size());
  for (std::size_t i = 0; i < axes.size(); ++i)
    axes[i] = {split.folded_strides[i], split.folded_sizes[i]};
  std::ranges::sort(axes, std::greater());
  Shape sizes;
  Shape strides;
  for (const auto& [stride, size] : axes) {
    sizes.push_back(size);
    strides.push_back(stride);
  }
  return kernels::walk(sizes, strides);
}

template <class Op>
class Reduction {
 public:
  Reduction(const Frame& shapes, const kernels::Split& split, std::string_view fold,
            std::string_view combine)
      : results_(
            kernels::walk(shapes.outputs[0].sizes, shapes.outputs[0].strides, split.kept_strides)),
        fiber_(in_memory_order(split)),
        across_(results_.step()[1] == 1 && fiber_.step()[0] != 1),
        piece_(across_ ? 256 : 16 * kBlock),
        pieces_(divide_up(fiber_.count, piece_)),
        fold_(Simd::get().fold(fold)),
        combine_(Simd::get().binary(combine)) {}

  void operator()(const Frame& frame) const {
    const Index count = results_.count;
    const auto partials = allocate_array<float>(checked_multiply(pieces_, count));
    divide(pieces_ * count, std::min(piece_, fiber_.count), [&](Index begin, Index end) {
      Run x(frame.array(0), across_ ? 1 : fiber_.step()[0], kBlock);
      for (Index piece = begin / count; piece * count < end; ++piece) {
        const Index first = piece * count;
        const Piece part{x, piece * piece_, std::min(fiber_.count, (piece + 1) * piece_),
                         partials.get() + first};
        (this->*(across_ ? &Reduction::fold_across : &Reduction::fold_along))(
            part, std::max(begin, first) - first, std::min(end - first, count));
      }
    });
    const kernels::Elements<float> y(frame.outputs[0]);
    divide(count, pieces_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        double total = partials[i];
        for (Index piece = 1; piece < pieces_; ++piece)
          total = Op::combine(total, double(partials[(piece * count) + i]));
        y.set(i, float(std::is_same_v<Op, ops::Mean> ? total / double(fiber_.count) : total));
      }
    });
  }

 private:
  struct Piece {
    Run& x;
    Index begin;  // In the fiber.
    Index end;
    float* partials;
  };

  // One result at a time, for fibers whose own elements are close together.
  void fold_along(const Piece& piece, Index first_result, Index end_result) const {
    results_.points(first_result, end_result, [&](Offsets<2> at) {
      std::optional<double> total;
      fiber_.rows(piece.begin, piece.end, [&](Offsets<1> row, Index length) {
        for (Index done = 0; done < length; done += kBlock) {
          const Index count = std::min(kBlock, length - done);
          const double next =
              fold_(piece.x.read(at[1] + row[0] + (done * fiber_.step()[0]), count), count);
          total = total ? Op::combine(*total, next) : next;
        }
      });
      piece.partials[at[0]] = float(total.value_or(0));
    });
  }

  // Many results at a time, for fibers that lie side by side.
  void fold_across(const Piece& piece, Index first_result, Index end_result) const {
    results_.rows(first_result, end_result, [&](Offsets<2> at, Index length) {
      for (Index done = 0; done < length; done += kBlock) {
        const Index count = std::min(kBlock, length - done);
        float* const totals = piece.partials + at[0] + done;
        std::copy_n(piece.x.read(at[1] + done + fiber_.at(piece.begin)[0], count), count, totals);
        fiber_.points(piece.begin + 1, piece.end, [&](Offsets<1> next) {
          combine_(totals, piece.x.read(at[1] + done + next[0], count), totals, count);
        });
      }
    });
  }

  kernels::Walk<2> results_;
  kernels::Walk<1> fiber_;
  bool across_;
  Index piece_;
  Index pieces_;
  Simd::Fold fold_;
  Simd::Binary combine_;
};

}  // namespace

Routine reduction_routine(const ops::CheckedCall& call, const Frame& shapes) {
  if (!kSimdFloats.contains(call.dtype) || call.info().parameters != ops::kOverAxes ||
      shapes.array(0).count() == 0)
    return {};
  const kernels::Split split(shapes);
  if (is<ops::Sum>(call)) return Reduction<ops::Sum>(shapes, split, "sum", "add");
  if (is<ops::Mean>(call)) return Reduction<ops::Mean>(shapes, split, "sum", "add");
  if (is<ops::Max>(call)) return Reduction<ops::Max>(shapes, split, "max", "maximum");
  if (is<ops::Min>(call)) return Reduction<ops::Min>(shapes, split, "min", "minimum");
  return {};
}

}  // namespace teletensor::cpu
