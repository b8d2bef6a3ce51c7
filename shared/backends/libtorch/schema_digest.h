// A digest of an op's schema tells whether a client's PyTorch and a server's mean the same by an
// op.
#pragma once

#include <ATen/core/function_schema.h>

#include <cstdint>

namespace teletensor::libtorch {

// As the wire's schema defines it. Releases rename parameters and change defaults, and neither
// matters to a call that gives every argument by position.
inline std::uint64_t digest_of(const c10::FunctionSchema& schema) {
  std::uint64_t digest = 0xcbf29ce484222325;
  for (const auto* const list : {&schema.arguments(), &schema.returns()}) {
    std::string text;
    for (const c10::Argument& each : *list) {
      const bool written = each.alias_info() != nullptr && each.alias_info()->isWrite();
      text += each.type()->str() + (written ? "!," : ",");
    }
    for (const char letter : text + ';') digest = (digest ^ std::uint8_t(letter)) * 0x100000001b3;
  }
  return digest;
}

}  // namespace teletensor::libtorch
