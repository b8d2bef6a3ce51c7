// Error is the one exception type that teletensor throws. Its message names the cause and, where
// there is one, the remedy.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>

#define TELETENSOR_API __attribute__((visibility("default")))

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
  kPeer,  // A peer of a group is lost, late, gone or not allowed.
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
  // Limits that the caller set.
  kDeadline,
  kCancelled,
  // A file that can't be read or written, and one whose contents are wrong.
  kFile,
  kFormat,
};

// Whether the same call could succeed later.
enum class Retry : std::uint8_t {
  kNever,
  kLater,       // The device and its tensors are intact.
  kNewSession,  // The tensors are gone: connect again, and start over.
  kNewGroup,    // The device is intact, but its peer must register again.
};

class TELETENSOR_API Error : public std::runtime_error {
 public:
  // The message is the parts as a stream prints them.
  template <class... Parts>
  explicit Error(ErrorKind kind, const Parts&... parts)
      : std::runtime_error(join(parts...)), kind_(kind) {}

  ErrorKind kind() const { return kind_; }

  Retry retry() const {
    switch (kind_) {
      case ErrorKind::kOutOfMemory:
      case ErrorKind::kUnreachable:
      case ErrorKind::kSilence:
      case ErrorKind::kDeadline:
        return Retry::kLater;
      case ErrorKind::kSessionEnded:
        return Retry::kNewSession;
      case ErrorKind::kPeer:
        return Retry::kNewGroup;
      default:
        return Retry::kNever;
    }
  }

 private:
  template <class... Parts>
  static std::string join(const Parts&... parts) {
    std::ostringstream text;
    (text << ... << parts);
    return text.str();
  }

  ErrorKind kind_;
};

}  // namespace teletensor
