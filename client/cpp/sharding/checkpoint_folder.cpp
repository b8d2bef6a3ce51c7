// A checkpoint in a folder that every rank sees.

#include "client/cpp/sharding/checkpoint_shelf.h"
#include "client/cpp/transfer.h"

namespace teletensor::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kManifestName = "teletensor-checkpoint.json";
constexpr const char* kShardFormat = "a checkpoint's shard";
constexpr std::uint64_t kMaxManifestBytes = 1 << 16;

// It opens its file for each copy, since a world may have more shards than a process has
// descriptors.
class FileShard final : public Shard {
 public:
  FileShard(fs::path path, InputFile file)
      : path_(std::move(path)), index_(file), data_start_(file.position()) {}

  const SafetensorsIndex& index() const override { return index_; }

  void copy_to(const Tensor& to, std::uint64_t offset) const override {
    InputFile file(path_, kShardFormat);
    file.skip(data_start_ + offset, "a tensor");
    write_pieces(to, [&](std::span<char> room) { file.read(room, "a tensor"); });
  }

 private:
  fs::path path_;
  SafetensorsIndex index_;
  std::uint64_t data_start_;
};

class FolderShelf final : public Shelf {
 public:
  explicit FolderShelf(fs::path folder) : folder_(std::move(folder)) {}

  std::string describe() const override { return concat("in '", printable(folder_.native()), "'"); }
  bool is_shared() const override { return true; }

  void prepare() override {
    std::error_code failure;
    fs::create_directories(folder_, failure);
    if (failure) throw unsaved(failure.message(), "; name a folder that you can write to");
  }

  std::optional<Manifest> find_manifest() override {
    // After any other failure, opening it says what is wrong.
    if (std::error_code failure; !fs::exists(folder_ / kManifestName, failure) && !failure)
      return std::nullopt;
    InputFile file(folder_ / kManifestName, "a checkpoint's manifest");
    if (file.remaining_bytes() > kMaxManifestBytes) throw file.malformed("it is too long");
    const std::string text = file.read(file.remaining_bytes(), "it");
    try {
      return Manifest::parse(text);
    } catch (const Error& error) {
      throw file.malformed(error.what());
    }
  }

  std::string explain_absence() override {
    std::error_code ignored;
    return fs::is_directory(folder_, ignored)
               ? concat("it has no ", kManifestName, ", so no save there has finished")
               : "there is no such folder; name the one that was saved to";
  }

  void write_manifest(const Manifest& manifest) override {
    Replacement file(folder_ / kManifestName);
    file.write(manifest.encode());
    file.commit();
  }

  std::vector<std::string> list() override {
    std::vector<std::string> names;
    std::error_code ignored;
    for (fs::directory_iterator entry(folder_, ignored), end; entry != end;
         entry.increment(ignored))
      names.push_back(entry->path().filename());
    return names;
  }

  std::unique_ptr<Shard> open(const std::string& name) override {
    return std::make_unique<FileShard>(folder_ / name, InputFile(folder_ / name, kShardFormat));
  }

  void write(const std::string& name, const TensorsByName& tensors,
             const Metadata& metadata) override {
    save_safetensors(folder_ / name, tensors, metadata);
  }

  void remove(const std::string& name) override {
    std::error_code ignored;
    fs::remove(folder_ / name, ignored);
  }

 private:
  fs::path folder_;
};

}  // namespace

std::unique_ptr<Shelf> folder_shelf(const fs::path& folder) {
  return std::make_unique<FolderShelf>(folder);
}

}  // namespace teletensor::detail
