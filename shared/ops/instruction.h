// The numbers and limits of the instruction stream, as `Batch.code` in the schema specifies them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace teletensor {

// Names a storage within one session.
enum class StorageId : std::uint32_t { kEmpty = 0 };  // NOLINT(performance-enum-size)

// A device's position in its session's list.
enum class DeviceId : std::uint32_t {};

enum class Opcode : std::uint8_t {
  kAllocate,
  kFree,
  kWrite,
  kRevive,
  kAbandon,
  kDefine,
  kForget,
  kThread,
  kStart,
  kRelative,
  kTrim,
  kResetPeak,
  kHold,
  kRecover,
  kCommit,
  kFirstSignature = 16,
};

inline constexpr std::size_t kMaxStorages = std::size_t{1} << 22;
inline constexpr std::size_t kMaxSignatures = 4096;
inline constexpr std::size_t kMaxSignatureTableBytes = std::size_t{8} << 20;

// One call's signature and its operands may each be this large.
inline constexpr std::size_t kMaxCallBytes = std::size_t{1} << 20;

}  // namespace teletensor
