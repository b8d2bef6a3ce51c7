#include "client/connection/transport.h"

#include "client/connection/batch_wire.h"

namespace teletensor::client {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMinPackedBytes = 32;
constexpr auto kSilenceStep = 250ms;
// After this much silence it tries a new connection, and keeps the old one until that works.
constexpr auto kSuspectTime = 3s;
constexpr auto kReportTime = 10s;
constexpr auto kResumeTime = 10s;
constexpr std::chrono::milliseconds kLongestPause = 2s;
constexpr auto kFarewellTime = 500ms;
// A session whose client has been away for this long has most likely been parked.
constexpr auto kLongAbsence = 90s;

}  // namespace

class Transport::Listener final : public wire::Listener::Server {
 public:
  explicit Listener(Transport& transport) : transport_(transport), stream_(transport.stream_) {}

 protected:
  kj::Promise<void> heartbeat(HeartbeatContext context) override {
    stream_.cache().add(net::as_view(context.getParams().getCacheIndex()));
    const auto ceilings = context.getParams().getCeilings();
    for (unsigned i = 0; i < ceilings.size(); ++i) stream_.set_ceiling(DeviceId(i), ceilings[i]);
    context.getResults({{4, 0}}).setAcknowledged(stream_.last_acknowledged());
    return kj::READY_NOW;
  }

  kj::Promise<void> ended(EndedContext context) override {
    transport_.gone_ = true;
    transport_.lose(printable(context.getParams().getReason().cStr()));
    return kj::READY_NOW;
  }

  kj::Promise<void> parked(ParkedContext context) override {
    transport_.parked_ = true;
    if (!context.getParams().getIsStopping()) return kj::READY_NOW;
    transport_.trouble_reported_ = true;
    transport_.options_.notify(
        Event::kSilent, concat("the server at ", transport_.link_.endpoint,
                               " is stopping. It has parked this session, which goes on if it is "
                               "started again within ",
                               format_duration(transport_.park_time_)));
    return kj::READY_NOW;
  }

  kj::Promise<void> settled(SettledContext context) override {
    const auto report = context.getParams();
    stream_.settle(report.getReport(), read_outcome(report.getOutcome()));
    return kj::READY_NOW;
  }

  kj::Promise<void> notice(NoticeContext context) override {
    transport_.options_.notify(Event::kNotice,
                               concat("the server at ", transport_.link_.endpoint,
                                      " says: ", printable(context.getParams().getText().cStr())));
    return kj::READY_NOW;
  }

  kj::Promise<void> fetch(FetchContext context) override {
    context.getResults().setData(net::as_data(stream_.payload_of(context.getParams().getBatch())));
    return kj::READY_NOW;
  }

 private:
  Transport& transport_;
  Stream& stream_;
};

Transport::Transport(Stream& stream, const net::Link& link, ConnectionOptions options,
                     std::shared_ptr<net::Traffic> traffic)
    : stream_(stream), link_(link), options_(std::move(options)), traffic_(std::move(traffic)) {
  stream_.set_wake([this] { woken_.notify(); });
  ended_ = until_ended().fork();
}

Transport::~Transport() {
  stream_.set_wake([] {});
  tasks_ = nullptr;
  ended_ = nullptr;
  drop_connection();
  stream_.drop_batches();
}

Welcome Transport::attach() {
  Attached attached = client::attach(
      loop_, link_, kj::heap<Listener>(*this), traffic_, ended_.addBranch(),
      options_.native_backend ? wire::Entrance::Backend::NATIVE : wire::Entrance::Backend::LIBTORCH,
      options_.progress);
  pass_ = std::move(attached.pass);
  id_ = attached.welcome.id;
  linger_ = attached.welcome.linger;
  park_time_ = attached.welcome.park;
  stream_.begin(attached.welcome.protocol, attached.welcome.devices);
  for (std::size_t i = 0; i < attached.ceilings.size(); ++i)
    stream_.set_ceiling(DeviceId(i), attached.ceilings[i]);
  stream_.cache().add(attached.cache_index);
  use(kj::mv(attached.rpc), kj::mv(attached.session));
  return std::move(attached.welcome);
}

void Transport::lose(std::string_view how) {
  stream_.end(Error(ErrorKind::kSessionEnded, "the session with the server at ", link_.endpoint,
                    " has ended: ", how, ". Its tensors are gone; connect again"));
}

void Transport::carry() {
  tasks_->add(watch_silence());
  for (std::chrono::milliseconds pause{}; !stream_.ended();) {
    loop_.run((wants_connection() ? loop_.after(pause) : troubled_.next())
                  .exclusiveJoin(ended_.addBranch()));
    if (wants_connection() && !stream_.ended()) resume();
    pause = wants_connection() ? std::min((2 * pause) + 20ms, kLongestPause) : 0ms;
  }
  say_farewell();
}

void Transport::use(kj::Own<net::RpcConnection> rpc, wire::Session::Client session) {
  rpc_ = kj::mv(rpc);
  session_ = kj::mv(session);
  connected_ = true;
  parked_ = false;
  told_obstacle_.clear();
  refused_since_.reset();
  timer_.restart();
  stream_.set_silent_for(0ms);
  calls_->add(rpc_->closed().then([this] {
    connected_ = false;
    troubled_.raise();
  }));
  send_batches();
}

void Transport::drop_connection() {
  connected_ = false;
  is_detaching_ = false;
  calls_ = kj::heap<net::Tasks>();
  session_ = nullptr;
  rpc_ = nullptr;
  pacing_ = {};
  compressor_ = {};
}

bool Transport::wants_connection() const {
  return connected_ ? timer_.silence() >= kSuspectTime : !is_at_rest();
}

void Transport::resume() {
  try {
    using Wish = wire::Gate::Wish;
    const bool wakes = pass_.may_be_parked && stream_.needs_server();
    kj::Own<net::RpcConnection> rpc =
        redial(loop_, link_, pass_, traffic_, ended_.addBranch(), wakes ? Wish::WAKE : Wish::NONE);
    if (!wants_connection()) return;
    if (!parked_) report_trouble();
    // From here on no receipt can come the old way.
    drop_connection();
    auto request = rpc->bootstrap<wire::Entrance>().resumeRequest();
    request.setSecret(net::as_data(pass_.secret));
    request.setListener(kj::heap<Listener>(*this));
    request.setAcknowledged(stream_.last_acknowledged());
    const auto response =
        await(loop_, request.send().dropPipeline(), kResumeTime, ended_.addBranch());
    server_has_ = response.getReceived();
    stream_.rewind();
    use(kj::mv(rpc), response.getSession());
    report_recovery();
  } catch (const Refused& refusal) {
    note_refusal(refusal);
  } catch (const Parked& parked) {
    note_parked(parked.what());
  } catch (const Error& error) {
    refused_since_.reset();
    gone_ = error.kind() == ErrorKind::kSessionEnded;
    if (gone_) return lose(error.what());
    if (!connected_ && !parked_ && !stream_.ended()) report_trouble();
  } catch (const kj::Exception&) {  // NOLINT(bugprone-empty-catch): the next attempt may do better
  }
}

// A session that may be on the server's disk waits for the server to be started again.
void Transport::note_refusal(const Refused& refusal) {
  const auto now = std::chrono::steady_clock::now();
  if (!refused_since_)
    was_long_away_ = std::chrono::system_clock::now() - last_heard_ > kLongAbsence;
  refused_since_ = refused_since_.value_or(now);
  gone_ = now - *refused_since_ >= pass_.patience && !parked_ &&
          !(was_long_away_ && pass_.may_be_parked);
  if (gone_) return lose(refusal.what());
  if (!connected_ && !stream_.ended()) report_trouble();
}

void Transport::note_parked(const std::string& obstacle) {
  drop_connection();
  parked_ = true;
  refused_since_.reset();
  timer_.restart();
  if (obstacle.empty()) return report_recovery();
  if (std::exchange(told_obstacle_, obstacle) == obstacle) return;
  options_.notify(Event::kNotice, concat("the session with ", link_.endpoint,
                                         " is parked, and waits to be woken: ", obstacle));
}

// A server refuses while it is parking or waking the session, so this is tried again and again.
void Transport::detach_if_due() {
  const std::optional<std::uint64_t> replays = stream_.due_detach();
  if (!replays || !connected_ || std::exchange(is_detaching_, true)) return;
  auto request = session_.detachRequest();
  request.setReplays(*replays);
  calls_->add(request.send().ignoreResult().then(
      [this] {
        stream_.note_detached(Error(ErrorKind::kSessionEnded, "the session ", id_, " with ",
                                    link_.endpoint,
                                    " was detached; connect again, and load what it has saved"));
      },
      [this](kj::Exception&&) { is_detaching_ = false; }));
}

// Otherwise the server would keep the session for its linger time. The call may be stuck behind an
// upload, or on a dead link, so it is then made on a connection of its own.
void Transport::say_farewell() {
  const auto succeeds = [](const auto& action) {
    try {
      action();
      return true;
    } catch (const kj::Exception&) {
      return false;
    } catch (const Error&) {
      return false;
    }
  };
  const auto close = [this] {
    loop_.run(loop_.within(kFarewellTime, session_.closeRequest().send().ignoreResult()));
  };
  if (stream_.is_detached() || (connected_ && succeeds(close)) || gone_) return;
  drop_connection();
  kj::ForkedPromise<void> late = loop_.after(kFarewellTime).fork();
  succeeds([&] {
    kj::Own<net::RpcConnection> rpc =
        redial(loop_, link_, pass_, traffic_, late.addBranch(), wire::Gate::Wish::END);
    auto request = rpc->bootstrap<wire::Entrance>().closeRequest();
    request.setSecret(net::as_data(pass_.secret));
    loop_.run(request.send().ignoreResult().exclusiveJoin(late.addBranch()));
  });
}

kj::Promise<void> Transport::until_ended() {
  if (stream_.ended()) return kj::READY_NOW;
  send_batches();
  if (parked_ && wants_connection()) troubled_.raise();
  if (stream_.needs_ticks() && !std::exchange(ticking_, true)) tasks_->add(tick());
  return woken_.next().then([this] { return until_ended(); });
}

kj::Promise<void> Transport::tick() {
  return loop_.after(pacing_.holding_time(Pacing::Clock::now()))
      .then([this]() -> kj::Promise<void> {
        // With no connection nothing could leave, and a tick each millisecond would drain a
        // battery.
        if (!connected_) return loop_.after(kSilenceStep).then([this] { return tick(); });
        ticking_ = stream_.tick();
        return ticking_ ? tick() : kj::READY_NOW;
      });
}

void Transport::send_batches() {
  if (!connected_) return;
  for (const Batch* const batch : stream_.take_batches()) send(*batch);
  if (stream_.is_detached()) detach_if_due();
}

void Transport::send(const Batch& batch) {
  auto request = session_.submitRequest(size_of(batch));
  wire::Batch::Builder out = request.initBatch();
  out.setNumber(batch.number);
  out.setAcknowledged(stream_.last_acknowledged());
  const bool packs = !pacing_.is_near() && batch.code.size() >= kMinPackedBytes;
  if (batch.number > server_has_) write_batch(out, batch, packs ? &compressor_ : nullptr);
  pacing_.note_sent(Pacing::Clock::now());
  auto on_receipt = [this,
                     number = batch.number](capnp::Response<wire::Session::SubmitResults> results) {
    const Pacing::Clock::time_point now = Pacing::Clock::now();
    pacing_.note_receipt(now);
    if (pacing_.has_caught_up(now)) stream_.flush();
    for (const auto warning : results.getReceipt().getWarnings())
      options_.notify(Event::kWarning, printable(warning.cStr()));
    try {
      stream_.acknowledge(number, read_receipt(results.getReceipt()));
    } catch (const Error& error) {
      lose(error.what());
    }
    send_batches();
  };
  calls_->add(request.send().then(kj::mv(on_receipt)).catch_([this](kj::Exception&& error) {
    // A broken connection is replaced by whoever watches it.
    if (error.getType() != kj::Exception::Type::DISCONNECTED)
      lose(printable(error.getDescription().cStr()));
  }));
}

kj::Promise<void> Transport::watch_silence() {
  return loop_.after(kSilenceStep).then([this] {
    count_silence();
    return watch_silence();
  });
}

void Transport::count_silence() {
  if (stream_.is_detached()) detach_if_due();
  if (parked_ && wants_connection()) troubled_.raise();
  if (is_at_rest()) {
    timer_.restart();
    return stream_.set_silent_for(0ms);
  }
  timer_.tick(kSilenceStep,
              connected_ ? std::optional(rpc_->stream().received_bytes()) : std::nullopt);
  const std::chrono::milliseconds silence = timer_.silence();
  stream_.set_silent_for(silence);
  if (silence == 0ms && !parked_) {
    last_heard_ = std::chrono::system_clock::now();
    report_recovery();
  }
  if (silence == 0ms) return;
  if (silence >= kSuspectTime) troubled_.raise();
  const bool too_long = (options_.silence_limit && silence >= *options_.silence_limit) ||
                        (stream_.is_impatient() && silence >= kSuspectTime);
  if (too_long || silence >= kReportTime) report_trouble();
  if (too_long) {
    stream_.set_silence(
        Error(ErrorKind::kSilence, "the server at ", link_.endpoint, " has been silent for ",
              silence / 1s,
              " s; check the network and the server. The session goes on if it answers again"));
  }
  if (silence > patience() + kSuspectTime)
    lose(concat("session expired, after ", format_duration(patience()),
                " with no link to its server"));
}

void Transport::report_trouble() {
  if (std::exchange(trouble_reported_, true)) return;
  options_.notify(Event::kSilent, concat("lost the link to ", link_.endpoint,
                                         "; reconnecting for up to ", format_duration(patience())));
}

void Transport::report_recovery() {
  stream_.set_silence(std::nullopt);
  if (!std::exchange(trouble_reported_, false)) return;
  options_.notify(Event::kRecovered,
                  concat("the link to ", link_.endpoint, " is back, and the session goes on"));
}

}  // namespace teletensor::client
