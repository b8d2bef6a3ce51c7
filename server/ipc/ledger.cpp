#include "server/ipc/ledger.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <iomanip>
#include <numeric>

#include "shared/base/error.h"

namespace teletensor::server {
namespace {

void check(bool succeeded) {
  if (!succeeded)
    throw Error(ErrorKind::kRuntime, "can't share a user's quota: ", describe_errno(errno));
}

}  // namespace

std::uint64_t Ledger::Row::total_bytes() const {
  return std::accumulate(held_bytes.begin(), held_bytes.end(), std::uint64_t{0});
}

std::uint64_t Ledger::Row::total_reserved_bytes() const {
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < kMaxDevices; ++i)
    total += std::max(held_bytes[i].load(), reserved_bytes[i].load());
  return total;
}

Ledger Ledger::create() {
  Descriptor memory(memfd_create("teletensor-ledger", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // A worker that could shrink it could crash the supervisor.
  check(memory && ftruncate(memory.get(), sizeof(Page)) == 0 &&
        fcntl(memory.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0);
  return Ledger(std::move(memory));
}

Ledger::Ledger(Descriptor memory) : memory_(std::move(memory)) {
  void* const mapped =
      mmap(nullptr, sizeof(Page), PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get(), 0);
  check(mapped != MAP_FAILED);
  page_.reset(static_cast<Page*>(mapped), [](Page* page) { munmap(page, sizeof(Page)); });
}

std::span<Ledger::Row> Ledger::rows() const {
  return std::span(page_->rows).first(std::min<std::size_t>(page_->rows_used, kMaxSessions));
}

void Ledger::open_row(std::size_t index, std::uint64_t session) const {
  page_->rows_used = std::max(rows().size(), index + 1);
  row(index).session = session;
}

void Ledger::close_row(std::size_t index) const {
  Row& closed = row(index);
  for (auto& bytes : closed.held_bytes) bytes = 0;
  for (auto& bytes : closed.claimed_bytes) bytes = 0;
  for (auto& bytes : closed.reserved_bytes) bytes = 0;
  closed.owes_trim = 0;
  closed.session = 0;
}

std::string format_session_id(std::uint64_t id) {
  return concat(std::hex, std::setfill('0'), std::setw(16), id);
}

}  // namespace teletensor::server
