// This asks for huge pages, for large blocks that are about to be filled.
#pragma once

#include <sys/mman.h>

#include <cstdint>

namespace teletensor {

// Faulting new memory in by small pages can take as long as receiving its bytes. It does nothing on
// a system that has no such hint.
inline void prefer_huge_pages([[maybe_unused]] void* data,
                              [[maybe_unused]] std::uint64_t size_bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uint64_t kPageBytes = std::uint64_t{2} << 20;
  // malloc reuses smaller blocks, and a hint for each would cut its heap into many mappings.
  constexpr std::uint64_t kSmallestBytes = std::uint64_t{32} << 20;
  if (size_bytes < kSmallestBytes) return;
  const std::uint64_t skipped_bytes = -reinterpret_cast<std::uintptr_t>(data) % kPageBytes;
  madvise(static_cast<char*>(data) + skipped_bytes,
          (size_bytes - skipped_bytes) / kPageBytes * kPageBytes, MADV_HUGEPAGE);
#endif
}

}  // namespace teletensor
