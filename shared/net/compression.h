// A zstd stream carries one connection's instructions; see `Batch.packedLength` in the schema. A
// piece can refer to those before it, so a step that repeats costs almost nothing.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct ZSTD_CCtx_s;
struct ZSTD_DCtx_s;

namespace teletensor::net {

// Neither takes memory before its first piece.
class Compressor {
 public:
  // The result is valid until the next call.
  std::string_view pack(std::string_view piece);

 private:
  std::shared_ptr<ZSTD_CCtx_s> context_;
  std::string packed_;
};

class Decompressor {
 public:
  // Throws a protocol error unless the untrusted piece gives exactly that many bytes.
  std::string unpack(std::string_view piece, std::size_t size_bytes);

 private:
  std::shared_ptr<ZSTD_DCtx_s> context_;
};

}  // namespace teletensor::net
