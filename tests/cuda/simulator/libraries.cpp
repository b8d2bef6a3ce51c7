// cuBLASLt, cuFFT and CUB's sort, by their definitions.

#include <cufft.h>

#include <complex>
#include <map>
#include <numbers>
#include <numeric>

#include "shared/backends/cuda/kernels/radix_sort.h"
#include "tests/cuda/simulator/machine.h"
#include "tests/cuda/simulator/values.h"

using namespace teletensor;
using namespace teletensor::simulator;
using kernels::Index;

void cuda::radix_sort(Pairs& pairs, int key_bits, Run& run) {
  require(key_bits > 0 && key_bits <= 64, "a key has 1 to 64 bits");
  const auto sort = [pairs, mask = ~std::uint64_t{0} >> (64 - key_bits)] {
    Shape order(pairs.count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](Index i) { return pairs.keys[i] & mask; });
    for (Index i = 0; i < pairs.count; ++i) {
      pairs.spare_keys[i] = pairs.keys[order[i]];
      pairs.spare_values[i] = pairs.values[order[i]];
    }
  };
  check(enqueue(run.stream(), sort), "sort");
  pairs = {pairs.count, pairs.spare_keys, pairs.spare_values, pairs.keys, pairs.values};
}

namespace {

constexpr std::size_t kWorkspaceBytes = 1024;

// Any of cuBLASLt's descriptors.
struct Attributes {
  cublasStatus_t set(int name, const void* value, std::size_t size_bytes, std::size_t expected) {
    if (size_bytes != expected) return CUBLAS_STATUS_INVALID_VALUE;
    std::memcpy(&(values[name] = 0), value, size_bytes);
    return CUBLAS_STATUS_SUCCESS;
  }

  std::map<int, Index> values;
};

Attributes& attributes(void* descriptor) { return *static_cast<Attributes*>(descriptor); }

template <class Handle>
cublasStatus_t create(Handle* handle, std::map<int, Index> values) {
  *handle = reinterpret_cast<Handle>(new Attributes{std::move(values)});
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t destroy(void* descriptor) {
  delete &attributes(descriptor);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
  Matrix(const void* first, cublasLtMatrixLayout_t layout, bool transposed, Index alignment) {
    std::map<int, Index>& given = attributes(layout).values;
    const Index type = given[CUBLASLT_MATRIX_LAYOUT_TYPE];
    values = {const_cast<void*>(first), type == CUDA_R_64F   ? DType::kF64
                                        : type == CUDA_R_32F ? DType::kF32
                                        : type == CUDA_R_16F ? DType::kF16
                                                             : DType::kBF16};
    sizes = {given[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT], given[CUBLASLT_MATRIX_LAYOUT_ROWS],
             given[CUBLASLT_MATRIX_LAYOUT_COLS]};
    strides = {given[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET], 1,
               given[CUBLASLT_MATRIX_LAYOUT_LD]};
    require(strides[2] >= sizes[1], "a leading dimension covers the rows");
    require(sizes[0] <= 65535, "a batch fits a grid");
    require(cuda::is_aligned(first, alignment), "a matrix is as aligned as was promised");
    require_on_gpu(first, Layout(values.dtype, sizes, strides).extent_bytes());
    if (!transposed) return;
    std::swap(sizes[1], sizes[2]);
    std::swap(strides[1], strides[2]);
  }

  Index at(Index item, Index row, Index column) const {
    return (item * strides[0]) + (row * strides[1]) + (column * strides[2]);
  }

  Values values;
  Shape sizes, strides;
};

struct Transform {
  Index length = 0;
  Index batch = 0;
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
};

Transform& transform(cufftHandle plan) {
  static std::mutex mutex;
  static auto& by_handle = *new std::map<cufftHandle, Transform>;
  const std::scoped_lock lock(mutex);
  return by_handle[plan];
}

template <class T>
cufftResult run_transform(cufftHandle plan, const void* from, void* to, int direction) {
  const Transform given = transform(plan);
  if (given.length == kUncapturableLength && invalidate_capture(given.stream))
    return CUFFT_EXEC_FAILED;
  require_on_gpu(given.workspace, kWorkspaceBytes);
  require_on_gpu(to, given.batch * given.length * sizeof(std::complex<T>));
  const auto work = [=, n = given.length] {
    std::vector<std::complex<double>> roots(n);
    for (Index i = 0; i < n; ++i)
      roots[i] = std::polar(1.0, direction * 2 * std::numbers::pi * double(i) / double(n));
    for (Index first = 0; first < given.batch * n; first += n) {
      const auto* const start = static_cast<const std::complex<T>*>(from) + first;
      const std::vector<std::complex<double>> signal(start, start + n);
      for (Index k = 0; k < n; ++k) {
        std::complex<double> total;
        for (Index i = 0; i < n; ++i) total += signal[i] * roots[i * k % n];
        static_cast<std::complex<T>*>(to)[first + k] = std::complex<T>(total);
      }
    }
  };
  return enqueue(given.stream, work) == cudaSuccess ? CUFFT_SUCCESS : CUFFT_EXEC_FAILED;
}

}  // namespace

// NOLINTBEGIN(readability-*): the names are NVIDIA's
extern "C" {

const char* cublasLtGetStatusString(cublasStatus_t) { return "a simulated failure"; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle, {}); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) { return destroy(handle); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t own) { return destroy(own); }
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t own) { return destroy(own); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t own) {
  return destroy(own);
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t columns,
                                          Index leading) {
  return create(layout, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                         {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                         {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                         {CUBLASLT_MATRIX_LAYOUT_LD, leading},
                         {CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1}});
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t,
                                        cudaDataType_t scale) {
  return create(operation, {{CUBLASLT_MATMUL_DESC_SCALE_TYPE, scale}});
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) {
  return create(preference, {{CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 256},
                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 256},
                             {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 256}});
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void* value, std::size_t size) {
  return attributes(layout).set(name, value, size,
                                name == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT ? 4 : 8);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void* value, std::size_t size) {
  return attributes(operation).set(name, value, size, 4);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t preference,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, std::size_t size) {
  return attributes(preference)
      .set(name, value, size, name == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? 8 : 4);
}

// An algorithm is the alignments that it needs. Some shapes have none, as some GPUs do.
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t preference, int,
                                              cublasLtMatmulHeuristicResult_t results[],
                                              int* count) {
  if (attributes(a).values[CUBLASLT_MATRIX_LAYOUT_ROWS] == 3) return CUBLAS_STATUS_NOT_SUPPORTED;
  std::map<int, Index>& wanted = attributes(preference).values;
  results[0] = {{{std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES]),
                  std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES]),
                  std::uint64_t(wanted[CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES])}},
                kWorkspaceBytes};
  *count = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a_data, cublasLtMatrixLayout_t a_layout,
                              const void* b_data, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void*, cublasLtMatrixLayout_t, void* d_data,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace, std::size_t,
                              cudaStream_t stream) {
  std::map<int, Index>& how = attributes(operation).values;
  const Matrix a(a_data, a_layout, how[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T,
                 algorithm->data[0]);
  const Matrix b(b_data, b_layout, how[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T,
                 algorithm->data[1]);
  const Matrix d(d_data, d_layout, false, algorithm->data[2]);
  const DType scale =
      how[CUBLASLT_MATMUL_DESC_SCALE_TYPE] == CUDA_R_64F ? DType::kF64 : DType::kF32;
  require(Values{const_cast<void*>(alpha), scale}[0] == 1 &&
              Values{const_cast<void*>(beta), scale}[0] == 0,
          "the factors are 1 and 0, in the scale's type");
  require(a.sizes == Shape{d.sizes[0], d.sizes[1], b.sizes[1]} &&
              b.sizes == Shape{d.sizes[0], a.sizes[2], d.sizes[2]},
          "a product's sizes agree");
  require_on_gpu(workspace, kWorkspaceBytes);
  const auto work = [a, b, d] {
    each_position(d.sizes, [&](const Shape& at) {
      double total = 0;
      for (Index k = 0; k < a.sizes[2]; ++k)
        total += a.values[a.at(at[0], at[1], k)] * b.values[b.at(at[0], k, at[2])];
      d.values.set(d.at(at[0], at[1], at[2]), total);
    });
  };
  return enqueue(stream, work) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                              : CUBLAS_STATUS_EXECUTION_FAILED;
}

cufftResult cufftCreate(cufftHandle* plan) {
  static std::atomic<int> last = 0;
  *plan = ++last;
  return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(cufftHandle) { return CUFFT_SUCCESS; }
cufftResult cufftSetAutoAllocation(cufftHandle, int) { return CUFFT_SUCCESS; }

cufftResult cufftMakePlanMany64(cufftHandle plan, int rank, long long* lengths,
                                long long* embedding, long long, long long, long long*, long long,
                                long long, cufftType, long long batch,
                                std::size_t* workspace_bytes) {
  require(rank == 1 && embedding == nullptr, "a transform is of contiguous rows");
  transform(plan) = {lengths[0], batch};
  *workspace_bytes = kWorkspaceBytes;
  return CUFFT_SUCCESS;
}

cufftResult cufftSetStream(cufftHandle plan, cudaStream_t stream) {
  transform(plan).stream = stream;
  return CUFFT_SUCCESS;
}

cufftResult cufftSetWorkArea(cufftHandle plan, void* workspace) {
  transform(plan).workspace = workspace;
  return CUFFT_SUCCESS;
}

cufftResult cufftExecC2C(cufftHandle plan, cufftComplex* from, cufftComplex* to, int direction) {
  return run_transform<float>(plan, from, to, direction);
}

cufftResult cufftExecZ2Z(cufftHandle plan, cufftDoubleComplex* from, cufftDoubleComplex* to,
                         int direction) {
  return run_transform<double>(plan, from, to, direction);
}
}
// NOLINTEND(readability-*)
