// These are the functions of <cmath>, to within a few units in the last place. WGSL's own may be
// thousands of units off, say nothing of NaN, and don't exist for f64.
//
// Each reduces its argument to a small one, and then sums T_TERMS terms of a Taylor series.

const Float_TERMS = 7;
const Double_TERMS = 14;
const LN2 = 0.693147180559945309;
const LOG2_E = 1.442695040888963407;
const PI = 3.141592653589793238;

fn Real_sqrt(x: T) -> T {
  if T_is_negative(x) { return T_nan(); }
  if T_is_zero(x) || !T_is_finite(x) { return x; }
  if any((T_bits(x) & T_exponent_mask()) != Bits()) { return sqrt(x); }
  let parts = T_parts(x);
  let exponent = parts.exponent + T_DIGITS - 1;
  return T_scaled(sqrt(T_significand(parts) * T(1 + (exponent & 1))), exponent >> 1u);
}

// For magnitudes up to ln(2) / 2.
fn Real_expm1_near_zero(x: T) -> T {
  var series = T(1.0);
  #for i T_TERMS
  series = 1.0 + (series * (x * (1.0 / (T_TERMS + 1.0 - $i))));
  #end
  return series * x;
}

fn Real_exp(x: T) -> T {
  let bounded = clamp(x, -T(T_TOP), T(T_TOP));
  let doublings = round(bounded * LOG2_E);
  // The first part of ln(2) is short, so that its product is exact.
  let rest = T_opaque(bounded - (doublings * 0.693359375)) + (doublings * 2.121944400546905828e-4);
  return select(T_scaled(1.0 + T_expm1_near_zero(rest), i32(doublings)), x, T_is_nan(x));
}

// For softmax, whose arguments are at most 0. WGSL's own loses digits only where the result is tiny.
fn Float_quick_exp(x: Float) -> Float { return select(exp(max(x, -110.0)), x, Float_is_nan(x)); }
fn Double_quick_exp(x: Double) -> Double { return Double_exp(x); }

fn Real_expm1(x: T) -> T {
  return select(T_exp(x) - 1.0, T_expm1_near_zero(x), T_less(abs(x), 0.35));
}

// From sqrt(1 / 2) - 1 to sqrt(2) - 1, it is 2 * atanh(x / (2 + x)).
fn Real_log1p_near_zero(x: T) -> T {
  let ratio = x / (2.0 + x);
  let square = ratio * ratio;
  var series = T(0.0);
  #for i T_TERMS
  series = (series * square) + (2.0 / ((2.0 * (T_TERMS - $i)) - 1.0));
  #end
  return series * ratio;
}

// The logarithm of a finite magnitude, as a count of doublings and the natural one of the rest.
fn Real_log_parts(x: T) -> vec2<T> {
  let parts = T_parts(x);
  let significand = T_significand(parts);
  let is_high = significand > 1.4142;
  let rest = T_opaque((significand * select(T(1.0), T(0.5), is_high)) - 1.0);
  return vec2<T>(T(parts.exponent + T_DIGITS - 1 + i32(is_high)), T_log1p_near_zero(rest));
}

fn Real_logarithm(x: T, of_two: T, of_e: T) -> T {
  if T_is_zero(x) { return -T_infinity(); }
  if T_sign_bit(x) { return T_nan(); }
  if !T_is_finite(x) { return x; }
  let parts = T_log_parts(x);
  return (parts.x * of_two) + (parts.y * of_e);
}

fn Real_log(x: T) -> T { return T_logarithm(x, LN2, 1.0); }
fn Real_log2(x: T) -> T { return T_logarithm(x, 1.0, LOG2_E); }
fn Real_log10(x: T) -> T { return T_logarithm(x, 0.301029995663981195, 0.434294481903251828); }

fn Real_log1p(x: T) -> T {
  if T_less(-0.29, x) && T_less(x, 0.41) { return T_log1p_near_zero(x); }
  return T_log(1.0 + x);
}

// Squaring keeps small whole powers of whole numbers exact.
fn Real_whole_power(base: T, exponent: i32) -> T {
  var result = T(1.0);
  var square = select(base, 1.0 / base, exponent < 0);
  for (var bits = abs(exponent); bits != 0; bits >>= 1u) {
    result = select(result, result * square, (bits & 1) != 0);
    square *= square;
  }
  return result;
}

// Of a magnitude that is finite and not 0.
fn Real_any_power(base: T, exponent: T) -> T {
  let parts = T_log_parts(base);
  let limit = T(2 * T_TOP);
  let estimate = exponent * (parts.x + (parts.y * LOG2_E));
  if abs(estimate) > limit { return select(T(0.0), T_infinity(), estimate > 0.0); }
  // The exponent's first part is short, so that its product with the doublings is exact.
  let head = T_opaque(select(round(exponent * 256.0) / 256.0, exponent, abs(exponent) > 65536.0));
  let doublings = round(estimate);
  let rest = T_opaque((head * parts.x) - doublings) + (T_opaque(exponent - head) * parts.x);
  return T_scaled(T_exp((rest * LN2) + (exponent * parts.y)), i32(doublings));
}

fn Real_power(base: T, exponent: T) -> T {
  if T_is_zero(exponent) || T_equal(base, 1.0) { return 1.0; }
  if !T_are_ordered(base, exponent) { return T_nan(); }
  let is_whole = T_equal(floor(exponent), exponent);
  if is_whole && abs(exponent) <= 32.0 { return T_whole_power(base, i32(exponent)); }
  let is_odd = is_whole && !T_equal(floor(exponent * 0.5), exponent * 0.5);
  let is_negative = T_sign_bit(base) && is_odd;
  if T_equal(base, -1.0) && is_whole { return T_with_sign(T_opaque(1.0), is_negative); }
  if T_is_zero(base) || T_is_inf(base) || T_is_inf(exponent) {
    let grows = T_less(1.0, abs(base)) != T_sign_bit(exponent);
    return T_with_sign(select(T(0.0), T_infinity(), grows), is_negative);
  }
  if T_sign_bit(base) && !is_whole { return T_nan(); }
  return T_with_sign(T_any_power(base, exponent), is_negative);
}

// 64 zeros, and then the binary places of 2 / pi.
var<private> two_over_pi: array<u32, 38> = array<u32, 38>(
    0x00000000, 0x00000000, 0xa2f9836e, 0x4e441529, 0xfc2757d1, 0xf534ddc0, 0xdb629599, 0x3c439041,
    0xfe5163ab, 0xdebbc561, 0xb7246e3a, 0x424dd2e0, 0x06492eea, 0x09d1921c, 0xfe1deb1c, 0xb129a73e,
    0xe88235f5, 0x2ebb4484, 0xe99c7026, 0xb45f7e41, 0x3991d639, 0x835339f4, 0x9c845f8b, 0xbdf9283b,
    0x1ff897ff, 0xde05980f, 0xef2f118b, 0x5a0a6d1f, 0x6d367ecf, 0x27cb09b7, 0x4f463f66, 0x9e5fea2d,
    0x7527bac7, 0xebe5f17b, 0x3d0739f7, 0x8a5292ea, 0x6bfb5fb1, 0x1f8d5d08);

fn places_of_two_over_pi(first: u32) -> u32 {
  return shift_up(ULong(two_over_pi[(first / 32u) + 1u], two_over_pi[first / 32u]), first % 32u).y;
}

// A finite magnitude as a count of right angles, modulo 4, and a rest of at most pi / 4. It is Payne
// and Hanek's way: only 128 of the places of 2 / pi can matter to any one exponent.
fn Real_right_angles(x: T) -> vec2<T> {
  if abs(x) < 0.785 { return vec2<T>(0.0, abs(x)); }
  let parts = T_parts(x);
  let first = u32(parts.exponent + 62);
  let high = ULong(places_of_two_over_pi(first + 32u), places_of_two_over_pi(first));
  let low = ULong(places_of_two_over_pi(first + 96u), places_of_two_over_pi(first + 64u));
  // This has two bits before its point.
  let turns = ULong_plus(ULong_times(parts.mantissa, high), high_product(parts.mantissa, low));
  let nearest = (turns.y + 0x20000000u) >> 30u;
  let beyond = T(ULong_times(parts.mantissa, low).y) * T_power_of_two(-32);
  let rest = T_from_Long(turns - ULong(0u, nearest << 30u)) + beyond;
  return vec2<T>(T(nearest), rest * T_power_of_two(-62) * (PI / 2.0));
}

// The sine and the cosine.
fn Real_sincos(x: T) -> vec2<T> {
  if !T_is_finite(x) { return vec2<T>(T_nan()); }
  let reduced = T_right_angles(x);
  let square = reduced.y * reduced.y;
  var series = vec2<T>(1.0);
  #for i T_TERMS
  {
    const n = 2.0 * (T_TERMS - $i);
    series = 1.0 - (series * (square * vec2<T>(1.0 / (n * (n + 1.0)), 1.0 / (n * (n - 1.0)))));
  }
  #end
  let quadrant = i32(reduced.x);
  let near = vec2<T>(series.x * reduced.y, series.y);
  let turned = select(near, vec2<T>(near.y, -near.x), (quadrant & 1) != 0);
  let whole = select(turned, -turned, (quadrant & 2) != 0);
  return vec2<T>(select(whole.x, -whole.x, T_sign_bit(x)), whole.y);
}

fn Real_sin(x: T) -> T { return T_sincos(x).x; }
fn Real_cos(x: T) -> T { return T_sincos(x).y; }

fn Real_tan(x: T) -> T {
  let both = T_sincos(x);
  return both.x / both.y;
}

// From 0 to 1. Above tan(pi / 12) it takes pi / 6 away first.
fn Real_atan_to_one(x: T) -> T {
  const ROOT3 = 1.732050807568877294;
  let is_high = x > 0.26795;
  let rest = select(x, ((x * ROOT3) - 1.0) / (x + ROOT3), is_high);
  let square = rest * rest;
  var series = T(0.0);
  #for i T_TERMS
  series = (1.0 / ((2.0 * (T_TERMS - $i)) - 1.0)) - (series * square);
  #end
  return (series * rest) + select(T(0.0), T(PI / 6.0), is_high);
}

fn Real_atan2(rise: T, run: T) -> T {
  if !T_are_ordered(rise, run) { return T_nan(); }
  let is_steep = T_less(abs(run), abs(rise));
  var slope = select(abs(rise), abs(run), is_steep) / select(abs(run), abs(rise), is_steep);
  if T_is_inf(rise) && T_is_inf(run) { slope = 1.0; }
  if T_is_zero(rise) || T_is_zero(run) { slope = 0.0; }
  var angle = T_atan_to_one(slope);
  angle = select(angle, (PI / 2.0) - angle, is_steep);
  return T_with_sign(select(angle, PI - angle, T_sign_bit(run)), T_sign_bit(rise));
}

fn Real_other_side(x: T) -> T { return T_sqrt(T_opaque(1.0 - x) * T_opaque(1.0 + x)); }
fn Real_atan(x: T) -> T { return T_atan2(x, T_opaque(1.0)); }
fn Real_asin(x: T) -> T { return T_atan2(x, T_other_side(x)); }
fn Real_acos(x: T) -> T { return T_atan2(T_other_side(x), x); }

// exp(|x|) / 2, which may be finite where exp(|x|) is not.
fn Real_half_exp(x: T) -> T {
  let root = T_exp(abs(x) * 0.5);
  return T_opaque(root * 0.5) * root;
}

fn Real_cosh(x: T) -> T {
  let rising = T_half_exp(x);
  return rising + (0.25 / rising);
}

fn Real_sinh(x: T) -> T {
  if !T_less(abs(x), 20.0) { return T_with_sign(T_half_exp(x), T_sign_bit(x)); }
  let grown = T_opaque(T_expm1(abs(x)));
  return T_with_sign(0.5 * (grown + (grown / (grown + 1.0))), T_sign_bit(x));
}

fn Real_tanh(x: T) -> T {
  let grown = T_opaque(T_expm1(2.0 * abs(x)));
  return T_with_sign(select(grown / (grown + 2.0), 1.0, T_less(20.0, abs(x))), T_sign_bit(x));
}

// These are Chebyshev fits of (1 + 2x) * exp(x * x) * erfc(x) in t = (x - 3) / (x + 3), from 0 to
// where erfc underflows.

fn Float_erfc_fit(t: Float) -> Float {
  const FIT = array(-0.00018601551, 0.00218344053, 0.00219773276, -0.0240007334, 0.0683717823,
                    -0.119221884, 0.129640348, -0.0475660059, -0.135620977, 1.2530081);
  var series = Float(0.0);
  #for i 10
  series = (series * t) + FIT[$i];
  #end
  return series;
}

fn Double_erfc_fit(t: Double) -> Double {
  const FIT = array(
      6.81001876976702e-10, 2.3552000078386435e-08, 6.06221173773519e-08, -1.268298328717722e-07,
      -5.593378478175356e-07, 3.5560443974134763e-07, 3.4264997190127335e-06,
      -7.377593183186521e-07, -2.0077652703152137e-05, 4.954399835105204e-06,
      0.0001250920411484349, -0.00010516160868371944, -0.0007798307921069393,
      0.0018886907272464507, 0.002529391633518944, -0.023770514959693387, 0.06830802735655056,
      -0.1192736634130472, 0.12964515870235635, -0.04756229435349816, -0.13562110612457726,
      1.2530080582697298);
  var series = Double(0.0);
  #for i 22
  series = (series * t) + FIT[$i];
  #end
  return series;
}

fn Real_erfc(x: T) -> T {
  let size = min(abs(x), 30.0);
  let tail = T_erfc_fit((size - 3.0) / (size + 3.0)) / (1.0 + (2.0 * size)) * T_exp(-size * size);
  return select(select(tail, 2.0 - tail, T_sign_bit(x)), x, T_is_nan(x));
}

fn Real_erf(x: T) -> T {
  if !T_less(abs(x), 0.5) { return T_with_sign(1.0 - T_erfc(abs(x)), T_sign_bit(x)); }
  var series = T(1.0);
  #for i T_TERMS
  {
    const n = T_TERMS - $i + 0.0;
    series = 1.0 - (series * (x * x * (((2.0 * n) - 1.0) / (n * ((2.0 * n) + 1.0)))));
  }
  #end
  return series * x * 1.128379167095512574;
}
