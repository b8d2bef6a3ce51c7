// A Layout says how a tensor's elements lie in a storage. It is checked when it is made, so whoever
// holds one can do arithmetic on it without overflow.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <vector>

#include "shared/tensor/dtype.h"

namespace teletensor {

inline constexpr std::size_t kMaxRank = 64;

// A layout whose sizes and strides belong to someone else, and have not been checked.
struct LayoutView {
  DType dtype;
  std::span<const std::int64_t> sizes;
  std::span<const std::int64_t> strides;
};

class Layout {
 public:
  // Sizes and strides count elements. Throws unless they are as many, none is negative, and both
  // the element count and the extent fit in 63 bits.
  Layout(DType dtype, std::vector<std::int64_t> sizes, std::vector<std::int64_t> strides);

  DType dtype() const { return dtype_; }
  const std::vector<std::int64_t>& sizes() const { return sizes_; }
  const std::vector<std::int64_t>& strides() const { return strides_; }
  LayoutView view() const { return {dtype_, sizes_, strides_}; }

  // From the first element to the end of the last; 0 if there are none.
  std::uint64_t extent_bytes() const { return extent_bytes_; }

  // Whether the elements fill the extent, each byte once, in any order of the axes.
  bool dense() const { return dense_; }

  // Whether a view that starts `offset` elements into a storage stays inside it.
  bool fits(std::uint64_t offset, std::uint64_t storage_bytes) const {
    return extent_bytes_ == 0 ||
           (extent_bytes_ <= storage_bytes &&
            offset <= (storage_bytes - extent_bytes_) / info(dtype_).size_bytes);
  }

  bool operator==(const Layout&) const = default;

 private:
  DType dtype_;
  std::vector<std::int64_t> sizes_;
  std::vector<std::int64_t> strides_;
  std::uint64_t extent_bytes_ = 0;
  bool dense_ = true;
};

// "[2, 3]".
std::string format_list(std::span<const std::int64_t> values);

// Prints as `format_list` does, but costs nothing in a message that is never made.
struct Listed {
  std::span<const std::int64_t> values;
};
inline std::ostream& operator<<(std::ostream& out, Listed list) {
  return out << format_list(list.values);
}

// "float32[2, 3]".
std::ostream& operator<<(std::ostream& out, const Layout& layout);

}  // namespace teletensor
