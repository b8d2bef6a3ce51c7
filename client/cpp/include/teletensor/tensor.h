// A tensor is a handle to a view of memory on a device. Copies of the handle, and views such as
// slices and transposes, share that memory.
//
// Any threads may use a tensor at once, unless one of them changes it in place. Wrong arguments
// throw at the call. On a Remote device ops return at once, and a failure that depends on values,
// such as an index out of range, is thrown by the same thread's next readback or `synchronize`.
#pragma once

#include <algorithm>
#include <concepts>
#include <future>
#include <initializer_list>
#include <optional>
#include <span>
#include <variant>

#include "teletensor/device.h"

namespace teletensor {

namespace detail {
struct TensorState;
}
namespace autodiff {
class Gradients;
}

template <class T>
concept Element = std::integral<T> || std::same_as<T, float> || std::same_as<T, double>;

template <Element T>
constexpr DType dtype_of() {
  using enum DType;
  if constexpr (std::same_as<T, bool>) return kBool;
  if constexpr (std::floating_point<T>) return sizeof(T) == 4 ? kF32 : kF64;
  if constexpr (std::is_signed_v<T>)
    return sizeof(T) == 1 ? kI8 : sizeof(T) == 2 ? kI16 : sizeof(T) == 4 ? kI32 : kI64;
  return sizeof(T) == 1 ? kU8 : sizeof(T) == 2 ? kU16 : sizeof(T) == 4 ? kU32 : kU64;
}

// Any C++ number, exactly.
struct Number {
  template <Element T>
  Number(T number) {
    using Wide = std::conditional_t<std::is_signed_v<T>, std::int64_t, std::uint64_t>;
    value = std::conditional_t<std::same_as<T, bool>, bool,
                               std::conditional_t<std::floating_point<T>, double, Wide>>{number};
  }

  std::variant<bool, std::int64_t, std::uint64_t, double> value;
};

// Python's start:stop:step. `{}` leaves an end open, and a negative end counts from the back.
struct Slice {
  Slice() = default;
  Slice(std::optional<std::int64_t> from, std::optional<std::int64_t> to, std::int64_t by = 1)
      : start(from), stop(to), step(by) {}

  std::optional<std::int64_t> start;
  std::optional<std::int64_t> stop;
  std::int64_t step = 1;
};

struct NewAxis {};
struct Ellipsis {};
inline constexpr NewAxis kNewAxis;
inline constexpr Ellipsis kEllipsis;

// One item of a subscript.
struct Subscript {
  template <std::integral T>
  Subscript(T position) : item(static_cast<std::int64_t>(position)) {}
  Subscript(Slice slice) : item(slice) {}
  Subscript(NewAxis added) : item(added) {}
  Subscript(Ellipsis rest) : item(rest) {}

  std::variant<std::int64_t, Slice, NewAxis, Ellipsis> item;
};

class Value;

class TELETENSOR_API Tensor {
 public:
  // No tensor: what an optional argument is when absent. Anything but `defined` throws.
  Tensor() = default;
  bool defined() const { return state_ != nullptr; }

  // These copy the values during the call. They are in row-major order.
  template <Element T>
  static Tensor from(const std::vector<T>& values, const Shape& shape, const Device& device) {
    if constexpr (std::same_as<T, bool>) {
      const std::vector<std::uint8_t> bytes(values.begin(), values.end());
      return from_bytes(std::as_bytes(std::span(bytes)), shape, DType::kBool, device);
    } else {
      return from_bytes(std::as_bytes(std::span(values)), shape, dtype_of<T>(), device);
    }
  }
  template <Element T>
  static Tensor from(const std::vector<T>& values, const Device& device) {
    return from(values, {std::ssize(values)}, device);
  }
  static Tensor from_bytes(std::span<const std::byte> bytes, const Shape& shape, DType dtype,
                           const Device& device);

  const Shape& shape() const;
  // In elements.
  const Shape& strides() const;
  // Negative axes count from the back, here and everywhere.
  std::int64_t size(std::int64_t axis) const;
  std::int64_t rank() const { return std::ssize(shape()); }
  std::int64_t numel() const;
  // For a quantized tensor, what it dequantizes to.
  DType dtype() const;
  Device device() const;
  bool is_contiguous() const;
  bool is_quantized() const;

  // Views. `reshape` copies only if it must, and so does a slice with a negative step.

  // x[1], x[Slice(2, -1)], x[{kEllipsis, 0, Slice({}, {}, 2), kNewAxis}].
  Tensor operator[](Subscript item) const { return at({item}); }
  Tensor operator[](std::initializer_list<Subscript> items) const { return at(items); }
  Tensor at(const std::vector<Subscript>& items) const;
  Tensor slice(std::int64_t axis, Slice range) const;
  // One size may be -1.
  Tensor reshape(Shape shape) const;
  Tensor flatten(std::int64_t first_axis = 0, std::int64_t last_axis = -1) const;
  Tensor squeeze(std::int64_t axis) const;
  Tensor unsqueeze(std::int64_t axis) const;
  Tensor permute(const Shape& axes) const;
  Tensor transpose(std::int64_t first = -2, std::int64_t second = -1) const;
  // -1 keeps a size.
  Tensor expand(Shape shape) const;
  // Windows of `size` along the axis, as a new last axis.
  Tensor unfold(std::int64_t axis, std::int64_t size, std::int64_t step) const;

  // Each returns the tensor itself if there is nothing to do, except `clone`.
  Tensor astype(DType dtype) const;
  Tensor contiguous() const;
  Tensor clone() const;
  // The result keeps this tensor's autodiff context, and its gradient flows back.
  Tensor to_device(const Device& device) const;

  // Readbacks. Each is one round trip to a server, and converts to T as `astype` does.

  template <Element T>
  T item() const {
    require_one_element();
    return to_vector<T>().front();
  }

  template <Element T>
  std::vector<T> to_vector() const {
    std::vector<Plain<T>> values(numel());
    as_plain(dtype_of<T>()).read_bytes(std::as_writable_bytes(std::span(values)));
    return as_vector<T>(std::move(values));
  }

  // The values as of this call, whatever happens to the tensor next. Bound the wait with the
  // future's own `wait_for`.
  template <Element T>
  std::future<std::vector<T>> to_vector_async() const {
    const auto values = std::make_shared<std::vector<Plain<T>>>(numel());
    const auto promise = std::make_shared<std::promise<std::vector<T>>>();
    auto future = promise->get_future();
    as_plain(dtype_of<T>())
        .read_bytes_later(std::as_writable_bytes(std::span(*values)),
                          [values, promise](const std::exception_ptr& failure) {
                            if (failure) return promise->set_exception(failure);
                            promise->set_value(as_vector<T>(std::move(*values)));
                          });
    return future;
  }

  // In its own dtype. `into` must be just large enough.
  void read_bytes(std::span<std::byte> into) const;

  // Changes in place, which every view of the memory sees. Autodiff can't follow one, so
  // `copy_from` refuses tensors that require gradients, except under NoGrad. On those, `x += y`
  // means `x = x + y`.

  // The source is broadcast, converted and moved as needed.
  void copy_from(const Value& source) const;
  Tensor& operator+=(const Value& other) &;
  Tensor& operator-=(const Value& other) &;
  Tensor& operator*=(const Value& other) &;
  Tensor& operator/=(const Value& other) &;
  void operator+=(const Value& other) &&;
  void operator-=(const Value& other) &&;
  void operator*=(const Value& other) &&;
  void operator/=(const Value& other) &&;

  // Assignment points a handle at another tensor, so `x[0] = y` could change nothing. It doesn't
  // compile: write x[0].copy_from(y).
  Tensor(const Tensor&) = default;
  Tensor(Tensor&&) = default;
  Tensor& operator=(const Tensor&) & = default;
  Tensor& operator=(Tensor&&) & = default;

  // Autodiff. The tensors that these return share this one's memory.

  // A leaf, whose gradient `backward` finds. It enables autodiff if the context has it disabled.
  [[nodiscard]] Tensor require_grad() const;
  bool requires_grad() const;
  [[nodiscard]] Tensor detach() const;
  const autodiff::Context& context() const;
  // A disabled context also detaches.
  [[nodiscard]] Tensor with_context(const autodiff::Context& context) const;
  // Of a tensor with one element. See autodiff::backward.
  autodiff::Gradients backward() const;

 private:
  friend struct detail::Internals;

  // std::vector<bool> has no bytes to read into.
  template <class T>
  using Plain = std::conditional_t<std::same_as<T, bool>, std::uint8_t, T>;

  template <class T>
  static std::vector<T> as_vector(std::vector<Plain<T>> values) {
    if constexpr (std::same_as<T, bool>) {
      return {values.begin(), values.end()};
    } else {
      return values;
    }
  }

  void require_one_element() const;
  // Detached, dequantized and converted.
  Tensor as_plain(DType dtype) const;
  void read_bytes_later(std::span<std::byte> into,
                        const std::function<void(std::exception_ptr)>& done) const;

  std::shared_ptr<const detail::TensorState> state_;
};

// An argument that may be a tensor or a number. A number takes the dtype of the tensor beside it,
// unless that would lose its kind: an integer tensor times 0.5 is float32.
class TELETENSOR_API Value {
 public:
  Value(Tensor tensor) : tensor_(std::move(tensor)) {}
  template <std::convertible_to<const Tensor&> Holder>
  Value(const Holder& holder) : tensor_(holder) {}
  Value(Number number);
  template <Element T>
  Value(T number) : Value(Number(number)) {}

 private:
  friend struct detail::Internals;

  Tensor tensor_;
};

// Like NumPy, in one round trip. Of a large tensor it reads and shows only the edges.
TELETENSOR_API std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

}  // namespace teletensor
