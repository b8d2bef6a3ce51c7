// This is the fast Fourier transform, in Stockham's form: a pass for each prime factor p of the
// length N, in which every element is a sum of p others. That is O(N * (sum of the factors)), so a
// length with a large prime factor is slow.
#pragma once

#include <numbers>
#include <utility>

#include "shared/kernels/elementwise.h"
#include "shared/ops/core/neural.h"

namespace teletensor::kernels {

template <class W>
struct Complex {
  W real;
  W imaginary;
};

inline Shape prime_factors(Index length) {
  Shape factors;
  for (Index rest = length, factor = 2; rest > 1; ++factor) {
    if (factor > rest / factor) factor = rest;
    for (; rest % factor == 0; rest /= factor) factors.push_back(factor);
  }
  return factors;
}

// Joins each `radix` transforms of `done` points into one.
template <class W, class Launch>
void fft_pass(const Complex<W>* from, Complex<W>* to, const Complex<W>* roots, Index count,
              Index length, Index done, Index radix, Launch& launch) {
  const Index joined = done * radix;
  launch(counting(count), 8 * radix, [=] TT_HOST_DEVICE(Offsets<1> at) {
    const Index position = at[0] % length;
    const Index frequency = position % joined;
    const Complex<W>* term =
        from + (at[0] - position) + (position / joined * done) + (frequency % done);
    const Index turn = frequency * (length / joined);
    Complex<double> total{0, 0};
    for (Index i = 0, angle = 0; i < radix; ++i) {
      const Complex<W> x = term[i * (length / radix)];
      const Complex<W> root = roots[angle];
      total.real += (x.real * root.real) - (x.imaginary * root.imaginary);
      total.imaginary += (x.real * root.imaginary) + (x.imaginary * root.real);
      angle += angle < length - turn ? turn : turn - length;
    }
    to[at[0]] = {W(total.real), W(total.imaginary)};
  });
}

template <class W, class Launch>
void compute(ops::Fft /*op*/, const Frame& frame, Launch& launch) {
  const Index length = frame.outputs[0].size_back(2);
  const Index count = frame.outputs[0].count() / 2;
  const Shape factors = prime_factors(length);

  auto* const roots = static_cast<Complex<W>*>(launch.scratch(length * sizeof(Complex<W>)));
  const double step = (frame.flag(1) ? 2 : -2) * std::numbers::pi / double(length);
  launch(counting(length), 32, [=] TT_HOST_DEVICE(Offsets<1> at) {
    roots[at[0]] = {W(std::cos(step * double(at[0]))), W(std::sin(step * double(at[0])))};
  });

  // The passes go back and forth, and the last one must land in the result.
  Array from = frame.outputs[0];
  void* to = launch.scratch(count * sizeof(Complex<W>));
  if (factors.size() % 2 == 1) std::swap(from.data, to);
  copy(from, frame.array(0), launch);
  Index done = 1;
  for (const Index radix : factors) {
    fft_pass(static_cast<const Complex<W>*>(from.data), static_cast<Complex<W>*>(to), roots, count,
             length, done, radix, launch);
    std::swap(from.data, to);
    done *= radix;
  }
}

}  // namespace teletensor::kernels
