// These kernels combine the elements of fibers. A fiber has a team of TEAM neighbouring threads.

// An element and its place. A fold that doesn't look for a place ignores that.
struct Item { value: T, place: i32 }

// What a search keeps. `replaces` is the op's own rule, and expects the elements in order.
fn better_item(one: Item, other: Item, stage: i32) -> Item {
  let is_first = one.place < other.place;
  let earlier = select(other.value, one.value, is_first);
  let later = select(one.value, other.value, is_first);
  let takes_one = replaces(later, earlier) != is_first;
  return Item(select(other.value, one.value, takes_one), select(other.place, one.place, takes_one));
}

fn folded_item(one: Item, other: Item, stage: i32) -> Item {
  return Item(combine(one.value, other.value), 0);
}

var<workgroup> team_items: array<Item, THREADS>;

// Gives every member the JOIN of the items of the first `members`. The whole workgroup must call it.
fn join_team(own: Item, lane: i32, members: i32, stage: i32) -> Item {
  let member = lane % TEAM;
  workgroupBarrier();
  team_items[lane] = own;
  for (var gap = TEAM / 2; gap > 0; gap /= 2) {
    workgroupBarrier();
    if member < gap && member + gap < members {
      team_items[lane] = JOIN(team_items[lane], team_items[lane + gap], stage);
    }
  }
  workgroupBarrier();
  return team_items[lane - member];
}

fn join_alone(own: Item, lane: i32, members: i32, stage: i32) -> Item { return own; }

// A team beyond the last task repeats that one, since it must keep pace, and writes nothing.
fn task_of(group: i32, lane: i32) -> i32 { return (group * (THREADS / TEAM)) + (lane / TEAM); }

// After the first pass, the elements bring their places with them.
fn item_at(value: T, position: i32, at: i32) -> Item {
  return Item(value, select(position, i32(earlier_places(at).x), HAS_PLACES));
}

fn fold_pack(start: i32, position: i32) -> Item {
  let at = start + folded(position).x;
  let pack = x_pack(at);
  var item = item_at(pack[0], position, at);
  #for i WIDTH
  if $i > 0 { item = JOIN(item, item_at(pack[$i], position + $i, at), 0); }
  #end
  return item;
}

// A task is one part of one fiber. The results of all the first parts come first.
fn fold_fibers(group: i32, lane: i32) {
  let task = min(task_of(group, lane), p.tasks - 1);
  let start = kept(task % p.fibers).x;
  let begin = task / p.fibers * p.part_length;
  let end = begin + min(p.part_length, p.length - begin);
  let first = begin + (lane % TEAM * WIDTH);
  var item = fold_pack(start, min(first, end - WIDTH));
  for (var i = first + (TEAM * WIDTH); i < end; i += TEAM * WIDTH) {
    item = JOIN(item, fold_pack(start, i), 0);
  }
  item = JOIN_TEAM(item, lane, (end - begin) / WIDTH, 0);
  if lane % TEAM != 0 || task != task_of(group, lane) { return; }
  set_y(task, FINISH(item.value));
  set_found(task, long_of(item.place));
}

fn as_it_is(value: T) -> T { return value; }
fn as_mean(total: T) -> T { return total / T(p.divisor); }

// Each thread takes one part of one fiber. It starts from `carried`, the running totals of the
// earlier parts, and leaves its own total in `totals`.
fn scan_fibers(group: i32, lane: i32) {
  let task = (group * THREADS) + lane;
  if task >= p.tasks { return; }
  let at = kept(task % p.fibers);
  let begin = task / p.fibers * p.part_length;
  let has_carry = HAS_CARRY && begin > 0;
  let before = max(task - p.fibers, 0);
  let carry = Item(carried(before), i32(carried_places(before).x));
  var item = Item();
  for (var i = begin; i < begin + min(p.part_length, p.length - begin); i++) {
    let source = at.x + (i * p.x_step);
    let next = item_at(x(source), i, source);
    if i > begin { item = JOIN(item, next, 0); } else { item = next; }
    var running = item;
    if has_carry { running = JOIN(carry, item, 0); }
    set_y(at.y + (i * p.y_step), running.value);
    set_found(at.y + (i * p.y_step), long_of(running.place));
  }
  set_totals(task, item.value);
  set_total_places(task, long_of(item.place));
}

// Softmax and the norms go over a fiber in stages, and each stage knows the result of the last.
const LARGEST = 0;
const EXPONENTIALS = 1;
const VALUES = 2;
const SQUARES = 3;

// A NaN need not win here, since it will reach the sum of the exponentials.
fn staged_item(one: Item, other: Item, stage: i32) -> Item {
  return Item(select(one.value + other.value, max(one.value, other.value), stage == LARGEST), 0);
}

fn term_of(value: T, stage: i32, centre: T) -> Item {
  let rest = value - centre;
  if stage == EXPONENTIALS { return Item(T_quick_exp(rest), 0); }
  return Item(select(value, rest * rest, stage == SQUARES), 0);
}

// It sums in blocks, so that rounding errors grow slowly with the length.
fn over_fiber(start: i32, lane: i32, stage: i32, centre: T) -> T {
  const STRIDE = TEAM * WIDTH;
  let nothing = Item(select(T(0.0), -T_infinity(), stage == LARGEST), 0);
  var total = nothing;
  for (var block = lane % TEAM * WIDTH; block < p.length; block += 128 * STRIDE) {
    var item = nothing;
    for (var i = block; i < min(block + (128 * STRIDE), p.length); i += STRIDE) {
      let pack = x_pack(start + (i * p.x_step));
      #for j WIDTH
      item = staged_item(item, term_of(pack[$j], stage, centre), stage);
      #end
    }
    total = staged_item(total, item, stage);
  }
  return JOIN_TEAM(total, lane, TEAM, stage).value;
}

fn softmax_fibers(group: i32, lane: i32) {
  let at = kept(min(task_of(group, lane), p.tasks - 1));
  let top = over_fiber(at.x, lane, LARGEST, 0.0);
  let total = over_fiber(at.x, lane, EXPONENTIALS, top);
  if task_of(group, lane) >= p.tasks { return; }
  let factor = select(1.0 / total, T_log(total), LOGARITHM);
  for (var i = lane % TEAM * WIDTH; i < p.length; i += TEAM * WIDTH) {
    let pack = x_pack(at.x + (i * p.x_step));
    set_y_pack(at.y + (i * p.y_step), array(
    #for j WIDTH
        select(T_quick_exp(pack[$j] - top) * factor, T_opaque(pack[$j] - top) - factor, LOGARITHM),
    #end
    ));
  }
}

fn normalize_fibers(group: i32, lane: i32) {
  let at = kept(min(task_of(group, lane), p.tasks - 1));
  var centre = T(0.0);
  if CENTRES { centre = over_fiber(at.x, lane, VALUES, 0.0) / T(p.length); }
  let variance = over_fiber(at.x, lane, SQUARES, centre) / T(p.length);
  if task_of(group, lane) >= p.tasks { return; }
  let factor = 1.0 / T_sqrt(variance + epsilon());
  for (var i = lane % TEAM * WIDTH; i < p.length; i += TEAM * WIDTH) {
    let pack = x_pack(at.x + (i * p.x_step));
    let weights = weight_pack(i * p.weight_step);
    let biases = bias_pack(i * p.bias_step);
    set_y_pack(at.y + i, array(
    #for j WIDTH
        ((pack[$j] - centre) * factor * select(T(1.0), weights[$j], HAS_WEIGHT)) + biases[$j],
    #end
    ));
  }
}
