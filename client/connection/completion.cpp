#include "client/connection/completion.h"

#include <algorithm>
#include <utility>

namespace teletensor::client {

void Completion::deliver(Receipt receipt, std::span<char> into) {
  if (!receipt.failure && receipt.data.size() != into.size())
    throw Error(ErrorKind::kProtocol, "the server sent the wrong number of bytes");
  if (!failure) failure = std::move(receipt.failure);
  if (!failure && is_writing_) {
    if (keeps_overwritten_)
      overwritten_.emplace_back(into.data(), std::string(into.data(), into.size()));
    std::ranges::copy(receipt.data, into.begin());
  }
  results = std::move(receipt.results);
  reply = receipt.reply;
  if (--missing_receipts_ == 0 && on_done) on_done(*this);
}

Completion::Overwritten Completion::drop_overwritten() {
  keeps_overwritten_ = false;
  return std::exchange(overwritten_, {});
}

bool Completion::take_back() {
  if (!keeps_overwritten_) return false;
  stop_writing();
  for (const auto& [place, bytes] : overwritten_) std::ranges::copy(bytes, place);
  return true;
}

}  // namespace teletensor::client
