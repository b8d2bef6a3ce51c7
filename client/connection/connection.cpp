#include "client/connection/connection.h"

#include "client/connection/signals.h"
#include "client/connection/transport.h"

namespace teletensor::client {

Connection::Connection(net::Link link, const ConnectionOptions& options)
    : link_(std::move(link)),
      stream_(std::make_shared<Stream>(options.blocker, options.shares_failures)),
      traffic_(std::make_shared<net::Traffic>()) {
  std::promise<void> attached;
  std::future<void> ready = attached.get_future();
  thread_ = std::thread(
      [this, attached = std::move(attached), options]() mutable { carry(attached, options); });
  try {
    options.blocker([&] { return ready.wait_for(kPollInterval) == std::future_status::ready; });
    ready.get();
  } catch (...) {
    close();
    throw;
  }
}

Connection::~Connection() {
  for (const auto& [where, report, deadline] : obligations_) {
    try {
      if (const auto stream = where.lock(); stream && !closed_) stream->await(*report, deadline);
    } catch (...) {  // NOLINT(bugprone-empty-catch): that session has ended, or a deadline has
    }
  }
  close();
}

void Connection::linger_for(Obligation obligation) {
  const auto is_over = [](const Obligation& old) {
    const std::shared_ptr<Stream> stream = old.stream.lock();
    return !stream || stream->poll(*old.report) || old.deadline < std::chrono::steady_clock::now();
  };
  const std::scoped_lock lock(mutex_);
  while (!obligations_.empty() && is_over(obligations_.front())) obligations_.pop_front();
  obligations_.push_back(std::move(obligation));
}

std::optional<Error> Connection::finish_saves() {
  if (!stream_->has_unfinished_save()) return std::nullopt;
  try {
    stream_->confirm();
    return std::nullopt;
  } catch (const Error& error) {
    return error;
  }
}

std::vector<Error> Connection::finish() {
  std::vector<Error> errors;
  stream_->give_up_on_silence();
  try {
    if (stream_->is_unsettled()) stream_->confirm();
  } catch (const Error& error) {
    if (error.kind() <= ErrorKind::kPeer) errors.push_back(error);
  }
  std::ranges::move(stream_->take_untold_failures(), std::back_inserter(errors));
  return errors;
}

void Connection::close() {
  closed_ = true;
  stream_->end(Error(ErrorKind::kSessionEnded, "the session with ", link_.endpoint,
                     " was closed, and its tensors are gone; connect again"));
  std::call_once(joined_, [this] { thread_.join(); });
}

Stats Connection::stats() const {
  return {stream_->ops(), stream_->round_trips(), traffic_->sent_bytes, traffic_->received_bytes};
}

void Connection::carry(std::promise<void>& attached, const ConnectionOptions& options) {
  block_signals_in_this_thread();
  std::optional<Transport> transport;
  try {
    welcome_ = transport.emplace(*stream_, link_, options, traffic_).attach();
  } catch (...) {
    attached.set_exception(std::current_exception());
    return;
  }
  options.notify(Event::kStarted, concat("connected to ", link_.endpoint));
  attached.set_value();
  transport->carry();
  if (const auto why = stream_->ended())
    options.notify(closed_ ? Event::kClosed : Event::kLost, why->what());
}

}  // namespace teletensor::client
