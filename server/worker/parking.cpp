#include "server/worker/parking.h"

#include <thread>

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;
using Message = wire::FromWorker::Builder;

// For the op in progress, when the session must be parked whatever it is doing.
constexpr std::chrono::seconds kPauseTime = 60s;
constexpr auto kMemoryInterval = 500ms;

std::string describe_current_exception() {
  try {
    throw;
  } catch (const kj::Exception& error) {
    return error.getDescription().cStr();
  } catch (const std::exception&) {
    return current_error().what();
  }
}

}  // namespace

Parking::Parking(net::EventLoop& loop, Channel& supervisor, Session& session,
                 Attachment& attachment, std::function<void(wire::ParkedSession::Builder)> identity,
                 Hooks hooks)
    : loop_(loop),
      supervisor_(supervisor),
      session_(session),
      attachment_(attachment),
      identity_(std::move(identity)),
      hooks_(std::move(hooks)) {}

void Parking::fail_to_wake(Channel& supervisor) {
  const std::string why = "it was parked, and can't be woken: " + describe_current_exception();
  supervisor.send<wire::FromWorker>([&](Message message) { message.setFailed(why); });
  std::_Exit(1);
}

void Parking::wake(std::shared_ptr<ParkedState> state) {
  is_waking_ = true;
  const auto is_restored = std::make_shared<bool>();
  attachment_.restore(state->session());
  auto restored = session_.executor().run([this, state = std::move(state), is_restored] {
    try {
      *is_restored = restore(*state);
    } catch (...) {
      fail_to_wake(supervisor_);
    }
  });
  tasks_.add(restored.then([this, is_restored] {
    if (!*is_restored) return;
    is_waking_ = false;
    supervisor_.send<wire::FromWorker>([](Message message) { message.setWoken(); });
  }));
  attachment_.batches().go_on();
}

// It gives up if the session is to be parked again meanwhile, as it is once its client has gone.
bool Parking::restore(ParkedState& state) {
  Interpreter& interpreter = session_.interpreter();
  state.restore_tables(interpreter);
  bool has_waited = false;
  while (const std::optional<std::string> wanted = state.allocate(interpreter)) {
    if (!std::exchange(has_waited, true))
      hooks_.tell(concat("your session was parked, and is waiting for ", *wanted));
    std::this_thread::sleep_for(kMemoryInterval);
    if (interpreter.is_paused()) return false;
  }
  state.restore_values(interpreter);
  if (has_waited) hooks_.tell("your session has its memory back, and goes on");
  return true;
}

// Resolves with why the work has failed on the executor, or with nothing.
kj::Promise<std::string> Parking::attempt(std::function<void()> work) {
  const auto failure = std::make_shared<std::string>();
  return session_.executor()
      .run([failure, work = std::move(work)] {
        try {
          work();
        } catch (...) {
          *failure = describe_current_exception();
        }
      })
      .then([failure] { return *failure; });
}

void Parking::park(wire::Urgency urgency, Descriptor file, std::uint64_t most_bytes) {
  const bool is_forced = urgency >= wire::Urgency::OVERDUE;
  const bool is_unused = (urgency == wire::Urgency::WANTED || !attachment_.is_connected()) &&
                         !attachment_.detached_replays() &&
                         (attachment_.is_at_rest() || (is_waking_ && !attachment_.is_connected()));
  if (is_parking_ || (!is_forced && !is_unused)) return stay("");
  if (session_.interpreter().has_peers()) return stay("it is in a group of peers");
  is_parking_ = true;
  attachment_.batches().pause();
  const auto is_late = std::make_shared<bool>();
  auto at_rest = attempt([this] {
                   session_.interpreter().come_to_rest();
                 }).exclusiveJoin(loop_.after(kPauseTime).then([is_late] {
    *is_late = true;
    return "one op ran on for over " + format_duration(kPauseTime);
  }));
  tasks_.add(at_rest
                 .then([this, most_bytes, file = std::move(file)](
                           std::string failure) mutable -> kj::Promise<std::string> {
                   // One that is still waking has its old file.
                   if (!failure.empty() || is_waking_) return failure;
                   return write(std::move(file), most_bytes);
                 })
                 .then([this, urgency, is_late](const std::string& failure) {
                   if (failure.empty() || is_waking_)
                     return hooks_.leave(urgency == wire::Urgency::STOPPING);
                   stay(failure);
                   // Only a forced parking can be late, and the supervisor then ends the session.
                   if (*is_late) return;
                   is_parking_ = false;
                   attachment_.batches().go_on();
                 }));
}

kj::Promise<std::string> Parking::write(Descriptor file, std::uint64_t most_bytes) {
  if (attachment_.batches().is_stopped()) return std::string("it is ending");
  const auto message = std::make_shared<capnp::MallocMessageBuilder>();
  const auto parked = message->initRoot<wire::ParkedSession>();
  identity_(parked);
  attachment_.write(parked);
  return attempt([this, message, most_bytes, file = std::make_shared<Descriptor>(std::move(file))] {
    ParkedState::write(session_.interpreter(), *message, std::move(*file), most_bytes);
  });
}

void Parking::stay(const std::string& why) {
  supervisor_.send<wire::FromWorker>([&](Message message) { message.setStays(why); });
}

}  // namespace teletensor::server
