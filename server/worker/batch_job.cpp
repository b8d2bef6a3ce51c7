#include "server/worker/batch_job.h"

#include <capnp/orphan.h>

#include "shared/collective/wire.h"
#include "shared/net/flat_message.h"
#include "shared/net/rpc_connection.h"

namespace teletensor::server {
namespace {

using Wait = wire::Batch::Wait;

constexpr std::size_t kSmallReadBytes = 4096;

void write_status(wire::Receipt::Builder out, const Interpreter::Status& status) {
  out.setSettled(status.settled);
  if (status.incidents.empty() && status.warnings.empty()) return;
  auto incidents = out.initIncidents(status.incidents.size());
  for (unsigned i = 0; i < incidents.size(); ++i) {
    const Incident& incident = status.incidents[i];
    incidents[i].setNumber(incident.number);
    incidents[i].setThread(incident.thread);
    incidents[i].setPosition(incident.position);
    incidents[i].setCause(incident.cause->number);
    wire::write(incidents[i].initFailure(), *incident.cause);
  }
  auto warnings = out.initWarnings(status.warnings.size());
  for (unsigned i = 0; i < warnings.size(); ++i) warnings.set(i, status.warnings[i]);
}

void write_result(wire::Result::Builder out, const Result& result) {
  if (const auto* const layout = std::get_if<Layout>(&result)) {
    auto tensor = out.initTensor();
    tensor.setDtype(wire::DType(layout->dtype()));
    tensor.setSizes(kj::arrayPtr(layout->sizes().data(), layout->sizes().size()));
    tensor.setStrides(kj::arrayPtr(layout->strides().data(), layout->strides().size()));
  } else if (const auto* const flag = std::get_if<bool>(&result)) {
    out.setBoolean(*flag);
  } else if (const auto* const integral = std::get_if<std::int64_t>(&result)) {
    out.setInteger(*integral);
  } else if (const auto* const real = std::get_if<double>(&result)) {
    out.setReal(*real);
  } else if (const auto* const list = std::get_if<ListOf>(&result)) {
    out.setList(list->length);
  }
}

}  // namespace

void BatchJob::read(wire::Batch::Reader batch, net::Decompressor& decompressor) {
  code = {net::as_view(batch.getCode()), net::as_view(batch.getData())};
  cached_length = batch.getCachedLength();
  net::as_view(batch.getCached()).copy(cached.data(), cached.size());
  const auto asked = batch.getWait();
  wait = asked.which();
  paced = batch.getPaced();
  if (asked.isAsk()) request = net::as_view(asked.getAsk());
  if (asked.isStore()) request = net::as_view(asked.getStore());
  if (asked.isMemory()) device = DeviceId(asked.getMemory());
  if (asked.isRead()) {
    read_storage = StorageId(asked.getRead().getStorage());
    read_offset = asked.getRead().getOffset();
    read_length = asked.getRead().getLength();
  }
  const std::size_t data_length = code.data.size() + cached_length;
  const std::size_t code_length =
      batch.getPackedLength() > 0 ? batch.getPackedLength() : code.instructions.size();
  cost_bytes = wire::BATCH_OVERHEAD_BYTES + code_length + data_length + request.size() +
               read_length + (asked.isStore() ? wire::MAX_REPLY_BYTES : 0);

  if (wait > Wait::STORE) throw Error(ErrorKind::kProtocol, "a wait is unknown");
  if (std::max(code_length, request.size()) > wire::MAX_CODE_BYTES ||
      std::max(data_length, read_length) > wire::CHUNK_BYTES) {
    throw Error(ErrorKind::kProtocol, "a batch is too large");
  }
  if (batch.getPackedLength() > 0)
    code.instructions = own_code = decompressor.unpack(code.instructions, code_length);
}

void BatchJob::keep(Interpreter::Code rest) {
  code.instructions = own_code = std::string(rest.instructions);
  code.data = own_data = std::string(rest.data);
  request = own_request = std::string(request);
}

void BatchJob::answer(Call& call) const {
  constexpr std::uint64_t kReceiptWords = 24;
  auto out = call.context.getResults(
      {{kReceiptWords + (read_length <= kSmallReadBytes ? read_length / 8 : 0), 0}});
  if (parked_receipt.empty()) {
    write_receipt(out.initReceipt(), /*can_borrow=*/true);
  } else {
    out.setReceipt(net::FlatMessage<wire::Receipt>(parked_receipt).get());
  }
  call.done->fulfill();
}

void BatchJob::write_receipt(wire::Receipt::Builder out, bool can_borrow) const {
  const std::span<char> room = read_into.value_or(std::span<char>());
  const capnp::Data::Reader bytes = net::as_data({room.data(), room.size()});
  write_status(out, status);
  if (failure) {
    wire::write(out.initFailure(), *failure);
    out.setCause(failure->cause);
    out.setIsIncident(failure->is_incident);
  } else if (can_borrow && bytes.size() > kSmallReadBytes) {
    out.adoptData(capnp::Orphanage::getForMessageContaining(out).referenceExternalData(bytes));
  } else if (bytes.size() > 0) {
    out.setData(bytes);
  }
  if (!reply.empty()) out.setReply(net::as_data(reply));
  if (results.empty()) return;
  auto list = out.initResults(results.size());
  for (unsigned i = 0; i < list.size(); ++i) write_result(list[i], results[i]);
}

// A request to the store may hold a hub's token, which must not reach the disk. No client waits for
// one here: its batch has no code, so it has not begun, and is kept only for a detached session.
void BatchJob::write_batch(wire::Batch::Builder out) const {
  out.setNumber(number);
  out.setCode(net::as_data(code.instructions));
  out.setData(net::as_data(code.data));
  out.setCached(net::as_data({cached.data(), cached.size()}));
  out.setCachedLength(cached_length);
  out.setPaced(paced);
  if (wait == Wait::SYNCHRONIZE) out.getWait().setSynchronize();
  if (wait == Wait::ASK) out.getWait().setAsk(net::as_data(request));
  if (wait == Wait::MEMORY) out.getWait().setMemory(std::uint32_t(device));
  if (wait != Wait::READ) return;
  auto range = out.getWait().initRead();
  range.setStorage(std::uint32_t(read_storage));
  range.setOffset(read_offset);
  range.setLength(read_length);
}

}  // namespace teletensor::server
