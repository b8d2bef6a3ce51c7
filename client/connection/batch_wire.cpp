#include "client/connection/batch_wire.h"

#include <capnp/orphan.h>

#include "shared/collective/wire.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::client {
namespace {

constexpr std::size_t kSmallPayloadBytes = 4096;

std::vector<std::int64_t> to_vector(capnp::List<std::int64_t>::Reader list) {
  std::vector<std::int64_t> values;
  values.reserve(list.size());
  for (const std::int64_t value : list) values.push_back(value);
  return values;
}

Result read_result(wire::Result::Reader result) {
  switch (result.which()) {
    case wire::Result::ABSENT:
      return {};
    case wire::Result::BOOLEAN:
      return result.getBoolean();
    case wire::Result::INTEGER:
      return result.getInteger();
    case wire::Result::REAL:
      return result.getReal();
    case wire::Result::LIST:
      return ListOf{result.getList()};
    case wire::Result::TENSOR:
      if (const auto tensor = result.getTensor(); std::size_t(tensor.getDtype()) < kDTypes.size()) {
        return Layout(DType(tensor.getDtype()), to_vector(tensor.getSizes()),
                      to_vector(tensor.getStrides()));
      }
  }
  throw Error(ErrorKind::kProtocol, "the server sent an unknown kind of result");
}

}  // namespace

Outcome read_outcome(wire::Outcome::Reader in) {
  if (in.hasFailure()) return {wire::read(in.getFailure())};
  if (std::size_t(in.getDtype()) >= kDTypes.size())
    return {Error(ErrorKind::kProtocol, "the server sent an unknown dtype")};
  return {std::nullopt, DType(in.getDtype()), to_vector(in.getShape()), to_vector(in.getOutputs())};
}

Receipt read_receipt(wire::Receipt::Reader in) {
  Receipt receipt{.data = net::as_view(in.getData()),
                  .reply = net::as_view(in.getReply()),
                  .settled = in.getSettled()};
  if (in.hasFailure())
    receipt.failure = {wire::read(in.getFailure()), in.getCause(), in.getIsIncident()};
  for (const auto incident : in.getIncidents()) {
    receipt.incidents.push_back({incident.getNumber(),
                                 incident.getThread(),
                                 incident.getPosition(),
                                 {wire::read(incident.getFailure()), incident.getCause(), true}});
  }
  for (const auto result : in.getResults()) receipt.results.push_back(read_result(result));
  return receipt;
}

void write_batch(wire::Batch::Builder out, const Batch& batch, net::Compressor* compressor) {
  const std::string_view code = batch.code;
  out.setCode(net::as_data(compressor != nullptr ? compressor->pack(code) : code));
  if (compressor != nullptr) out.setPackedLength(code.size());
  out.setPaced(batch.paced);
  const capnp::Data::Reader payload = net::as_data(batch.payload());
  if (batch.cached) {
    out.setCached(net::as_data({batch.cached->data(), batch.cached->size()}));
    out.setCachedLength(batch.cached_bytes);
  } else if (payload.size() > kSmallPayloadBytes) {
    out.adoptData(capnp::Orphanage::getForMessageContaining(out).referenceExternalData(payload));
  } else if (payload.size() > 0) {
    out.setData(payload);
  }
  if (batch.wait == Batch::Wait::kSynchronize) {
    out.getWait().setSynchronize();
  } else if (batch.wait == Batch::Wait::kAsk) {
    out.getWait().setAsk(net::as_data(batch.ask));
  } else if (batch.wait == Batch::Wait::kStore) {
    out.getWait().setStore(net::as_data(batch.ask));
  } else if (batch.wait == Batch::Wait::kMemory) {
    out.getWait().setMemory(std::uint32_t(batch.device));
  } else if (batch.wait == Batch::Wait::kRead) {
    auto read = out.getWait().initRead();
    read.setStorage(std::uint32_t(batch.read_storage));
    read.setOffset(batch.read_offset_bytes);
    read.setLength(batch.read_into.size());
  }
}

capnp::MessageSize size_of(const Batch& batch) {
  constexpr std::size_t kFramingWords = 24;
  const std::size_t payload = batch.payload().size();
  return {kFramingWords + ((batch.code.size() + batch.ask.size() +
                            (payload > kSmallPayloadBytes ? 0 : payload)) /
                           8),
          0};
}

}  // namespace teletensor::client
