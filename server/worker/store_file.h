// A StoreFile is what a storage id stands for when it is an open entry of the store, or a draft.
#pragma once

#include "server/store/entry_file.h"
#include "shared/backends/backend.h"

namespace teletensor::server {

struct StoreFile {
  // Reads bytes of the entry's body. Its errors name the entry.
  void read(std::uint64_t position, std::span<char> into);
  // Null once a draft is finished.
  const store::Front* front() const {
    if (entry) return &entry->front();
    return draft ? &draft->front() : nullptr;
  }

  std::string name;
  std::optional<EntryReader> entry;
  std::optional<EntryWriter> draft;
  std::string draft_file;  // As the keeper knows it.
  bool resumes = false;
};

// The current exception, as "can't VERB 'NAME': WHY".
Error in_entry(std::string_view verb, std::string_view name);

// Moves bytes of a body into a buffer, by way of the host unless the buffer is there.
void copy_to_device(const std::function<void(std::uint64_t, std::span<char>)>& read,
                    std::uint64_t position, Backend& backend, const Region& to);

}  // namespace teletensor::server
