// Tensors as text.

#include <iomanip>

#include "client/cpp/ops/checks.h"

namespace teletensor {

using namespace detail;

namespace {

constexpr std::int64_t kMostShownInFull = 1000;
constexpr std::int64_t kEdge = 3;

class Printer {
 public:
  explicit Printer(const Tensor& tensor)
      : shape_(tensor.shape()), abridged_(tensor.numel() > kMostShownInFull) {
    Tensor shown = tensor.is_quantized() ? dequantize(tensor.detach()) : tensor.detach();
    for (std::int64_t axis = 0; axis < shown.rank(); ++axis) {
      if (skips(axis))
        shown = concatenate({shown.slice(axis, {0, kEdge}), shown.slice(axis, {-kEdge, {}})}, axis);
    }
    if (kFloats.contains(shown.dtype())) {
      format<double>(shown);
    } else if (shown.dtype() == DType::kBool) {
      format<bool>(shown);
    } else if (shown.dtype() == DType::kU64) {
      format<std::uint64_t>(shown);
    } else {
      format<std::int64_t>(shown);
    }
  }

  void print(std::ostream& out, std::size_t axis, std::size_t indent) {
    if (axis == shape_.size()) {
      out << std::string(width_ - cells_[next_].size(), ' ') << cells_[next_];
      ++next_;
      return;
    }
    const std::size_t inner_axes = shape_.size() - axis - 1;
    const std::string gap = inner_axes == 0
                                ? ", "
                                : "," + std::string(std::min<std::size_t>(inner_axes, 2), '\n') +
                                      std::string(indent + 1, ' ');
    out << '[';
    for (std::int64_t i = 0; i < (skips(axis) ? 2 * kEdge : shape_[axis]); ++i) {
      if (i > 0) out << gap;
      if (i == kEdge && skips(axis)) out << "..." << gap;
      print(out, axis + 1, indent + 1);
    }
    out << ']';
  }

 private:
  bool skips(std::size_t axis) const { return abridged_ && shape_[axis] > 2 * kEdge; }

  template <class T>
  void format(const Tensor& shown) {
    for (const T value : shown.to_vector<T>()) {
      cells_.push_back(concat(std::boolalpha, std::setprecision(5), value));
      width_ = std::max(width_, cells_.back().size());
    }
  }

  Shape shape_;
  bool abridged_;
  std::vector<std::string> cells_;
  std::size_t width_ = 0;
  std::size_t next_ = 0;
};

}  // namespace

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  constexpr std::string_view kOpening = "tensor(";
  if (!tensor.defined()) return out << "tensor(undefined)";
  std::ostringstream text;  // So that a readback which throws leaves nothing half printed.
  text << kOpening;
  if (tensor.numel() > 0 && tensor.device().kind() != DeviceKind::kCapture) {
    Printer(tensor).print(text, 0, kOpening.size());
    text << ", ";
  }
  text << describe(tensor) << " on " << tensor.device()
       << (tensor.requires_grad() ? ", requires_grad)" : ")");
  return out << text.str();
}

}  // namespace teletensor
