// An RpcConnection speaks two-party Cap'n Proto RPC on a TlsStream whose handshake is done.
#pragma once

#include <capnp/rpc-twoparty.h>

#include <string_view>

#include "shared/net/tls_stream.h"

namespace teletensor::net {

class RpcConnection {
 public:
  // The side that dialled.
  RpcConnection(kj::Own<TlsStream> stream, std::size_t max_message_bytes)
      : stream_(kj::mv(stream)),
        network_(*stream_, capnp::rpc::twoparty::Side::CLIENT, options(max_message_bytes)),
        system_(capnp::makeRpcClient(network_)) {}

  // The side that accepted, and offers `bootstrap`.
  RpcConnection(kj::Own<TlsStream> stream, std::size_t max_message_bytes,
                capnp::Capability::Client bootstrap)
      : stream_(kj::mv(stream)),
        network_(*stream_, capnp::rpc::twoparty::Side::SERVER, options(max_message_bytes)),
        system_(capnp::makeRpcServer(network_, kj::mv(bootstrap))) {}

  template <class Interface>
  typename Interface::Client bootstrap() {
    capnp::MallocMessageBuilder message(4);
    auto server = message.initRoot<capnp::rpc::twoparty::VatId>();
    server.setSide(capnp::rpc::twoparty::Side::SERVER);
    return system_.bootstrap(server).template castAs<Interface>();
  }

  kj::Promise<void> closed() { return network_.onDisconnect(); }
  TlsStream& stream() { return *stream_; }

  // The messages that are queued behind the write in progress, and the moment when the next write
  // takes them all.
  std::size_t unsent_bytes() { return network_.getCurrentQueueSize(); }
  kj::Promise<void> unsent_taken() { return stream_->write_started(); }

 private:
  static capnp::ReaderOptions options(std::size_t max_message_bytes) {
    return {.traversalLimitInWords = max_message_bytes / sizeof(capnp::word), .nestingLimit = 16};
  }

  kj::Own<TlsStream> stream_;
  capnp::TwoPartyVatNetwork network_;
  capnp::RpcSystem<capnp::rpc::twoparty::VatId> system_;
};

inline capnp::Data::Reader as_data(std::string_view bytes) {
  return {reinterpret_cast<const kj::byte*>(bytes.data()), bytes.size()};
}

inline std::string_view as_view(capnp::Data::Reader data) {
  return {data.asChars().begin(), data.size()};
}

}  // namespace teletensor::net
