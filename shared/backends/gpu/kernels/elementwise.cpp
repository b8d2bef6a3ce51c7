// Elementwise ops on float32 and the 16-bit floats, eight elements to a thread, with 16-byte loads.

#include "shared/backends/gpu/kernels/launch.h"

namespace teletensor::gpu {
namespace {

constexpr int kWidth = 8;
constexpr DTypes kPacked = kHalves | DTypes{DType::kF32};

template <class T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Pack {
  T values[kWidth];
};

template <class To, class From, class Convert>
TT_DEVICE Pack<To> each_of(const Pack<From> from, const Convert& convert) {
  Pack<To> to{};
  for (int i = 0; i < kWidth; ++i) to.values[i] = convert(from.values[i]);
  return to;
}

template <class T>
TT_DEVICE Pack<T>& pack_at(void* data, Index offset) {
  return *reinterpret_cast<Pack<T>*>(static_cast<T*>(data) + offset);
}

// A tensor's packs, or one of its elements or a number in place of each.
struct Input {
  TT_DEVICE Pack<float> operator[](Index offset) const {
    if (rows == nullptr)
      return each_of<float>(Pack<float>{}, [x = single[offset]](float) { return x; });
    if (dtype == DType::kF32) return pack_at<float>(rows, offset);
    const Pack<std::uint16_t> codes = pack_at<std::uint16_t>(rows, offset);
    if (dtype == DType::kF16)
      return each_of<float>(codes, [](auto code) { return decode_f16(code); });
    return each_of<float>(codes, [](auto code) { return decode_bf16(code); });
  }

  kernels::Source<float> single;
  void* rows = nullptr;
  DType dtype = DType::kF32;
};

struct Output {
  TT_DEVICE void set(Index offset, const Pack<bool>& pack) const {
    pack_at<bool>(data, offset) = pack;
  }

  TT_DEVICE void set(Index offset, const Pack<float>& pack) const {
    if (dtype == DType::kF32) {
      pack_at<float>(data, offset) = pack;
    } else {
      pack_at<std::uint16_t>(data, offset) =
          dtype == DType::kF16
              ? each_of<std::uint16_t>(pack, [](float x) { return encode_f16(x); })
              : each_of<std::uint16_t>(pack, [](float x) { return encode_bf16(x); });
    }
  }

  void* data = nullptr;
  DType dtype = DType::kF32;
};

struct Identity {
  TT_DEVICE float operator()(float x) const { return x; }
};

template <class Op, int Inputs>
struct Body {
  TT_DEVICE void operator()(Offsets<3> at) const {
    const Pack<float> first = inputs[0][at[1]];
    if constexpr (Inputs == 1) {
      y.set(at[0], each_of<decltype(Op()(0.0F))>(first, Op()));
    } else {
      const Pack<float> second = inputs[1][at[2]];
      Pack<decltype(Op()(0.0F, 0.0F))> result{};
      for (int i = 0; i < kWidth; ++i) result.values[i] = Op()(first.values[i], second.values[i]);
      y.set(at[0], result);
    }
  }

  Output y;
  Input inputs[2];
};

// One call, as packs and the elements that are left over.
class Packing {
 public:
  Packing(const Frame& frame, int inputs)
      : frame_(frame),
        inputs_(inputs),
        points_(kernels::walk(result().sizes, result().strides, strides_of(0), strides_of(1))) {}

  // None if the tensors don't fall into packs.
  std::optional<Walk<3>> packs() const {
    bool aligned = points_.count >= kWidth;
    for (int i = 0; i < inputs_; ++i) aligned &= is_aligned(input(i).rows, 16);
    return aligned ? in_packs(points_, kWidth) : std::nullopt;
  }

  Output output() const { return {result().data, result().dtype}; }

  Input input(int i) const {
    if (i >= inputs_) return {};
    const Array& x = frame_.array(i);
    return {frame_.source<float>(i), points_.step()[i + 1] == 1 ? x.data : nullptr, x.dtype};
  }

  void run_rest(const ops::CheckedCall& call, Run& run) const {
    const Index count = points_.count % kWidth;
    if (count == 0) return;
    const Offsets<3> step = points_.step();
    Frame rest = frame_;
    for (int i = 0; i <= inputs_; ++i) {
      Array& array = i == 0 ? rest.outputs[0] : rest.slots[i - 1].array;
      if (array.data == nullptr) continue;
      array = {kernels::advanced(array, (points_.count - count) * step[i]), array.dtype,
               Sizes(&count, 1), Sizes(&step.values[i], 1)};
    }
    run_shared_kernel(call, rest, run);
  }

 private:
  const Array& result() const { return frame_.outputs[0]; }
  Shape strides_of(int i) const {
    return (i < inputs_ ? frame_.array(i) : Array()).strides_for(result().sizes);
  }

  const Frame& frame_;
  int inputs_;
  Walk<3> points_;
};

using Start = void (*)(const Packing&, const Walk<3>&, Run&);

template <class Op, int Inputs>
void start(const Packing& packing, const Walk<3>& packs, Run& run) {
  const Launch launch(run);
  launch(packs, 1, Body<Op, Inputs>{packing.output(), {packing.input(0), packing.input(1)}});
}

Routine in_packs_of(const ops::CheckedCall& call, int inputs, Start start_packs) {
  return [&call, inputs, start_packs](const Frame& frame, Run& run) {
    const Packing packing(frame, inputs);
    const std::optional<Walk<3>> packs = packing.packs();
    if (!packs) return false;
    start_packs(packing, *packs, run);
    packing.run_rest(call, run);
    return true;
  };
}

template <class W>
void add_to_channels(const Array& image, const Array& bias, Run& run) {
  const Elements<W> y(image);
  const Elements<W> b(bias);
  const Launch launch(run);
  launch(
      kernels::walk(image.sizes, image.strides, with_axis(Shape(image.rank()), 1, bias.strides[0])),
      1, [=] TT_DEVICE(Offsets<2> at) { y.set(at[0], y[at[0]] + b[at[1]]); });
}

template <class W>
void divide_each(const Array& values, Index count, W divisor, cudaStream_t stream) {
  const Elements<W> y(values);
  start_points(stream, Grid(count, 1), kernels::counting(count),
               [=] TT_DEVICE(Offsets<1> at) { y.set(at[0], y[at[0]] / divisor); });
}

}  // namespace

Routine elementwise_routine(const ops::CheckedCall& call) {
  if (!kPacked.contains(call.dtype)) return {};
  if (is<ops::Cast>(call)) {
    const DType to = call.outputs.front().dtype();
    return to != call.dtype && kPacked.contains(to) ? in_packs_of(call, 1, start<Identity, 1>)
                                                    : Routine();
  }
  return routine_among(ops::kUnaryOps + ops::kBinaryOps, call, [&]<class Op>(Op) -> Routine {
    constexpr int kInputs = ops::Unary<Op> ? 1 : ops::Binary<Op> ? 2 : 0;
    if constexpr (kInputs > 0 && Op::info.dtypes.contains(DType::kF32)) {
      return in_packs_of(call, kInputs, start<Op, kInputs>);
    } else {
      return {};
    }
  });
}

void add_bias(const Array& image, const Array& bias, Run& run) {
  (image.dtype == DType::kF64 ? add_to_channels<double> : add_to_channels<float>)(image, bias, run);
}

void divide(void* data, DType dtype, Index count, std::uint32_t divisor, cudaStream_t stream) {
  if (dtype == DType::kF64) return divide_each<double>({data, dtype}, count, divisor, stream);
  divide_each<float>({data, dtype}, count, float(divisor), stream);
}

}  // namespace teletensor::gpu
