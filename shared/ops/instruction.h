// These are the instructions that a client sends and their limits, as `Batch.code` in the schema
// specifies them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <variant>

namespace teletensor {

// Names a storage within one session.
enum class StorageId : std::uint32_t { kEmpty = 0 };  // NOLINT(performance-enum-size)

// A device's position in its session's list.
enum class DeviceId : std::uint32_t {};

// An id that may cross the wire as a difference from the last one in the same kind of instruction.
struct RelativeId {
  StorageId value{};
};

// Each instruction but `run` is a struct here. The client's Encoder and the server's Decoder both
// work from its `kFormat` and its `fields`, so a new one needs no code in either.
namespace instruction {

struct Format {
  std::uint16_t opcode = 0;
  std::uint16_t since = 1;  // The first version of the protocol that has it.
};

// The opcodes in this range run the signatures of the table, in their order.
inline constexpr std::uint8_t kFirstSignature = 16;
inline constexpr std::uint16_t kEndOfSignatures = 4112;

struct Allocate {
  static constexpr Format kFormat{.opcode = 0};
  auto fields() { return std::tie(id, device, size_bytes); }

  RelativeId id{};
  DeviceId device{};
  std::uint64_t size_bytes{};
};

struct Free {
  static constexpr Format kFormat{.opcode = 1};
  auto fields() { return std::tie(id); }

  RelativeId id{};
};

struct Write {
  static constexpr Format kFormat{.opcode = 2};
  auto fields() { return std::tie(id, offset_bytes, size_bytes); }

  StorageId id{};
  std::uint64_t offset_bytes{};
  std::uint64_t size_bytes{};
  std::string_view bytes{};  // The server takes these from the batch's data.
};

struct Revive {
  static constexpr Format kFormat{.opcode = 3};
  auto fields() { return std::tie(id); }

  StorageId id{};
};

struct Abandon {
  static constexpr Format kFormat{.opcode = 4};
  auto fields() { return std::tie(id); }

  StorageId id{};
};

struct Define {
  static constexpr Format kFormat{.opcode = 5};
  auto fields() { return std::tie(signature); }

  std::string_view signature{};
};

struct Forget {
  static constexpr Format kFormat{.opcode = 6};
  auto fields() { return std::tie(); }
};

struct Thread {
  static constexpr Format kFormat{.opcode = 7};
  auto fields() { return std::tie(number); }

  std::uint64_t number{};
};

struct Start {
  static constexpr Format kFormat{.opcode = 8};
  auto fields() { return std::tie(report, request); }

  std::uint64_t report{};
  std::string_view request{};
};

struct Relative {
  static constexpr Format kFormat{.opcode = 9};
  auto fields() { return std::tie(); }
};

struct Trim {
  static constexpr Format kFormat{.opcode = 10, .since = 2};
  auto fields() { return std::tie(); }
};

struct ResetPeak {
  static constexpr Format kFormat{.opcode = 11, .since = 2};
  auto fields() { return std::tie(device); }

  DeviceId device{};
};

struct Hold {
  static constexpr Format kFormat{.opcode = 12, .since = 3};
  auto fields() { return std::tie(); }
};

struct Recover {
  static constexpr Format kFormat{.opcode = 13, .since = 3};
  auto fields() { return std::tie(incident); }

  std::uint64_t incident{};
};

struct Commit {
  static constexpr Format kFormat{.opcode = 14, .since = 3};
  auto fields() { return std::tie(); }
};

struct Replay {
  static constexpr Format kFormat{.opcode = 15, .since = 4};
  auto fields() { return std::tie(program, times, arguments); }

  std::uint64_t program{};
  std::uint64_t times{};
  std::string_view arguments{};
};

struct Program {
  static constexpr Format kFormat{.opcode = 4112, .since = 4};
  auto fields() { return std::tie(number, is_last, piece); }

  std::uint64_t number{};
  bool is_last{};
  std::string_view piece{};
};

struct Drop {
  static constexpr Format kFormat{.opcode = 4113, .since = 4};
  auto fields() { return std::tie(program); }

  std::uint64_t program{};
};

struct Open {
  static constexpr Format kFormat{.opcode = 4114, .since = 5};
  auto fields() { return std::tie(file, device, name); }

  StorageId file{};
  DeviceId device{};
  std::string_view name{};
};

struct Create {
  static constexpr Format kFormat{.opcode = 4115, .since = 5};
  auto fields() { return std::tie(file, name, header_bytes, body_bytes, resumes); }

  StorageId file{};
  std::string_view name{};
  std::uint64_t header_bytes{};
  std::uint64_t body_bytes{};
  bool resumes{};
};

struct Save {
  static constexpr Format kFormat{.opcode = 4116, .since = 5};
  auto fields() { return std::tie(file, from, offset_bytes, size_bytes); }

  StorageId file{};
  StorageId from{};
  std::uint64_t offset_bytes{};
  std::uint64_t size_bytes{};
};

struct Load {
  static constexpr Format kFormat{.opcode = 4117, .since = 5};
  auto fields() { return std::tie(file, position, to, offset_bytes, size_bytes); }

  StorageId file{};
  std::uint64_t position{};
  StorageId to{};
  std::uint64_t offset_bytes{};
  std::uint64_t size_bytes{};
};

struct Finish {
  static constexpr Format kFormat{.opcode = 4118, .since = 5};
  auto fields() { return std::tie(file); }

  StorageId file{};
};

struct Time {
  static constexpr Format kFormat{.opcode = 4119, .since = 6};
  auto fields() { return std::tie(tag, device); }

  std::uint64_t tag{};
  DeviceId device{};
};

struct Timings {
  static constexpr Format kFormat{.opcode = 4120, .since = 6};
  auto fields() { return std::tie(id, device, count); }

  StorageId id{};
  DeviceId device{};
  std::uint64_t count{};
};

using Any = std::variant<Allocate, Free, Write, Revive, Abandon, Define, Forget, Thread, Start,
                         Relative, Trim, ResetPeak, Hold, Recover, Commit, Replay, Program, Drop,
                         Open, Create, Save, Load, Finish, Time, Timings>;

}  // namespace instruction

inline constexpr std::size_t kMaxStorages = std::size_t{1} << 22;
inline constexpr std::size_t kMaxSignatures =
    instruction::kEndOfSignatures - instruction::kFirstSignature;
inline constexpr std::size_t kMaxSignatureTableBytes = std::size_t{8} << 20;

inline constexpr std::size_t kMaxPrograms = 1024;
inline constexpr std::size_t kMaxProgramTableBytes = std::size_t{16} << 20;

// What the instruction `timings` writes, once as a heading and then for each `time`.
struct Timing {
  std::uint64_t tag = 0;
  std::int64_t start_ns = 0;
  std::int64_t duration_ns = 0;
};

inline constexpr std::size_t kMaxTimings = std::size_t{1} << 20;

// One call's signature and its operands may each be this large.
inline constexpr std::size_t kMaxCallBytes = std::size_t{1} << 20;

}  // namespace teletensor
