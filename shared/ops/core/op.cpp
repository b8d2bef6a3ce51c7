#include "shared/ops/core/op.h"

namespace teletensor::ops {

std::size_t Arguments::axis(std::size_t i, const Layout& of) const {
  if (integer(i) < 0 || integer(i) >= std::ssize(of.sizes())) {
    throw Error(ErrorKind::kIndex, of, " has no axis ", integer(i));
  }
  return integer(i);
}

void require_dtype(const Layout& tensor, DTypes allowed, std::string_view role) {
  if (allowed.contains(tensor.dtype())) return;
  throw Error(ErrorKind::kType, role, " must have ", describe(allowed), ", but is ", tensor);
}

std::string describe(DTypes dtypes) {
  if (dtypes == kCoreDTypes) return "a float, integer or bool dtype";
  if (dtypes == kNumbers) return "a float or integer dtype";
  if (dtypes == kBits) return "an integer or bool dtype";
  if (dtypes == kIntegers) return "an integer dtype";
  if (dtypes == kFloats) return "a float dtype";
  std::string names;
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (dtypes.contains(DType(i))) names += concat(names.empty() ? "" : " or ", DType(i));
  }
  return names;
}

}  // namespace teletensor::ops
