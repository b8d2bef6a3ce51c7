// These kernels sort, gather and scatter. WebGPU would clamp a bad index, so each one is checked.

// The order of a stable sort, as in shared/kernels/reductions.h.
fn sorts_before(one: Item, other: Item) -> bool {
  let u = select(one.value, other.value, p.descending != 0);
  let v = select(other.value, one.value, p.descending != 0);
  if T_is_nan(u) != T_is_nan(v) { return T_is_nan(v); }
  return T_less(u, v) || (!T_less(v, u) && one.place < other.place);
}

fn key_at(start: i32, place: i32) -> Item { return Item(x(start + (place * p.x_step)), place); }

// The first pass makes runs of `run`: each element counts those of its run that come before it.
fn sort_runs(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point >= p.count { return; }
  let start = kept(point / p.length).x;
  let position = point % p.length;
  let own = key_at(start, position);
  let begin = position / p.run * p.run;
  var rank = begin;
  for (var i = begin; i < min(begin + p.run, p.length); i++) {
    rank += i32(sorts_before(key_at(start, i), own));
  }
  set_y(point - position + rank, long_of(position));
}

// Each later one merges pairs of runs: each element finds its place in the other by bisection.
fn merge_runs(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point >= p.count { return; }
  let start = kept(point / p.length).x;
  let position = point % p.length;
  let fiber = point - position;
  let own = key_at(start, i32(order(point).x));
  let pair = ((position / p.run) & ~1) * p.run;
  let middle = pair + min(p.run, p.length - pair);
  let begin = select(pair, middle, position < middle);
  var low = begin;
  var high = begin + min(p.run, p.length - begin);
  while low < high {
    let probe = low + ((high - low) / 2);
    let is_before = sorts_before(key_at(start, i32(order(fiber + probe).x)), own);
    low = select(low, probe + 1, is_before);
    high = select(probe, high, is_before);
  }
  set_y(fiber + pair + (position % p.run) + (low - begin), long_of(own.place));
}

fn is_good_index(index: Long) -> bool {
  let is_good = index.y == 0u && index.x < u32(p.size);
  if !is_good { raise_fault(index); }
  return is_good;
}

fn gather_element(point: i32) -> T {
  let at = places(point);
  let index = indices(at.y);
  if !is_good_index(index) { return T(); }
  return x(at.x + (i32(index.x) * p.x_step));
}

// Where the value at that position of a fiber's sorted order is along the axis.
fn sorted_place(at: vec4i, position: i32) -> i32 { return i32(order(at.w + position).x); }

fn has_index(at: vec4i, position: i32, index: Long) -> bool {
  if position < 0 || position >= p.length { return false; }
  return all(indices(at.y + (sorted_place(at, position) * p.indices_step)) == index);
}

// Equal indices are neighbours in `order`, and one thread takes them all. So the last value wins, or
// they are added in their order, and every run gives the same bits.
fn scatter_values(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point >= p.count { return; }
  let at = places(point);
  let position = point / p.inner % p.length;
  let index = indices(at.y + (sorted_place(at, position) * p.indices_step));
  if !is_good_index(index) || has_index(at, position + select(1, -1, ADDS), index) { return; }
  let destination = at.x + (i32(index.x) * p.y_step);
  var value = values(at.z + (sorted_place(at, position) * p.values_step));
  if ADDS {
    value = T_plus(y(destination), value);
    for (var next = position + 1; has_index(at, next, index); next++) {
      value = T_plus(value, values(at.z + (sorted_place(at, next) * p.values_step)));
    }
  }
  set_y(destination, value);
}
