#include "server/worker/rows_kernel.h"

#include "server/store/shuffle.h"
#include "server/worker/store_file.h"
#include "shared/tensor/shape.h"

namespace teletensor::server {
namespace {

constexpr std::uint64_t kMaxPicks = std::uint64_t{1} << 24;

enum Place : std::uint8_t { kFile, kPicks, kPosition, kCount, kSeed, kArguments };

bool is_contiguous(const Layout& layout) {
  return layout == contiguous_layout(layout.dtype(), layout.sizes());
}

bool is_well_formed(const Signature& signature) {
  using enum ArgumentKind;
  const std::vector<Argument>& given = signature.arguments;
  if (given.size() != kArguments || signature.outputs.size() != 1 || given[kFile].kind != kTensor ||
      (given[kPicks].kind != kTensor && given[kPicks].kind != kHostTensor) ||
      given[kPosition].kind != kInteger || given[kCount].kind != kInteger ||
      (given[kSeed].kind != kNone && given[kSeed].kind != kIntScalar))
    return false;
  const Layout& picks = given[kPicks].layout();
  const std::optional<Layout>& output = signature.outputs.front();
  return given[kPosition].integer >= 0 && given[kCount].integer > 0 &&
         given[kFile].flags.access == Access::kRead &&
         given[kPicks].flags.access == Access::kRead &&
         (picks.dtype() == DType::kI32 || picks.dtype() == DType::kI64) &&
         picks.sizes().size() == 1 && std::cmp_less_equal(picks.sizes()[0], kMaxPicks) &&
         is_contiguous(picks) && output && !output->sizes().empty() &&
         output->sizes()[0] == picks.sizes()[0] && is_contiguous(*output);
}

class RowsKernel final : public Kernel {
 public:
  RowsKernel(const Signature& signature, const Layout& output, Backend& backend,
             const std::vector<StorageUse>& uses)
      : backend_(backend),
        uses_(uses),
        device_(signature.device),
        picks_(signature.arguments[kPicks].layout()),
        position_(signature.arguments[kPosition].integer),
        count_(signature.arguments[kCount].integer),
        size_bytes_(output.extent_bytes()),
        row_bytes_(size_bytes_ / std::max<std::int64_t>(output.sizes()[0], 1)) {}

  void run(Call& call) override {
    StoreFile* const file = uses_.front().storage->file.get();
    if (file == nullptr || !file->entry)
      throw Error(ErrorKind::kValue, "rows can be taken only from an open entry of the store");
    if (const std::uint64_t body_bytes = file->entry->front().extent.body_bytes;
        position_ > body_bytes || row_bytes_ > (body_bytes - position_) / count_)
      throw Error(ErrorKind::kValue, "the rows lie outside ", store::in_quotes(file->name));
    const std::vector<std::uint64_t> rows = rows_of(call);
    std::unique_ptr<Buffer> output =
        size_bytes_ > 0 ? backend_.allocate(device_, size_bytes_) : nullptr;
    const auto read = [&](std::uint64_t offset, std::span<char> into) {
      while (!into.empty()) {
        const std::uint64_t skipped = offset % row_bytes_;
        const std::span<char> piece = into.first(std::min(into.size(), row_bytes_ - skipped));
        file->read(position_ + (rows[offset / row_bytes_] * row_bytes_) + skipped, piece);
        offset += piece.size();
        into = into.subspan(piece.size());
      }
    };
    copy_to_device(read, 0, backend_, {output.get(), 0, size_bytes_});
    call.outputs.push_back(std::move(output));
  }

 private:
  std::string bytes_of(const Operand& picks) const {
    const auto* const view = std::get_if<View>(&picks);
    if (view == nullptr) return std::string(std::get<std::string_view>(picks));
    std::string bytes(picks_.extent_bytes(), '\0');
    if (!bytes.empty())
      backend_.read(*view->buffer, view->offset * info(picks_.dtype()).size_bytes, bytes);
    return bytes;
  }

  std::vector<std::uint64_t> rows_of(const Call& call) const {
    const std::string bytes = bytes_of(call.operands.at(kPicks));
    const auto* const seed = std::get_if<std::int64_t>(&call.operands.back());
    std::vector<std::uint64_t> rows(picks_.sizes()[0]);
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const std::int64_t pick = picks_.dtype() == DType::kI32 ? item<std::int32_t>(bytes, i)
                                                              : item<std::int64_t>(bytes, i);
      if (pick < 0 || (seed == nullptr && std::cmp_greater_equal(pick, count_)))
        throw Error(ErrorKind::kIndex, "index ", pick, " is out of range for ", count_, " rows");
      rows[i] = seed != nullptr ? shuffled_row(pick, count_, *seed) : pick;
    }
    return rows;
  }

  template <class Integer>
  static Integer item(const std::string& bytes, std::size_t index) {
    Integer value{};
    bytes.copy(reinterpret_cast<char*>(&value), sizeof value, index * sizeof value);
    return value;
  }

  Backend& backend_;
  const std::vector<StorageUse>& uses_;
  DeviceId device_;
  const Layout& picks_;
  std::uint64_t position_;
  std::uint64_t count_;
  std::uint64_t size_bytes_;
  std::uint64_t row_bytes_;
};

}  // namespace

std::unique_ptr<Kernel> prepare_rows(const Signature& signature, Backend& backend,
                                     const std::vector<StorageUse>& uses) {
  if (!is_well_formed(signature)) {
    throw Error(ErrorKind::kValue,
                "its arguments are not as the schema gives them; it takes up to ", kMaxPicks,
                " rows at a time");
  }
  const Layout& output = *signature.outputs.front();  // NOLINT(*-optional-access): checked above
  return std::make_unique<RowsKernel>(signature, output, backend, uses);
}

}  // namespace teletensor::server
