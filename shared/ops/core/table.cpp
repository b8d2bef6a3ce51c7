#include "shared/ops/core/table.h"

#include <algorithm>

namespace teletensor::ops {
namespace {

template <class... Ops>
constexpr auto infos_of(OpList<Ops...> /*ops*/) {
  return std::to_array<const OpInfo*>({&Ops::info...});
}

constexpr auto kInfos = infos_of(kAllOps);

bool has_type(const Argument& argument, std::string_view type) {
  using enum ArgumentKind;
  const ArgumentKind kind = argument.kind;
  if (kind == kNone) return type.ends_with('?');
  if (kind == kTensor) {
    const TensorFlags flags = argument.flags;
    if (flags.conjugated || flags.negated) return false;
    if (type == "target") return flags.access == Access::kOverwrite;
    return flags.access == Access::kRead &&
           (type == "data" || type == "data?" || type == "value" || type.starts_with("tensor"));
  }
  if (kind == kList) {
    const auto is_data = [](const Argument& element) { return has_type(element, "data"); };
    return type == "data[]" && std::ranges::all_of(argument.elements, is_data);
  }
  if (kind == kIntScalar || kind == kReal) return type == "number" || type == "value";
  return (kind == kInteger && type == "int") || (kind == kIntegers && type == "int[]") ||
         (kind == kBoolean && type == "bool") || (kind == kDType && type == "dtype");
}

void check_limits(const Layout& tensor) {
  require(tensor.sizes().size() <= kMaxCoreRank, tensor, " has more than ", kMaxCoreRank,
          " axes; reshape it to fewer");
  count_elements(tensor.sizes());
  require_dtype(tensor, kCoreDTypes, "a tensor");
}

// Matches the arguments with the parameters, and returns the op's dtype.
DType match_parameters(const OpInfo& op, const std::vector<Argument>& arguments) {
  const Layout* first_data = nullptr;
  std::optional<DType> named;
  const auto note_tensor = [&](const Argument& argument, bool is_data) {
    if (!argument.tensor) return;
    check_limits(*argument.tensor);
    if (is_data && first_data == nullptr) first_data = &*argument.tensor;
    if (is_data && first_data->dtype() != argument.tensor->dtype()) {
      throw Error(ErrorKind::kType, "the dtypes of ", *first_data, " and ", *argument.tensor,
                  " differ; convert one with astype");
    }
  };
  std::string_view rest = op.parameters;
  for (const Argument& argument : arguments) {
    const std::string_view type = rest.substr(0, rest.find(' '));
    require(has_type(argument, type), "its arguments must be (", op.parameters, ")");
    note_tensor(argument, !type.starts_with("tensor"));
    for (const Argument& element : argument.elements) note_tensor(element, true);
    if (type == "dtype") named = argument.dtype;
    rest = rest.find(',') == std::string_view::npos ? "" : rest.substr(rest.find(',') + 2);
  }
  require(rest.empty(), "its arguments must be (", op.parameters, ")");
  if (first_data != nullptr) return first_data->dtype();
  if (!named) throw Error(ErrorKind::kValue, "it needs at least one tensor");
  return *named;
}

}  // namespace

std::span<const OpInfo* const> all_ops() { return kInfos; }

CheckedCall infer(const Signature& signature) {
  const std::string_view full_name = signature.op;
  const auto* const found = std::ranges::find(
      kInfos, full_name.starts_with(kPrefix) ? full_name.substr(kPrefix.size()) : "",
      &OpInfo::name);
  if (found == kInfos.end()) {
    throw Error(ErrorKind::kUnsupported, "there is no op ", printable(full_name.substr(0, 200)),
                " here; if it is a newer one, upgrade teletensor");
  }
  const OpInfo& op = **found;
  try {
    const DType dtype = match_parameters(op, signature.arguments);
    if (!op.dtypes.contains(dtype)) {
      throw Error(ErrorKind::kType, "it needs ", describe(op.dtypes), ", not ", dtype,
                  "; convert with astype");
    }
    Layouts outputs = op.shape(Arguments(signature.arguments), dtype);
    std::ranges::for_each(outputs, check_limits);
    return {std::size_t(found - kInfos.begin()), dtype, std::move(outputs)};
  } catch (const Error& error) {
    throw Error(error.kind(), op.name, ": ", error.what());
  }
}

CheckedCall check(const Signature& signature) {
  CheckedCall call = infer(signature);
  require(signature.declares_outputs && signature.seeded == call.info().seeded &&
              signature.outputs == Outputs(call.outputs.begin(), call.outputs.end()),
          call.info().name, ": the declared results or seed are not those of the op");
  return call;
}

}  // namespace teletensor::ops
