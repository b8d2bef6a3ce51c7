// These loops run over consecutive elements, and are compiled with Highway for several instruction
// sets. None needs aligned memory, and a result may be in the place of an input.
#pragma once

#include <cstdint>
#include <string_view>

#include "teletensor/dtype.h"

namespace teletensor::cpu {

// y[rows, columns] = a[rows, depth] * b[depth, columns]. b has the dtype that the
// function was chosen for; a and y are double for float64, and otherwise float.
struct Product {
  const void* a;
  std::int64_t a_stride;
  const void* b;
  std::int64_t b_stride;  // Between its rows or its columns, whichever are consecutive.
  void* y;
  std::int64_t y_stride;
  std::int64_t rows, depth, columns;
};

struct Simd {
  using Count = std::int64_t;
  using Unary = void (*)(const float* x, float* y, Count count);
  using Binary = void (*)(const float* a, const float* b, float* y, Count count);
  using Fold = float (*)(const float* x, Count count);
  using Multiply = void (*)(const Product&);

  // The best for this processor.
  static const Simd& get();

  // By the name of the op; null if there is none.
  Unary (*unary)(std::string_view op);
  Binary (*binary)(std::string_view op);
  Fold (*fold)(std::string_view op);

  // For float16 and bfloat16.
  void (*widen)(const void* x, DType dtype, float* y, Count count);
  void (*narrow)(const float* x, void* y, DType dtype, Count count);

  // Returns false if every element is -inf.
  bool (*softmax)(const float* x, bool logarithm, float* y, Count count);
  // The weight and the bias may be null.
  void (*normalize)(const float* x, const float* weight, const float* bias, bool centre,
                    float epsilon, float* y, Count count);

  Multiply (*multiply)(DType b_dtype, bool b_has_consecutive_rows);
};

}  // namespace teletensor::cpu
