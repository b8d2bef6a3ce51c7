// Folds, searches and scans, with a team to each fiber or part of a fiber. The order of the
// additions depends only on the shape, so results repeat bit for bit.

#include "shared/kernels/reductions.h"

#include "shared/backends/gpu/kernels/launch.h"

namespace teletensor::gpu {
namespace {

// Where the fibers lie in memory.
struct FiberLayout {
  // The start of each in the result, then in the input.
  Walk<2> starts;
  Walk<1> fiber;
  Index result_stride = 0;
};

FiberLayout over_axes(const Frame& frame) {
  const kernels::Split split(frame);
  const Array& result = frame.outputs[0];
  return {kernels::walk(result.sizes, result.strides, split.kept_strides),
          kernels::walk(split.folded_sizes, split.folded_strides)};
}

FiberLayout along_axis(const Frame& frame) {
  const kernels::Fibers fibers(frame, frame.integer(1));
  return {kernels::Fibers::starts(frame, frame.integer(1)),
          kernels::walk(std::array{fibers.length}, std::array{fibers.stride}),
          fibers.result_stride};
}

// A fold says what it makes of an element, how it combines two of those in either order, and what
// it stores.
template <class W, class Op>
struct Values {
  using Item = kernels::Accumulator<W>;

  explicit Values(const Frame& frame) : x(frame.array(0)), y(frame.outputs[0]) {}

  TT_DEVICE Item load(Index offset, Index /*position*/) const { return x[offset]; }
  TT_DEVICE static Item combine(Item a, Item b) { return Op::combine(a, b); }
  TT_DEVICE void store(Index offset, Item total, Index length) const {
    y.set(offset, W(std::is_same_v<Op, ops::Mean> ? total / Item(length) : total));
  }

  Elements<W> x, y;
};

template <class W, class Op>
struct Places {
  struct Item {
    W value;
    Index position;
  };

  explicit Places(const Frame& frame)
      : x(frame.array(0)), y(static_cast<Index*>(frame.outputs[0].data)) {}

  TT_DEVICE Item load(Index offset, Index position) const { return {x[offset], position}; }
  TT_DEVICE static Item combine(Item a, Item b) {
    const Item earlier = a.position < b.position ? a : b;
    const Item later = a.position < b.position ? b : a;
    return Op::replaces(later.value, earlier.value) ? later : earlier;
  }
  TT_DEVICE void store(Index offset, Item best, Index /*length*/) const {
    y[offset] = best.position;
  }

  Elements<W> x;
  Index* y;
};

// One part of one fiber. Items count through the fibers first, so that neighbouring teams read
// neighbouring fibers.
template <class Fold>
struct Part {
  using Item = typename Fold::Item;

  TT_DEVICE Part(const FiberLayout& layout, Index span, Index item)
      : fiber(item % layout.starts.count),
        number(item / layout.starts.count),
        first(number * span),
        length(ops::smaller(span, layout.fiber.count - first)),
        start(layout.starts.at(fiber)) {}

  TT_DEVICE Item load(const Fold& fold, const FiberLayout& layout, Index i) const {
    return fold.load(start[1] + layout.fiber.at(first + i)[0], first + i);
  }

  // Combines the totals of the fiber's first parts.
  TT_DEVICE Item combine_totals(const Team& team, const FiberLayout& layout, const Item* totals,
                                Index parts) const {
    return team.reduce<Item>(
        parts, [&](Index i) { return totals[(i * layout.starts.count) + fiber]; }, Combine<Fold>());
  }

  Index fiber, number, first, length;
  Offsets<2> start;
};

// With `totals`, each part's goes there. Otherwise the part is the fiber.
template <class Fold>
struct ReduceParts {
  using Item = typename Fold::Item;

  TT_DEVICE void operator()(const Team& team, Index item) const {
    const Part<Fold> part(layout, span, item);
    const Item total = team.reduce<Item>(
        part.length, [&](Index i) { return part.load(fold, layout, i); }, Combine<Fold>());
    if (!team.leads()) return;
    if (totals == nullptr) return fold.store(part.start[0], total, layout.fiber.count);
    totals[item] = total;
  }

  Fold fold;
  FiberLayout layout;
  Index span = 0;
  Item* totals;
};

template <class Fold>
struct ReduceTotals : ReduceParts<Fold> {
  TT_DEVICE void operator()(const Team& team, Index fiber) const {
    const Part<Fold> part(this->layout, this->span, fiber);
    const auto total = part.combine_totals(team, this->layout, this->totals, parts);
    if (team.leads()) this->fold.store(part.start[0], total, this->layout.fiber.count);
  }

  Index parts;
};

template <class Fold>
struct ScanParts : ReduceParts<Fold> {
  using Item = typename Fold::Item;

  TT_DEVICE void operator()(const Team& team, Index item) const {
    const FiberLayout& fibers = this->layout;
    const Part<Fold> part(fibers, this->span, item);
    const Item before =
        part.number > 0 ? part.combine_totals(team, fibers, this->totals, part.number) : Item{};
    team.scan<Item>(
        part.length, [&](Index i) { return part.load(this->fold, fibers, i); }, Combine<Fold>(),
        [&](Index i, Item total) {
          this->fold.store(part.start[0] + ((part.first + i) * fibers.result_stride),
                           part.number > 0 ? Fold::combine(before, total) : total, 1);
        });
  }
};

template <class Fold, bool Scans>
void run_fibers(const FiberLayout& layout, const Frame& frame, Run& run) {
  const Index fibers = layout.starts.count;
  const FiberParts parts(fibers, layout.fiber.count, layout.fiber.step()[0] == 1, run.warp_size());
  const Index items = fibers * parts.count;
  const ReduceParts<Fold> reduce{
      Fold(frame), layout, parts.span,
      parts.count > 1 ? run.scratch_for<typename Fold::Item>(items) : nullptr};
  const Launch launch(run);
  if (!Scans || parts.count > 1) launch.teams(items, parts.team, reduce);
  if constexpr (Scans) {
    launch.teams(items, parts.team, ScanParts<Fold>{reduce});
  } else if (parts.count > 1) {
    launch.teams(fibers, team_for(fibers, parts.count, false, run.warp_size()),
                 ReduceTotals<Fold>{reduce, parts.count});
  }
}

template <class Op>
bool reduce(const Frame& frame, Run& run) {
  constexpr bool kOverAxes = Op::info.parameters == ops::kOverAxes;
  constexpr bool kScans = Op::info.name.starts_with("cum");
  const FiberLayout layout = kOverAxes ? over_axes(frame) : along_axis(frame);
  kernels::with_compute_type(frame.array(0).dtype, [&]<class W>() {
    if constexpr (kernels::Searching<Op>) {
      run_fibers<Places<W, Op>, kScans>(layout, frame, run);
    } else if constexpr (ops::kIsReal<W> || !std::is_same_v<Op, ops::Mean>) {
      run_fibers<Values<W, Op>, kScans>(layout, frame, run);
    }
  });
  return true;
}

}  // namespace

Routine reduction_routine(const ops::CheckedCall& call) {
  return routine_among(ops::kReductionOps, call, []<class Op>(Op) -> Routine {
    if constexpr (kernels::Folding<Op> || kernels::Searching<Op>) {
      return reduce<Op>;
    } else {
      return {};
    }
  });
}

}  // namespace teletensor::gpu
