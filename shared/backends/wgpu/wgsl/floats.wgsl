// This is the basic arithmetic of floats, as in shared/ops/core/arithmetic.h.
//
// A shader compiler may assume that there are no NaNs or infinities, and may regroup sums and
// products. So special values are told by their bits, and `opaque` hides a value from the compiler.

alias Float = f32;
alias Double = f64;

// The bits of the mantissa, with its leading 1.
const Float_DIGITS: i32 = 24;
const Double_DIGITS: i32 = 53;
// The exponents of normal numbers go from 1 minus this up to this.
const Float_TOP: i32 = 127;
const Double_TOP: i32 = 1023;

fn Float_bits(x: Float) -> Bits { return encode_float32(x); }
fn Double_bits(x: Double) -> Bits { return encode_float64(x); }
fn Float_of_bits(bits: Bits) -> Float { return decode_float32(bits); }
fn Double_of_bits(bits: Bits) -> Double { return decode_float64(bits); }

fn Float_sign_mask() -> Bits { return Bits(0x80000000u, 0u); }
fn Double_sign_mask() -> Bits { return Bits(0u, 0x80000000u); }
fn Float_exponent_mask() -> Bits { return Bits(0x7f800000u, 0u); }
fn Double_exponent_mask() -> Bits { return Bits(0u, 0x7ff00000u); }

// Of a normal number's exponent.
fn Float_power_of_two(exponent: i32) -> Float { return bitcast<f32>(u32(exponent + 127) << 23u); }
fn Double_power_of_two(exponent: i32) -> Double {
  return Double_of_bits(Bits(0u, u32(exponent + 1023) << 20u));
}

fn Real_opaque(x: T) -> T { return T_of_bits(T_bits(x) ^ Bits(u32(p.zero), 0u)); }
fn Real_number(x: T) -> T { return T_opaque(x); }
fn Real_infinity() -> T { return T_of_bits(T_exponent_mask() | Bits(u32(p.zero), 0u)); }

fn Real_nan() -> T {
  return T_of_bits(T_exponent_mask() | shift_down(T_exponent_mask(), 1u) | Bits(u32(p.zero), 0u));
}

fn Real_magnitude_bits(x: T) -> Bits { return T_bits(x) & ~T_sign_mask(); }
fn Real_is_nan(x: T) -> bool { return ULong_less(T_exponent_mask(), T_magnitude_bits(x)); }
fn Real_is_inf(x: T) -> bool { return all(T_magnitude_bits(x) == T_exponent_mask()); }
fn Real_is_finite(x: T) -> bool { return ULong_less(T_magnitude_bits(x), T_exponent_mask()); }
fn Real_is_zero(x: T) -> bool { return all(T_magnitude_bits(x) == Bits()); }
fn Real_sign_bit(x: T) -> bool { return any((T_bits(x) & T_sign_mask()) != Bits()); }

fn Real_with_sign(x: T, is_negative: bool) -> T {
  return T_of_bits(T_magnitude_bits(x) | select(Bits(), T_sign_mask(), is_negative));
}

// An integer that sorts as the number does, with both zeros alike.
fn Real_rank(x: T) -> Long {
  return select(T_magnitude_bits(x), Long_negated(T_magnitude_bits(x)), T_sign_bit(x));
}

fn Float_rank(x: Float) -> Long {
  let magnitude = i32(Float_magnitude_bits(x).x);
  return Long(0u, u32(select(magnitude, -magnitude, Float_sign_bit(x))));
}

fn Real_are_ordered(u: T, v: T) -> bool { return !(T_is_nan(u) | T_is_nan(v)); }
fn Real_less(u: T, v: T) -> bool { return T_are_ordered(u, v) & Long_less(T_rank(u), T_rank(v)); }
fn Real_equal(u: T, v: T) -> bool { return T_are_ordered(u, v) & all(T_rank(u) == T_rank(v)); }
fn Real_is_negative(x: T) -> bool { return T_less(x, 0.0); }

fn Real_less_equal(u: T, v: T) -> bool {
  return T_are_ordered(u, v) & !Long_less(T_rank(v), T_rank(u));
}

fn Any_larger(u: T, v: T) -> T { return select(v, u, T_less(v, u) | T_is_nan(u)); }
fn Any_smaller(u: T, v: T) -> T { return select(v, u, T_less(u, v) | T_is_nan(u)); }

fn Real_plus(u: T, v: T) -> T { return u + v; }
fn Real_minus(u: T, v: T) -> T { return u - v; }
fn Real_times(u: T, v: T) -> T { return u * v; }
fn Real_divided(u: T, v: T) -> T { return u / v; }
fn Real_negated(x: T) -> T { return -x; }
fn Real_floor(x: T) -> T { return floor(x); }
fn Real_ceil(x: T) -> T { return ceil(x); }
fn Real_rint(x: T) -> T { return round(x); }
fn Real_trunc(x: T) -> T { return trunc(x); }

// A finite number's magnitude is `mantissa` times 2 to the `exponent`. The mantissa has all of the
// type's digits, even for a subnormal number.
struct Parts { mantissa: ULong, exponent: i32 }

fn Real_parts(x: T) -> Parts { return T_parts_of_bits(T_magnitude_bits(x)); }

fn Real_parts_of_bits(magnitude: Bits) -> Parts {
  let places = u32(T_DIGITS - 1);
  let field = i32(shift_down(magnitude, places).x);
  let stored = magnitude & ~T_exponent_mask();
  let lowest = 2 - T_TOP - T_DIGITS;
  if field != 0 { return Parts(stored | shift_up(ULong(1u, 0u), places), lowest + field - 1); }
  let missing = leading_zeros(stored) - (63u - places);
  return Parts(shift_up(stored, missing), lowest - i32(missing));
}

// The mantissa as a number from 1 up to 2.
fn Real_significand(parts: Parts) -> T {
  return T_of_bits((parts.mantissa & ~T_exponent_mask()) | T_bits(T_opaque(1.0)));
}

// x times 2 to the exponent, which may be out of a normal number's range.
fn Real_scaled(x: T, exponent: i32) -> T {
  let bounded = clamp(exponent, 2 - (2 * T_TOP), 2 * T_TOP);
  let first = bounded >> 1u;
  return T_opaque(x * T_power_of_two(first)) * T_power_of_two(bounded - first);
}

// The exact remainder with the dividend's sign, by long division of the mantissas.
fn Real_fmod(dividend: T, divisor: T) -> T {
  if !T_is_finite(dividend) || T_is_nan(divisor) || T_is_zero(divisor) { return T_nan(); }
  if ULong_less(T_magnitude_bits(dividend), T_magnitude_bits(divisor)) { return dividend; }
  let top = T_parts(dividend);
  let bottom = T_parts(divisor);
  var rest = top.mantissa;
  for (var exponent = top.exponent; exponent >= bottom.exponent; exponent--) {
    let reduced = select(ULong_minus(rest, bottom.mantissa), rest, ULong_less(rest, bottom.mantissa));
    rest = shift_up(reduced, 1u);
  }
  return T_with_sign(T_scaled(T_from_ULong(rest), bottom.exponent - 1), T_sign_bit(dividend));
}

fn Real_is_against(rest: T, divisor: T) -> bool {
  return !T_is_zero(rest) && T_is_negative(rest) != T_is_negative(divisor);
}

fn Real_floor_remainder(dividend: T, divisor: T) -> T {
  let rest = T_fmod(dividend, divisor);
  return select(rest, rest + divisor, T_is_against(rest, divisor));
}

fn Real_floor_quotient(dividend: T, divisor: T) -> T {
  if T_is_zero(divisor) { return dividend / divisor; }
  let rest = T_fmod(dividend, divisor);
  return round(T_opaque(dividend - rest) / divisor) - T(T_is_against(rest, divisor));
}

// A GPU's division may be two units off, which would move a tie between two codes.
fn rounded_quotient(dividend: Float, divisor: Float) -> Float {
  if !Float_is_finite(dividend) || !Float_is_finite(divisor) || Float_is_zero(dividend) ||
     Float_is_zero(divisor) { return dividend / divisor; }
  let top = Float_parts(dividend);
  let bottom = Float_parts(divisor);
  var rest = top.mantissa.x;
  var digits = 0u;
  for (var i = 0; i < 28; i++) {
    let fits = rest >= bottom.mantissa.x;
    rest = (rest - select(0u, bottom.mantissa.x, fits)) << 1u;
    digits = (digits << 1u) | u32(fits);
  }
  let size = Float_scaled(f32(digits | u32(rest != 0u)), top.exponent - bottom.exponent - 27);
  return Float_with_sign(size, Float_sign_bit(dividend) != Float_sign_bit(divisor));
}
