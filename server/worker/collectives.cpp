#include "server/worker/collectives.h"

#include <algorithm>
#include <cstring>

#include "shared/collective/wire.h"
#include "shared/net/flat_message.h"
#include "shared/net/rpc_connection.h"
#include "shared/tensor/shape.h"

namespace teletensor::server {
namespace {

constexpr std::size_t kMaxUnendedRequests = 4096;
constexpr std::size_t kMaxReasonChars = 1024;

bool covers(const Loan& loan, const Storage& storage) {
  return loan.begin_bytes == 0 && loan.end_bytes >= storage.size_bytes;
}

}  // namespace

Collectives::Collectives(Cluster& cluster, Backend& backend, StorageTable& storages,
                         Failures& failures, PendingChecks& checks, StorageAccess& access,
                         Settle settle)
    : cluster_(cluster),
      backend_(backend),
      storages_(storages),
      failures_(failures),
      checks_(checks),
      access_(access),
      settle_(std::move(settle)) {}

// The cluster ends every request within its group's timeout, which is the deadline of this wait.
template <class Condition>
void Collectives::wait_until(const Condition& condition) {
  for (retire_ended(); !condition(); retire_ended()) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !ended_.empty(); });
  }
}

void Collectives::start(std::uint64_t report, std::string_view message) {
  wait_until([this] { return calls_.size() < kMaxUnendedRequests; });
  try {
    dispatch(report, net::FlatMessage<wire::GroupRequest>(message).get());
  } catch (const Error& error) {
    throw Error(ErrorKind::kProtocol, error.what());
  } catch (const kj::Exception& error) {
    throw Error(ErrorKind::kProtocol,
                "a group request is malformed: ", error.getDescription().cStr());
  }
}

GroupCall& Collectives::new_call() {
  auto own = std::make_unique<GroupCall>();
  GroupCall& call = *own;
  call.thread = failures_.thread();
  calls_.emplace(&call, std::move(own));
  return call;
}

Done Collectives::ending(std::uint64_t report, GroupCall& call) {
  return [this, report, &call](const collective::Completion& completion) {
    {
      const std::scoped_lock lock(mutex_);
      call.completion = completion;
      ended_.push_back(&call);
    }
    changed_.notify_one();
    if (report != 0 || !completion.notice.empty()) settle_(report, completion);
  };
}

void Collectives::dispatch(std::uint64_t report, wire::GroupRequest::Reader request) {
  Cluster::Peer peer{std::string(net::as_view(request.getKey())), request.getRank()};
  if (request.isCall()) {
    call(report, std::move(peer), request.getCall());
  } else if (request.isJoin()) {
    collective::Roster roster = wire::read(request.getJoin().getRoster());
    ++peers_;
    cluster_.join(std::move(roster), peer.rank, backend_, ending(report, new_call()),
                  [this, broken = request.getJoin().getBrokenReport()](const auto& completion) {
                    settle_(broken, completion);
                    --peers_;
                  });
  } else if (request.isLeave()) {
    cluster_.leave(std::move(peer), ending(report, new_call()));
  } else if (request.isAbort()) {
    const std::string why = std::string(request.getAbort()).substr(0, kMaxReasonChars);
    cluster_.abort(std::move(peer), printable(why), ending(report, new_call()));
  } else {
    throw Error(ErrorKind::kProtocol, "a group request is unknown");
  }
}

// A peer that can't do its part still makes the call, so that it fails for all.
void Collectives::call(std::uint64_t report, Cluster::Peer peer,
                       wire::GroupRequest::Call::Reader asked) {
  collective::Request request{
      collective::Declaration::decode(net::as_view(asked.getDeclaration()))};
  GroupCall& call = new_call();
  call.in_stream = asked.getInStream();
  call.reduces = request.call.reduces();
  call.may_need_stream = !call.in_stream && report != 0;
  try {
    const std::vector<StorageUse> uses =
        request.call.failure ? std::vector<StorageUse>() : find_uses(request.call, asked);
    if (const Cause cause = access_.acquire(uses, StorageAccess::Purpose::kTransfer).refusal) {
      // To its own stream it is a skipped op, whose cause has been or will be reported.
      access_.skip(uses, cause);
      call.in_stream = false;
      throw poisoned_by(cause);
    }
    lend(uses, call, request);
  } catch (const Error& error) {
    request.call.failure = error;
  }
  request.done = ending(report, call);
  cluster_.start(std::move(peer), std::move(request));
}

std::vector<StorageUse> Collectives::find_uses(const collective::Declaration& call,
                                               wire::GroupRequest::Call::Reader asked) {
  std::vector<StorageUse> uses;
  const auto add = [&](Places places, const Shape& counts, Access access) {
    if (places.size() != counts.size())
      throw Error(ErrorKind::kValue, "its tensors are not as many as it declares");
    for (unsigned i = 0; i < places.size(); ++i) {
      Storage& storage = storages_.at(StorageId(places[i].getStorage()));
      const std::uint64_t offset = places[i].getOffset();
      const std::uint64_t size = checked_multiply(counts[i], std::int64_t(call.item_bytes()));
      if (offset % info(call.dtype).size_bytes != 0)
        throw Error(ErrorKind::kValue, "a tensor is not aligned for ", call.dtype);
      uses.push_back({&storage, offset, size, access});
    }
  };
  add(asked.getInputs(), call.inputs, Access::kRead);
  add(asked.getOutputs(), call.outputs, Access::kOverwrite);
  if (call.discovers_outputs) {
    Storage& storage = storages_.at(StorageId(asked.getDiscovered()));
    if (asked.getDiscovered() == 0 || storage.size_bytes > 0 || !storage.loans.empty())
      throw Error(ErrorKind::kValue,
                  "the storage for the outputs that it discovers is not a new one");
    uses.push_back({.storage = &storage, .access = Access::kOverwrite});
  }
  return uses;
}

void Collectives::lend(const std::vector<StorageUse>& uses, GroupCall& call,
                       collective::Request& request) {
  for (const StorageUse& use : uses) {
    Storage* const storage = use.storage;
    if (use.size_bytes == StorageUse::kAllBytes) {
      call.discovered = storage;
      request.allocate = [this, &call, device = storage->device](std::uint64_t size_bytes) {
        call.discovered_memory = storages_.new_memory(device, size_bytes);
        call.discovered_bytes = size_bytes;
        return Region{call.discovered_memory.get(), 0, size_bytes};
      };
    } else {
      (use.writes() ? request.operands.outputs : request.operands.inputs)
          .push_back({storage->buffer.get(), use.offset_bytes, use.size_bytes});
    }
    if (use.size_bytes == 0) continue;
    // This call's loans are the storage's latest.
    if (storage->loans.empty() || storage->loans.back().borrower != &call)
      call.storages.push_back(storage);
    storage->loans.push_back(
        {&call, use.offset_bytes, use.offset_bytes + use.size_bytes, use.writes()});
  }
}

void Collectives::wait_for(const StorageUse& use) {
  const std::uint64_t end_bytes =
      use.offset_bytes + std::min(use.size_bytes, UINT64_MAX - use.offset_bytes);
  wait_until([&] {
    return std::ranges::none_of(use.storage->loans, [&](const Loan& loan) {
      return (use.writes() || loan.writes) &&
             std::max(use.offset_bytes, loan.begin_bytes) < std::min(end_bytes, loan.end_bytes);
    });
  });
}

void Collectives::wait_for_thread(bool only_reductions) {
  wait_until([&] {
    return std::ranges::none_of(calls_, [&](const auto& entry) {
      const GroupCall& call = *entry.first;
      return call.in_stream && call.thread == failures_.thread() &&
             (call.reduces || !only_reductions);
    });
  });
}

void Collectives::wait_for_orphans(DeviceId device, std::uint64_t size_bytes) {
  if (storages_.quota().has_room(device, size_bytes)) return;
  wait_until([&] {
    return storages_.quota().has_room(device, size_bytes) ||
           std::ranges::all_of(calls_, [](const auto& call) {
             return call.first->orphans.empty() || call.first->may_need_stream;
           });
  });
}

void Collectives::free_after_calls(Storage& storage) {
  const auto orphan = std::make_shared<Storage>(std::exchange(storage, {}));
  for (const Loan& loan : orphan->loans) {
    GroupCall& call = *loan.borrower;
    std::ranges::replace(call.storages, &storage, orphan.get());
    if (call.discovered == &storage) call.discovered = orphan.get();
    call.orphans.push_back(orphan);
  }
}

void Collectives::retire_ended() {
  if (calls_.empty()) return;
  std::vector<GroupCall*> ended;
  {
    const std::scoped_lock lock(mutex_);
    ended.swap(ended_);
  }
  const std::uint64_t thread = failures_.thread();
  for (GroupCall* const call : ended) {
    if (call->thread != failures_.thread()) failures_.enter_thread(call->thread);
    retire(*call);
    calls_.erase(call);
  }
  if (thread != failures_.thread()) failures_.enter_thread(thread);
}

void Collectives::retire(GroupCall& call) {
  if (call.completion.failure) checks_.settle_all();  // One of those may be the first failure.
  if (call.discovered != nullptr) {
    call.discovered->buffer = std::move(call.discovered_memory);
    call.discovered->size_bytes = call.discovered_bytes;
  }
  const std::optional<Error>& failure = call.completion.failure;
  const Cause cause = !failure         ? nullptr
                      : call.in_stream ? failures_.fail(*failure)
                                       : failures_.new_cause(*failure);
  for (Storage* const storage : call.storages) {
    for (const Loan& loan : storage->loans) {
      if (loan.borrower != &call || !loan.writes) continue;
      if (!cause && covers(loan, *storage)) {
        Failures::note_write(*storage);
      } else if (!cause) {
        storage->written = true;
      } else if (call.in_stream && !call.completion.spoiled) {
        failures_.skip_update(*storage, cause);
      } else {
        storage->poison = cause;
      }
    }
    std::erase_if(storage->loans, [&](const Loan& loan) { return loan.borrower == &call; });
  }
  for (const auto& orphan : call.orphans) {
    if (orphan->loans.empty()) storages_.free(*orphan);
  }
}

}  // namespace teletensor::server
