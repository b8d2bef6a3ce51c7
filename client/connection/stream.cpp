#include "client/connection/stream.h"

#include <utility>

#include "client/connection/uninterrupted.h"
#include "schema/teletensor.capnp.h"
#include "shared/base/huge_pages.h"
#include "shared/ops/relative_ids.h"

namespace teletensor::client {
namespace {

constexpr std::size_t kFullCodeBytes = std::size_t{16} << 10;
// How many small ops a program may run ahead of its server, which is enough to hide any link's
// delay. For large ones the Backlog is the limit.
constexpr std::size_t kMaxQueuedOps = 32768;
constexpr std::size_t kChunkBytes = wire::CHUNK_BYTES;

void check_call_size(const EncodedSignature& signature, const Operands& operands) {
  if (std::max(signature.bytes.size(), operands.bytes.size()) <= kMaxCallBytes) return;
  throw Error(ErrorKind::kValue, "an op's arguments take more than ", format_bytes(kMaxCallBytes),
              " to describe; pass it fewer tensors at a time");
}

void put_relative_call(ByteWriter& code, const Operands& operands,
                       std::span<const StorageId> outputs, std::vector<StorageId>& last_ids) {
  std::size_t role = 0;
  const auto difference = [&](StorageId id) {
    if (role == last_ids.size()) last_ids.emplace_back();
    return difference_from(last_ids[role++], id);
  };
  ByteReader rest(operands.bytes.view());
  for (ByteReader starts(operands.view_starts.view()); !starts.done();) {
    code.put_raw(rest.get_raw(starts.get_uint() - (operands.bytes.size() - rest.remaining())));
    const std::uint64_t tagged = rest.get_uint();
    code.put_uint((2 * difference(StorageId(tagged / 2))) + (tagged % 2));
  }
  code.put_raw(rest.get_raw(rest.remaining()));
  for (const StorageId id : outputs) code.put_uint(difference(id));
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

}  // namespace

// Wakes the transport only as it lets go. Woken earlier, that would at once block on the mutex.
class Stream::Lock : public std::unique_lock<std::mutex> {
 public:
  explicit Lock(const Stream& stream) : unique_lock(stream.mutex_), stream_(stream) {}
  Lock(Lock&&) = default;
  ~Lock() {
    if (owns_lock()) let_go();
  }

  void let_go() {
    const bool due = std::exchange(stream_.wake_due_, false);
    unlock();
    if (!due) return;
    const std::scoped_lock lock(stream_.wake_mutex_);
    stream_.wake_();
  }

 private:
  const Stream& stream_;
};

// One caller's wait for one or more receipts. Declare it before any lock: it takes the lock itself
// when it goes.
class Stream::Waiter {
 public:
  explicit Waiter(Stream& stream) : stream_(stream) { reply_->thread = stream.current_thread(); }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  Reply& reply() { return *reply_; }

  ~Waiter() {
    std::vector<std::shared_ptr<void>> owners;  // Destroyed last, as they may call anything.
    const Lock lock(stream_);
    reply_->abandoned = true;
    if (reply_->failure) stream_.failures_.keep(reply_->thread, *reply_->failure);
    auto& lenders = stream_.lenders_;
    for (; !lenders.empty() && lenders.front().first <= stream_.last_acknowledged_;
         lenders.pop_front()) {
      owners.push_back(std::move(lenders.front().second));
    }
  }

  void send(Batch::Wait wait) { stream_.send_wait(wait, reply_); }

  bool failed() const { return reply_->failure.has_value(); }

  std::vector<Result> finish(Lock& lock) {
    ++stream_.round_trips_;
    stream_.block_until(lock, [this] { return reply_->missing_receipts == 0; });
    if (const auto failure = stream_.claim_failure(*reply_)) throw Error(*failure);
    return std::move(reply_->results);
  }

 private:
  Stream& stream_;
  std::shared_ptr<Reply> reply_ = std::make_shared<Reply>();
};

Stream::Stream(Blocker blocker, bool shares_failures)
    : blocker_(std::move(blocker)), shares_failures_(shares_failures) {
  open_->code.put_enum(Opcode::kRelative);
}

void Stream::begin(std::uint16_t protocol, const std::vector<DeviceName>& devices) {
  const Lock lock(*this);
  devices_ = devices;
  while (accounts_.size() < devices.size()) accounts_.emplace_back();
  holds_incidents_ = protocol >= 3;
  if (holds_incidents_) open_->code.put_enum(Opcode::kHold);
}

void Stream::set_ceiling(DeviceId device, std::uint64_t size_bytes) {
  if (const auto index = std::size_t(device); index < devices_.size())
    accounts_[index].set_ceiling(size_bytes, devices_[index].kind != "cpu");
}

template <class Condition>
void Stream::block_until(Lock& lock, const Condition& condition) {
  while (!condition()) {
    if (ended_) throw Error(*ended_);
    if (silence_) throw Error(*silence_);
    lock.let_go();
    blocker_([&] {
      Lock waiting(*this);
      return changed_.wait_for(waiting, kPollInterval,
                               [&] { return condition() || ended_ || silence_; });
    });
    lock.lock();
  }
}

Stream::Lock Stream::lock_with_credit() {
  Lock lock(*this);
  const auto has_credit = [this] {
    return !ended_ && queued_bytes_ < wire::CREDIT_BYTES && queued_ops_ < kMaxQueuedOps &&
           !backlog_.is_full();
  };
  if (!has_credit()) {
    unless_interrupted([&] { block_until(lock, has_credit); });
    if (!lock.owns_lock()) lock.lock();
    if (ended_) throw Error(*ended_);
  }
  enter_thread(current_thread());
  return lock;
}

void Stream::wait_for_credit() { lock_with_credit(); }

void Stream::enter_thread(std::uint64_t thread) {
  if (std::exchange(thread_, thread) != thread) {
    open_->code.put_enum(Opcode::kThread);
    open_->code.put_uint(thread);
  }
}

std::uint64_t Stream::current_thread() const {
  // An older server tells of no other thread's incidents.
  if (shares_failures_ && !holds_incidents_) return 0;
  // Never reused, so a new thread can't inherit an old one's failure.
  static std::atomic<std::uint64_t> next = 0;
  thread_local const std::uint64_t thread = next++;
  return thread;
}

// Sends the open batch, whose wait's details are already set.
void Stream::send_wait(Batch::Wait wait, const std::shared_ptr<Reply>& reply) {
  open_->wait = wait;
  open_->reply = reply;
  ++reply->missing_receipts;
  seal();
  head_start_.note_wait();
  covering_wait_ =
      wait == Batch::Wait::kRead || wait == Batch::Wait::kSynchronize ? last_sealed_ : 0;
}

// The reply's own failure, unless its thread has an earlier one.
std::optional<Error> Stream::claim_failure(Reply& reply) {
  const std::optional<Failure> own = std::exchange(reply.failure, std::nullopt);
  if (const std::optional<Failure> earlier = failures_.take_kept(reply.thread))
    return claim(*earlier, reply.thread);
  return own ? std::optional(claim(*own, reply.thread)) : std::nullopt;
}

// The program is about to be told, so what it sends from here on takes effect again.
Error Stream::claim(const Failure& failure, std::uint64_t thread) {
  const auto whose = shares_failures_ ? std::nullopt : std::optional(thread);
  for (const std::uint64_t number : failures_.recover(failure.cause, whose, position())) {
    enter_thread(thread);
    open_->code.put_enum(Opcode::kRecover);
    open_->code.put_uint(number);
    appended();
  }
  if (failure.error.kind() == ErrorKind::kOutOfMemory)
    std::ranges::for_each(accounts_, &MemoryAccount::note_out_of_memory);
  ++failure_count_;
  ++verdict_count_;
  return failure.error;
}

void Stream::note_fallible() {
  last_fallible_ = position();
  covering_wait_ = 0;
}

Stream::Place Stream::here() const {
  const Lock lock(*this);
  return {current_thread(), position()};
}

bool Stream::is_unsettled() const {
  const Lock lock(*this);
  return !ended_ && (last_fallible_ > failures_.settled() || failures_.has_incidents());
}

Verdicts Stream::take_verdicts() {
  const Lock lock(*this);
  Verdicts verdicts = failures_.take_verdicts();
  if (ended_) return {UINT64_MAX, {}, verdicts.recovered};
  if (last_fallible_ <= verdicts.settled) verdicts.settled = position();
  return verdicts;
}

std::vector<Error> Stream::take_untold_failures() {
  const Lock lock(*this);
  std::vector<Error> errors;
  while (const std::optional<Failure> kept = failures_.take_kept(std::nullopt))
    errors.push_back(claim(*kept, thread_));
  while (const std::optional<Failure> failure = failures_.find_incident(std::nullopt)) {
    failures_.recover(failure->cause, std::nullopt, position());
    errors.push_back(failure->error);
  }
  return errors;
}

void Stream::appended() {
  if (open_->code.size() >= kFullCodeBytes || open_->data.size() >= kChunkBytes ||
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
  batch.number = ++last_sealed_;
  batch.end_position = sealed_position_ += batch.code.size();
  const bool drains = batch.wait == Batch::Wait::kRead || batch.wait == Batch::Wait::kSynchronize;
  batch.paced = !drains && backlog_.ends_stretch();
  backlog_.note_sealed(drains, Backlog::Clock::now());
  batch.cost_bytes = wire::BATCH_OVERHEAD_BYTES + batch.code.size() + batch.payload().size() +
                     batch.ask.size() + batch.read_into.size();
  queued_bytes_ += batch.cost_bytes;
  queued_ops_ += batch.ops;
  unacknowledged_.push_back(std::exchange(open_, std::make_unique<Batch>()));
  wake_due_ = true;
}

StorageId Stream::new_id() {
  if (free_ids_.empty()) {
    if (highest_id_ + 1 < kMaxStorages) return StorageId(++highest_id_);
    throw Error(ErrorKind::kOutOfMemory, "a session can hold at most ", kMaxStorages - 1,
                " tensors; free some");
  }
  const StorageId id = free_ids_.top();
  free_ids_.pop();
  return id;
}

void Stream::put_storage_instruction(Opcode opcode, StorageId id) {
  open_->code.put_enum(opcode);
  open_->code.put_enum(id);
}

StorageId Stream::allocate(DeviceId device, std::uint64_t size_bytes) {
  const Lock lock = lock_with_credit();
  const StorageId id = new_id();
  open_->code.put_enum(Opcode::kAllocate);
  open_->code.put_uint(difference_from(last_allocated_, id));
  open_->code.put_enum(device);
  open_->code.put_uint(size_bytes);
  last_fallible_ = position();
  appended();
  return id;
}

void Stream::release(StorageId id) noexcept {
  const Lock lock(*this);
  if (ended_ || id == StorageId::kEmpty) return;
  open_->code.put_enum(Opcode::kFree);
  open_->code.put_uint(difference_from(last_freed_, id));
  free_ids_.push(id);
  appended();
}

void Stream::revive(StorageId id) {
  const Lock lock = lock_with_credit();
  put_storage_instruction(Opcode::kRevive, id);
  appended();
}

double Stream::upload_bytes_per_second() const {
  const Lock lock(*this);
  return backlog_.upload_bytes_per_second();
}

std::uint32_t Stream::define(EncodedSignature& signature) {
  if (signature.table == table_) return signature.number;
  if (defined_count_ == kMaxSignatures ||
      defined_bytes_ + signature.bytes.size() > kMaxSignatureTableBytes) {
    // Those still in use are sent again as they come up, which costs less than tracking their ages.
    open_->code.put_enum(Opcode::kForget);
    ++table_;
    defined_count_ = 0;
    defined_bytes_ = 0;
  }
  open_->code.put_enum(Opcode::kDefine);
  open_->code.put_bytes(signature.bytes);
  defined_bytes_ += signature.bytes.size();
  signature.table = table_;
  signature.last_ids.clear();
  signature.number = defined_count_++;
  backlog_.define(signature.number, signature.guessed_seconds);
  return signature.number;
}

void Stream::run(EncodedSignature& signature, const Operands& operands,
                 std::span<StorageId> outputs) {
  check_call_size(signature, operands);
  const Lock lock = lock_with_credit();
  for (StorageId& id : outputs) id = new_id();
  const std::uint32_t number = define(signature);
  ByteWriter& code = open_->code;
  code.put_uint(std::uint64_t(Opcode::kFirstSignature) + number);
  put_relative_call(code, operands, outputs, signature.last_ids);
  note_fallible();
  backlog_.add_op(number);
  ++open_->ops;
  ++ops_;
  if (head_start_.is_due() && unacknowledged_.empty()) return seal();
  appended();
}

std::vector<Result> Stream::ask(EncodedSignature& signature, const Operands& operands,
                                std::span<StorageId> outputs) {
  check_call_size(signature, operands);
  bool sent = false;
  try {
    Waiter waiter(*this);
    Lock lock = lock_with_credit();
    for (StorageId& id : outputs) id = new_id();
    ByteWriter instruction;
    instruction.put_uint(define(signature));
    instruction.put_raw(operands.bytes.view());
    instruction.put_uint(outputs.size());
    for (const StorageId id : outputs) instruction.put_enum(id);
    open_->ask = instruction.view();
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
  put_storage_instruction(Opcode::kWrite, id);
  open_->code.put_uint(offset_bytes);
  open_->code.put_uint(chunk.size());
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
  // A chunk with more than this behind it has been acknowledged by the time the last one is let
  // through, so it can go straight from the caller's memory. Only the tail is copied.
  constexpr std::size_t kTailBytes = wire::CREDIT_BYTES + (2 * kChunkBytes);
  bool lends =
      owner && bytes.size() > kTailBytes && reinterpret_cast<std::uintptr_t>(bytes.data()) % 8 == 0;
  const auto keep_owner = [&] {
    const Lock lock(*this);
    if (std::exchange(lends, false)) lenders_.emplace_back(last_sealed_, std::move(owner));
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
  open_->read_storage = id;
  open_->read_offset_bytes = offset_bytes;
  open_->read_into = into.first(std::min(kChunkBytes, into.size()));
  return open_->read_into.size();
}

void Stream::download(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                      bool all_or_nothing) {
  prefer_huge_pages(into.data(), into.size());
  Waiter waiter(*this);
  Reply& reply = waiter.reply();
  reply.keeps_overwritten = all_or_nothing;
  std::size_t done = 0;
  const auto go_on = [&] {
    for (bool is_asked = done > 0 && done == into.size(); !is_asked;) {
      decltype(reply.overwritten) dropped;  // Freed without the lock, while the link is still busy.
      const Lock lock = lock_with_credit();
      if (waiter.failed()) break;
      const bool is_nearly_asked = done > wire::CREDIT_BYTES && into.size() - done <= kChunkBytes;
      if (is_nearly_asked || backlog_.download_bytes_per_second() >= kFastBytesPerSecond) {
        reply.keeps_overwritten = false;
        dropped = std::exchange(reply.overwritten, {});
      }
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
    if (!reply.keeps_overwritten) return false;
    reply.abandoned = true;
    for (const auto& [place, bytes] : reply.overwritten) std::ranges::copy(bytes, place);
    return true;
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
                        const std::shared_ptr<Reply>& reply) {
  do {
    const std::size_t size = prepare_read(id, offset_bytes, into);
    send_wait(Batch::Wait::kRead, reply);
    offset_bytes += size;
    into = into.subspan(size);
  } while (!into.empty());
}

void Stream::download_later(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                            std::function<void(std::exception_ptr)> done) {
  const Lock lock = lock_with_credit();
  send_reads(id, offset_bytes, into,
             std::make_shared<Reply>(Reply{.thread = thread_, .done = std::move(done)}));
  ++round_trips_;
}

std::uint64_t Stream::download_ahead(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                                     std::shared_ptr<void> owner) {
  const Lock lock = lock_with_credit();
  send_reads(id, offset_bytes, into,
             std::make_shared<Reply>(
                 Reply{.thread = thread_, .unattended = true, .memory = std::move(owner)}));
  return last_read_ahead_ = last_sealed_;
}

bool Stream::can_skip_read() const {
  const Lock lock(*this);
  return !ended_ && last_answered_ >= last_read_ahead_;
}

std::uint64_t Stream::synchronize_ahead() {
  const Lock lock(*this);
  if (ended_) throw Error(*ended_);
  enter_thread(current_thread());
  if (covering_wait_ == 0) {
    send_wait(Batch::Wait::kSynchronize,
              std::make_shared<Reply>(Reply{.thread = thread_, .unattended = true}));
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
  if (last_answered_ < batch && ended_) throw Error(*ended_);
  if (last_answered_ < batch) return false;
  throw_unclaimed(batch);
  return true;
}

void Stream::await_answer(std::uint64_t batch) {
  Lock lock(*this);
  if (last_answered_ < batch) ++round_trips_;
  block_until(lock, [&] { return last_answered_ >= batch; });
  throw_unclaimed(batch);
}

void Stream::fail_later_downloads(const Error& why) {
  for (const auto& batch : unacknowledged_) {
    if (!batch->reply || !batch->reply->done) continue;
    batch->reply->abandoned = true;
    std::exchange(batch->reply->done, nullptr)(std::make_exception_ptr(why));
  }
}

void Stream::synchronize() {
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
  unless_interrupted([&] {
    const std::uint64_t free_bytes = memory(device).free_bytes;
    set_ceiling(device, account(device).allocated_bytes() + free_bytes);
    account(device).note_fit();
  });
}

void Stream::commit() {
  const Lock lock(*this);
  if (ended_ || !holds_incidents_ || !std::exchange(is_reducing_, false)) return;
  enter_thread(current_thread());
  open_->code.put_enum(Opcode::kCommit);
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
  if (ended_ || position() == last_trim_) return;
  open_->code.put_enum(Opcode::kTrim);
  last_trim_ = position();
  seal();  // Another program may be waiting for that memory.
}

void Stream::reset_peak_memory(DeviceId device) {
  const Lock lock = lock_with_credit();
  open_->code.put_enum(Opcode::kResetPeak);
  open_->code.put_enum(device);
  appended();
}

void Stream::start(std::string_view request, const Report* report) {
  const Lock lock(*this);
  if (ended_) return;
  enter_thread(current_thread());
  open_->code.put_enum(Opcode::kStart);
  open_->code.put_uint(report != nullptr ? report->number : 0);
  open_->code.put_bytes(request);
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
  if (!ended_ && open_->code.size() > 0) seal();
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
  std::vector<const Batch*> taken;
  while (!ended_ && sent_count_ < unacknowledged_.size() && sent_bytes_ < wire::CREDIT_BYTES) {
    taken.push_back(unacknowledged_[sent_count_++].get());
    sent_bytes_ += taken.back()->cost_bytes;
  }
  return taken;
}

void Stream::rewind() {
  const Lock lock(*this);
  sent_count_ = 0;
  sent_bytes_ = 0;
}

std::uint64_t Stream::last_acknowledged() const {
  const Lock lock(*this);
  return last_acknowledged_;
}

std::string_view Stream::payload_of(std::uint64_t number) const {
  const Lock lock(*this);
  const std::uint64_t place = number - last_acknowledged_ - 1;
  return place < unacknowledged_.size() ? unacknowledged_[place]->payload() : std::string_view();
}

bool Stream::needs_ticks() const {
  const Lock lock(*this);
  return ticking_;
}

bool Stream::tick() {
  const Lock lock(*this);
  ticking_ = !ended_ && open_->code.size() > 0;
  // Behind a backlog the open batch may as well keep growing.
  if (ticking_ && sent_count_ == unacknowledged_.size()) seal();
  return ticking_;
}

void Stream::acknowledge(std::uint64_t number, Receipt receipt) {
  std::unique_ptr<Batch> batch;
  {
    const Lock lock(*this);
    if (sent_count_ == 0 || number != last_acknowledged_ + 1) {
      throw Error(ErrorKind::kProtocol, "the server answered out of order");
    }
    if (receipt.failure) ++failure_count_;
    const Batch& answered = *unacknowledged_.front();
    // An older server says only, by answering a wait, that nothing before it is still to be
    // reported.
    if (!holds_incidents_ && answered.wait != Batch::Wait::kNone)
      receipt.settled = answered.end_position;
    for (Incident& incident : receipt.incidents) incident.batch = number;
    failures_.note_receipt(receipt.settled, std::move(receipt.incidents));
    ++verdict_count_;
    backlog_.note_receipt(Backlog::Clock::now());
    if (Reply* const reply = unacknowledged_.front()->reply.get()) {
      const std::span<char> into = unacknowledged_.front()->read_into;
      if (!receipt.failure && receipt.data.size() != into.size()) {
        throw Error(ErrorKind::kProtocol, "the server sent the wrong number of bytes");
      }
      if (reply->abandoned) {
        if (receipt.failure) failures_.keep(reply->thread, *receipt.failure);
      } else {
        if (!reply->failure) reply->failure = std::move(receipt.failure);
        if (!reply->failure && reply->keeps_overwritten)
          reply->overwritten.emplace_back(into.data(), std::string(into.data(), into.size()));
        if (!reply->failure) std::ranges::copy(receipt.data, into.begin());
      }
      reply->results = std::move(receipt.results);
      if (--reply->missing_receipts == 0 && reply->done) {
        const std::optional<Error> failure = claim_failure(*reply);
        std::exchange(reply->done, nullptr)(failure ? std::make_exception_ptr(*failure) : nullptr);
      } else if (reply->missing_receipts == 0 && reply->unattended && reply->failure) {
        failures_.keep(reply->thread, *reply->failure);
      }
    }
    batch = std::move(unacknowledged_.front());
    unacknowledged_.pop_front();
    --sent_count_;
    sent_bytes_ -= batch->cost_bytes;
    queued_bytes_ -= batch->cost_bytes;
    queued_ops_ -= batch->ops;
    last_answered_ = last_acknowledged_ = number;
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
  unacknowledged_.clear();
  sent_count_ = 0;
  last_acknowledged_ = last_sealed_;
}

}  // namespace teletensor::client
