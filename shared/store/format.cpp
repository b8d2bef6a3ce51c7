#include "shared/store/format.h"

#include <openssl/evp.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>

#include "shared/files/safetensors_index.h"
#include "shared/net/crypto.h"
#include "shared/ops/bytes.h"

namespace teletensor::store {
namespace {

using nlohmann::json;

static_assert(kOpening.size() % 8 == 0);

constexpr std::string_view kAnyVersion = kOpening.substr(0, kOpening.find("1\","));
constexpr std::size_t kMaxNameBytes = 200;
constexpr std::size_t kMaxCallBytes = std::size_t{1} << 30;  // macOS refuses more.

Error damaged(std::string_view why) { return Error(ErrorKind::kFormat, "it is damaged: ", why); }

std::uint64_t size_of(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throw Error(ErrorKind::kFile, describe_errno(errno));
  return status.st_size;
}

std::string read_text(const Descriptor& file, std::uint64_t offset, std::size_t size_bytes) {
  std::string text(size_bytes, '\0');
  read_at(file, offset, text);
  return text;
}

// `{"a":1}` gives `,"a":1}`, which goes on from an earlier member.
std::string as_more_members(const json& object) {
  return object.empty() ? "}" : "," + object.dump().substr(1);
}

}  // namespace

void Extent::check() const {
  if (header_bytes == 0 || header_bytes > body_bytes || body_bytes > kMaxBodyBytes) {
    throw Error(ErrorKind::kValue, "an entry has a header, and takes at most ",
                format_bytes(kMaxBodyBytes), "; save it in parts");
  }
  if (front_bytes() + header_bytes > detail::safetensors::kMaxHeaderBytes) {
    throw Error(ErrorKind::kValue,
                "its names and plain values take over 100 MB; put long lists in tensors");
  }
}

std::uint64_t Extent::checksum(std::uint64_t block, std::string_view bytes) const {
  const std::array<unsigned char, 16> key{};
  const std::array nonce = {std::uint32_t(block), std::uint32_t(header_bytes),
                            std::uint32_t(body_bytes)};
  const std::unique_ptr<EVP_CIPHER_CTX, void (*)(EVP_CIPHER_CTX*)> gmac(EVP_CIPHER_CTX_new(),
                                                                        EVP_CIPHER_CTX_free);
  std::array<std::uint64_t, 2> tag{};
  int ignored = 0;
  net::check_openssl(
      gmac &&
          EVP_EncryptInit_ex(gmac.get(), EVP_aes_128_gcm(), nullptr, key.data(),
                             reinterpret_cast<const unsigned char*>(nonce.data())) == 1 &&
          EVP_EncryptUpdate(gmac.get(), nullptr, &ignored,
                            reinterpret_cast<const unsigned char*>(bytes.data()),
                            int(bytes.size())) == 1 &&
          EVP_EncryptFinal_ex(gmac.get(), nullptr, &ignored) == 1 &&
          EVP_CIPHER_CTX_ctrl(gmac.get(), EVP_CTRL_GCM_GET_TAG, sizeof tag, tag.data()) == 1,
      "compute a checksum");
  return tag[0];
}

bool Front::starts(const Descriptor& file) {
  return size_of(file) >= 8 + kOpening.size() &&
         read_text(file, 8, kAnyVersion.size()) == kAnyVersion;
}

Front Front::read(const Descriptor& file) {
  if (!starts(file)) throw damaged("it doesn't start as an entry of a store does");
  const std::string start = read_text(file, 0, 8 + kOpening.size());
  if (!start.ends_with(kOpening)) {
    throw Error(ErrorKind::kFormat,
                "it is damaged, or has a format that needs a newer teletensor than this one");
  }
  const std::uint64_t rest_bytes = size_of(file) - start.size();
  const std::uint64_t digits = 16 * ((rest_bytes + kBlockBytes + 15) / (kBlockBytes + 16));
  Front front{{ByteReader(start).get_fixed<std::uint64_t>() - kOpening.size() - digits,
               rest_bytes - digits}};
  const Extent& extent = front.extent;
  if (extent.body_bytes > kMaxBodyBytes || extent.header_bytes > extent.body_bytes ||
      16 * extent.blocks() != digits)
    throw damaged("it has been cut short, or its header's size is wrong");
  const std::optional<std::string> bytes = from_hex(read_text(file, start.size(), digits));
  if (!bytes) throw damaged("its checksums are garbled");
  for (ByteReader in(*bytes); !in.done();) front.checksums.push_back(in.get_fixed<std::uint64_t>());
  return front;
}

std::string Front::encode() const {
  ByteWriter size;
  size.put_fixed(extent.front_bytes() - 8 + extent.header_bytes);
  ByteWriter sums;
  for (const std::uint64_t checksum : checksums) sums.put_fixed(checksum);
  return concat(size.view(), kOpening, to_hex(sums.view()));
}

std::string header_in_body(std::string_view header) {
  json tensors = json::parse(header);
  json metadata = tensors.value(detail::safetensors::kMetadataKey, json());
  tensors.erase(detail::safetensors::kMetadataKey);
  if (metadata.is_object()) {
    for (const char* const own : {"teletensor.format", "teletensor.checksums"}) metadata.erase(own);
  }
  std::string text = "\"" + as_more_members(metadata) + as_more_members(tensors);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  return text;
}

void read_at(const Descriptor& file, std::uint64_t offset, std::span<char> into) {
  while (!into.empty()) {
    const ssize_t count =
        pread(file.get(), into.data(), std::min(into.size(), kMaxCallBytes), off_t(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw Error(ErrorKind::kFile, describe_errno(errno));
    if (count == 0) throw damaged("it has been cut short");
    into = into.subspan(count);
    offset += count;
  }
}

void write_at(const Descriptor& file, std::uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(file.get(), bytes.data(), std::min(bytes.size(), kMaxCallBytes), off_t(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) throw Error(ErrorKind::kFile, describe_errno(errno));
    bytes.remove_prefix(count);
    offset += count;
  }
}

std::string encode_name(std::string_view name) {
  std::string encoded;
  for (const char letter : name.substr(0, kMaxNameBytes + 1)) {
    const bool is_special = letter == '/' || letter == '%' || (letter == '.' && encoded.empty());
    encoded += is_special ? "%" + to_hex({&letter, 1}) : std::string(1, letter);
  }
  if (encoded.empty() || encoded.size() > kMaxNameBytes) {
    throw Error(ErrorKind::kValue, "a name in the store takes 1 to ", kMaxNameBytes,
                " bytes, where / and % count as three; choose another");
  }
  if (printable(name) != name || name.starts_with(' ') || name.ends_with(' ')) {
    throw Error(ErrorKind::kValue, "the name ", in_quotes(name),
                " has a control character, or a space at one end; choose another");
  }
  return encoded;
}

std::string decode_name(std::string_view encoded) {
  std::string name;
  while (!encoded.empty()) {
    const auto letter = encoded.size() >= 3 && encoded.front() == '%'
                            ? from_hex(encoded.substr(1, 2))
                            : std::nullopt;
    name += letter.value_or(std::string(1, encoded.front()));
    encoded.remove_prefix(letter ? 3 : 1);
  }
  return name;
}

}  // namespace teletensor::store
