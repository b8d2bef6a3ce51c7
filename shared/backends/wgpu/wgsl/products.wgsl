// These kernels multiply batches of matrices. The right one is whatever RIGHT reads, which may be
// the patches of an image or a packed weight. A long depth is cut into parts, each with a result of
// its own, which a fold then adds.

// `origin` has the batch's offsets in the left matrix, the right one, the result and the bias.
struct Task { origin: vec4i, part: i32, begin: i32, end: i32 }

fn product_task(number: i32) -> Task {
  let part = number / p.batches;
  let begin = part * p.part_length;
  return Task(origins(number % p.batches), part, begin, begin + min(p.part_length, p.depth - begin));
}

fn left_at(origin: vec4i, row: i32, k: i32) -> T {
  return a(origin.x + (row * p.a_row) + depths(k).x);
}

fn matrix_right(origin: vec4i, k: i32, column: i32) -> T {
  return b(origin.y + (k * p.b_row) + (column * p.b_column));
}

// The two walks each give a part of the offset, and of the three spatial coordinates.
fn patch_right(origin: vec4i, k: i32, column: i32) -> T {
  let parts = patch_rows(k) + patch_columns(column);
  var position = parts.yzw + p.shifts.xyz;
  var is_inside = all(position >= vec3i());
  if TRANSPOSES {
    is_inside &= all(position % p.window_steps.xyz == vec3i());
    position /= p.window_steps.xyz;
  }
  if !is_inside || any(position >= p.image_sizes.xyz) { return T(); }
  return b(origin.y + parts.x + dot(position, p.image_steps.xyz));
}

// A row of the result is in runs, which are a convolution's images.
fn put_product(task: Task, row: i32, column: i32, total: T) {
  if row >= p.rows || column >= p.columns { return; }
  let at = task.origin.z + (column / p.run * p.run_step) + (row * p.run) + (column % p.run);
  let biased = T_plus(total, bias(task.origin.w + (row * p.bias_step)));
  set_y((task.part * p.results) + at, select(total, biased, task.part == 0));
}

fn summed_item(one: Item, other: Item, stage: i32) -> Item {
  return Item(T_plus(one.value, other.value), 0);
}

// A team for each element. It suits every type, and products with too few rows for tiles.
fn multiply_dots(group: i32, lane: i32) {
  let number = min(task_of(group, lane), p.tasks - 1);
  let column = number % p.columns;
  let row = number / p.columns % p.rows;
  let task = product_task(number / p.columns / p.rows);
  var total = T();
  for (var k = task.begin + (lane % TEAM); k < task.end; k += TEAM) {
    total = T_plus(total, T_times(left_at(task.origin, row, k), RIGHT(task.origin, k, column)));
  }
  total = JOIN_TEAM(Item(total, 0), lane, TEAM, 0).value;
  if lane % TEAM == 0 && number == task_of(group, lane) { put_product(task, row, column, total); }
}

// A workgroup of 16 by 16 threads takes a square tile, and each thread SPAN by SPAN blocks of 4 by
// 4. They share slices of both matrices that are 16 deep, as quads of rows and of columns.
const QUADS = 16 * SPAN;
var<workgroup> left_slice: array<vec4f, 16 * QUADS>;
var<workgroup> right_slice: array<vec4f, 16 * QUADS>;

// Threads that write at different depths then meet different banks.
fn slice_slot(k: i32, quad: i32) -> i32 { return (k * QUADS) + (quad ^ (k & 7)); }

// Neighbouring threads read along whichever axis is contiguous. It gives a depth and a quad.
fn share_of_slice(number: i32, along_depth: bool) -> vec2i {
  return select(vec2i(number / QUADS, number % QUADS), vec2i(number % 16, number / 16), along_depth);
}

fn load_slices(task: Task, corner: vec2i, first: i32, number: i32) {
  let left = share_of_slice(number, LEFT_ALONG_DEPTH);
  let right = share_of_slice(number, RIGHT_ALONG_DEPTH);
  var rows_quad = vec4f();
  var columns_quad = vec4f();
  if first + left.x < task.end {
    #for i 4
    rows_quad[$i] = left_at(task.origin, min(corner.x + (4 * left.y) + $i, p.rows - 1), first + left.x);
    #end
  }
  if first + right.x < task.end {
    #for i 4
    columns_quad[$i] =
        RIGHT(task.origin, first + right.x, min(corner.y + (4 * right.y) + $i, p.columns - 1));
    #end
  }
  left_slice[slice_slot(left.x, left.y)] = rows_quad;
  right_slice[slice_slot(right.x, right.y)] = columns_quad;
}

fn multiply_tiles(group: i32, lane: i32) {
  let corner = vec2i(group / p.across % p.down, group % p.across) * (4 * QUADS);
  let task = product_task(group / p.across / p.down);
  let own = vec2i(lane / 16, lane % 16);
  #for i SPAN
  #for j SPAN
  #for r 4
  var sums$i_$j_$r = vec4f();
  #end
  #end
  #end
  for (var first = task.begin; first < task.end; first += 16) {
    #for i SPAN
    load_slices(task, corner, first, lane + (256 * $i));
    #end
    workgroupBarrier();
    for (var k = 0; k < 16; k++) {
      #for i SPAN
      let left$i = left_slice[slice_slot(k, own.x + (16 * $i))];
      let right$i = right_slice[slice_slot(k, own.y + (16 * $i))];
      #end
      #for i SPAN
      #for j SPAN
      #for r 4
      sums$i_$j_$r = fma(vec4f(left$i[$r]), right$j, sums$i_$j_$r);
      #end
      #end
      #end
    }
    workgroupBarrier();
  }
  #for i SPAN
  #for j SPAN
  for (var c = 0; c < 16; c++) {
    let upper = select(sums$i_$j_0, sums$i_$j_1, (c & 4) != 0);
    let lower = select(sums$i_$j_2, sums$i_$j_3, (c & 4) != 0);
    let at = corner + (4 * (own + (16 * vec2i($i, $j)))) + vec2i(c / 4, c % 4);
    put_product(task, at.x, at.y, select(upper, lower, c >= 8)[c % 4]);
  }
  #end
  #end
}

// For a software adapter, where barriers and shared memory are slow. Each thread takes STRIP_ROWS
// rows of STRIP_COLUMNS columns. All of a workgroup's take the same rows, and so load those as one.
fn multiply_strips(group: i32, lane: i32) {
  let row = group / p.across % p.down * STRIP_ROWS;
  let column = (group % p.across * THREADS * STRIP_COLUMNS) + lane;
  let task = product_task(group / p.across / p.down);
  #for i STRIP_ROWS
  #for j STRIP_COLUMNS
  var sum$i_$j = 0.0f;
  #end
  #end
  for (var k = task.begin; k < task.end; k++) {
    #for j STRIP_COLUMNS
    let right$j = RIGHT(task.origin, k, min(column + ($j * THREADS), p.columns - 1));
    #end
    #for i STRIP_ROWS
    let left$i = left_at(task.origin, min(row + $i, p.rows - 1), k);
    #for j STRIP_COLUMNS
    sum$i_$j = fma(left$i, right$j, sum$i_$j);
    #end
    #end
  }
  let sums = array(
  #for i STRIP_ROWS
  #for j STRIP_COLUMNS
      sum$i_$j,
  #end
  #end
  );
  for (var i = 0; i < STRIP_ROWS * STRIP_COLUMNS; i++) {
    put_product(task, row + (i / STRIP_COLUMNS), column + (i % STRIP_COLUMNS * THREADS), sums[i]);
  }
}
