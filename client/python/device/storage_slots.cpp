#include "client/python/device/storage_slots.h"

namespace teletensor::device {

StorageSlots::~StorageSlots() {
  for (const std::atomic<Page*>& page : pages_) delete page.load();
}

StorageSlots::Slot& StorageSlots::operator[](StorageId id) {
  std::atomic<Page*>& place = pages_.at(std::size_t(id) / kPageSlots);
  Page* page = place;
  if (page == nullptr) {
    auto made = std::make_unique<Page>();
    if (place.compare_exchange_strong(page, made.get())) page = made.release();
  }
  return (*page)[std::size_t(id) % kPageSlots];
}

const StorageSlots::Slot* StorageSlots::find(const char* begin, const char* end) const {
  for (const Page* const page : pages_) {
    if (page == nullptr) continue;
    for (const Slot& slot : *page) {
      // Another thread may be giving the slot to a new storage, so its start is read twice.
      const char* const start = slot.begin;
      if (start != nullptr && start <= begin && end <= slot.end && slot.begin == start)
        return &slot;
    }
  }
  return nullptr;
}

std::vector<std::pair<std::uintptr_t, std::int64_t>> StorageSlots::ranges() const {
  std::vector<std::pair<std::uintptr_t, std::int64_t>> all;
  for (const Page* const page : pages_) {
    if (page == nullptr) continue;
    for (const Slot& slot : *page) {
      const char* const begin = slot.begin;
      const char* const end = slot.end;
      // Another thread may be giving the slot to a new storage.
      if (begin != nullptr && begin == slot.begin)
        all.emplace_back(reinterpret_cast<std::uintptr_t>(begin), end - begin);
    }
  }
  return all;
}

}  // namespace teletensor::device
