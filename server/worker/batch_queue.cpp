#include "server/worker/batch_queue.h"

#include <future>

#include "shared/net/flat_message.h"

namespace teletensor::server {
namespace {

// The batch that takes a client past its credit may be of the largest size.
constexpr std::uint64_t kMaxQueuedBytes = wire::CREDIT_BYTES + (4 * wire::MAX_CODE_BYTES);
// Replies are made only this far ahead of the socket, so that a download's chunks are still in the
// processor's cache when they are encrypted.
constexpr std::size_t kMaxUnsentBytes = 2 * wire::CHUNK_BYTES;
constexpr std::chrono::milliseconds kFencePollInterval(1);
constexpr std::chrono::milliseconds kPauseCheckInterval(100);

// A device that is lost has nothing more to finish, and the next op says so.
bool has_passed(Fence& fence) try { return fence.passed(); } catch (const Error&) {
  return true;
}

}  // namespace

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

  kj::Promise<void> detach(DetachContext context) override {
    if (connection_ == queue_.connections_ &&
        queue_.hooks_.detach(context.getParams().getReplays()))
      return kj::READY_NOW;
    return net::disconnected("the session can't be detached just now");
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
  if (acknowledged > received_)
    hooks_.end("the server has only an older copy of it, as from a backup");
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
    if (const auto& buffer = jobs_.front()->read_into) reads_.give_back(*buffer);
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
      job->read(batch, decompressor_);
      admit(std::move(job));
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

void BatchQueue::admit(std::unique_ptr<Job> job) {
  queued_bytes_ += job->cost_bytes;
  if (queued_bytes_ > kMaxQueuedBytes)
    throw Error(ErrorKind::kProtocol, "the client sent more than its credit");
  jobs_.push_back(std::move(job));
  ++received_;
}

void BatchQueue::go_on() {
  started_ =
      received_ - std::ranges::count_if(jobs_, [](const auto& job) { return !job->has_run; });
  interpreter_.set_paused(false);
  start_jobs();
}

void BatchQueue::write(wire::ParkedSession::Builder out, bool has_client) const {
  const std::size_t run = std::ranges::count_if(jobs_, &Job::has_run);
  const std::size_t kept =
      has_client ? std::ranges::count_if(jobs_, &Job::has_begun) : jobs_.size();
  out.setReceived(received_ - (jobs_.size() - kept));
  auto receipts = out.initReceipts(run);
  for (unsigned i = 0; i < run; ++i) {
    const std::string& older = jobs_[i]->parked_receipt;
    older.empty() ? jobs_[i]->write_receipt(receipts[i])
                  : receipts.setWithCaveats(i, net::FlatMessage<wire::Receipt>(older).get());
  }
  auto batches = out.initBatches(kept - run);
  for (unsigned i = 0; i < batches.size(); ++i) jobs_[run + i]->write_batch(batches[i]);
}

void BatchQueue::restore(wire::ParkedSession::Reader in) {
  received_ = in.getReceived() - in.getReceipts().size() - in.getBatches().size();
  for (const auto receipt : in.getReceipts()) {
    auto job = std::make_unique<Job>(Job{received_ + 1});
    job->parked_receipt = net::flatten_copy(receipt);
    job->has_begun = job->has_run = job->finished = true;
    admit(std::move(job));
  }
  started_ = received_;
  for (const auto batch : in.getBatches()) {
    auto job = std::make_unique<Job>(Job{received_ + 1});
    job->read(batch, decompressor_);
    job->keep(job->code);
    job->has_begun = received_ == started_ && in.getPassesDone() > 0;
    admit(std::move(job));
  }
}

void BatchQueue::start_jobs() {
  while (started_ < received_ && !interpreter_.is_paused() &&
         reading_bytes_ + (client_ != nullptr ? client_->unsent_bytes() : 0) < kMaxUnsentBytes) {
    Job& job = *jobs_[jobs_.size() - (received_ - started_++)];
    if (!job.read_into) job.read_into = reads_.take(job.read_length);
    reading_bytes_ += job.read_length;
    tasks_.add(executor_.run([this, &job] { run(job); }).then([this, &job] {
      const std::size_t length = job.read_length;
      if (job.has_run || stopped_) unanswered_.push_back(&job);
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

// Has the client send the chunk, and puts it in `chunk_`. The wait ends with a pause, for which it
// returns false, or with the process, at the linger time.
bool BatchQueue::fetch_chunk(const Job& job) {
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
  while (bytes.wait_for(kPauseCheckInterval) != std::future_status::ready) {
    if (interpreter_.is_paused()) return false;
  }
  chunk_ = bytes.get();
  return true;
}

void BatchQueue::wait(Job& job) {
  if (job.wait == wire::Batch::Wait::SYNCHRONIZE) {
    interpreter_.synchronize();
  } else if (job.wait == wire::Batch::Wait::READ && job.read_into) {
    interpreter_.read(job.read_storage, job.read_offset, *job.read_into);
  } else if (job.wait == wire::Batch::Wait::ASK) {
    job.results = interpreter_.ask(job.request);
  } else if (job.wait == wire::Batch::Wait::MEMORY) {
    job.results = interpreter_.memory(job.device);
  } else if (job.wait == wire::Batch::Wait::STORE) {
    job.reply = interpreter_.store(job.request);
  }
}

void BatchQueue::run(Job& job) {
  if (stopped_ || interpreter_.is_paused()) return;
  try {
    Interpreter::Code code = job.code;
    bool is_cached = false;
    if (job.cached_length > 0) {
      chunk_.resize(job.cached_length);
      is_cached = cache_ != nullptr && cache_->load(job.cached, chunk_);
      if (!is_cached && !fetch_chunk(job)) return;
      code.data = chunk_;
    }
    job.has_begun = true;
    if (const auto rest = interpreter_.execute(code, is_cached)) {
      job.cached_length = 0;
      return job.keep(*rest);
    }
    wait(job);
    if (job.paced) job.fence = interpreter_.fence();
  } catch (const EarlierFailure& failure) {
    job.failure = failure;
  } catch (const Error& error) {
    job.failure.emplace(error);
  } catch (const std::exception& error) {
    job.failure.emplace(Error(ErrorKind::kProtocol, error.what()));
  }
  job.has_begun = job.has_run = true;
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
