// These convert between an element's bits and the type that it computes in. They use only integer
// arithmetic, so they are exact on a GPU that flushes subnormal numbers to zero.

// The low word comes first. A narrow element has zeros above it when it is read, and anything there
// when it is written.
alias Bits = vec2u;

fn decode_bool(bits: Bits) -> Long { return Long(u32(bits.x != 0u), 0u); }
fn decode_uint8(bits: Bits) -> Long { return bits; }
fn decode_uint16(bits: Bits) -> Long { return bits; }
fn decode_uint32(bits: Bits) -> Long { return bits; }
fn decode_uint64(bits: Bits) -> ULong { return bits; }
fn decode_int8(bits: Bits) -> Long { return long_of(i32(bits.x << 24u) >> 24u); }
fn decode_int16(bits: Bits) -> Long { return long_of(i32(bits.x << 16u) >> 16u); }
fn decode_int32(bits: Bits) -> Long { return long_of(i32(bits.x)); }
fn decode_int64(bits: Bits) -> Long { return bits; }
fn decode_bfloat16(bits: Bits) -> Float { return bitcast<f32>(bits.x << 16u); }
fn decode_float32(bits: Bits) -> Float { return bitcast<f32>(bits.x); }
fn decode_float64(bits: Bits) -> Double { return bitcast<f64>((u64(bits.y) << 32u) | u64(bits.x)); }

fn decode_float16(bits: Bits) -> Float {
  let code = bits.x;
  let special = ((code & 0x8000u) << 16u) | 0x7f800000u | ((code & 0x3ffu) << 13u);
  let finite = bitcast<u32>(decode_small_float(code, 5u, 10u));
  return bitcast<f32>(select(finite, special, (code & 0x7c00u) == 0x7c00u));
}

fn encode_bool(value: Long) -> Bits { return Bits(u32((value.x | value.y) != 0u), 0u); }
fn encode_uint8(value: Long) -> Bits { return value; }
fn encode_uint16(value: Long) -> Bits { return value; }
fn encode_uint32(value: Long) -> Bits { return value; }
fn encode_uint64(value: ULong) -> Bits { return value; }
fn encode_int8(value: Long) -> Bits { return value; }
fn encode_int16(value: Long) -> Bits { return value; }
fn encode_int32(value: Long) -> Bits { return value; }
fn encode_int64(value: Long) -> Bits { return value; }
fn encode_float32(value: Float) -> Bits { return Bits(bitcast<u32>(value), 0u); }

fn encode_float64(value: Double) -> Bits {
  let bits = bitcast<u64>(value);
  return Bits(u32(bits & 0xfffffffflu), u32(bits >> 32u));
}

fn encode_float16(value: Float) -> Bits {
  return Bits(select(encode_small_float(value, 5u, 10u, 0x7c00u), 0x7e00u, Float_is_nan(value)), 0u);
}

fn encode_bfloat16(value: Float) -> Bits {
  let bits = bitcast<u32>(value);
  let rounded = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
  return Bits(select(rounded, 0x7fc0u, Float_is_nan(value)), 0u);
}

// These two are SmallFloat's, from shared/tensor/small_float.h.

fn decode_small_float(code: u32, exponent_bits: u32, mantissa_bits: u32) -> Float {
  let sign_mask = 1u << (exponent_bits + mantissa_bits);
  let excess = (1u << (exponent_bits - 1u)) - 1u;
  let magnitude = code & (sign_mask - 1u);
  let subnormal = f32(magnitude) * Float_power_of_two(1 - i32(excess + mantissa_bits));
  let normal = (magnitude << (23u - mantissa_bits)) + ((127u - excess) << 23u);
  let bits = select(normal, bitcast<u32>(subnormal), (magnitude >> mantissa_bits) == 0u);
  return bitcast<f32>(bits | select(0u, 0x80000000u, (code & sign_mask) != 0u));
}

fn encode_small_float(value: Float, exponent_bits: u32, mantissa_bits: u32, largest: u32) -> u32 {
  let excess = (1u << (exponent_bits - 1u)) - 1u;
  let dropped = 23u - mantissa_bits;
  let rebias = (127u - excess) << 23u;
  let magnitude = bitcast<u32>(value) & 0x7fffffffu;
  let units = bitcast<f32>(magnitude) * Float_power_of_two(i32(excess + mantissa_bits) - 1);
  let half_up = (1u << (dropped - 1u)) - 1u + ((magnitude >> dropped) & 1u);
  let normal = (magnitude - rebias + half_up) >> dropped;
  let code = select(normal, u32(round(units)), magnitude < rebias + (1u << 23u));
  return min(code, largest) | (u32(Float_sign_bit(value)) << (exponent_bits + mantissa_bits));
}

// TO_from_FROM converts as ops::convert does.

fn Integer_from_Long(x: Long) -> T { return x; }
fn Integer_from_ULong(x: ULong) -> T { return x; }
fn Long_from_Float(x: Float) -> Long { return Float_bits_to_integer(Float_bits(x), true); }
fn ULong_from_Float(x: Float) -> ULong { return Float_bits_to_integer(Float_bits(x), false); }
fn Real_from_Float(x: Float) -> T { return T(x); }
fn Real_from_Double(x: Double) -> T { return T(x); }

fn Real_from_Long(x: Long) -> T {
  return T_with_sign(T_from_ULong(Long_magnitude(x)), Long_is_negative(x));
}

fn Double_from_ULong(x: ULong) -> Double {
  return Double_opaque(f64(x.y) * 4294967296.0) + f64(x.x);
}

// The lowest bit that is kept stands for all that are dropped, so that it is rounded only once.
fn Float_from_ULong(x: ULong) -> Float {
  let dropped = 32u - countLeadingZeros(x.y);
  let kept = shift_down(x, dropped);
  let is_inexact = any(shift_up(kept, dropped) != x);
  return f32(kept.x | u32(is_inexact)) * Float_power_of_two(i32(dropped));
}

fn Real_bits_to_integer(bits: Bits, is_signed: bool) -> Long {
  let magnitude = bits & ~T_sign_mask();
  let parts = T_parts_of_bits(magnitude);
  let whole_bits = parts.exponent + T_DIGITS;
  if whole_bits <= 0 || ULong_less(T_exponent_mask(), magnitude) { return Long(); }
  let is_negative = any(bits != magnitude);
  if is_negative && whole_bits > 63 { return Long(0u, 0x80000000u); }
  if whole_bits > select(64, 63, is_signed) {
    return Long(0xffffffffu, select(0xffffffffu, 0x7fffffffu, is_signed));
  }
  let whole = select(shift_down(parts.mantissa, u32(-parts.exponent)),
                     shift_up(parts.mantissa, u32(parts.exponent)), parts.exponent > 0);
  return select(whole, Long_negated(whole), is_negative);
}

// A cast takes a float64 as its bits, so that it needs no feature of the adapter.

fn Long_from_float64(bits: Bits) -> Long { return Double_bits_to_integer(bits, true); }
fn ULong_from_float64(bits: Bits) -> ULong { return Double_bits_to_integer(bits, false); }

fn Float_from_float64(bits: Bits) -> Float {
  let magnitude = bits & ~Double_sign_mask();
  if ULong_less(Double_exponent_mask(), magnitude) { return Float_nan(); }
  let parts = Double_parts_of_bits(magnitude);
  // The first significant bit is worth 2 to the `top`.
  let top = parts.exponent + Double_DIGITS - 1;
  let places = clamp(top + 149, -2, Float_DIGITS - 1);
  let digits = rounded_shift(parts.mantissa, u32(Double_DIGITS - 1 - places)).x;
  let code = select((u32(max(top + 126, 0)) << 23u) + digits, 0x7f800000u, top > Float_TOP);
  return bitcast<f32>(code | (bits.y & 0x80000000u));
}

// To the nearest, with ties to even. The count is from 1 to 63.
fn rounded_shift(x: ULong, count: u32) -> ULong {
  let kept = shift_down(x, count);
  let dropped = shift_up(x, 64u - count);
  let rounds_up = ULong_less(ULong(0u, 0x80000000u), dropped | ULong(kept.x & 1u, 0u));
  return ULong_plus(kept, ULong(u32(rounds_up), 0u));
}

// The mantissa times 2 to the exponent, which is 0 or a normal number.
fn float64_of(is_negative: bool, mantissa: ULong, exponent: i32) -> Bits {
  let sign_bits = select(Bits(), Double_sign_mask(), is_negative);
  if ULong_is_zero(mantissa) { return sign_bits; }
  let zeros = leading_zeros(mantissa);
  let field = u32(exponent + 62 + Double_TOP) - zeros;
  return ULong_plus(rounded_shift(shift_up(mantissa, zeros), 11u), Bits(0u, field << 20u)) | sign_bits;
}

fn float64_from_ULong(x: ULong) -> Bits { return float64_of(false, x, 0); }
fn float64_from_Long(x: Long) -> Bits { return float64_of(Long_is_negative(x), Long_magnitude(x), 0); }

fn float64_from_Float(x: Float) -> Bits {
  let bits = bitcast<u32>(x);
  if !Float_is_finite(x) {
    return Bits(bits << 29u, (bits & 0x80000000u) | 0x7ff00000u | ((bits & 0x7fffffu) >> 3u));
  }
  let parts = Float_parts(x);
  return float64_of(Float_sign_bit(x), parts.mantissa, parts.exponent);
}
