// These kernels are steps of other routines. No tensor that they write may be empty.
#pragma once

#include "shared/backends/gpu/run.h"

namespace teletensor::gpu {

// Bit for bit. `from` is broadcast.
void copy(const Array& to, const Array& from, Run& run);
// For a graph that can't take the runtime's copy.
void copy_by_kernel(char* to, const char* from, Index size_bytes, cudaStream_t stream);
// A contiguous copy in scratch.
Array packed(const Array& from, Run& run);

// To each channel of a contiguous image.
void add_bias(const Array& image, const Array& bias, Run& run);

// The shared kernel's product, of floats. The result may be float32 where the inputs are narrower.
void multiply_plainly(const Array& result, const Array& a, const Array& b, Run& run);

// Attention's softmax, for the queries from `first_query` on. The weights may be the scores.
struct Scores {
  Array scores;
  Array mask;  // With no data if there is none.
  bool causal = false;
  double scale = 1;
  Index first_query = 0;
};
void weigh_scores(const Array& weights, const Scores& scores, Run& run);

// Floats, in place.
void divide(void* data, DType dtype, Index count, std::uint32_t divisor, cudaStream_t stream);

}  // namespace teletensor::gpu
