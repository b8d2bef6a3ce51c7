// Integers compute in 64 bits, as in the shared kernels. They are pairs of words with the low one
// first, which is how a GPU computes with them anyway, so no adapter needs a feature for them.
// The functions are those of shared/ops/core/arithmetic.h.

alias Long = vec2u;
alias ULong = vec2u;

fn long_of(x: i32) -> Long { return Long(u32(x), u32(x >> 31u)); }
fn Integer_number(x: f32) -> T { return long_of(i32(x)); }

// These two give 0 for a count of 64 or more.

fn shift_up(x: ULong, count: u32) -> ULong {
  let within = count & 31u;
  let low = x.x << within;
  let high = (x.y << within) | ((x.x >> 1u) >> (31u - within));
  return select(select(ULong(low, high), ULong(0u, low), count >= 32u), ULong(), count >= 64u);
}

fn shift_down(x: ULong, count: u32) -> ULong {
  let within = count & 31u;
  let high = x.y >> within;
  let low = (x.x >> within) | ((x.y << 1u) << (31u - within));
  return select(select(ULong(low, high), ULong(high, 0u), count >= 32u), ULong(), count >= 64u);
}

fn leading_zeros(x: ULong) -> u32 {
  return select(countLeadingZeros(x.y), 32u + countLeadingZeros(x.x), x.y == 0u);
}

fn wide_product(left: u32, right: u32) -> ULong {
  let u = vec2u(left & 0xffffu, left >> 16u);
  let v = vec2u(right & 0xffffu, right >> 16u);
  let first = (u.y * v.x) + ((u.x * v.x) >> 16u);
  let second = (u.x * v.y) + (first & 0xffffu);
  return ULong(left * right, (u.y * v.y) + (first >> 16u) + (second >> 16u));
}

// The upper half of the product's 128 bits.
fn high_product(u: ULong, v: ULong) -> ULong {
  let first = ULong_plus(wide_product(u.y, v.x), ULong(wide_product(u.x, v.x).y, 0u));
  let second = ULong_plus(wide_product(u.x, v.y), ULong(first.x, 0u));
  return ULong_plus(ULong_plus(wide_product(u.y, v.y), ULong(first.y, 0u)), ULong(second.y, 0u));
}

fn Integer_plus(u: T, v: T) -> T {
  let low = u.x + v.x;
  return T(low, u.y + v.y + u32(low < u.x));
}

fn Integer_minus(u: T, v: T) -> T { return T(u.x - v.x, u.y - v.y - u32(u.x < v.x)); }
fn Integer_negated(x: T) -> T { return T_minus(T(), x); }

fn Integer_times(u: T, v: T) -> T {
  return wide_product(u.x, v.x) + T(0u, (u.x * v.y) + (u.y * v.x));
}

fn Integer_is_nan(x: T) -> bool { return false; }
fn Integer_is_inf(x: T) -> bool { return false; }
fn Integer_is_zero(x: T) -> bool { return (x.x | x.y) == 0u; }
fn Long_is_negative(x: Long) -> bool { return i32(x.y) < 0; }
fn ULong_is_negative(x: ULong) -> bool { return false; }
fn Integer_magnitude(x: T) -> ULong { return select(x, T_negated(x), T_is_negative(x)); }

fn Integer_equal(u: T, v: T) -> bool { return all(u == v); }
fn ULong_less(u: ULong, v: ULong) -> bool { return select(u.y < v.y, u.x < v.x, u.y == v.y); }
fn Long_less(u: Long, v: Long) -> bool { return select(i32(u.y) < i32(v.y), u.x < v.x, u.y == v.y); }
fn Integer_less_equal(u: T, v: T) -> bool { return !T_less(v, u); }

fn shift_count(count: ULong) -> u32 { return select(64u, count.x, count.y == 0u); }
fn Integer_shifted_left(x: T, count: T) -> T { return shift_up(x, shift_count(count)); }

fn Integer_shifted_right(x: T, count: T) -> T {
  let flip = select(T(), ~T(), T_is_negative(x));
  return shift_down(x ^ flip, shift_count(count)) ^ flip;
}

// The divisor is not 0.
fn ULong_floor_quotient(dividend: ULong, divisor: ULong) -> ULong {
  if (dividend.y | divisor.y) == 0u { return ULong(dividend.x / divisor.x, 0u); }
  var rest = dividend;
  var quotient = ULong();
  for (var bit = i32(leading_zeros(divisor)) - i32(leading_zeros(dividend)); bit >= 0; bit--) {
    let part = shift_up(divisor, u32(bit));
    let fits = !ULong_less(rest, part);
    rest = select(rest, ULong_minus(rest, part), fits);
    quotient = shift_up(quotient, 1u) | ULong(u32(fits), 0u);
  }
  return quotient;
}

fn Long_floor_quotient(dividend: Long, divisor: Long) -> Long {
  let size = ULong_floor_quotient(Long_magnitude(dividend), Long_magnitude(divisor));
  if Long_is_negative(dividend) == Long_is_negative(divisor) { return size; }
  let truncated = Long_negated(size);
  return select(~size, truncated, all(Long_times(truncated, divisor) == dividend));
}

fn Integer_floor_remainder(dividend: T, divisor: T) -> T {
  return T_minus(dividend, T_times(T_floor_quotient(dividend, divisor), divisor));
}

fn Integer_power(base: T, exponent: T) -> T {
  if T_is_negative(exponent) && any(T_magnitude(base) != T(1u, 0u)) { return T(); }
  var result = T(1u, 0u);
  var square = base;
  for (var bits = exponent; !T_is_zero(bits); bits = shift_down(bits, 1u)) {
    result = select(result, T_times(result, square), (bits.x & 1u) != 0u);
    square = T_times(square, square);
  }
  return result;
}
