#include "server/worker/batch_queue.h"

#include <capnp/orphan.h>

#include <future>

#include "shared/collective/wire.h"

namespace teletensor::server {
namespace {

// The batch that takes a client past its credit may be of the largest size.
constexpr std::uint64_t kMaxQueuedBytes = wire::CREDIT_BYTES + (4 * wire::MAX_CODE_BYTES);
// Replies are made only this far ahead of the socket, so that a download's chunks are still in the
// processor's cache when they are encrypted.
constexpr std::size_t kMaxUnsentBytes = 2 * wire::CHUNK_BYTES;
constexpr std::size_t kSmallReadBytes = 4096;
constexpr std::chrono::milliseconds kFencePollInterval(1);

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

// A device that is lost has nothing more to finish, and the next op says so.
bool has_passed(Fence& fence) try { return fence.passed(); } catch (const Error&) {
  return true;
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

// A `submit` that has not returned. Cap'n Proto keeps its messages until it does, even if the
// client cancels it or disconnects.
struct BatchQueue::Call {
  Submission context;
  kj::Own<kj::PromiseFulfiller<void>> done;
};

struct BatchQueue::Job {
  void answer(Call& call) const {
    constexpr std::uint64_t kReceiptWords = 24;
    const bool small = read_into.size() <= kSmallReadBytes;
    auto receipt =
        call.context.getResults({{kReceiptWords + (small ? read_into.size() / 8 : 0), 0}})
            .initReceipt();
    const capnp::Data::Reader bytes = net::as_data({read_into.data(), read_into.size()});
    write_status(receipt, status);
    if (failure) {
      wire::write(receipt.initFailure(), *failure);
      receipt.setCause(failure->cause);
      receipt.setIsIncident(failure->is_incident);
    } else if (!small) {
      receipt.adoptData(
          capnp::Orphanage::getForMessageContaining(receipt).referenceExternalData(bytes));
    } else if (bytes.size() > 0) {
      receipt.setData(bytes);
    }
    if (!results.empty()) {
      auto list = receipt.initResults(results.size());
      for (unsigned i = 0; i < list.size(); ++i) write_result(list[i], results[i]);
    }
    call.done->fulfill();
  }

  std::uint64_t number = 0;
  // Until it has run: the call that brought it, which the views are into, and one from a later
  // connection.
  std::optional<Call> first;
  std::optional<Call> repeat;
  std::string unpacked_code;
  std::string_view code;
  std::string_view data;
  net::ChunkDigest cached{};
  std::uint32_t cached_length = 0;
  wire::Batch::Wait::Which wait = wire::Batch::Wait::NONE;
  std::string_view ask;
  DeviceId device{};
  StorageId read_storage{};
  std::uint64_t read_offset = 0;
  std::size_t read_length = 0;
  std::span<char> read_into;  // From its start.
  std::uint64_t cost_bytes = 0;
  bool paced = false;

  std::unique_ptr<Fence> fence;
  bool finished = false;
  Interpreter::Status status;
  std::optional<EarlierFailure> failure;  // With no cause if it is the wait's own.
  std::vector<Result> results;
};

class BatchQueue::Server final : public wire::Session::Server {
 public:
  explicit Server(BatchQueue& queue) : queue_(queue), connection_(queue.connections_) {}

 protected:
  kj::Promise<void> submit(SubmitContext context) override {
    if (connection_ != queue_.connections_) return net::disconnected("the session has moved");
    return queue_.submit(context);
  }

  kj::Promise<void> close(CloseContext /*context*/) override {
    queue_.hooks_.close();
    return kj::READY_NOW;
  }

 private:
  BatchQueue& queue_;
  std::uint64_t connection_;
};

BatchQueue::BatchQueue(net::EventLoop& loop, Interpreter& interpreter, Executor& executor,
                       Outbox& outbox, CacheFile* cache, Hooks hooks)
    : loop_(loop),
      interpreter_(interpreter),
      executor_(executor),
      outbox_(outbox),
      cache_(cache),
      hooks_(std::move(hooks)),
      reads_(kMaxQueuedBytes) {}

BatchQueue::~BatchQueue() = default;

wire::Session::Client BatchQueue::connect(net::RpcConnection& client, std::uint64_t acknowledged) {
  ++connections_;
  acknowledge(acknowledged);
  submitted_ = received_ - jobs_.size();
  decompressor_ = {};
  client_ = &client;
  watching_replies_ = start_jobs_as_replies_leave().eagerlyEvaluate(nullptr);
  start_jobs();
  return kj::heap<Server>(*this);
}

void BatchQueue::disconnect() {
  client_ = nullptr;
  watching_replies_ = nullptr;
  start_jobs();
}

bool BatchQueue::is_busy() const { return !jobs_.empty() && !jobs_.back()->finished; }

void BatchQueue::acknowledge(std::uint64_t number) {
  for (; !jobs_.empty() && jobs_.front()->finished && jobs_.front()->number <= number;
       jobs_.pop_front()) {
    queued_bytes_ -= jobs_.front()->cost_bytes;
    reads_.give_back(jobs_.front()->read_into);
  }
}

kj::Promise<void> BatchQueue::submit(Submission context) {
  auto pair = kj::newPromiseAndFulfiller<void>();
  Call call{context, kj::mv(pair.fulfiller)};
  try {
    const wire::Batch::Reader batch = context.getParams().getBatch();
    const std::uint64_t number = batch.getNumber();
    if (number != ++submitted_)
      throw Error(ErrorKind::kProtocol, "batch ", number, " came in place of ", submitted_);
    acknowledge(batch.getAcknowledged());
    if (number > received_) {
      auto job = std::make_unique<Job>(Job{number, kj::mv(call)});
      admit(*job, batch);
      jobs_.push_back(std::move(job));
      ++received_;
      start_jobs();
    } else if (received_ - number >= jobs_.size()) {
      throw Error(ErrorKind::kProtocol, "batch ", number, " came after it was acknowledged");
    } else if (Job& job = *jobs_[jobs_.size() - 1 - (received_ - number)]; job.finished) {
      job.answer(call);
    } else {
      job.repeat = kj::mv(call);
    }
  } catch (const Error& error) {
    refuse(error.what());
  } catch (const kj::Exception& error) {
    refuse(error.getDescription().cStr());
  }
  return kj::mv(pair.promise);
}

void BatchQueue::admit(Job& job, wire::Batch::Reader batch) {
  job.code = net::as_view(batch.getCode());
  job.data = net::as_view(batch.getData());
  job.cached_length = batch.getCachedLength();
  net::as_view(batch.getCached()).copy(job.cached.data(), job.cached.size());
  const auto wait = batch.getWait();
  job.wait = wait.which();
  job.paced = batch.getPaced();
  if (wait.isAsk()) job.ask = net::as_view(wait.getAsk());
  if (wait.isMemory()) job.device = DeviceId(wait.getMemory());
  const std::size_t read_length = wait.isRead() ? wait.getRead().getLength() : 0;
  const std::size_t data_length = job.data.size() + job.cached_length;
  const std::size_t code_length =
      batch.getPackedLength() > 0 ? batch.getPackedLength() : job.code.size();
  job.cost_bytes =
      wire::BATCH_OVERHEAD_BYTES + code_length + data_length + job.ask.size() + read_length;

  if (job.wait > wire::Batch::Wait::MEMORY) throw Error(ErrorKind::kProtocol, "a wait is unknown");
  if (std::max(code_length, job.ask.size()) > wire::MAX_CODE_BYTES ||
      std::max(data_length, read_length) > wire::CHUNK_BYTES) {
    throw Error(ErrorKind::kProtocol, "a batch is too large");
  }
  queued_bytes_ += job.cost_bytes;
  if (queued_bytes_ > kMaxQueuedBytes) {
    throw Error(ErrorKind::kProtocol, "the client sent more than its credit");
  }
  if (batch.getPackedLength() > 0)
    job.code = job.unpacked_code = decompressor_.unpack(job.code, code_length);
  if (!wait.isRead()) return;
  job.read_storage = StorageId(wait.getRead().getStorage());
  job.read_offset = wait.getRead().getOffset();
  job.read_length = read_length;
}

void BatchQueue::start_jobs() {
  while (started_ < received_ &&
         reading_bytes_ + (client_ != nullptr ? client_->unsent_bytes() : 0) < kMaxUnsentBytes) {
    Job& job = *jobs_[jobs_.size() - (received_ - started_++)];
    job.read_into = reads_.take(job.read_length);
    reading_bytes_ += job.read_into.size();
    tasks_.add(executor_.run([this, &job] { run(job); }).then([this, &job] {
      const std::size_t length = job.read_into.size();
      unanswered_.push_back(&job);
      answer_jobs();
      // By then the reply counts as unsent.
      return kj::evalLast([this, length] {
        reading_bytes_ -= length;
        start_jobs();
      });
    }));
  }
}

kj::Promise<void> BatchQueue::start_jobs_as_replies_leave() {
  return client_->unsent_taken().then([this] {
    start_jobs();
    return start_jobs_as_replies_leave();
  });
}

// Puts the chunk in `chunk_`, and says whether the cache had it. The wait for the client ends with
// the process, at the linger time.
bool BatchQueue::load_cached(const Job& job) {
  chunk_.resize(job.cached_length);
  if (cache_ != nullptr && cache_->load(job.cached, chunk_)) return true;
  const auto fetched = std::make_shared<std::promise<std::string>>();
  std::future<std::string> bytes = fetched->get_future();
  hooks_.post([this, fetched, number = job.number] {
    outbox_.send([fetched, number](wire::Listener::Client& client) {
      auto request = client.fetchRequest();
      request.setBatch(number);
      return request.send().then([fetched](capnp::Response<wire::Listener::FetchResults> answer) {
        fetched->set_value(
            std::string(net::as_view(answer.getData()).substr(0, wire::CHUNK_BYTES)));
      });
    });
  });
  chunk_ = bytes.get();
  return false;
}

void BatchQueue::run(Job& job) {
  if (stopped_) return;
  try {
    const bool is_cached = job.cached_length > 0 && load_cached(job);
    interpreter_.execute(job.code, job.cached_length > 0 ? chunk_ : job.data, is_cached);
    if (job.wait == wire::Batch::Wait::SYNCHRONIZE) {
      interpreter_.synchronize();
    } else if (job.wait == wire::Batch::Wait::READ) {
      interpreter_.read(job.read_storage, job.read_offset, job.read_into);
    } else if (job.wait == wire::Batch::Wait::ASK) {
      job.results = interpreter_.ask(job.ask);
    } else if (job.wait == wire::Batch::Wait::MEMORY) {
      job.results = interpreter_.memory(job.device);
    }
    if (job.paced) job.fence = interpreter_.fence();
  } catch (const EarlierFailure& failure) {
    job.failure = failure;
  } catch (const Error& error) {
    job.failure.emplace(error);
  } catch (const std::exception& error) {
    job.failure.emplace(Error(ErrorKind::kProtocol, error.what()));
  }
  job.status = interpreter_.take_status();
  if (job.failure && ends_session(*job.failure)) stopped_ = true;
}

void BatchQueue::refuse(const std::string& why) {
  stopped_ = true;
  hooks_.end("the client broke the protocol: " + why);
}

// Receipts keep their order, so those of later batches wait behind a paced one's.
void BatchQueue::answer_jobs() {
  for (; !unanswered_.empty(); unanswered_.pop_front()) {
    Job& job = *unanswered_.front();
    if (job.fence && !stopped_ && !has_passed(*job.fence)) break;
    finish(job);
  }
  if (unanswered_.empty() || std::exchange(watching_devices_, true)) return;
  tasks_.add(loop_.after(kFencePollInterval).then([this] {
    watching_devices_ = false;
    answer_jobs();
  }));
}

void BatchQueue::finish(Job& job) {
  if (job.failure && job.failure->kind() == ErrorKind::kProtocol) refuse(job.failure->what());
  if (job.failure && job.failure->kind() == ErrorKind::kSessionEnded)
    hooks_.end(job.failure->what());
  job.finished = !stopped_;
  std::optional<Call>& latest = job.repeat ? job.repeat : job.first;
  if (latest && job.finished) job.answer(*latest);
  if (latest && !job.finished) latest->done->reject(net::disconnected("the session has ended"));
  job.first.reset();
  job.repeat.reset();
}

}  // namespace teletensor::server
