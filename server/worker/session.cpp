#include "server/worker/session.h"

#include "shared/collective/wire.h"

namespace teletensor::server {
namespace {

// The batch that takes a client past its credit may be of the largest size.
constexpr std::uint64_t kMaxQueuedBytes = wire::CREDIT_BYTES + (4 * wire::MAX_CODE_BYTES);
// Replies are made only this far ahead of the socket. That bounds what a client which never reads
// can cost, and a download's chunks are still in the processor's cache when they are encrypted.
constexpr std::size_t kMaxUnsentBytes = 2 * wire::CHUNK_BYTES;

void write_result(wire::Result::Builder out, const Result& result) {
  if (const auto* const layout = std::get_if<Layout>(&result)) {
    auto tensor = out.initTensor();
    tensor.setDtype(wire::DType(layout->dtype()));
    tensor.setSizes(kj::arrayPtr(layout->sizes().data(), layout->sizes().size()));
    tensor.setStrides(kj::arrayPtr(layout->strides().data(), layout->strides().size()));
  } else if (const auto* const truth = std::get_if<bool>(&result)) {
    out.setTruth(*truth);
  } else if (const auto* const whole = std::get_if<std::int64_t>(&result)) {
    out.setWhole(*whole);
  } else if (const auto* const real = std::get_if<double>(&result)) {
    out.setReal(*real);
  } else if (const auto* const list = std::get_if<ListOf>(&result)) {
    out.setList(list->length);
  }
}

}  // namespace

// A batch, as views into its call's messages. Cap'n Proto keeps those until the call returns, even
// if the client cancels it or disconnects, so the executor reads and fills them in place.
struct Session::Job {
  SubmitContext context;
  kj::Own<kj::PromiseFulfiller<void>> done;
  std::string_view code;
  std::string_view data;
  wire::Batch::Wait::Which wait = wire::Batch::Wait::NONE;
  std::string_view ask;
  StorageId read_storage{};
  std::uint64_t read_offset = 0;
  std::uint32_t read_length = 0;
  std::span<char> read_into;
  std::uint64_t cost_bytes = 0;

  std::optional<Error> failure;
  std::vector<Result> results;
};

Session::Session(Interpreter& interpreter, Executor& executor, net::RpcConnection& client, End end)
    : interpreter_(interpreter), executor_(executor), client_(client), end_(std::move(end)) {
  tasks_.add(start_jobs_as_replies_leave());
}

Session::~Session() noexcept(false) = default;

void Session::admit(Job& job) {
  const wire::Batch::Reader batch = job.context.getParams().getBatch();
  job.code = net::as_view(batch.getCode());
  job.data = net::as_view(batch.getData());
  const auto wait = batch.getWait();
  job.wait = wait.which();
  if (wait.isAsk()) job.ask = net::as_view(wait.getAsk());
  if (wait.isRead()) {
    job.read_storage = StorageId(wait.getRead().getStorage());
    job.read_offset = wait.getRead().getOffset();
    job.read_length = wait.getRead().getLength();
  }
  job.cost_bytes = wire::BATCH_OVERHEAD_BYTES + job.code.size() + job.data.size() + job.ask.size() +
                   job.read_length;

  if (batch.getNumber() != ++last_number_) {
    throw Error(ErrorKind::kProtocol, "batch ", batch.getNumber(), " came in place of ",
                last_number_);
  }
  if (job.wait > wire::Batch::Wait::ASK) throw Error(ErrorKind::kProtocol, "a wait is unknown");
  if (std::max(job.code.size(), job.ask.size()) > wire::MAX_CODE_BYTES ||
      std::max<std::size_t>(job.data.size(), job.read_length) > wire::CHUNK_BYTES) {
    throw Error(ErrorKind::kProtocol, "a batch is too large");
  }
  queued_bytes_ += job.cost_bytes;
  if (queued_bytes_ > kMaxQueuedBytes) {
    throw Error(ErrorKind::kProtocol, "the client sent more than its credit");
  }
}

void Session::run(Job& job) {
  if (broken_) return;
  try {
    interpreter_.execute(job.code, job.data);
    if (job.wait == wire::Batch::Wait::SYNCHRONIZE) {
      interpreter_.synchronize();
    } else if (job.wait == wire::Batch::Wait::READ) {
      interpreter_.read(job.read_storage, job.read_offset, job.read_into);
    } else if (job.wait == wire::Batch::Wait::ASK) {
      job.results = interpreter_.ask(job.ask);
    }
  } catch (const Error& error) {
    job.failure = error;
  } catch (const std::exception& error) {
    job.failure = Error(ErrorKind::kProtocol, error.what());
  }
  if (job.failure && ends_session(*job.failure)) broken_ = true;
}

void Session::refuse(const std::string& why) {
  broken_ = true;
  end_("the client broke the protocol: " + why);
}

kj::Promise<void> Session::submit(SubmitContext context) {
  auto pair = kj::newPromiseAndFulfiller<void>();
  auto job = kj::heap<Job>(Job{context, kj::mv(pair.fulfiller)});
  try {
    admit(*job);
    waiting_.push_back(kj::mv(job));
    start_jobs();
  } catch (const Error& error) {
    refuse(error.what());
  } catch (const kj::Exception& error) {
    refuse(error.getDescription().cStr());
  }
  return kj::mv(pair.promise);
}

void Session::start_jobs() {
  constexpr std::uint64_t kReceiptWords = 16;
  while (!waiting_.empty() && reading_bytes_ + client_.unsent_bytes() < kMaxUnsentBytes) {
    kj::Own<Job> job = kj::mv(waiting_.front());
    waiting_.pop_front();
    auto receipt =
        job->context.getResults({{kReceiptWords + (job->read_length / 8), 0}}).initReceipt();
    if (job->read_length > 0) {
      job->read_into = {receipt.initData(job->read_length).asChars().begin(), job->read_length};
    }
    reading_bytes_ += job->read_length;
    kj::Promise<void> ran = executor_.run([this, &job = *job] { run(job); });
    tasks_.add(ran.then([this, job = kj::mv(job)]() mutable {
      finish(*job);
      // By then the reply counts as unsent.
      return kj::evalLast([this, length = job->read_length] {
        reading_bytes_ -= length;
        start_jobs();
      });
    }));
  }
}

kj::Promise<void> Session::start_jobs_as_replies_leave() {
  return client_.unsent_taken().then([this] {
    start_jobs();
    return start_jobs_as_replies_leave();
  });
}

void Session::finish(Job& job) {
  queued_bytes_ -= job.cost_bytes;
  auto receipt = job.context.getResults().getReceipt();
  if (job.failure) {
    wire::write(receipt.initFailure(), *job.failure);
    if (job.failure->kind() == ErrorKind::kProtocol)
      refuse(receipt.getFailure().getMessage().asReader());
    if (job.failure->kind() == ErrorKind::kSessionEnded) end_(job.failure->what());
  }
  if (!job.results.empty()) {
    auto results = receipt.initResults(job.results.size());
    for (unsigned i = 0; i < results.size(); ++i) write_result(results[i], job.results[i]);
  }
  if (broken_) {
    job.done->reject(net::disconnected("the session has ended"));
  } else {
    job.done->fulfill();
  }
}

kj::Promise<void> Session::close(CloseContext /*context*/) {
  end_("the client closed it");
  return kj::READY_NOW;
}

}  // namespace teletensor::server
