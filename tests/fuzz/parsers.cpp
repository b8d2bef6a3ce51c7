// The other parsers, and libFuzzer's entry points. $TELETENSOR_FUZZ_TARGET picks the target.

#include <openssl/ssl.h>
#include <sys/mman.h>

#include <fstream>
#include <map>

#include "server/cluster/allowlist.h"
#include "shared/base/settings.h"
#include "shared/files/safetensors_index.h"
#include "shared/net/client_hello.h"
#include "shared/net/compression.h"
#include "shared/net/link.h"
#include "shared/net/tls_stream.h"
#include "shared/ops/bytes.h"
#include "tests/fuzz/targets.h"

namespace teletensor::fuzz {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void run_link(std::string_view input) {
  const net::Link link = net::Link::parse(input);
  try {
    require(net::Link::parse(link.reveal()) == link);
  } catch (const Error&) {
    std::abort();
  }
  const std::string shown = concat(link.endpoint);
  require(printable(shown) == shown);
}

// As the supervisor reads it.
void run_hello(std::string_view input) {
  std::string hello;
  while (const std::size_t missing = net::missing_hello_bytes(hello)) {
    require(hello.size() + missing <= 1 << 17);
    if (hello.size() == input.size()) return;
    hello += input.substr(hello.size(), missing);
  }
  const std::vector<char> exact(hello.begin(), hello.end());  // So that a read past its end shows.
  require(std::string(net::server_name_in({exact.data(), exact.size()})).size() <= hello.size());
}

std::string hello_seed() {
  const net::TlsContext context;
  const std::unique_ptr<SSL, void (*)(SSL*)> ssl(SSL_new(context.get()), SSL_free);
  BIO* const out = BIO_new(BIO_s_mem());
  SSL_set_bio(ssl.get(), BIO_new(BIO_s_mem()), out);
  SSL_set_tlsext_host_name(ssl.get(), "0123.teletensor.invalid");
  SSL_connect(ssl.get());
  char* data = nullptr;
  const long size = BIO_get_mem_data(out, &data);
  return {data, std::size_t(size)};
}

// A connection's pieces, each after the length that it claims to have.
void run_packed(std::string_view input) {
  require(net::Decompressor().unpack(net::Compressor().pack(input), input.size()) == input);
  net::Decompressor decompressor;
  for (ByteReader pieces(input); !pieces.done();) {
    const std::size_t size_bytes = pieces.get_below(1 << 20, "length");
    require(decompressor.unpack(pieces.get_bytes(), size_bytes).size() == size_bytes);
  }
}

std::string packed_seed() {
  constexpr std::string_view kStep = "forward, backward, update, forward, backward, update";
  net::Compressor compressor;
  ByteWriter pieces;
  for (int i = 0; i < 2; ++i) {
    pieces.put_uint(kStep.size());
    pieces.put_bytes(compressor.pack(kStep));
  }
  return std::string(pieces.view());
}

void run_safetensors(std::string_view input) {
  const Descriptor memory(memfd_create("fuzz", 0));
  require(std::cmp_equal(write(memory.get(), input.data(), input.size()), input.size()));
  detail::InputFile file(concat("/proc/self/fd/", memory.get()), "safetensors");
  const detail::SafetensorsIndex index(file);
  std::uint64_t total_bytes = 0;
  for (const auto& entry : index.entries) total_bytes += entry.layout.extent_bytes();
  require(total_bytes == file.remaining_bytes());
}

std::string safetensors_seed() {
  const std::string header =
      R"({"__metadata__":{"a":"b"},"x":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]},)"
      R"("y":{"dtype":"U8","shape":[],"data_offsets":[4,5]}})";
  ByteWriter size;
  size.put_fixed(std::uint64_t{header.size()});
  return concat(size.view(), header, "12345");
}

void run_settings(std::string_view input) {
  const Settings settings(input, "file", {"memory", "linger", "peers"});
  settings.parsed("memory", parse_bytes);
  settings.parsed("linger", parse_duration);
  settings.parsed("peers",
                  [](const std::string& text) { return server::Allowlist(split_list(text)); });
}

struct Target {
  void (*run)(std::string_view);
  std::vector<std::string> seeds;
};

Target choose_target() {
  const char* const name = std::getenv("TELETENSOR_FUZZ_TARGET");
  const std::string start = "teletensor://" + std::string(32, 'a');
  const std::map<std::string, Target> targets = {
      {"batch", {run_batch, batch_seeds()}},
      {"link",
       {run_link,
        {start + "@gpu:7447#" + std::string(64, 'b'), start + "@[::1]#ca",
         start + std::string("@[::\0]#ca", 9)}}},
      {"hello", {run_hello, {hello_seed()}}},
      {"packed", {run_packed, {packed_seed()}}},
      {"safetensors", {run_safetensors, {safetensors_seed()}}},
      {"settings",
       {run_settings,
        {"memory = '8 GiB'\nlinger = \"1.5h\"\npeers = ['a:1', '10.0.0.0/8', '::1']"}}},
  };
  return targets.at(name != nullptr ? name : "batch");
}

const Target& target() {
  static const Target kTarget = choose_target();
  return kTarget;
}

}  // namespace
}  // namespace teletensor::fuzz

// NOLINTBEGIN(readability-identifier-naming): libFuzzer's names
extern "C" [[gnu::visibility("default")]] int LLVMFuzzerInitialize(int* /*argc*/,
                                                                   char*** /*argv*/) {
  const char* const folder = std::getenv("TELETENSOR_FUZZ_SEEDS");
  const std::vector<std::string>& seeds = teletensor::fuzz::target().seeds;
  for (std::size_t i = 0; folder != nullptr && i < seeds.size(); ++i)
    std::ofstream(teletensor::concat(folder, "/seed-", i), std::ios::binary) << seeds[i];
  return 0;
}

extern "C" [[gnu::visibility("default")]] int LLVMFuzzerTestOneInput(const std::uint8_t* data,
                                                                     std::size_t size) {
  try {
    teletensor::fuzz::target().run({reinterpret_cast<const char*>(data), size});
  } catch (const teletensor::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right result
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming)
