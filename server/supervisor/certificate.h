// This is the operator's own certificate, which is read again when its files are renewed.
#pragma once

#include <spdlog/spdlog.h>

#include <array>
#include <filesystem>

#include "shared/base/error.h"
#include "shared/net/tls_stream.h"

namespace teletensor::server {

struct CertificateFiles {
  std::filesystem::path chain;  // Empty if there is none.
  std::filesystem::path key;
};

class Certificate {
 public:
  explicit Certificate(CertificateFiles files)
      : files_(std::move(files)), read_at_(changed_at()), tls_(files_.chain, files_.key) {}

  const net::TlsContext& tls() {
    try {
      if (const Times now = changed_at(); std::exchange(read_at_, now) != now)
        tls_ = {files_.chain, files_.key};
    } catch (const Error& error) {
      spdlog::warn("kept the earlier certificate: {}", error.what());
    }
    return tls_;
  }

 private:
  using Times = std::array<std::filesystem::file_time_type, 2>;

  Times changed_at() const {
    std::error_code ignored;
    return {last_write_time(files_.chain, ignored), last_write_time(files_.key, ignored)};
  }

  CertificateFiles files_;
  Times read_at_;
  net::TlsContext tls_;
};

}  // namespace teletensor::server
