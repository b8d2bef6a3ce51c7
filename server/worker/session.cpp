#include "server/worker/session.h"

namespace teletensor::server {
namespace {

// A session that has been idle this long gives back the freed memory that it keeps.
constexpr std::chrono::seconds kTrimTime(5);

}  // namespace

Session::Session(const SessionConfig& config, std::unique_ptr<Backend> backend, CacheFile* cache,
                 Cluster& cluster, Executor& executor, Interpreter::Hooks hooks)
    : config_(config),
      backend_(std::move(backend)),
      cache_(cache),
      executor_(executor),
      interpreter_(*backend_, config.quota, cache, cluster, std::move(hooks)) {
  tasks_.add(executor_.run([this] { config_.keep_to_cores(); }));
  // A GPU's context opens while the client is still starting. It takes memory, so it is left for
  // the first op where this may be a rank of a job, which will use another GPU.
  if (config_.devices.size() == 1 || config_.quota.is_users_only_session())
    run_between_batches([this] { backend_->warm_up({}); });
}

std::optional<std::string> Session::tick(std::chrono::seconds elapsed, bool has_worked) {
  idleness_ = has_worked ? std::chrono::seconds() : idleness_ + elapsed;
  if (chores_ == 0 && (idleness_ == kTrimTime || config_.quota.owes_trim()))
    run_between_batches([this] { interpreter_.trim_memory(); });
  const std::chrono::seconds most_idle(config_.limits.idle_seconds.value_or(0));
  if (most_idle.count() == 0 || idleness_ < most_idle) return std::nullopt;
  return concat("it was idle for ", format_duration(most_idle), ", which is your limit");
}

// For work that no client has asked for. If it fails, the next op will meet the same cause and
// report it.
void Session::run_between_batches(std::function<void()> work) {
  ++chores_;
  tasks_.add(executor_
                 .run([work = std::move(work)] {
                   try {
                     work();
                   } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
                   }
                 })
                 .then([this] { --chores_; }));
}

}  // namespace teletensor::server
