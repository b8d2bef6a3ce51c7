#include "client/cli/link_speed.h"

#include <utility>

#include "schema/teletensor.capnp.h"
#include "shared/net/crypto.h"

namespace teletensor::client {
namespace {

// How many times a second the action can be done, up to the server's answer.
template <class Action>
double rate_of(Stream& stream, Seconds enough, std::size_t most, const Action& start_one) {
  for (std::size_t count = 1;; count *= 2) {
    const Seconds time = time_of([&] {
      for (std::size_t i = 0; i < count; ++i) start_one();
      stream.synchronize();
    });
    if (time >= enough || count >= most) return double(count) / time.count();
  }
}

std::span<char> bytes_of(float& number) {
  return {reinterpret_cast<char*>(&number), sizeof number};
}

}  // namespace

std::vector<Seconds> time_round_trips(Stream& stream, Seconds enough) {
  constexpr std::size_t kFewest = 9;
  constexpr std::size_t kMost = 2000;
  std::vector<Seconds> trips;
  for (Seconds total{}; trips.size() < kFewest || (total < enough && trips.size() < kMost);)
    total += trips.emplace_back(time_of([&] { stream.synchronize(); }));
  std::ranges::sort(trips);
  return trips;
}

// Its pieces are too small to be cached.
Bandwidth measure_bandwidth(Stream& stream, Seconds enough, std::size_t most_bytes) {
  const std::string piece = net::random_bytes(net::kMinCachedBytes - 8);
  const auto room = std::make_shared<std::string>(wire::CHUNK_BYTES, '\0');
  const StorageId storage = stream.allocate(DeviceId{}, room->size());
  const double up = rate_of(stream, enough, most_bytes / piece.size(),
                            [&] { stream.upload(storage, 0, piece, nullptr); });
  const double down = rate_of(stream, enough, most_bytes / room->size(),
                              [&] { stream.download_ahead(storage, 0, *room, room); });
  stream.release(storage);
  return {up * double(piece.size()), down * double(room->size())};
}

OpRate measure_ops(Connection& connection, Seconds enough) {
  constexpr std::size_t kMostOps = std::size_t{1} << 22;  // A float counts exactly to twice that.
  Stream& stream = connection.stream();
  float sum = 0;
  StorageId id = stream.allocate(DeviceId{}, sizeof sum);
  stream.upload(id, 0, {bytes_of(sum).data(), sizeof sum}, nullptr);
  EncodedSignature signature;
  const Stats before = connection.stats();
  const double rate = rate_of(stream, enough, kMostOps, [&] {
    CallWriter call("core::add", DeviceId{}, DType::kF32, false, 2);
    call.tensor({DType::kF32}, {}, id, 0);
    call.real(1);
    if (signature.bytes.empty()) signature.bytes = call.signature({Layout(DType::kF32, {}, {})});
    StorageId next{};
    stream.run(signature, call.operands(), {&next, 1});
    stream.release(std::exchange(id, next));
  });
  const Stats after = connection.stats();
  const auto ops = double(after.ops - before.ops);
  stream.download(id, 0, bytes_of(sum));
  stream.release(id);
  if (sum != ops) {
    throw Error(ErrorKind::kRuntime, "the server counted ", sum, " of ", ops,
                " additions; have its operator run `teletensor doctor`");
  }
  return {rate, double(after.bytes_sent - before.bytes_sent) / ops};
}

}  // namespace teletensor::client
