// In these kernels each thread makes one element, or one pack of WIDTH neighbours.

// `operation` takes an element of each of `a`, `b` and `c`.
fn map_packs(group: i32, lane: i32) {
  let point = ((group * THREADS) + lane) * WIDTH;
  if point >= p.count { return; }
  let at = places(point);
  let first = a_pack(at.x);
  let second = b_pack(at.y);
  let third = c_pack(at.z);
  set_y_pack(at.w, array(
  #for i WIDTH
      operation(first[$i], second[$i], third[$i]),
  #end
  ));
}

// The result is contiguous, and ELEMENT makes its element of that number.
fn generate(group: i32, lane: i32) {
  let point = (group * THREADS) + lane;
  if point < p.count { set_y(point, ELEMENT(point)); }
}

// Only the first thread to come writes its value, so that it can't be a mixture of two.
fn raise_fault(value: Long) {
  if atomicExchange(&fault_0[0], 1u) != 0u { return; }
  atomicStore(&fault_0[2], value.x);
  atomicStore(&fault_0[3], value.y);
}

fn arange_element(point: i32) -> T {
  return T_plus(start(), T_times(T_from_ULong(ULong(u32(point), 0u)), increment()));
}

// The random numbers are those of shared/kernels/random.h.

fn philox(block: u32) -> vec4u {
  var key = seed();
  var words = vec4u(block, 0u, 0u, 0u);
  for (var i = 0; i < 10; i++) {
    let left = wide_product(0xd2511f53u, words.x);
    let right = wide_product(0xcd9e8d57u, words.z);
    words = vec4u(right.y ^ words.y ^ key.x, right.x, left.y ^ words.w ^ key.y, left.x);
    key += vec2u(0x9e3779b9u, 0xbb67ae85u);
  }
  return words;
}

fn random_bits(point: i32) -> ULong {
  let words = philox(u32(point / 2));
  return select(words.xy, words.zw, (point & 1) != 0);
}

fn rand_element(point: i32) -> T {
  let kept = shift_down(random_bits(point), u32(64 - p.digits));
  return T_from_ULong(kept) * T_power_of_two(-p.digits);
}

fn randn_element(point: i32) -> T {
  let words = philox(u32(point / 2));
  let unit = T_power_of_two(-53);
  let rest = T_from_ULong(ULong_minus(ULong(0u, 1u << 21u), shift_down(words.xy, 11u))) * unit;
  let direction = T_sincos(T_from_ULong(shift_down(words.zw, 11u)) * unit * (2.0 * PI));
  return T_sqrt(-2.0 * T_log(rest)) * select(direction.y, direction.x, (point & 1) != 0);
}

fn randint_element(point: i32) -> T {
  return ULong_plus(lowest(), ULong_floor_remainder(random_bits(point), range()));
}
