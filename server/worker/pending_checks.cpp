#include "server/worker/pending_checks.h"

#include <bit>

namespace teletensor::server {
namespace {

// A set has one more bit than this.
constexpr std::size_t kMaxPending = 63;

bool includes(PendingChecks::Set checks, std::uint64_t as_of, std::uint64_t number) {
  return as_of >= number && as_of - number <= kMaxPending && (checks >> (as_of - number)) % 2 == 1;
}

}  // namespace

PendingChecks::Set PendingChecks::unsettled(Set checks, std::uint64_t as_of) const {
  const std::uint64_t age = latest_ - as_of;
  return age >= pending_.size() ? 0 : (checks << age) & ((Set{1} << pending_.size()) - 1);
}

PendingChecks::Set PendingChecks::blocking(const Storage& storage) const {
  return unsettled(storage.checks.poisoning | storage.checks.holding, storage.checks.as_of);
}

// The write is safe if the same failures would poison the storage as would skip the op. Every
// failure that is later than the storage would skip the op.
PendingChecks::Set PendingChecks::due_before_writing(const Storage& storage, Set inputs) const {
  if (!storage.written) return 0;
  if (!empty() && storage.born_at < pending_.back().position) return ~Set{0};
  const auto& [as_of, poisoning, holding] = storage.checks;
  return (inputs ^ unsettled(poisoning, as_of)) | unsettled(holding, as_of);
}

void PendingChecks::settle(Set checks) {
  const std::size_t later_ones = std::countr_zero(checks);
  while (pending_.size() > later_ones) settle_oldest();
}

void PendingChecks::make_room() {
  if (pending_.size() == kMaxPending) settle_oldest();
}

PendingChecks::Set PendingChecks::add(Check check, const Signature& signature, Set inputs) {
  pending_.push_back({std::move(check),
                      &signature,
                      failures_.thread(),
                      failures_.position(),
                      {latest_++, inputs}});
  return inputs << 1;
}

void PendingChecks::settle_oldest() {
  const Pending oldest = std::move(pending_.front());
  pending_.pop_front();
  try {
    if (oldest.check) oldest.check();
  } catch (const std::exception&) {
    const Error error = current_error();
    if (error.kind() == ErrorKind::kSessionEnded) throw;
    fail(latest_ - pending_.size(), oldest, error);
  }
}

void PendingChecks::fail(std::uint64_t number, const Pending& failed, const Error& error) {
  const std::uint64_t thread = failures_.thread();
  const std::uint64_t position = failures_.position();
  failures_.enter_thread(failed.thread);
  failures_.move_to(failed.position);
  const Cause cause = failures_.fail(in_op(error, *failed.signature));
  storages_.for_each([&](Storage& storage) {
    const auto& [as_of, poisoning, holding] = storage.checks;
    if (includes(poisoning, as_of, number) && !storage.poison) storage.poison = cause;
    if (includes(holding, as_of, number)) failures_.skip_update(storage, cause);
  });
  // Those ops would have been skipped, so their own verdicts don't count.
  for (Pending& later : pending_) {
    if (includes(later.inputs.poisoning, later.inputs.as_of, number)) later.check = nullptr;
  }
  failures_.enter_thread(thread);
  failures_.move_to(position);
}

}  // namespace teletensor::server
