// StoredTensors is an open entry of a server's store, with the index of its tensors.
#pragma once

#include "client/cpp/devices/remote.h"
#include "client/store/store.h"
#include "shared/files/safetensors_index.h"
#include "teletensor/safetensors.h"

namespace teletensor::detail {

class StoredTensors {
 public:
  // Waits.
  StoredTensors(std::string_view name, const Device& server);

  const SafetensorsIndex& index() const { return index_; }
  // Fills a contiguous tensor from that offset among the entry's tensors. The bytes cross the link,
  // and this waits, only if the tensor is not on the entry's session.
  void copy_to(const Tensor& to, std::uint64_t offset) const;

 private:
  std::shared_ptr<client::Connection> connection_;
  client::StoreEntry entry_;
  SafetensorsIndex index_;
};

// As `store::save`, but each name gets bytes of its own.
void save_untied(std::string_view name, const TensorsByName& tensors, const Device& device,
                 const Metadata& metadata);

}  // namespace teletensor::detail
