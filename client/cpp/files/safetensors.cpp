// A safetensors file is a u64 size, that many bytes of JSON, and then the tensors' bytes, which
// must fill the rest without gaps.

#include "teletensor/safetensors.h"

#include <nlohmann/json.hpp>
#include <set>

#include "client/cpp/files/safetensors_index.h"
#include "client/cpp/ops/checks.h"
#include "client/cpp/transfer.h"
#include "shared/ops/bytes.h"

namespace teletensor {

using namespace detail;

namespace {

using nlohmann::json;

constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr const char* kMetadataKey = "__metadata__";
// In the order of DType.
constexpr auto kDTypeNames = std::to_array<std::string_view>(
    {"BOOL", "U8", "U16", "U32", "U64", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"});

using Entry = SafetensorsIndex::Entry;

std::string in_quotes(const std::string& name) {
  return "'" + printable(name.substr(0, 200)) + "'";
}

json read_header(InputFile& file) {
  const std::string start = file.read(8, "the header's size");
  const auto size_bytes = ByteReader(start).get_fixed<std::uint64_t>();
  if (start == "version ")
    throw file.malformed("it is a Git LFS pointer; fetch the real file with `git lfs pull`");
  if (size_bytes > kMaxHeaderBytes)
    throw file.malformed("it doesn't start with a header's size, so it has another format");
  std::set<std::string> names;
  const auto check = [&](int depth, json::parse_event_t event, const json& value) {
    if (depth > 3) throw file.malformed("its header is nested too deeply");
    if (depth == 1 && event == json::parse_event_t::key &&
        !names.insert(value.get<std::string>()).second) {
      throw file.malformed("it has two tensors named ", in_quotes(value.get<std::string>()));
    }
    return true;
  };
  json header = json::parse(file.read(size_bytes, "the header"), check, false);
  if (!header.is_object()) throw file.malformed("its header is not a JSON object");
  return header;
}

Shape sizes_in(const json& entry, const char* key) {
  const auto is_size = [](const json& value) {
    return value.is_number_unsigned() && value.get<std::uint64_t>() <= INT64_MAX;
  };
  ops::require(entry.contains(key) && entry[key].is_array() &&
                   std::all_of(entry[key].begin(), entry[key].end(), is_size),
               "its ", key, " is not a list of sizes");
  return entry[key].get<Shape>();
}

Entry parse_entry(const std::string& name, const json& entry) {
  ops::require(entry.contains("dtype") && entry["dtype"].is_string(), "it has no dtype");
  const auto type = entry["dtype"].get<std::string>();
  const auto* const found = std::ranges::find(kDTypeNames, type);
  ops::require(found != kDTypeNames.end(), "its dtype ", in_quotes(type),
               " is not supported; convert it to another");
  Layout layout = contiguous_layout(DType(found - kDTypeNames.begin()), sizes_in(entry, "shape"));
  const Shape range = sizes_in(entry, "data_offsets");
  ops::require(range.size() == 2 && std::cmp_equal(range[1] - range[0], layout.extent_bytes()),
               layout, " takes ", layout.extent_bytes(), " bytes, but its data_offsets are ",
               Listed{range});
  return {name, std::move(layout), range[0]};
}

// In the order of their bytes.
std::vector<Entry> checked_entries(const json& header, const InputFile& file) {
  std::vector<Entry> entries;
  for (const auto& [name, entry] : header.items()) {
    try {
      if (name != kMetadataKey) entries.push_back(parse_entry(name, entry));
    } catch (const Error& error) {
      throw file.malformed("the tensor ", in_quotes(name), " is wrong: ", error.what());
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.begin, entry.layout.extent_bytes());
  });
  std::uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (std::cmp_not_equal(entry.begin, end)) {
      throw file.malformed("the tensor ", in_quotes(entry.name), " starts at byte ", entry.begin,
                           ", but those before it end at ", end);
    }
    end += entry.layout.extent_bytes();
  }
  if (end > file.remaining_bytes()) throw file.truncated(end, "the tensors' data");
  if (end < file.remaining_bytes())
    throw file.malformed("it has ", file.remaining_bytes() - end, " bytes after its last tensor");
  return entries;
}

Metadata metadata_in(const json& header, const InputFile& file) {
  const json found = header.value(kMetadataKey, json());
  if (found.is_null()) return {};
  if (found.is_object() &&
      std::all_of(found.begin(), found.end(), [](const json& value) { return value.is_string(); }))
    return found.get<Metadata>();
  throw file.malformed("its metadata is not a map of strings");
}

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

SafetensorsIndex::SafetensorsIndex(InputFile& file) {
  const json header = read_header(file);
  metadata = metadata_in(header, file);
  entries = checked_entries(header, file);
}

TensorsByName load_safetensors(const std::filesystem::path& path, const Device& device,
                               Metadata* metadata) {
  InputFile file(path, "safetensors");
  SafetensorsIndex index(file);
  TensorsByName tensors;
  for (const Entry& entry : index.entries) {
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
