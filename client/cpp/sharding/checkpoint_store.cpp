// A checkpoint in the store of each rank's own server.

#include "client/cpp/files/stored_tensors.h"
#include "client/cpp/sharding/checkpoint_shelf.h"
#include "teletensor/store.h"

namespace teletensor::detail {
namespace {

constexpr const char* kManifestKey = "checkpoint";

class StoredShard final : public Shard {
 public:
  StoredShard(const std::string& name, const Device& device) : stored_(name, device) {}

  const SafetensorsIndex& index() const override { return stored_.index(); }
  void copy_to(const Tensor& to, std::uint64_t offset) const override {
    stored_.copy_to(to, offset);
  }

 private:
  StoredTensors stored_;
};

class StoreShelf final : public Shelf {
 public:
  StoreShelf(std::string name, Device device)
      : name_(std::move(name)), device_(std::move(device)) {}

  std::string describe() const override { return store::in_quotes(name_) + " of the store"; }
  bool is_shared() const override { return false; }
  void prepare() override { store::encode_name(name_); }

  std::optional<Manifest> find_manifest() override {
    if (std::ranges::count(store::list(device_), name_, &store::EntryInfo::name) == 0)
      return std::nullopt;
    const Metadata metadata = StoredTensors(name_, device_).index().metadata;
    if (!metadata.contains(kManifestKey)) {
      throw Error(ErrorKind::kValue, "the entry ", store::in_quotes(name_),
                  " is not a sharded checkpoint; use another name");
    }
    try {
      return Manifest::parse(metadata.at(kManifestKey));
    } catch (const Error& error) {
      throw refusal(error.kind(), error.what());
    }
  }

  std::string explain_absence() override {
    return "there is no such entry, so no save there has finished; see `teletensor store list`";
  }

  void write_manifest(const Manifest& manifest) override {
    store::save(name_, {}, device_, {{kManifestKey, manifest.encode()}});
    device_.synchronize();
  }

  std::vector<std::string> list() override {
    std::vector<std::string> names;
    for (const store::EntryInfo& entry : store::list(device_)) {
      if (entry.name.starts_with(name_ + "/")) names.push_back(entry.name.substr(name_.size() + 1));
    }
    return names;
  }

  std::unique_ptr<Shard> open(const std::string& name) override {
    return std::make_unique<StoredShard>(name_ + "/" + name, device_);
  }

  void write(const std::string& name, const TensorsByName& tensors,
             const Metadata& metadata) override {
    save_untied(name_ + "/" + name, tensors, device_, metadata);
    device_.synchronize();
  }

  // Another rank on this server may have been first.
  void remove(const std::string& name) override {
    try {
      store::remove(name_ + "/" + name, device_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }

 private:
  std::string name_;
  Device device_;
};

}  // namespace

std::unique_ptr<Shelf> store_shelf(const std::string& name, const Device& device) {
  return std::make_unique<StoreShelf>(name, device);
}

}  // namespace teletensor::detail
