// These routines fold and scan. A long fiber is cut into parts, which both gives a GPU enough to do
// and keeps rounding errors small. The parts' results then go through the same kernel.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

constexpr int kThreads = 256;
// The most that one thread takes in a row.
constexpr Index kPacksPerThread = 128;
constexpr Index kScanPart = 256;

// Elements, and for a search after its first pass, the places that they came from.
struct Items {
  Array values;
  Array places;
};

Dispatch& add_kernel(Plan& plan, const char* kernel, const Fold& fold, const Items& from,
                     int width = 1, Packing packing = {}) {
  return plan.add(kernel, from.values.dtype, width)
      .declare(
          concat(fold.searches ? "fn replaces(u: T, v: T) -> bool" : "fn combine(u: T, v: T) -> T",
                 " { return ", fold.expression, "; }"))
      .choose("JOIN", fold.searches ? "better_item" : "folded_item")
      .choose("HAS_PLACES", from.places.place.has_value())
      .read("x", from.values, packing)
      .read("earlier_places", from.places);
}

Items scratch_items(Plan& plan, const Fold& fold, DType dtype, const Shape& sizes) {
  return {plan.scratch(widened(dtype), sizes),
          fold.searches ? plan.scratch(DType::kI32, sizes) : Array()};
}

Items results_of(const Plan& plan, const Fold& fold) {
  return fold.searches ? Items{{plan.dtype()}, plan.output()} : Items{plan.output()};
}

// `kept` gives each fiber's start, and `folded` its elements.
void fold_fibers(Plan& plan, const Fold& fold, const Items& to, const Items& from, const Walk& kept,
                 const Walk& folded, Index divisor) {
  const bool is_along_rows = std::abs(folded.step()[0]) == 1 || kept.count < 32;
  const bool is_large = kept.count * folded.count >= 4096;
  const bool has_packs =
      is_along_rows && is_large && !from.places.place && folded.sizes[folded.rank - 1] % 4 == 0;
  const int width = has_packs ? 4 : 1;
  const int team = is_along_rows ? team_for(plan.traits(), folded.count / width) : 1;
  const Index part_length = std::min(kPacksPerThread * team * width, folded.count);
  const Index parts = divide_up(folded.count, part_length);
  const Items results =
      parts == 1 ? to : scratch_items(plan, fold, from.values.dtype, {parts, kept.count});
  Packing packing = packing_in(folded, 0);
  packing.is_aligned &= packing_in(kept, 0).is_aligned && kept.step()[0] % 4 == 0;
  Dispatch& dispatch = add_kernel(plan, "fold_fibers", fold, from, width, packing)
                           .write("y", results.values)
                           .write("found", results.places)
                           .walk("kept", kept, is_large)
                           .walk("folded", folded, is_large)
                           .integer("fibers", kept.count)
                           .integer("length", folded.count)
                           .integer("part_length", part_length)
                           .integer("divisor", divisor)
                           .choose("FINISH", fold.averages && parts == 1 ? "as_mean" : "as_it_is");
  in_teams(plan.traits(), dispatch, parts * kept.count, team);
  if (parts == 1) return;
  fold_fibers(plan, fold, to, results, walk_of(Shape{kept.count}, {{1}}),
              walk_of(Shape{parts}, {{kept.count}}), divisor);
}

struct Scan {
  Items from;
  Items to;
  Walk kept;  // Each fiber's start in `from`, and then in `to`.
  Index length = 0;
  Index from_step = 0;
  Index to_step = 0;
};

void scan_parts(Plan& plan, const Fold& fold, const Scan& scan, const Items& to,
                const Items& carried, const Items& totals) {
  const Index tasks = divide_up(scan.length, kScanPart) * scan.kept.count;
  add_kernel(plan, "scan_fibers", fold, scan.from)
      .write("y", to.values)
      .write("found", to.places)
      .read("carried", carried.values)
      .read("carried_places", carried.places)
      .write("totals", totals.values)
      .write("total_places", totals.places)
      .choose("HAS_CARRY", carried.values.place.has_value())
      .walk("kept", scan.kept)
      .integer("fibers", scan.kept.count)
      .integer("length", scan.length)
      .integer("part_length", kScanPart)
      .integer("x_step", scan.from_step)
      .integer("y_step", scan.to_step)
      .integer("tasks", tasks)
      .for_each(tasks);
}

void scan_fibers(Plan& plan, const Fold& fold, const Scan& scan) {
  const DType dtype = scan.from.values.dtype;
  const Items none{{dtype}};
  if (scan.length <= kScanPart) return scan_parts(plan, fold, scan, scan.to, none, none);
  const Index fibers = scan.kept.count;
  const Index parts = divide_up(scan.length, kScanPart);
  const Items totals = scratch_items(plan, fold, dtype, {parts, fibers});
  const Items running = scratch_items(plan, fold, dtype, {parts, fibers});
  scan_parts(plan, fold, scan, none, none, totals);
  scan_fibers(plan, fold,
              {totals, running, walk_of(Shape{fibers}, {{1}, {1}}), parts, fibers, fibers});
  scan_parts(plan, fold, scan, scan.to, running, none);
}

Dispatch::Bits fold_of_none(const Fold& fold, DType dtype) {
  kernels::Frame frame{std::span<const Argument>()};
  frame.slots = {{.is_real = true, .real = fold.averages ? NAN : double(fold.of_none)}};
  return [bits = bits_of_number(0, dtype)(frame)](const kernels::Frame&) { return bits; };
}

}  // namespace

int team_for(const Traits& traits, Index length) {
  if (traits.is_tuned_for_software || length < 32) return 1;
  return length < 1024 ? 32 : kThreads;
}

void in_teams(const Traits& traits, Dispatch& dispatch, Index tasks, int team, Index steps) {
  // Smaller workgroups spread a few long tasks over more cores.
  const int threads = team > 1 ? kThreads : traits.is_tuned_for_software && tasks < 1024 ? 8 : 64;
  dispatch.choose("TEAM", team)
      .choose("JOIN_TEAM", team == 1 ? "join_alone" : "join_team")
      .integer("tasks", tasks)
      .in_workgroups(divide_up(tasks, threads / team), threads, steps);
}

void plan_fold(Plan& plan, const Fold& fold) {
  const Array x = plan.input(0);
  const Shape axes =
      fold.searches ? Shape{plan.arguments().integer(1)} : plan.arguments().integers(1);
  if (!x.place) return fill(plan, plan.output(), fold_of_none(fold, plan.dtype()));
  Shape kept_sizes = x.sizes;
  Shape folded_sizes(x.rank(), 1);
  for (const Index axis : axes) std::swap(kept_sizes[axis], folded_sizes[axis]);
  const Walk folded = walk_of(folded_sizes, {x.strides});
  fold_fibers(plan, fold, results_of(plan, fold), {x}, walk_of(kept_sizes, {x.strides}), folded,
              folded.count);
}

void add_parts(Plan& plan, const Array& to, const Array& parts) {
  fold_fibers(plan, fold_of<ops::Sum>(), {to}, {parts}, walk_of(Shape{to.count()}, {{1}}),
              walk_of(Shape{parts.sizes.front()}, {{to.count()}}), 1);
}

void plan_scan(Plan& plan, const Fold& fold) {
  const Array x = plan.input(0);
  const Array y = plan.output();
  const std::size_t axis = plan.arguments().integer(1);
  scan_fibers(plan, fold,
              {{x},
               results_of(plan, fold),
               walk_of(with_axis(x.sizes, axis, 1), {x.strides, y.strides}),
               x.sizes[axis],
               x.strides[axis],
               y.strides[axis]});
}

}  // namespace teletensor::wgpu
