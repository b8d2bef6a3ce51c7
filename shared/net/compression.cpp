#include "shared/net/compression.h"

#include <zstd.h>

#include "shared/base/error.h"

namespace teletensor::net {
namespace {

// 1 MiB, which holds a step of 100,000 ops.
constexpr int kWindowLog = 20;
constexpr int kLevel = 3;

std::size_t checked(std::size_t status) {
  if (ZSTD_isError(status) == 0) return status;
  throw Error(ErrorKind::kProtocol, "packed instructions are damaged: ", ZSTD_getErrorName(status));
}

}  // namespace

std::string_view Compressor::pack(std::string_view piece) {
  if (!context_) {
    context_.reset(ZSTD_createCCtx(), ZSTD_freeCCtx);
    if (!context_) throw std::bad_alloc();
    checked(ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_compressionLevel, kLevel));
    checked(ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_windowLog, kWindowLog));
  }
  ZSTD_inBuffer in{piece.data(), piece.size(), 0};
  std::size_t packed_bytes = 0;
  for (bool flushed = false; !flushed;) {
    packed_.resize(packed_bytes + ZSTD_compressBound(piece.size()));
    ZSTD_outBuffer out{packed_.data(), packed_.size(), packed_bytes};
    flushed = checked(ZSTD_compressStream2(context_.get(), &out, &in, ZSTD_e_flush)) == 0;
    packed_bytes = out.pos;
  }
  return {packed_.data(), packed_bytes};
}

std::string Decompressor::unpack(std::string_view piece, std::size_t size_bytes) {
  if (!context_) {
    context_.reset(ZSTD_createDCtx(), ZSTD_freeDCtx);
    if (!context_) throw std::bad_alloc();
    checked(ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, kWindowLog));
  }
  std::string bytes(size_bytes + 1, '\0');  // The last one shows a piece that is too long.
  ZSTD_inBuffer in{piece.data(), piece.size(), 0};
  ZSTD_outBuffer out{bytes.data(), bytes.size(), 0};
  // It stops early at the end of a frame.
  while (in.pos < in.size && out.pos < out.size)
    checked(ZSTD_decompressStream(context_.get(), &out, &in));
  if (out.pos != size_bytes)
    throw Error(ErrorKind::kProtocol, "packed instructions are not of their stated length");
  bytes.pop_back();
  return bytes;
}

}  // namespace teletensor::net
