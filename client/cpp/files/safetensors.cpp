#include "teletensor/safetensors.h"

#include <nlohmann/json.hpp>

#include "client/cpp/files/safetensors_header.h"
#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"
#include "shared/files/safetensors_index.h"
#include "shared/ops/bytes.h"

namespace teletensor {

using namespace detail;

SafetensorsPlan::SafetensorsPlan(std::string_view op, const TensorsByName& tensors,
                                 const Metadata& metadata)
    : ordered(tensors.begin(), tensors.end()) {
  using namespace safetensors;
  using nlohmann::json;
  // The widest dtypes go first, so that every tensor is aligned for those who map the file.
  std::ranges::stable_sort(ordered, std::greater(),
                           [](const auto& named) { return info(named.second.dtype()).size_bytes; });
  json fields = json::object();
  if (!metadata.empty()) fields[kMetadataKey] = metadata;
  for (const auto& [name, tensor] : ordered) {
    require(name != kMetadataKey, op, "the name ", kMetadataKey, " is reserved");
    require(!tensor.is_quantized(), op, in_quotes(name),
            " is quantized; save its quantized_parts, or dequantize it");
    const std::uint64_t begin = data_bytes;
    data_bytes += contiguous_layout(tensor.dtype(), tensor.shape()).extent_bytes();
    fields[name] = {{"dtype", kDTypeNames.at(std::size_t(tensor.dtype()))},
                    {"shape", tensor.shape()},
                    {"data_offsets", {begin, data_bytes}}};
  }
  try {
    header = fields.dump();
  } catch (const json::type_error&) {
    throw Error(ErrorKind::kValue, op, ": names and metadata must be UTF-8");
  }
  header.resize((header.size() + 7) / 8 * 8, ' ');
  require(header.size() <= kMaxHeaderBytes, op,
          "the names and metadata take more than 100 MB; use several files");
}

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
  const auto [ordered, header, data_bytes] = SafetensorsPlan("save_safetensors", tensors, metadata);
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
