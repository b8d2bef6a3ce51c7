// These kernels pool and interpolate, with the taps of shared/kernels/resampling.h. Along one axis
// an output has `count` taps, from `first` on.

struct Taps { first: i32, count: i32, gap: i32, last_input: i32, weights: vec4<T> }

fn sliding_taps(axis: i32, output: i32) -> Taps {
  let gap = p.dilations[axis];
  let size = p.inputs[axis];
  let start = (output * p.window_steps[axis]) - p.paddings[axis];
  let end = start + ((p.kernels[axis] - 1) * gap) + 1;
  let first = select(start + ((gap - 1 - start) / gap * gap), start, start >= 0);
  let count = max((min(end, size) - first + gap - 1) / gap, 0);
  let padded = min(end, size + p.paddings[axis]) - start;
  return Taps(first, count, gap, size - 1, vec4<T>(1.0 / T(select(count, padded, p.counts_padding != 0))));
}

fn adaptive_taps(axis: i32, output: i32) -> Taps {
  let size = u32(p.inputs[axis]);
  let shares = ULong(u32(p.outputs[axis]), 0u);
  let first = i32(ULong_floor_quotient(wide_product(u32(output), size), shares).x);
  let top = ULong_plus(wide_product(u32(output) + 1u, size), ULong(shares.x - 1u, 0u));
  let count = i32(ULong_floor_quotient(top, shares).x) - first;
  return Taps(first, count, 1, i32(size) - 1, vec4<T>(1.0 / T(count)));
}

// The host has divided the sizes, since a GPU's division might decide a tie the other way.
fn ratio_of(axis: i32) -> T { return select(select(ratio0(), ratio1(), axis == 1), ratio2(), axis == 2); }

fn nearest_taps(axis: i32, output: i32) -> Taps {
  return Taps(i32(f32(output) * f32(ratio_of(axis))), 1, 1, p.inputs[axis] - 1, vec4<T>(1.0));
}

fn source_of(axis: i32, output: i32) -> T {
  if p.aligns_corners != 0 { return T_opaque(ratio_of(axis) * T(output)); }
  return T_opaque(T_opaque(ratio_of(axis) * T_opaque(T(output) + 0.5)) - 0.5);
}

fn linear_taps(axis: i32, output: i32) -> Taps {
  let source = source_of(axis, output);
  let rest = source - floor(source);
  return Taps(i32(floor(source)), 2, 1, p.inputs[axis] - 1, vec4<T>(1.0 - rest, rest, 0.0, 0.0));
}

// Keys's kernel, with PyTorch's constant of -0.75.
fn cubic_taps(axis: i32, output: i32) -> Taps {
  let source = source_of(axis, output);
  let d = abs(source - floor(source) - vec4<T>(-1.0, 0.0, 1.0, 2.0));
  let near = (((1.25 * d) - 2.25) * d * d) + 1.0;
  let far = -0.75 * (((((d - 5.0) * d) + 8.0) * d) - 4.0);
  return Taps(i32(floor(source)) - 1, 4, 1, p.inputs[axis] - 1, select(far, near, d <= vec4<T>(1.0)));
}

// An image with fewer than three spatial axes has leading ones of size 1.
fn taps_of(axis: i32, output: i32) -> Taps {
  if axis < p.first_axis { return Taps(0, 1, 1, 0, vec4<T>(1.0)); }
  return TAPS(axis, output);
}

fn tap_position(taps: Taps, tap: i32) -> i32 {
  return clamp(taps.first + (tap * taps.gap), 0, taps.last_input);
}

fn tap_weight(taps: Taps, tap: i32) -> T { return taps.weights[tap & 3]; }

// Each thread takes one window, and finds both its weighted sum and its largest. The dispatch uses
// one of the two. `places` gives the channel's offset, and then the output's coordinates.
fn pool_windows(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point >= p.count { return; }
  let at = places(point);
  let deep = taps_of(0, at.y);
  let high = taps_of(1, at.z);
  let wide = taps_of(2, at.w);
  var total = T(0.0);
  var best = Item(-T_infinity(), -1);
  for (var i = 0; i < deep.count; i++) {
    for (var j = 0; j < high.count; j++) {
      var row_total = T(0.0);
      for (var k = 0; k < wide.count; k++) {
        let position = vec3i(tap_position(deep, i), tap_position(high, j), tap_position(wide, k));
        let next = x(at.x + dot(position, p.image_steps.xyz));
        row_total += tap_weight(wide, k) * next;
        if best.place < 0 || T_is_nan(next) || T_less(best.value, next) {
          best = Item(next, (((position.x * p.inputs.y) + position.y) * p.inputs.z) + position.z);
        }
      }
      total += tap_weight(deep, i) * tap_weight(high, j) * row_total;
    }
  }
  set_y(point, select(total, best.value, SEARCHES));
  set_found(point, long_of(max(best.place, 0)));
}

// What an input weighs in an output's window. These windows are not dilated, and at an edge several
// of an interpolation's taps fall on one input.
fn weight_in(taps: Taps, input: i32) -> T {
  if taps.count > 4 { return taps.weights.x; }
  var weight = T(0.0);
  for (var tap = 0; tap < taps.count; tap++) {
    weight += select(T(0.0), tap_weight(taps, tap), tap_position(taps, tap) == input);
  }
  return weight;
}

// The transpose of those sums, along one axis. Windows move steadily on, so bisection finds the
// first that reaches the input. `places` gives the fiber's offset, and then the input's position.
fn spread_element(point: i32) -> T {
  let at = places(point);
  var low = 0;
  var high = p.outputs[p.axis];
  while low < high {
    let probe = low + ((high - low) / 2);
    let taps = TAPS(p.axis, probe);
    let falls_short = tap_position(taps, taps.count - 1) < at.y;
    low = select(low, probe + 1, falls_short);
    high = select(probe, high, falls_short);
  }
  var total = T(0.0);
  for (var output = low; output < p.outputs[p.axis]; output++) {
    let taps = TAPS(p.axis, output);
    if tap_position(taps, 0) > at.y { break; }
    total += weight_in(taps, at.y) * x(at.x + (output * p.x_step));
  }
  return total;
}
