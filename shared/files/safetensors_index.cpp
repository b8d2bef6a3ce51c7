// A safetensors file is a u64 size, that many bytes of JSON, and then the tensors' bytes, which
// must fill the rest without gaps.

#include "shared/files/safetensors_index.h"

#include <nlohmann/json.hpp>
#include <set>

#include "shared/ops/bytes.h"
#include "shared/ops/core/op.h"

namespace teletensor::detail {
namespace {

using nlohmann::json;
using namespace safetensors;
using Entry = SafetensorsIndex::Entry;
using Refuse = SafetensorsIndex::Refuse;

std::string read_header(InputFile& file) {
  const std::string start = file.read(8, "the header's size");
  const auto size_bytes = ByteReader(start).get_fixed<std::uint64_t>();
  if (start == "version ")
    throw file.malformed("it is a Git LFS pointer; fetch the real file with `git lfs pull`");
  if (size_bytes > kMaxHeaderBytes)
    throw file.malformed("it doesn't start with a header's size, so it has another format");
  return file.read(size_bytes, "the header");
}

json parse_header(const std::string& text, const Refuse& refuse) {
  std::set<std::string> names;
  const auto check = [&](int depth, json::parse_event_t event, const json& value) {
    if (depth > 3) throw refuse("its header is nested too deeply");
    if (depth == 1 && event == json::parse_event_t::key &&
        !names.insert(value.get<std::string>()).second) {
      throw refuse("it has two tensors named " + in_quotes(value.get<std::string>()));
    }
    return true;
  };
  json header = json::parse(text, check, false);
  if (!header.is_object()) throw refuse("its header is not a JSON object");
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

Entry parse_entry(const std::string& name, const json& entry, bool as_bytes) {
  if (as_bytes) {
    const Shape range = sizes_in(entry, "data_offsets");
    ops::require(range.size() == 2 && range[0] <= range[1], "its data_offsets are ", Listed{range});
    return {name, contiguous_layout(DType::kU8, Shape{range[1] - range[0]}), range[0]};
  }
  ops::require(entry.contains("dtype") && entry["dtype"].is_string(), "it has no dtype");
  const auto type = entry["dtype"].get<std::string>();
  const auto* const found = std::ranges::find(kDTypeNames, type);
  ops::require(
      found != kDTypeNames.end() && kCoreDTypes.contains(DType(found - kDTypeNames.begin())),
      "its dtype ", in_quotes(type), " is not supported; convert it to another");
  Layout layout = contiguous_layout(DType(found - kDTypeNames.begin()), sizes_in(entry, "shape"));
  const Shape range = sizes_in(entry, "data_offsets");
  ops::require(range.size() == 2 && std::cmp_equal(range[1] - range[0], layout.extent_bytes()),
               layout, " takes ", layout.extent_bytes(), " bytes, but its data_offsets are ",
               Listed{range});
  return {name, std::move(layout), range[0]};
}

// In the order of their bytes.
std::vector<Entry> checked_entries(const json& header, const Refuse& refuse, bool as_bytes) {
  std::vector<Entry> entries;
  for (const auto& [name, entry] : header.items()) {
    try {
      if (name != kMetadataKey) entries.push_back(parse_entry(name, entry, as_bytes));
    } catch (const Error& error) {
      throw refuse(concat("the tensor ", in_quotes(name), " is wrong: ", error.what()));
    }
  }
  std::ranges::sort(entries, {}, [](const Entry& entry) {
    return std::pair(entry.begin, entry.layout.extent_bytes());
  });
  std::uint64_t end = 0;
  for (const Entry& entry : entries) {
    if (std::cmp_not_equal(entry.begin, end)) {
      throw refuse(concat("the tensor ", in_quotes(entry.name), " starts at byte ", entry.begin,
                          ", but those before it end at ", end));
    }
    end += entry.layout.extent_bytes();
  }
  return entries;
}

std::map<std::string, std::string> metadata_in(const json& header, const Refuse& refuse) {
  const json found = header.value(kMetadataKey, json());
  if (found.is_null()) return {};
  if (found.is_object() &&
      std::all_of(found.begin(), found.end(), [](const json& value) { return value.is_string(); }))
    return found.get<std::map<std::string, std::string>>();
  throw refuse("its metadata is not a map of strings");
}

}  // namespace

SafetensorsIndex::SafetensorsIndex(const std::string& text, const Refuse& refuse, bool as_bytes) {
  const json header = parse_header(text, refuse);
  metadata = metadata_in(header, refuse);
  entries = checked_entries(header, refuse, as_bytes);
}

SafetensorsIndex::SafetensorsIndex(InputFile& file, bool as_bytes)
    : SafetensorsIndex(
          read_header(file), [&](const std::string& why) { return file.malformed(why); },
          as_bytes) {
  const std::uint64_t end = data_bytes();
  if (end > file.remaining_bytes()) throw file.truncated(end, "the tensors' data");
  if (end < file.remaining_bytes())
    throw file.malformed("it has ", file.remaining_bytes() - end, " bytes after its last tensor");
}

}  // namespace teletensor::detail
