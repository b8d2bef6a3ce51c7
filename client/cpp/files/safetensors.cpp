#include "teletensor/safetensors.h"

#include <nlohmann/json.hpp>

#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"
#include "shared/files/safetensors_index.h"
#include "shared/ops/bytes.h"

namespace teletensor {

using namespace detail;

namespace {

using nlohmann::json;

using namespace safetensors;

std::string header_for(const std::vector<std::pair<std::string, Tensor>>& tensors,
                       const Metadata& metadata) {
  constexpr std::string_view kOp = "save_safetensors";
  json header = json::object();
  if (!metadata.empty()) header[kMetadataKey] = metadata;
  std::uint64_t end = 0;
  for (const auto& [name, tensor] : tensors) {
    require(name != kMetadataKey, kOp, "the name ", kMetadataKey, " is reserved");
    require(!tensor.is_quantized(), kOp, in_quotes(name),
            " is quantized; save its quantized_parts, or dequantize it");
    const std::uint64_t begin = end;
    end += contiguous_layout(tensor.dtype(), tensor.shape()).extent_bytes();
    header[name] = {{"dtype", kDTypeNames.at(std::size_t(tensor.dtype()))},
                    {"shape", tensor.shape()},
                    {"data_offsets", {begin, end}}};
  }
  try {
    std::string text = header.dump();
    text.resize((text.size() + 7) / 8 * 8, ' ');
    require(text.size() <= kMaxHeaderBytes, kOp,
            "the names and metadata take more than 100 MB; use several files");
    return text;
  } catch (const json::type_error&) {
    throw Error(ErrorKind::kValue, kOp, ": names and metadata must be UTF-8");
  }
}

}  // namespace

TensorsByName load_safetensors(const std::filesystem::path& path, const Device& device,
                               Metadata* metadata) {
  InputFile file(path, "safetensors");
  SafetensorsIndex index(file);
  TensorsByName tensors;
  for (const SafetensorsIndex::Entry& entry : index.entries) {
    const Tensor& tensor = tensors[entry.name] =
        allocate(device, entry.layout.dtype(), entry.layout.sizes());
    write_pieces(tensor, [&](std::span<char> piece) { file.read(piece, "a tensor"); });
  }
  if (metadata != nullptr) *metadata = std::move(index.metadata);
  return tensors;
}

void save_safetensors(const std::filesystem::path& path, const TensorsByName& tensors,
                      const Metadata& metadata) {
  // The widest dtypes go first, so that every tensor is aligned for those who map the file.
  std::vector<std::pair<std::string, Tensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return info(named.second.dtype()).size_bytes; });
  const std::string header = header_for(ordered, metadata);
  ByteWriter size;
  size.put_fixed(std::uint64_t{header.size()});
  Replacement file(path);
  file.write(size.view());
  file.write(header);
  for (const auto& [name, tensor] : ordered)
    read_pieces(tensor, [&](std::string_view piece) { file.write(piece); });
  file.commit();
}

}  // namespace teletensor
