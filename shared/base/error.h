// The one exception type that teletensor's own code throws. Its kind lets each client map it to
// what its users expect; its message names the cause and, where there is one, the remedy.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#include "shared/base/text.h"

namespace teletensor {

enum class ErrorKind : std::uint8_t {
  // An op's failures, numbered as in the schema.
  kRuntime,
  kIndex,
  kValue,
  kType,
  kUnsupported,
  kOutOfMemory,
  kLinearAlgebra,
  // Failures to start a session.
  kBadLink,
  kUnreachable,
  kWrongPin,
  kDenied,
  kVersion,
  // Failures of a session.
  kProtocol,
  kSessionEnded,
  kSilence,
};

class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(ErrorKind kind, const Parts&... parts)
      : std::runtime_error(concat(parts...)), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

 private:
  ErrorKind kind_;
};

}  // namespace teletensor
