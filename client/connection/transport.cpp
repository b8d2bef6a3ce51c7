#include "client/connection/transport.h"

#include <capnp/orphan.h>

#include "shared/collective/wire.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;

// A batch that nobody is waiting for leaves after this long.
constexpr auto kTickInterval = 1ms;
constexpr auto kSilenceStep = 250ms;
constexpr auto kFarewellTime = 500ms;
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
    case wire::Result::TRUTH:
      return result.getTruth();
    case wire::Result::WHOLE:
      return result.getWhole();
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

Outcome read_outcome(wire::Outcome::Reader in) {
  if (in.hasFailure()) return {wire::read(in.getFailure())};
  if (std::size_t(in.getDtype()) >= kDTypes.size())
    return {Error(ErrorKind::kProtocol, "the server sent an unknown dtype")};
  return {std::nullopt, DType(in.getDtype()), to_vector(in.getShape()), to_vector(in.getOutputs())};
}

Receipt read_receipt(wire::Receipt::Reader in) {
  Receipt receipt{.data = net::as_view(in.getData())};
  if (in.hasFailure()) receipt.failure = wire::read(in.getFailure());
  for (const auto result : in.getResults()) receipt.results.push_back(read_result(result));
  return receipt;
}

void write_batch(wire::Batch::Builder out, const Batch& batch) {
  out.setNumber(batch.number);
  out.setCode(net::as_data(batch.code.view()));
  const capnp::Data::Reader payload = net::as_data(batch.payload());
  if (payload.size() > kSmallPayloadBytes) {
    out.adoptData(capnp::Orphanage::getForMessageContaining(out).referenceExternalData(payload));
  } else if (payload.size() > 0) {
    out.setData(payload);
  }
  if (batch.wait == Batch::Wait::kSynchronize) {
    out.getWait().setSynchronize();
  } else if (batch.wait == Batch::Wait::kAsk) {
    out.getWait().setAsk(net::as_data(batch.ask));
  } else if (batch.wait == Batch::Wait::kRead) {
    auto read = out.getWait().initRead();
    read.setStorage(std::uint32_t(batch.read_storage));
    read.setOffset(batch.read_offset_bytes);
    read.setLength(batch.read_into.size());
  }
}

}  // namespace

class Transport::Listener final : public wire::Listener::Server {
 public:
  explicit Listener(Transport& transport) : transport_(transport) {}

 protected:
  kj::Promise<void> heartbeat(HeartbeatContext /*context*/) override { return kj::READY_NOW; }

  kj::Promise<void> ended(EndedContext context) override {
    transport_.lose(printable(context.getParams().getReason().cStr()));
    return kj::READY_NOW;
  }

  kj::Promise<void> settled(SettledContext context) override {
    const auto report = context.getParams();
    transport_.stream_.settle(report.getReport(), read_outcome(report.getOutcome()));
    return kj::READY_NOW;
  }

 private:
  Transport& transport_;
};

Transport::Transport(Stream& stream, net::Endpoint server)
    : stream_(stream), server_(std::move(server)) {
  stream_.set_wake([this] { woken_.notify(); });
}

Transport::~Transport() {
  stream_.set_wake([] {});
  tasks_ = nullptr;
  session_ = nullptr;
  rpc_ = nullptr;
  stream_.drop_batches();
}

Welcome Transport::attach(const net::Link& link, bool native_backend,
                          const std::shared_ptr<net::Traffic>& traffic) {
  Attached attached = client::attach(
      loop_, link, kj::heap<Listener>(*this), traffic, until_ended(),
      native_backend ? wire::Entrance::Backend::NATIVE : wire::Entrance::Backend::LIBTORCH);
  rpc_ = kj::mv(attached.rpc);
  session_ = kj::mv(attached.session);
  return std::move(attached.welcome);
}

void Transport::lose(std::string_view how) {
  stream_.end(Error(ErrorKind::kSessionEnded, "the session with the server at ", server_,
                    " has ended: ", how, ". Its tensors are gone; connect again"));
}

void Transport::carry(std::chrono::milliseconds silence_limit, OnSilence on_silence) {
  on_silence_ = std::move(on_silence);
  tasks_->add(rpc_->closed().then([this] {
    lose("the connection closed, so the server or its worker has died or the network has dropped");
  }));
  tasks_->add(watch_silence(silence_limit, 0, 0ms));
  try {
    loop_.run(until_ended());
    loop_.run(loop_.within(kFarewellTime, session_.closeRequest().send().ignoreResult()));
  } catch (const kj::Exception& error) {
    lose(printable(error.getDescription().cStr()));
  }
}

kj::Promise<void> Transport::until_ended() {
  if (stream_.ended()) return kj::READY_NOW;
  send_batches();
  if (stream_.needs_ticks() && !std::exchange(ticking_, true)) tasks_->add(tick());
  return woken_.next().then([this] { return until_ended(); });
}

kj::Promise<void> Transport::tick() {
  return loop_.after(kTickInterval).then([this]() -> kj::Promise<void> {
    ticking_ = stream_.tick();
    return ticking_ ? tick() : kj::READY_NOW;
  });
}

void Transport::send_batches() {
  for (const Batch* const batch : stream_.take_batches()) send(*batch);
}

void Transport::send(const Batch& batch) {
  constexpr std::size_t kFramingWords = 16;
  const std::size_t copied_bytes =
      batch.code.size() + batch.ask.size() +
      (batch.payload().size() > kSmallPayloadBytes ? 0 : batch.payload().size());
  auto request = session_.submitRequest({{kFramingWords + (copied_bytes / 8), 0}});
  write_batch(request.initBatch(), batch);
  auto on_receipt = [this,
                     number = batch.number](capnp::Response<wire::Session::SubmitResults> results) {
    try {
      stream_.acknowledge(number, read_receipt(results.getReceipt()));
    } catch (const Error& error) {
      lose(error.what());
    }
    send_batches();
  };
  tasks_->add(request.send().then(kj::mv(on_receipt)).catch_([this](kj::Exception&& error) {
    // A broken connection is reported by whoever watches it.
    if (error.getType() != kj::Exception::Type::DISCONNECTED)
      lose(printable(error.getDescription().cStr()));
  }));
}

// Silence is counted in steps, so that time which this process spent stopped is not included.
kj::Promise<void> Transport::watch_silence(std::chrono::milliseconds limit,
                                           std::uint64_t heard_bytes,
                                           std::chrono::milliseconds silence) {
  return loop_.after(kSilenceStep).then([this, limit, heard_bytes, silence] {
    const std::uint64_t received_bytes = rpc_->stream().traffic().received_bytes;
    const auto longer = received_bytes == heard_bytes ? silence + kSilenceStep : 0ms;
    std::optional<Error> report;
    if (longer >= limit) {
      report = Error(
          ErrorKind::kSilence, "the server at ", server_, " has been silent for ", longer / 1s,
          " s; check the network and the server. The session goes on if it answers again");
    }
    stream_.set_silence(report);
    if ((longer >= limit) != (silence >= limit)) on_silence_(report);
    return watch_silence(limit, received_bytes, longer);
  });
}

}  // namespace teletensor::client
