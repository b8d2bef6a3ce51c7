#include "client/python/device/op.h"

#include <algorithm>

#include "shared/backends/libtorch/allowlist.h"
#include "shared/backends/libtorch/portable_kernels.h"
#include "shared/backends/libtorch/schema_digest.h"
#include "shared/base/text.h"

namespace teletensor::device {
namespace {

bool among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

// The type without its optional or list.
c10::TypeKind innermost(c10::TypePtr type) {
  while (type->kind() == c10::TypeKind::OptionalType || type->kind() == c10::TypeKind::ListType) {
    type = type->containedType(0);
  }
  return type->kind();
}

Parameter describe(std::string_view op, const c10::Argument& argument) {
  Parameter parameter;
  parameter.is_out = argument.is_out();
  if (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) {
    const bool overwrites = argument.is_out() || has_trait(op, Trait::kOverwrites);
    parameter.access = overwrites ? Access::kOverwrite : Access::kUpdate;
  }
  if (among(argument.name(), {"running_mean", "running_var"}) &&
      has_trait(op, Trait::kUpdatesRunningStatistics)) {
    parameter.access = Access::kUpdate;
  }
  parameter.is_dtype = innermost(argument.real_type()) == c10::TypeKind::ScalarTypeType;
  parameter.is_number = innermost(argument.type()) == c10::TypeKind::NumberType;
  parameter.stays_on_host =
      among(argument.name(), {"scalars", "input_lengths", "target_lengths", "batch_sizes"});
  parameter.is_indices = argument.name() == "indices" && has_trait(op, Trait::kMovesIndices);
  return parameter;
}

}  // namespace

Op::Op(const char* name, const char* overload)
    : Op(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload)) {}

Op::Op(const c10::OperatorHandle& dispatcher_op)
    : handle(dispatcher_op),
      name(concat(dispatcher_op.operator_name())),
      schema_digest(libtorch::digest_of(dispatcher_op.schema())),
      portable_kernel(libtorch::find_portable_kernel(name)) {
  const c10::FunctionSchema& schema = handle.schema();
  const auto& arguments = schema.arguments();
  for (const c10::Argument& argument : arguments) parameters.push_back(describe(name, argument));
  has_out = std::ranges::any_of(parameters, &Parameter::is_out);
  has_indices = std::ranges::any_of(parameters, &Parameter::is_indices);

  data_dependent =
      handle.hasTag(at::Tag::dynamic_output_shape) && !has_trait(name, Trait::kHasStaticShapes);
  for (const c10::Argument& result : schema.returns()) {
    auto& returned = returned_parameters.emplace_back();
    if (innermost(result.type()) != c10::TypeKind::TensorType) data_dependent = true;
    for (std::size_t i = 0; result.alias_info() != nullptr && i < arguments.size(); ++i) {
      const c10::AliasInfo* const alias = arguments[i].alias_info();
      if (alias != nullptr && alias->beforeSets() == result.alias_info()->beforeSets())
        returned = i;
    }
  }
  seeded = handle.hasTag(at::Tag::nondeterministic_seeded) || has_trait(name, Trait::kSeeded);
  is_elementwise = handle.hasTag(at::Tag::pointwise) || has_trait(name, Trait::kElementwise);
  rearranges = has_trait(name, Trait::kRearranges);
  numbers_set_shapes = has_trait(name, Trait::kNumbersSetShapes);
  exact_on_integers = has_trait(name, Trait::kExactOnIntegers);
  // Nothing says whether a library's op draws random numbers, or takes a size from a float.
  if (libtorch::is_foreign_op(name)) seeded = numbers_set_shapes = true;
}

std::vector<at::Tensor> written_tensors(const Op& op, Arguments arguments) {
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (op.parameters[i].access == Access::kRead) continue;
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) { tensors.push_back(tensor); });
  }
  return tensors;
}

}  // namespace teletensor::device
