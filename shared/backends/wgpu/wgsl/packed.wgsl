// These make elements of quantized, NF4 and AWQ tensors, as shared/kernels does.

// With no exponent bits, the codes are integers.
fn encode_code(number: Float) -> u32 {
  if Float_is_nan(number) { return 0u; }
  if EXPONENT_BITS != 0 {
    return encode_small_float(number, u32(max(EXPONENT_BITS, 1)), MANTISSA_BITS, u32(p.highest));
  }
  return u32(i32(round(clamp(number, f32(p.lowest), f32(p.highest))))) & ((1u << CODE_BITS) - 1u);
}

fn decode_code(code: u32) -> Float {
  if EXPONENT_BITS == 0 { return f32(i32(code << (32u - CODE_BITS)) >> (32u - CODE_BITS)); }
  if EXPONENT_BITS == 5 { return decode_float16(Bits(code << 8u, 0u)); }
  if EXPONENT_BITS == 4 && (code & 0x7fu) == 0x7fu { return Float_nan(); }
  return decode_small_float(code, u32(max(EXPONENT_BITS, 1)), MANTISSA_BITS);
}

fn scale_of(i: i32) -> Float { return scales(i / p.block * p.scales_step); }

fn quantize_element(point: i32) -> Long {
  var codes_so_far = 0u;
  var i = point * (8 / CODE_BITS);
  for (var shift = 0u; shift < 8u && i < p.values; shift += CODE_BITS) {
    let number = rounded_quotient(Float_from_T(x(i * p.x_step)), scale_of(i));
    codes_so_far |= encode_code(number) << shift;
    i++;
  }
  return Long(codes_so_far, 0u);
}

fn dequantize_element(point: i32) -> T {
  let i = p.first + places(point).x;
  let byte = codes(i / (8 / CODE_BITS) * p.codes_step).x;
  let code = (byte >> u32(i % (8 / CODE_BITS) * CODE_BITS)) & ((1u << CODE_BITS) - 1u);
  return T_from_Float(decode_code(code) * scale_of(i));
}

// A choice between constants is quicker than an array, which a GPU would keep in memory.
fn nf4_level(code: u32) -> Float {
  const LEVELS = array<f32, 16>(NF4_LEVELS);
  let is_set = (vec4u(code) & vec4u(1u, 2u, 4u, 8u)) != vec4u();
  #for i 4
  let four$i = vec4f(LEVELS[4 * $i], LEVELS[(4 * $i) + 1], LEVELS[(4 * $i) + 2], LEVELS[(4 * $i) + 3]);
  #end
  let four = select(select(four0, four1, is_set.z), select(four2, four3, is_set.z), is_set.w);
  let two = select(four.xy, four.zw, is_set.y);
  return select(two.x, two.y, is_set.x);
}

fn nf4_element(point: i32) -> Float {
  let i = p.first + point;
  let byte = codes((i >> 1u) * p.codes_step).x;
  return nf4_level(select(byte >> 4u, byte, (i & 1) != 0)) * scale_of(i);
}

fn nf4_right(origin: vec4i, k: i32, column: i32) -> Float {
  return nf4_element((column * p.depth) + k);
}

fn awq_code(word: Long, column: i32) -> i32 {
  return i32((word.x >> u32(((column & 6) * 2) + ((column & 1) * 16))) & 15u);
}

fn awq_right(origin: vec4i, k: i32, column: i32) -> Float {
  let run = k / p.group_size;
  let code = awq_code(codes((k * p.codes_row) + ((column >> 3u) * p.codes_step)), column);
  let zero = awq_code(zeros((run * p.zeros_row) + ((column >> 3u) * p.zeros_step)), column);
  return f32(code - zero) * scales((run * p.scales_row) + (column * p.scales_step));
}

fn awq_element(point: i32) -> Float { return awq_right(vec4i(), point / p.outputs, point % p.outputs); }
