#include "client/python/device/sparse.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "client/python/device/file_guard.h"
#include "client/python/device/forward.h"
#include "client/python/device/rollback.h"
#include "shared/base/settings.h"

namespace teletensor::device {
namespace {

using Names = std::set<std::string, std::less<>>;

// Each has an in-place form too, where there is such an op.
constexpr const char* kOfValues =
    "abs asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac isinf isnan isneginf "
    "isposinf log1p neg rad2deg relu round sgn sign signbit sin sinh sqrt tan tanh trunc "
    "threshold_backward conj_physical zero";
constexpr const char* kOfStructure =
    "_nnz _to_dense _to_sparse clone copy dense_dim empty empty_like "
    "is_pinned resize_as_sparse sparse_dim sum values";
constexpr const char* kOnlyCoo =
    "_to_sparse_csc _to_sparse_csr _coalesced _dimI _dimV _indices _sparse_coo_tensor_with_dims "
    "_sparse_coo_tensor_with_dims_and_tensors _values any cat copy_sparse_to_sparse div indices "
    "is_coalesced nan_to_num narrow_copy native_norm norm permute pow sparse_resize "
    "sparse_resize_and_clear sub unsqueeze zeros";
constexpr const char* kOnlyCompressed =
    "ccol_indices col_indices crow_indices fill resize row_indices";

bool has_generic_kernel(std::string_view name, bool is_compressed) {
  const auto names = [](const char* own) {
    const std::vector<std::string> all = split_list(concat(kOfValues, " ", kOfStructure, " ", own));
    return Names(all.begin(), all.end());
  };
  static const Names kCoo = names(kOnlyCoo);
  static const Names kCompressed = names(kOnlyCompressed);
  if (!name.starts_with("aten::")) return false;
  name.remove_prefix(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return (is_compressed ? kCompressed : kCoo).contains(name);
}

void run_as_on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::CPU, *stack);
}

// With its flag `sparse`, the CPU's kernel is made of dense ops and a sparse tensor's constructor.
void embedding_bag_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const Op kDense(op);
  const int flag = op.schema().argumentIndexWithName("sparse").value_or(0);
  const bool is_sparse = torch::jit::peek(*stack, flag, op.schema().arguments().size()).toBool();
  is_sparse ? run_as_on_the_cpu(op, stack) : forward(kDense, *stack);
}

}  // namespace

void run_or_refuse_layout(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  using enum c10::DispatchKey;
  TORCH_CHECK_NOT_IMPLEMENTED(!keys.has(NestedTensor), op.operator_name(),
                              " needs a strided nested tensor, which a remote device doesn't have; "
                              "give it layout=torch.jagged, or keep it on the CPU");
  TORCH_CHECK_NOT_IMPLEMENTED(!keys.has(Quantized), op.operator_name(),
                              " needs a quantized tensor, which a remote device doesn't have; "
                              "keep it on the CPU, or use dequantize()");
  const bool is_compressed = keys.has(SparseCsr);
  const c10::DispatchKey on_cpu = is_compressed ? SparseCsrCPU : SparseCPU;
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasKernelForDispatchKey(on_cpu) && has_generic_kernel(op.schema().name(), is_compressed),
      op.operator_name(),
      " is not among the ops that a sparse remote tensor has; use to_dense(), "
      "or run it on the CPU");
  // Such an op may replace the tensor's parts, which a failure could not take back.
  if (op.schema().is_mutable()) {
    const c10::IValue& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
    if (first.isTensor() && is_visible(first.toTensor())) raise_pending_failure();
  }
  op.callBoxedForDispatchKey(on_cpu, *stack);
}

void register_sparse_kernels(torch::Library& dense, torch::Library& coo,
                             torch::Library& compressed) {
  using enum c10::DispatchKey;
  dense.impl("_embedding_bag_backward",
             torch::CppFunction::makeFromBoxedFunction<embedding_bag_backward>());
  // An op's kernel for all backends comes before a backend's fallback, and would refuse the layout.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !(op->hasKernelForDispatchKey(CompositeExplicitAutograd) ||
                 op->hasKernelForDispatchKey(CompositeExplicitAutogradNonFunctional)))
      continue;
    for (const bool is_compressed : {false, true}) {
      if (!op->hasKernelForDispatchKey(is_compressed ? SparseCsrCPU : SparseCPU) ||
          !has_generic_kernel(name.name, is_compressed))
        continue;
      (is_compressed ? compressed : coo)
          .impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<run_or_refuse_layout>());
    }
  }
  for (const char* const name :
       {"_to_sparse", "_to_sparse.sparse_dim", "_to_sparse_csr", "_to_sparse_csc"})
    dense.impl(name, torch::CppFunction::makeFromBoxedFunction<run_as_on_the_cpu>());
}

}  // namespace teletensor::device
