// These routines make each element from its own number, or from the same element of their inputs.

#include "shared/backends/wgpu/routines/routines.h"

namespace teletensor::wgpu {
namespace {

// A tensor, or else a number.
struct Source {
  Array array;
  Dispatch::Bits number;
};

// A number keeps the precision of the arithmetic.
Source source_of(const Plan& plan, std::size_t slot) {
  if (slot >= plan.arguments().count() || plan.arguments().is_tensor(slot))
    return {plan.input(slot)};
  const DType wide = widened(plan.dtype());
  return {{wide}, bits_of_number(slot, wide)};
}

Source bits_source_of(const Plan& plan, std::size_t slot) {
  if (plan.arguments().is_tensor(slot)) return {plan.input(slot).bits()};
  return {plan.input(slot).bits(), bits_of_number(slot, plan.dtype())};
}

// `body` is that of a function of `u`, `v` and `w`, which are elements of the sources.
void map(Plan& plan, DType dtype, const Array& to, std::vector<Source> sources,
         std::string_view body, const Array& fault = {}) {
  sources.resize(3);
  std::vector<Shape> strides;
  strides.reserve(sources.size() + 1);
  for (const Source& source : sources) strides.push_back(source.array.strides_for(to.sizes));
  strides.push_back(to.strides);
  const Walk places = walk_of(to.sizes, strides);
  Dispatch& dispatch = plan.add("map_packs", dtype, suits_packs(places) ? 4 : 1);
  std::string parameters;
  for (int i = 0; i < 3; ++i) {
    const auto& [array, number] = sources[i];
    const std::string name(1, "abc"[i]);
    number ? dispatch.repeat(name, array.dtype, number)
           : dispatch.read(name, array, packing_in(places, i));
    parameters += concat("uvw"[i], ": ", type_for(array.dtype), ", ");
  }
  dispatch.write("y", to, packing_in(places, 3))
      .write("fault", fault)
      .walk("places", places)
      .declare(concat("fn operation(", parameters, ") -> ", type_for(to.dtype), " { ", body, " }"))
      .for_each(places.count);
}

void map_arguments(Plan& plan, const std::string& result, bool divides) {
  const std::vector sources = {source_of(plan, 0), source_of(plan, 1)};
  if (!divides || kFloats.contains(plan.dtype()))
    return map(plan, plan.dtype(), plan.output(), sources, "return " + result + ";");
  map(plan, plan.dtype(), plan.output(), sources,
      "if T_is_zero(v) { raise_fault(v); return v; } return " + result + ";",
      plan.fault(ErrorKind::kValue, "an integer is divided by"));
}

Dispatch& draw(Plan& plan, const char* element) {
  return generate(plan, plan.output(), plan.dtype(), element)
      .value("seed", DType::kU64, &kernels::Frame::seed);
}

}  // namespace

void plan_map(Plan& plan, const Symbol& result, bool divides) {
  map_arguments(plan, result.text(), divides);
}

void plan_map(Plan& plan, const Truth& result, bool divides) {
  map_arguments(plan, "Long(u32(" + result.text + "), 0u)", divides);
}

void convert(Plan& plan, const Array& to, const Array& from) {
  if (to.dtype == from.dtype)
    return map(plan, DType::kU64, to.bits(), {{from.bits()}}, "return u;");
  if (to.dtype == DType::kF64)
    return map(plan, from.dtype, to.bits(), {{from}}, "return float64_from_T(u);");
  const std::string_view type = type_for(to.dtype);
  if (from.dtype == DType::kF64) {
    return map(plan, DType::kU64, to, {{from.bits()}},
               to.dtype == DType::kBool ? "return u & ~Double_sign_mask();"
                                        : concat("return ", type, "_from_float64(u);"));
  }
  map(plan, from.dtype, to, {{from}},
      to.dtype == DType::kBool ? "return Long(u32(!T_is_zero(u)), 0u);"
                               : concat("return ", type, "_from_T(u);"));
}

void fill(Plan& plan, const Array& to, Dispatch::Bits bits) {
  map(plan, DType::kU64, to.bits(), {{{DType::kU64}, std::move(bits)}}, "return u;");
}

Dispatch& generate(Plan& plan, const Array& to, DType dtype, const char* element) {
  return plan.add("generate", dtype).choose("ELEMENT", element).write("y", to);
}

void plan_op(ops::Where /*op*/, Plan& plan) {
  map(plan, DType::kU64, plan.output().bits(),
      {bits_source_of(plan, 1), bits_source_of(plan, 2), {plan.input(0)}},
      "return select(v, u, w.x != 0u);");
}

void plan_op(ops::Full /*op*/, Plan& plan) {
  fill(plan, plan.output(), bits_of_number(2, plan.dtype()));
}

void plan_op(ops::Arange /*op*/, Plan& plan) {
  generate(plan, plan.output(), plan.dtype(), "arange_element")
      .number("start", 2)
      .number("increment", 3)
      .for_each(plan.output().count());
}

void plan_op(ops::Rand /*op*/, Plan& plan) {
  draw(plan, "rand_element")
      .integer("digits", kernels::uniform_digits(plan.dtype()))
      .for_each(plan.output().count());
}

void plan_op(ops::Randn /*op*/, Plan& plan) {
  draw(plan, "randn_element").for_each(plan.output().count());
}

void plan_op(ops::Randint /*op*/, Plan& plan) {
  const auto low = std::uint64_t(plan.arguments().integer(2));
  const auto high = std::uint64_t(plan.arguments().integer(3));
  draw(plan, "randint_element")
      .value("lowest", DType::kU64, [=](const kernels::Frame&) { return low; })
      .value("range", DType::kU64, [=](const kernels::Frame&) { return high - low; })
      .for_each(plan.output().count());
}

void plan_op(ops::Cast /*op*/, Plan& plan) { convert(plan, plan.output(), plan.input(0)); }

void plan_op(ops::Assign /*op*/, Plan& plan) {
  if (plan.arguments().is_tensor(1)) return convert(plan, plan.input(0), plan.input(1));
  fill(plan, plan.input(0), bits_of_number(1, plan.dtype()));
}

void plan_op(ops::Flip /*op*/, Plan& plan) {
  Array backwards = plan.input(0);
  for (const Index axis : plan.arguments().integers(1)) {
    backwards.offset += (backwards.sizes[axis] - 1) * backwards.strides[axis];
    backwards.strides[axis] *= -1;
  }
  convert(plan, plan.output(), backwards);
}

void plan_op(ops::Concatenate /*op*/, Plan& plan) {
  const std::size_t axis = plan.arguments().integer(1);
  Array to = plan.output();
  for (std::size_t i = 0; i < plan.arguments().list(0).size(); ++i) {
    const Array part = plan.input(i);
    to.sizes = part.sizes;
    if (part.place) convert(plan, to, part);
    to.offset += to.sizes[axis] * to.strides[axis];
  }
}

}  // namespace teletensor::wgpu
