#include "client/connection/stream.h"

#include <utility>

#include "client/connection/stream_waits.h"
#include "client/connection/timed.h"
#include "client/connection/uninterrupted.h"
#include "schema/teletensor.capnp.h"
#include "shared/base/huge_pages.h"

namespace teletensor::client {
namespace {

constexpr std::size_t kFullCodeBytes = std::size_t{16} << 10;
constexpr std::size_t kChunkBytes = wire::CHUNK_BYTES;

void check_call_size(const EncodedSignature& signature, const Operands& operands) {
  if (std::max(signature.bytes.size(), operands.bytes.size()) <= kMaxCallBytes) return;
  throw Error(ErrorKind::kValue, "an op's arguments take more than ", format_bytes(kMaxCallBytes),
              " to describe; pass it fewer tensors at a time");
}

// Runs an action that blocks, unless the thread is in an Uninterrupted scope that has been
// interrupted. What the stream itself throws is an outcome, and never an interruption.
template <class Action>
void unless_interrupted(const Action& action) {
  Uninterrupted* const scope = Uninterrupted::current();
  if (scope == nullptr) return action();
  try {
    if (!scope->interruption) action();
  } catch (const Error& error) {
    if (error.kind() < ErrorKind::kSilence) throw;
    scope->interruption = std::current_exception();
  } catch (...) {
    scope->interruption = std::current_exception();
  }
}

void refuse_captured_read() {
  Capture::refuse("reading a tensor's values", "keep the tensor, and read it after a replay");
}

}  // namespace

Stream::Stream(Blocker blocker, bool shares_failures)
    : blocker_(std::move(blocker)), shares_failures_(shares_failures) {}

void Stream::begin(std::uint16_t protocol, const std::vector<DeviceName>& devices) {
  const Lock lock(*this);
  devices_ = devices;
  while (accounts_.size() < devices.size()) accounts_.emplace_back();
  encoder_.set_protocol(protocol);
  encoder_.put(instruction::Hold());
  has_programs_ = encoder_.can_put<instruction::Program>();
}

void Stream::set_ceiling(DeviceId device, std::uint64_t size_bytes) {
  if (const auto index = std::size_t(device); index < devices_.size())
    accounts_[index].set_ceiling(size_bytes, devices_[index].kind != "cpu");
}

Stream::Lock Stream::lock_with_credit() {
  Lock lock(*this);
  const auto has_credit = [this] { return !ended_ && window_.has_room() && !backlog_.is_full(); };
  if (!has_credit()) {
    unless_interrupted([&] { block_until(lock, has_credit); });
    if (!lock.owns_lock()) lock.lock();
    if (ended_) throw Error(*ended_);
  }
  encoder_.enter_thread(current_thread());
  return lock;
}

void Stream::wait_for_credit() { lock_with_credit(); }

Stream::Lock Stream::lock_for(Capture& capture) {
  if (capture.stream_ != nullptr && capture.stream_ != this)
    capture.fail("an op on a second server", "give each server a graph of its own");
  if (!has_programs()) capture.fail("an op on this server", "upgrade the server's teletensor");
  Lock lock(*this);
  if (ended_) throw Error(*ended_);
  capture.stream_ = this;
  return lock;
}

bool Stream::with_lock(const std::function<bool()>& action) {
  const Lock lock(*this);
  return action();
}

// It takes no credit. The size of the server's table of programs bounds it.
std::shared_ptr<Program> Stream::end_capture(Capture& capture) {
  const auto drop = [this](Program* dropped) {
    const std::unique_ptr<Program> program(dropped);
    const Lock lock(*this);
    programs_.drop(*program);
    appended();
  };
  const Lock lock(*this);
  encoder_.enter_thread(current_thread());
  std::unique_ptr<Program> program = programs_.define(capture, [this] { appended(); });
  note_fallible();
  if (program->size_bytes > 0)
    backlog_.define(kMaxSignatures + program->number, capture.guessed_seconds_);
  return {program.release(), drop};
}

std::optional<Error> Stream::fault_of(const Program& program) const {
  const Lock lock(*this);
  return program.fault;
}

void Stream::replay(const Program& program, std::uint64_t times, std::span<const StorageId> inputs,
                    std::span<StorageId> outputs, std::span<const std::uint64_t> states) {
  Capture::refuse("another graph's replay", "capture that graph's ops themselves");
  const Lock lock = lock_with_credit();
  if (program.fault) throw Error(*program.fault);
  ByteWriter arguments;
  for (const StorageId id : inputs) arguments.put_enum(id);
  for (StorageId& id : outputs) arguments.put_enum(id = encoder_.new_id());
  for (const std::uint64_t state : states) arguments.put_fixed(state);
  time_next();
  encoder_.put(instruction::Replay{program.number, times, arguments.view()});
  note_fallible();
  backlog_.add_op(kMaxSignatures + program.number, double(times));
  replays_ += times;
  has_repeated_ |= times > 1;
  ++open_->ops;
  ++ops_;
  // It is many ops' work, which an idle server may as well start on.
  window_.batches().size() < 2 ? seal() : appended();
}

void Stream::append(const std::function<void()>& encode) {
  const Lock lock = lock_with_credit();
  encode();
  appended();
}

std::uint64_t Stream::current_thread() const {
  // An older server tells of no other thread's incidents.
  if (shares_failures_ && !holds_incidents()) return 0;
  // Never reused, so a new thread can't inherit an old one's failure.
  static std::atomic<std::uint64_t> next = 0;
  thread_local const std::uint64_t thread = next++;
  return thread;
}

// Sends the open batch, whose wait's details are already set.
void Stream::send_wait(Batch::Wait wait, const std::shared_ptr<Completion>& completion) {
  open_->wait = wait;
  open_->completion = completion;
  completion->expect_receipt();
  seal();
  head_start_.note_wait();
  covering_wait_ =
      wait == Batch::Wait::kRead || wait == Batch::Wait::kSynchronize ? window_.last_pushed() : 0;
}

// Nobody will hear of it, so its failure goes to its thread's next wait. `owner` is kept for as
// long as the completion is.
void Stream::leave_unattended(Completion& completion, std::shared_ptr<void> owner) {
  const auto keep_failure = [this, owner = std::move(owner)](const Completion& ended) {
    if (ended.failure) failures_.keep(ended.thread, *ended.failure);
  };
  keep_failure(completion);
  completion.failure.reset();
  if (!completion.is_done()) completion.on_done = keep_failure;
}

// The wait's own failure, unless its thread has an earlier one.
std::optional<Error> Stream::claim_failure(Completion& completion) {
  const std::optional<Failure> own = std::exchange(completion.failure, std::nullopt);
  if (const std::optional<Failure> earlier = failures_.take_kept(completion.thread))
    return claim(*earlier, completion.thread);
  return own ? std::optional(claim(*own, completion.thread)) : std::nullopt;
}

// The program is about to be told, so what it sends from here on takes effect again.
Error Stream::claim(const Failure& failure, std::uint64_t thread) {
  const auto whose = shares_failures_ ? std::nullopt : std::optional(thread);
  for (const std::uint64_t number : failures_.recover(failure.cause, whose, encoder_.position())) {
    encoder_.enter_thread(thread);
    encoder_.put(instruction::Recover{number});
    appended();
  }
  if (failure.error.kind() == ErrorKind::kOutOfMemory)
    std::ranges::for_each(accounts_, &MemoryAccount::note_out_of_memory);
  ++failure_count_;
  ++verdict_count_;
  return failure.error;
}

void Stream::note_fallible() {
  last_fallible_ = encoder_.position();
  covering_wait_ = 0;
}

// What is to be timed must follow in the same batch.
void Stream::time_next() {
  const Timed* const timed = Timed::current();
  if (timed == nullptr || timed_count_ == kMaxTimings || !encoder_.can_put<instruction::Time>())
    return;
  encoder_.put(timed->mark);
  ++timed_count_;
  last_timed_device_ = timed->mark.device;
}

Stream::Place Stream::here() const {
  const Lock lock(*this);
  return {current_thread(), encoder_.position()};
}

bool Stream::is_unsettled() const {
  const Lock lock(*this);
  return !ended_ && (last_fallible_ > failures_.settled() || failures_.has_incidents());
}

Verdicts Stream::take_verdicts() {
  const Lock lock(*this);
  Verdicts verdicts = failures_.take_verdicts();
  if (ended_) return {UINT64_MAX, {}, verdicts.recovered};
  if (last_fallible_ <= verdicts.settled) verdicts.settled = encoder_.position();
  return verdicts;
}

std::vector<Error> Stream::take_untold_failures() {
  const Lock lock(*this);
  std::vector<Error> errors;
  while (const std::optional<Failure> kept = failures_.take_kept(std::nullopt))
    errors.push_back(claim(*kept, encoder_.thread()));
  while (const std::optional<Failure> failure = failures_.find_incident(std::nullopt)) {
    failures_.recover(failure->cause, std::nullopt, encoder_.position());
    errors.push_back(failure->error);
  }
  return errors;
}

void Stream::appended() {
  if (encoder_.size() >= kFullCodeBytes || open_->data.size() >= kChunkBytes ||
      backlog_.ends_stretch()) {
    seal();
  } else if (!std::exchange(ticking_, true)) {
    wake_due_ = true;
  }
}

void Stream::seal() {
  Batch& batch = *open_;
  // Cap'n Proto sends external data in whole words.
  batch.data.resize((batch.data.size() + 7) / 8 * 8);
  batch.code = encoder_.take();
  batch.end_position = encoder_.position();
  const bool drains = batch.wait == Batch::Wait::kRead || batch.wait == Batch::Wait::kSynchronize;
  batch.paced = !drains && backlog_.ends_stretch();
  backlog_.note_sealed(drains, Backlog::Clock::now());
  window_.push(std::exchange(open_, std::make_unique<Batch>()));
  wake_due_ = true;
}

StorageId Stream::allocate(DeviceId device, std::uint64_t size_bytes) {
  if (Capture* const capture = Capture::current()) {
    const Lock lock = lock_for(*capture);
    return programs_.allocate(*capture, device, size_bytes);
  }
  const Lock lock = lock_with_credit();
  const StorageId id = encoder_.new_id();
  encoder_.put(instruction::Allocate{{id}, device, size_bytes});
  last_fallible_ = encoder_.position();
  appended();
  return id;
}

void Stream::release(StorageId id) noexcept {
  const Lock lock(*this);
  if (id == StorageId::kEmpty || programs_.absorbs_release(id) || ended_) return;
  encoder_.free(id);
  appended();
}

double Stream::upload_bytes_per_second() const {
  const Lock lock(*this);
  return backlog_.upload_bytes_per_second();
}

void Stream::define(EncodedSignature& signature) {
  if (encoder_.define(signature)) backlog_.define(signature.number, signature.guessed_seconds);
}

void Stream::run(EncodedSignature& signature, const Operands& operands,
                 std::span<StorageId> outputs) {
  check_call_size(signature, operands);
  if (Capture* const capture = Capture::current()) {
    const Lock lock = lock_for(*capture);
    return programs_.run(*capture, signature, operands, outputs);
  }
  const Lock lock = lock_with_credit();
  define(signature);
  time_next();
  encoder_.put_call(signature, operands, outputs);
  note_fallible();
  backlog_.add_op(signature.number);
  ++open_->ops;
  ++ops_;
  if (head_start_.is_due() && window_.batches().empty()) return seal();
  appended();
}

std::vector<Result> Stream::ask(EncodedSignature& signature, const Operands& operands,
                                std::span<StorageId> outputs) {
  check_call_size(signature, operands);
  Capture::refuse("an op whose results depend on values", "move it out of the capture");
  bool sent = false;
  try {
    Waiter waiter(*this);
    Lock lock = lock_with_credit();
    define(signature);
    time_next();
    open_->ask = encoder_.encode_ask(signature, operands, outputs);
    ++ops_;
    waiter.send(Batch::Wait::kAsk);
    sent = true;
    return waiter.finish(lock);
  } catch (...) {
    if (sent) std::ranges::for_each(outputs, [this](StorageId id) { release(id); });
    throw;
  }
}

void Stream::send_chunk(StorageId id, std::uint64_t offset_bytes, std::string_view chunk,
                        bool borrow) {
  std::string copy;  // Made outside the lock if it is large enough to hold up other threads.
  if (!borrow && chunk.size() == kChunkBytes) copy = chunk;
  const std::optional<net::ChunkDigest> cached = cache_.find(chunk);
  const Lock lock = lock_with_credit();
  if (open_->data.size() + (cached ? kChunkBytes : chunk.size()) > kChunkBytes) seal();
  open_->cached = cached;
  open_->cached_bytes = cached ? chunk.size() : 0;
  time_next();
  encoder_.put(instruction::Write{id, offset_bytes, chunk.size()});
  uploaded_bytes_ += chunk.size();
  note_fallible();
  if (!cached) backlog_.add_upload(chunk.size());
  if (borrow) {
    open_->borrowed = chunk;
    seal();
    return;
  }
  if (copy.empty()) {
    open_->data += chunk;
  } else {
    open_->data = std::move(copy);
  }
  cached ? seal() : appended();
}

void Stream::upload(StorageId id, std::uint64_t offset_bytes, std::string_view bytes,
                    std::shared_ptr<void> owner) {
  Capture::refuse("an upload", "make the tensor before the capture");
  // A chunk with more than this behind it has been acknowledged by the time the last one is let
  // through, so it can go straight from the caller's memory. Only the tail is copied.
  constexpr std::size_t kTailBytes = wire::CREDIT_BYTES + (2 * kChunkBytes);
  bool lends =
      owner && bytes.size() > kTailBytes && reinterpret_cast<std::uintptr_t>(bytes.data()) % 8 == 0;
  const auto keep_owner = [&] {
    const Lock lock(*this);
    if (std::exchange(lends, false)) lenders_.emplace_back(window_.last_pushed(), std::move(owner));
  };
  const Uninterrupted* const scope = Uninterrupted::current();
  try {
    for (std::size_t done = 0; done < bytes.size();) {
      const bool borrow = lends && bytes.size() - done > kTailBytes;
      send_chunk(id, offset_bytes + done, bytes.substr(done, kChunkBytes), borrow);
      done += kChunkBytes;
      if (!lends || scope == nullptr || !scope->interruption) continue;
      // The program may change its memory before the borrowed chunks have left, so copies follow.
      keep_owner();
      done -= std::min(done, kTailBytes);
    }
  } catch (...) {
    keep_owner();
    throw;
  }
}

// Has the open batch read the first chunk of `into`, and returns its size.
std::size_t Stream::prepare_read(StorageId id, std::uint64_t offset_bytes, std::span<char> into) {
  time_next();
  open_->read_storage = id;
  open_->read_offset_bytes = offset_bytes;
  open_->read_into = into.first(std::min(kChunkBytes, into.size()));
  return open_->read_into.size();
}

void Stream::download(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                      bool all_or_nothing) {
  refuse_captured_read();
  prefer_huge_pages(into.data(), into.size());
  Waiter waiter(*this);
  Completion& completion = waiter.completion();
  if (all_or_nothing) completion.keep_overwritten();
  std::size_t done = 0;
  const auto go_on = [&] {
    for (bool is_asked = done > 0 && done == into.size(); !is_asked;) {
      Completion::Overwritten dropped;  // Freed without the lock, while the link is still busy.
      const Lock lock = lock_with_credit();
      if (completion.failure) break;
      const bool is_nearly_asked = done > wire::CREDIT_BYTES && into.size() - done <= kChunkBytes;
      if (is_nearly_asked || backlog_.download_bytes_per_second() >= kFastBytesPerSecond)
        dropped = completion.drop_overwritten();
      done += prepare_read(id, offset_bytes + done, into.subspan(done));
      backlog_.add_download(open_->read_into.size());
      waiter.send(Batch::Wait::kRead);
      is_asked = done == into.size();
    }
    Lock lock(*this);
    waiter.finish(lock);
  };
  const auto take_back = [&] {
    const Lock lock(*this);
    return completion.take_back();
  };
  try {
    go_on();
  } catch (const Error&) {
    take_back();
    throw;
  } catch (...) {
    if (all_or_nothing && !take_back()) go_on();
    throw;
  }
}

// All its batches are queued at once, ahead of whatever changes the storage next. They hold no
// data, and later calls wait for the credit that they take.
void Stream::send_reads(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                        const std::shared_ptr<Completion>& completion) {
  do {
    const std::size_t size = prepare_read(id, offset_bytes, into);
    send_wait(Batch::Wait::kRead, completion);
    offset_bytes += size;
    into = into.subspan(size);
  } while (!into.empty());
}

void Stream::download_later(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                            std::function<void(std::exception_ptr)> done) {
  refuse_captured_read();
  const Lock lock = lock_with_credit();
  const auto completion = std::make_shared<Completion>(encoder_.thread());
  completion->on_loss = std::move(done);
  completion->on_done = [this](Completion& ended) {
    const std::optional<Error> failure = claim_failure(ended);
    std::exchange(ended.on_loss, nullptr)(failure ? std::make_exception_ptr(*failure) : nullptr);
  };
  send_reads(id, offset_bytes, into, completion);
  ++round_trips_;
}

std::uint64_t Stream::download_ahead(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                                     std::shared_ptr<void> owner) {
  refuse_captured_read();
  const Lock lock = lock_with_credit();
  const auto completion = std::make_shared<Completion>(encoder_.thread());
  send_reads(id, offset_bytes, into, completion);
  leave_unattended(*completion, std::move(owner));
  return last_read_ahead_ = window_.last_pushed();
}

std::uint64_t Stream::download_aside(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                                     std::function<void(std::exception_ptr)> done) {
  refuse_captured_read();
  const Lock lock = lock_with_credit();
  const auto completion = std::make_shared<Completion>(encoder_.thread());
  completion->on_loss = std::move(done);
  completion->on_done = [this](Completion& ended) {
    const std::optional<Failure>& failure = ended.failure;
    if (failure) failures_.keep(ended.thread, *failure);
    std::exchange(ended.on_loss,
                  nullptr)(failure ? std::make_exception_ptr(failure->error) : nullptr);
  };
  send_reads(id, offset_bytes, into, completion);
  return window_.last_pushed();
}

bool Stream::can_skip_read() const {
  const Lock lock(*this);
  return !ended_ && window_.last_acknowledged() >= last_read_ahead_;
}

std::uint64_t Stream::synchronize_ahead() {
  refuse_captured_wait();
  const Lock lock(*this);
  if (ended_) throw Error(*ended_);
  encoder_.enter_thread(current_thread());
  if (covering_wait_ == 0) {
    const auto completion = std::make_shared<Completion>(encoder_.thread());
    send_wait(Batch::Wait::kSynchronize, completion);
    leave_unattended(*completion);
  }
  return covering_wait_;
}

std::uint64_t Stream::covering_wait() const {
  const Lock lock(*this);
  return covering_wait_;
}

void Stream::throw_unclaimed(std::uint64_t batch) {
  const std::uint64_t thread = current_thread();
  std::optional<Failure> failure = failures_.take_kept(thread);
  if (!failure) failure = failures_.find_incident(thread, batch);
  if (failure) throw claim(*failure, thread);
}

bool Stream::has_answered(std::uint64_t batch) {
  const Lock lock(*this);
  if (window_.last_acknowledged() < batch && ended_) throw Error(*ended_);
  if (window_.last_acknowledged() < batch) return false;
  throw_unclaimed(batch);
  return true;
}

void Stream::await_answer(std::uint64_t batch, std::chrono::steady_clock::time_point deadline) {
  Lock lock(*this);
  const auto is_answered = [&] { return window_.last_acknowledged() >= batch; };
  if (!is_answered()) ++round_trips_;
  block_until(lock, [&] { return is_answered() || std::chrono::steady_clock::now() >= deadline; });
  if (is_answered()) throw_unclaimed(batch);
}

void Stream::fail_later_downloads(const Error& why) {
  for (const auto& batch : window_.batches()) {
    Completion* const completion = batch->completion.get();
    if (completion == nullptr || !completion->on_loss) continue;
    completion->stop_writing();
    leave_unattended(*completion);
    std::exchange(completion->on_loss, nullptr)(std::make_exception_ptr(why));
  }
}

void Stream::synchronize() {
  refuse_captured_wait();
  Waiter waiter(*this);
  Lock lock = lock_with_credit();
  waiter.send(Batch::Wait::kSynchronize);
  waiter.finish(lock);
  if (const auto others = shares_failures_ ? failures_.find_incident(std::nullopt) : std::nullopt)
    throw claim(*others, current_thread());
}

// Of all the waits, this one asks least of the devices.
void Stream::confirm() {
  unless_interrupted([this] { memory(DeviceId()); });
}

void Stream::confirm_allocation(DeviceId device) {
  if (Capture::current() != nullptr) return;  // The server has been asked for nothing yet.
  unless_interrupted([&] {
    const std::uint64_t free_bytes = memory(device).free_bytes;
    set_ceiling(device, account(device).allocated_bytes() + free_bytes);
    account(device).note_fit();
  });
}

void Stream::commit() {
  const Lock lock(*this);
  if (ended_ || !holds_incidents() || !std::exchange(is_reducing_, false)) return;
  encoder_.enter_thread(current_thread());
  encoder_.put(instruction::Commit());
  note_fallible();
  appended();
}

Stream::Memory Stream::memory(DeviceId device) {
  Waiter waiter(*this);
  Lock lock = lock_with_credit();
  open_->device = device;
  waiter.send(Batch::Wait::kMemory);
  const std::vector<Result> sizes = waiter.finish(lock);
  const auto size_at = [&](std::size_t i) {
    if (const auto* const size = i < sizes.size() ? std::get_if<std::int64_t>(&sizes[i]) : nullptr)
      return std::uint64_t(*size);
    throw Error(ErrorKind::kProtocol, "the server did not say how much memory it has");
  };
  if (sizes.size() < 4) return {size_at(0), size_at(1)};
  return {size_at(0), size_at(1), size_at(2), size_at(3)};
}

// It takes no credit. What bounds it is that a second one with nothing in between is left out.
void Stream::trim_memory() {
  const Lock lock(*this);
  if (ended_ || !encoder_.can_put<instruction::Trim>() || encoder_.position() == last_trim_) return;
  encoder_.put(instruction::Trim());
  last_trim_ = encoder_.position();
  seal();  // Another program may be waiting for that memory.
}

void Stream::start(std::string_view request, const Report* report) {
  const Lock lock(*this);
  if (ended_) return;
  encoder_.enter_thread(current_thread());
  encoder_.put(instruction::Start{report != nullptr ? report->number : 0, request});
  note_fallible();
  is_reducing_ = true;
  // Its caller may next wait for another server, which waits for this one.
  if (report != nullptr) return seal();
  appended();
}

std::shared_ptr<Report> Stream::new_report() {
  const Lock lock(*this);
  auto report = std::make_shared<Report>(Report{++last_report_});
  if (!ended_) reports_.emplace(report->number, report);
  return report;
}

Outcome Stream::await(const Report& report) {
  return await(report, std::chrono::steady_clock::time_point::max()).value_or(Outcome());
}

std::optional<Outcome> Stream::await(const Report& report,
                                     std::chrono::steady_clock::time_point deadline) {
  Lock lock(*this);
  if (!report.outcome) ++round_trips_;
  block_until(lock, [&] { return report.outcome || std::chrono::steady_clock::now() >= deadline; });
  return report.outcome;
}

std::optional<Outcome> Stream::poll(const Report& report) const {
  const Lock lock(*this);
  return report.outcome || !ended_ ? report.outcome : Outcome{ended_};
}

void Stream::settle(std::uint64_t report, Outcome outcome) {
  {
    const Lock lock(*this);
    if (auto entry = reports_.extract(report)) entry.mapped()->outcome = std::move(outcome);
  }
  changed_.notify_all();
}

void Stream::flush() {
  const Lock lock(*this);
  if (!ended_ && encoder_.size() > 0) seal();
}

std::optional<Error> Stream::ended() const {
  const Lock lock(*this);
  return ended_;
}

void Stream::set_wake(std::function<void()> wake) {
  const std::scoped_lock lock(wake_mutex_);
  wake_ = std::move(wake);
}

std::vector<const Batch*> Stream::take_batches() {
  const Lock lock(*this);
  return ended_ ? std::vector<const Batch*>() : window_.take();
}

void Stream::rewind() {
  const Lock lock(*this);
  window_.rewind();
}

std::uint64_t Stream::last_acknowledged() const {
  const Lock lock(*this);
  return window_.last_acknowledged();
}

std::string_view Stream::payload_of(std::uint64_t number) const {
  const Lock lock(*this);
  const Batch* const batch = window_.find(number);
  return batch != nullptr ? batch->payload() : std::string_view();
}

bool Stream::needs_ticks() const {
  const Lock lock(*this);
  return ticking_;
}

bool Stream::tick() {
  const Lock lock(*this);
  ticking_ = !ended_ && encoder_.size() > 0;
  // Behind a backlog the open batch may as well keep growing.
  if (ticking_ && !window_.has_untaken()) seal();
  return ticking_;
}

void Stream::acknowledge(std::uint64_t number, Receipt receipt) {
  std::unique_ptr<Batch> batch;
  {
    const Lock lock(*this);
    const Batch& answered = window_.answered_by(number);
    if (receipt.failure) ++failure_count_;
    // An older server says only, by answering a wait, that nothing before it is still to be
    // reported.
    if (!holds_incidents() && answered.wait != Batch::Wait::kNone)
      receipt.settled = answered.end_position;
    for (Incident& incident : receipt.incidents) incident.batch = number;
    failures_.note_receipt(receipt.settled, std::exchange(receipt.incidents, {}));
    ++verdict_count_;
    backlog_.note_receipt(Backlog::Clock::now());
    last_answered_ = answered.end_position;
    if (answered.completion) answered.completion->deliver(std::move(receipt), answered.read_into);
    batch = window_.pop();
    silence_.reset();
  }
  changed_.notify_all();
}

void Stream::set_silence(std::optional<Error> silence) {
  const Lock lock(*this);
  silence_ = std::move(silence);
  if (!silence_) return;
  fail_later_downloads(*silence_);
  changed_.notify_all();
}

void Stream::end(const Error& why) {
  const Lock lock(*this);
  if (!ended_) ended_ = why;
  ++verdict_count_;
  fail_later_downloads(*ended_);
  wake_due_ = true;
  changed_.notify_all();
}

void Stream::drop_batches() {
  const Lock lock(*this);
  window_.drop_all();
}

}  // namespace teletensor::client
