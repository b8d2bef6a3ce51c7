#include "shared/tensor/layout.h"

#include <algorithm>
#include <utility>

#include "shared/base/error.h"

namespace teletensor {
namespace {

bool is_dense(std::span<const std::int64_t> sizes, std::span<const std::int64_t> strides) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] > 1) axes.emplace_back(strides[axis], sizes[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t filled = 1;
  for (const auto& [stride, size] : axes) {
    if (stride != filled) return false;
    filled *= size;
  }
  return true;
}

}  // namespace

Layout::Layout(DType dtype, std::vector<std::int64_t> sizes, std::vector<std::int64_t> strides)
    : dtype_(dtype), sizes_(std::move(sizes)), strides_(std::move(strides)) {
  const auto refuse = [&](std::string_view why) {
    return Error(ErrorKind::kValue, "sizes ", format_list(sizes_), " with strides ",
                 format_list(strides_), " ", why);
  };
  const auto negative = [](std::int64_t value) { return value < 0; };
  if (sizes_.size() != strides_.size()) throw refuse("differ in rank");
  if (sizes_.size() > kMaxRank) throw refuse("have more than 64 axes");
  if (std::ranges::any_of(sizes_, negative) || std::ranges::any_of(strides_, negative)) {
    throw refuse("are negative");
  }
  if (std::ranges::find(sizes_, 0) != sizes_.end()) return;

  std::int64_t elements = 1;
  std::int64_t extent = 1;
  for (std::size_t axis = 0; axis < sizes_.size(); ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(elements, sizes_[axis], &elements) ||
        __builtin_mul_overflow(sizes_[axis] - 1, strides_[axis], &reach) ||
        __builtin_add_overflow(extent, reach, &extent)) {
      throw refuse("overflow");
    }
  }
  if (__builtin_mul_overflow(extent, info(dtype).size_bytes, &extent)) throw refuse("overflow");
  extent_bytes_ = static_cast<std::uint64_t>(extent);
  dense_ = is_dense(sizes_, strides_);
}

std::string format_list(std::span<const std::int64_t> values) {
  std::string text;
  for (const std::int64_t value : values) text += concat(text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return out << info(layout.dtype()).name << format_list(layout.sizes());
}

}  // namespace teletensor
