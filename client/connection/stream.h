// A Stream is a session as its client sees it: an ordered stream of instructions, cut into batches.
// Calls return without a reply unless they say that they wait, though any but `release` may block
// for credit. It does no I/O: a Transport takes its batches and brings back their receipts. Any
// thread may call it.
//
// The stream itself holds the lock and decides who waits. An Encoder writes the instructions, a
// SendWindow keeps the batches, and a Completion gathers the receipts of each wait.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "client/connection/backlog.h"
#include "client/connection/cache_index.h"
#include "client/connection/completion.h"
#include "client/connection/encoder.h"
#include "client/connection/memory_account.h"
#include "client/connection/pacing.h"
#include "client/connection/program_table.h"
#include "client/connection/send_window.h"
#include "shared/backends/backend.h"

namespace teletensor::client {

// How a caller blocks. It is given a function that waits for a moment and says whether the wait is
// over, and calls that until it is. In between it may throw, which abandons the wait.
using Blocker = std::function<void(const std::function<bool()>& wait_briefly)>;

inline constexpr std::chrono::milliseconds kPollInterval(10);

// On a link this fast, keeping a way back from a transfer would slow it down, so one that is
// interrupted is completed instead.
inline constexpr double kFastBytesPerSecond = 2e8;

// How a request to a group has ended.
struct Outcome {
  std::optional<Error> failure;
  // What the call has discovered of a result whose size its caller didn't know.
  DType dtype = DType::kBool;
  Shape shape;
  Shape counts;
};

// Where an outcome will be put. Read it through the stream.
struct Report {
  std::uint64_t number = 0;
  std::optional<Outcome> outcome;
};

class Stream {
 public:
  // An op's failure is thrown at the thread that issued it. With `shares_failures` it is also
  // thrown, in place of that, at a thread that reads the op's result or synchronizes.
  Stream(Blocker blocker, bool shares_failures);

  StorageId allocate(DeviceId device, std::uint64_t size_bytes);
  void release(StorageId id) noexcept;

  // Fills `outputs` with the ids of the op's new storages.
  void run(EncodedSignature& signature, const Operands& operands, std::span<StorageId> outputs);

  // Waits for the op's results. Its tensors take the ids put in `outputs`, in order, and the caller
  // releases them all. If it throws there are none to release.
  std::vector<Result> ask(EncodedSignature& signature, const Operands& operands,
                          std::span<StorageId> outputs);

  // Whether the server can take programs, and so whether a Capture can use this stream.
  bool has_programs() const { return has_programs_; }
  std::optional<Error> fault_of(const Program& program) const;
  // Runs a program that many times, and fills `outputs` with the ids of its new storages. `states`
  // has one for each of its generators.
  void replay(const Program& program, std::uint64_t times, std::span<const StorageId> inputs,
              std::span<StorageId> outputs, std::span<const std::uint64_t> states);

  // Sends the bytes as they are during the call. If it is interrupted, only some are written, and
  // `owner` is kept for as long as chunks of that memory are on their way. With no owner, every
  // chunk is copied.
  void upload(StorageId id, std::uint64_t offset_bytes, std::string_view bytes,
              std::shared_ptr<void> owner);
  double upload_bytes_per_second() const;
  // Of all uploads so far, the bytes that have been queued.
  std::uint64_t uploaded_bytes() const { return uploaded_bytes_; }

  // Waits. If it is interrupted, nothing more is written to `into`. With `all_or_nothing` the old
  // bytes are then put back, or near the end or on a fast link the download is completed.
  void download(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                bool all_or_nothing = false);
  // The same without waiting. `done` gets the failure or null, and must not call the stream.
  void download_later(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                      std::function<void(std::exception_ptr)> done);
  // Waits.
  void synchronize();
  // Waits only until it is known whether the instructions so far have failed, which may be long
  // before the devices have finished them, and throws if this thread's have.
  void confirm();
  // The failures that no caller has been told of, in any thread. It doesn't wait.
  std::vector<Error> take_untold_failures();
  // From now on a wait gives up after a few seconds without the server, whatever the session's
  // limit is.
  void give_up_on_silence() { is_impatient_ = true; }
  bool is_impatient() const { return is_impatient_; }
  // For how long nothing has come from the server.
  std::chrono::milliseconds silent_for() const { return silent_for_; }
  // Comes before updates that must all be skipped if a reduction that is under way fails.
  void commit();

  // For an UndoLog.
  struct Place {
    std::uint64_t thread;    // The calling thread's.
    std::uint64_t position;  // That of the last byte of code so far.
  };
  Place here() const;
  bool is_unsettled() const;
  // The position at the end of the last instruction that can fail.
  std::uint64_t last_fallible() const { return last_fallible_; }
  Verdicts take_verdicts();
  // It grows whenever those may have changed.
  std::uint64_t verdict_count() const { return verdict_count_; }

  MemoryAccount& account(DeviceId device) { return accounts_.at(std::size_t(device)); }
  // For an allocation that the account had no room for. Waits, and throws if the server had none.
  void confirm_allocation(DeviceId device);

  // These two return the number of a batch whose answer ends them. A later wait throws their
  // failure. `owner` is kept until then, and may be dropped on any thread.
  std::uint64_t download_ahead(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                               std::shared_ptr<void> owner);
  std::uint64_t synchronize_ahead();
  // As `download_later`, but a later wait throws the failure too, since whoever gets it here can't
  // stop the program. No other read depends on it. It returns the number of its last batch.
  std::uint64_t download_aside(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                               std::function<void(std::exception_ptr)> done);
  // A batch that is answered only when all work so far is done, or 0 if none has been sent.
  std::uint64_t covering_wait() const;
  // These throw what has failed up to that batch, once it has been answered. The second returns
  // early at the deadline.
  bool has_answered(std::uint64_t batch);
  void await_answer(std::uint64_t batch, std::chrono::steady_clock::time_point deadline =
                                             std::chrono::steady_clock::time_point::max());

  struct Memory {
    std::uint64_t free_bytes;
    std::uint64_t total_bytes;
    // By this session, with the freed memory that it keeps. Protocol 1 leaves them at 0.
    std::uint64_t reserved_bytes;
    std::uint64_t peak_reserved_bytes;
  };
  // Waits. It is what this user may still allocate on the device, of how much.
  Memory memory(DeviceId device);
  // It never blocks or throws.
  void trim_memory();

  // Waits. It gives what the server has timed since the last call; see Timed. The starts are by
  // this machine's system clock, to within half of a round trip.
  std::vector<Timing> take_timings();

  // For an instruction that can't fail and has no reply. A server that is too old never sees it.
  template <class Instruction>
  void send(const Instruction& instruction) {
    append([&] { encoder_.put(instruction); });
  }

  // For client/store. The first throws unless the server has a store. The next two give a file's
  // id, which is released as any other is.
  void require_store() const;
  StorageId open_file(DeviceId device, std::string_view name);
  StorageId create_file(instruction::Create instruction);
  // For `save`, `load` and `finish`.
  template <class Instruction>
  void send_to_store(const Instruction& instruction) {
    refuse_captured_store();
    append([&] {
      encoder_.put(instruction);
      note_fallible();
      if constexpr (std::is_same_v<Instruction, instruction::Finish>) last_save_ = last_fallible_;
    });
  }
  // Waits. It takes a flat `StoreRequest`, and returns a flat `StoreReply`.
  std::string ask_store(std::string request);
  bool has_unfinished_save() const;

  // Waits until the server has all of the batches, and leaves it to run them. The stream then ends.
  // Even if that wait is interrupted, the session is not closed from then on.
  void detach();
  bool is_detached() const { return detaching_ != Detaching::kNo; }

  // Queues a `GroupRequest`, which then runs beside the stream. It never blocks, so a caller that
  // makes many first waits for credit. The report may be null.
  void start(std::string_view request, const Report* report);
  void wait_for_credit();
  std::shared_ptr<Report> new_report();
  // Waits, and leaves later instructions free to run.
  Outcome await(const Report& report);
  // Gives nothing if the deadline comes first.
  std::optional<Outcome> await(const Report& report,
                               std::chrono::steady_clock::time_point deadline);
  // Nothing until the request has ended. The end of the session is a failure of it.
  std::optional<Outcome> poll(const Report& report) const;

  // Sends the open batch now rather than at the next tick.
  void flush();

  // Why the session is over, if it is.
  std::optional<Error> ended() const;
  std::uint64_t ops() const { return ops_; }
  std::uint64_t round_trips() const { return round_trips_; }
  // How many waits have reported one. What a client knows of a tensor's values holds only while
  // this stays the same. A capture has a number of its own, since its ops will meet other values.
  std::uint64_t failures() const {
    return Capture::current() != nullptr ? Capture::current()->serial() : failure_count_.load();
  }
  // Whether a read whose values the caller knows may be left out. Programs count on any read to
  // complete those that they have started ahead of it.
  bool can_skip_read() const;

  // For the transport.

  // Comes before any instruction.
  void begin(std::uint16_t protocol, const std::vector<DeviceName>& devices);
  void set_ceiling(DeviceId device, std::uint64_t size_bytes);
  // `wake` is called, on any thread, when there are batches to take or ticks are needed.
  void set_wake(std::function<void()> wake);
  // The batches that credit now allows. Each stays valid until it is acknowledged.
  std::vector<const Batch*> take_batches();
  // For a new connection: those that are not acknowledged will be taken again.
  void rewind();
  std::uint64_t last_acknowledged() const;
  // Empty unless the batch is still waiting for its receipt.
  std::string_view payload_of(std::uint64_t number) const;
  CacheIndex& cache() { return cache_; }
  bool needs_ticks() const;
  // Closes the open batch. Returns whether there was one, and so whether to tick again.
  bool tick();
  void acknowledge(std::uint64_t number, Receipt receipt);
  void settle(std::uint64_t report, Outcome outcome);
  // While it is set, calls that block throw the error. The session may yet recover.
  void set_silence(std::optional<Error> silence);
  void set_silent_for(std::chrono::milliseconds time) { silent_for_ = time; }
  // From now on every call throws the first such error.
  void end(const Error& why);
  // Whether anything is queued for which a parked session must be woken. Frees can wait.
  bool needs_server() const;
  // Once all batches have been taken for a `detach`, its number of replays.
  std::optional<std::uint64_t> due_detach() const;
  void note_detached(const Error& why_ended);
  // Once nothing refers to the batches any more.
  void drop_batches();

 private:
  friend class Capture;
  class Lock;
  class Waiter;

  template <class Condition>
  void block_until(Lock& lock, const Condition& condition);
  Lock lock_with_credit();
  Lock lock_for(Capture& capture);
  bool with_lock(const std::function<bool()>& action);
  std::shared_ptr<Program> end_capture(Capture& capture);
  void append(const std::function<void()>& encode);
  std::uint64_t current_thread() const;
  bool holds_incidents() const { return encoder_.can_put<instruction::Hold>(); }
  std::size_t prepare_read(StorageId id, std::uint64_t offset_bytes, std::span<char> into);
  void send_wait(Batch::Wait wait, const std::shared_ptr<Completion>& completion);
  void send_reads(StorageId id, std::uint64_t offset_bytes, std::span<char> into,
                  const std::shared_ptr<Completion>& completion);
  void leave_unattended(Completion& completion, std::shared_ptr<void> owner = nullptr);
  void throw_unclaimed(std::uint64_t batch);
  std::optional<Error> claim_failure(Completion& completion);
  Error claim(const Failure& failure, std::uint64_t thread);
  void note_fallible();
  void time_next();
  static void refuse_captured_store();
  void fail_later_downloads(const Error& why);
  void define(EncodedSignature& signature);
  void appended();
  void seal();
  void send_chunk(StorageId id, std::uint64_t offset_bytes, std::string_view chunk, bool borrow);

  Blocker blocker_;
  bool shares_failures_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  mutable bool wake_due_ = false;
  mutable std::mutex wake_mutex_;
  std::function<void()> wake_ = [] {};
  bool ticking_ = false;
  std::optional<Error> ended_;
  std::optional<Error> silence_;

  Encoder encoder_;
  ProgramTable programs_{encoder_};
  std::unique_ptr<Batch> open_ = std::make_unique<Batch>();  // Its code is still in the encoder.
  SendWindow window_;
  Failures failures_;
  std::atomic<std::uint64_t> last_fallible_ = 0;  // A position, as are the next three.
  std::uint64_t last_trim_ = 0;
  std::uint64_t last_save_ = 0;
  std::uint64_t last_answered_ = 0;
  std::uint64_t replays_ = 0;
  bool has_repeated_ = false;  // Whether a replay since the last save has had several passes.
  enum class Detaching : std::uint8_t { kNo, kAsked, kDone };
  std::atomic<Detaching> detaching_ = Detaching::kNo;
  bool is_reducing_ = false;         // A request has been started since the last commit.
  std::uint64_t covering_wait_ = 0;  // A batch's number, as is the next.
  std::uint64_t last_read_ahead_ = 0;
  std::uint64_t timed_count_ = 0;
  DeviceId last_timed_device_{};
  // The owners of interrupted uploads' memory, each with the last batch that may refer to it.
  std::deque<std::pair<std::uint64_t, std::shared_ptr<void>>> lenders_;

  std::map<std::uint64_t, std::shared_ptr<Report>> reports_;  // Those still to come.
  std::uint64_t last_report_ = 0;

  HeadStart head_start_;
  Backlog backlog_;
  std::deque<MemoryAccount> accounts_;
  std::vector<DeviceName> devices_;
  CacheIndex cache_;

  std::atomic<bool> has_programs_ = false;
  std::atomic<bool> is_impatient_ = false;
  std::atomic<std::chrono::milliseconds> silent_for_{};
  std::atomic<std::uint64_t> ops_ = 0;
  std::atomic<std::uint64_t> round_trips_ = 0;
  std::atomic<std::uint64_t> uploaded_bytes_ = 0;
  std::atomic<std::uint64_t> failure_count_ = 0;
  std::atomic<std::uint64_t> verdict_count_ = 0;
};

}  // namespace teletensor::client
