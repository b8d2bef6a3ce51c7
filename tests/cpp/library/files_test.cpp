// Safetensors and graph files: what is refused, and what a failed save leaves behind. The Python
// tests compare with the safetensors library itself.

#include <sys/resource.h>

#include <csignal>

#include "shared/net/crypto.h"
#include "tests/cpp/library/devices.h"

namespace teletensor::testing {
namespace {

namespace fs = std::filesystem;

std::string little_endian(std::uint64_t number) {
  return {reinterpret_cast<const char*>(&number), 8};
}

std::string safetensors(const std::string& header, std::size_t data_bytes) {
  return little_endian(header.size()) + header + std::string(data_bytes, '\0');
}

std::string entry(const std::string& name, const std::string& shape, const std::string& offsets,
                  const std::string& dtype = "F32") {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":)", shape, R"(,"data_offsets":)",
                offsets, "}");
}

TT_ON_EACH_DEVICE(Safetensors);

TEST_P(Safetensors, ViewsAndMetadataComeBack) {
  const Scratch folder;
  const Tensor x = arange(6, device, DType::kF16).reshape({2, 3});
  save_safetensors(folder.path / "a b é.safetensors",
                   {{"x\n\"é\"", x.transpose()}, {"none", x[Slice(0, 0)]}, {"flag", x[{0, 1}] > 0}},
                   {{"by", "me"}});
  Metadata metadata;
  const TensorsByName loaded =
      load_safetensors(folder.path / "a b é.safetensors", device, &metadata);
  EXPECT_EQ(values_of(loaded.at("x\n\"é\"")), (Floats{0, 3, 1, 4, 2, 5}));
  EXPECT_EQ(loaded.at("none").shape(), (Shape{0, 3}));
  EXPECT_TRUE(loaded.at("flag").item<bool>());
  EXPECT_EQ(metadata, (Metadata{{"by", "me"}}));
}

TEST(SafetensorsFile, AnInconsistentOneIsRefusedWithTheCause) {
  const std::string a = entry("a", "[2]", "[0,8]");
  const std::vector<std::pair<std::string, std::string>> files = {
      {"", "it is truncated: the header's size takes 8 bytes, but 0 remain"},
      {"version https://git-lfs", "Git LFS pointer"},
      {"PK\3\4 a zip archive", "another format"},
      {little_endian(50) + "{}", "it is truncated: the header takes 50 bytes"},
      {safetensors("{\"a\":", 0), "not a JSON object"},
      {safetensors("[]", 0), "not a JSON object"},
      {safetensors(std::string(100000, '['), 0), "nested too deeply"},
      {safetensors("{" + a + "}", 7),
       "it is truncated: the tensors' data takes 8 bytes, but 7 remain"},
      {safetensors("{" + a + "}", 9), "1 bytes after its last tensor"},
      {safetensors("{" + a + "," + a + "}", 8), "two tensors named 'a'"},
      {safetensors("{" + a + "," + entry("b", "[2]", "[4,12]") + "}", 12),
       "'b' starts at byte 4, but those before it end at 8"},
      {safetensors("{" + entry("a", "[2]", "[4,12]") + "}", 12), "'a' starts at byte 4"},
      {safetensors("{" + entry("a", "[3]", "[0,8]") + "}", 8),
       "float32[3] takes 12 bytes, but its data_offsets are [0, 8]"},
      {safetensors("{" + entry("a", "[2]", "[8,0]") + "}", 8), "data_offsets are [8, 0]"},
      {safetensors("{" + entry("a", "[-2]", "[0,8]") + "}", 8), "its shape is not a list of sizes"},
      {safetensors("{" + entry("a", "[4611686018427387904,4]", "[0,0]") + "}", 0), "overflows"},
      {safetensors("{" + entry("a\\u001b", "[8]", "[0,8]", "F8_E4M3") + "}", 8),
       "'a\\x1b' is wrong: its dtype 'F8_E4M3' is not supported"},
      {safetensors(R"({"a":5})", 0), "it has no dtype"},
      {safetensors(R"({"__metadata__":{"a":1}})", 0), "not a map of strings"},
  };
  const Scratch folder;
  for (const auto& [bytes, cause] : files) {
    expect_error(ErrorKind::kFormat, cause, [&, &bytes = bytes] {
      load_safetensors(folder.write("file", bytes), Device::host());
    });
  }
  expect_error(ErrorKind::kFile, "no such file",
               [&] { load_safetensors(folder.path / "absent", Device::host()); });
  expect_error(ErrorKind::kFile, "it is a folder",
               [&] { load_safetensors(folder.path, Device::host()); });
}

// Writes fail, as on a full disk.
struct SmallDisk {
  SmallDisk() {
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small{4096, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
  }
  ~SmallDisk() {
    setrlimit(RLIMIT_FSIZE, &before);
    std::signal(SIGXFSZ, handler);
  }

  rlimit before{};
  void (*handler)(int) = std::signal(SIGXFSZ, SIG_IGN);
};

TEST(Saving, AFailureLeavesTheOldFileAndNothingElse) {
  const Scratch folder;
  const fs::path path = folder.write("file", "old");
  const Tensor large = ones({10000}, Device::host());
  const Tensor unreadable = large.to_device(Device::capture());
  expect_error(ErrorKind::kUnsupported, "has no values",
               [&] { save_safetensors(path, {{"a", large}, {"b", unreadable}}); });
  expect_error(ErrorKind::kValue, "must be UTF-8",
               [&] { save_safetensors(path, {{"\xff", large}}); });
  expect_error(ErrorKind::kValue, "is quantized",
               [&] { save_safetensors(path, {{"a", quantize(large, {})}}); });
  expect_error(ErrorKind::kFile, "no such file",
               [&] { save_safetensors(folder.path / "absent/file", {}); });
  expect_error(ErrorKind::kFile, "not a regular file", [&] { save_safetensors(folder.path, {}); });
  {
    const SmallDisk disk;
    expect_error(ErrorKind::kFile, "file too large",
                 [&] { save_safetensors(path, {{"a", large}}); });
    expect_error(ErrorKind::kFile, "file too large",
                 [&] { Graph::finish({unreadable}).save(path); });
  }
  EXPECT_EQ(contents_of(path), "old");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder.path), {}), 1);
}

TEST(Saving, KeepsALinkAndItsTargetsMode) {
  const Scratch folder;
  fs::permissions(folder.write("target", "old"), fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("target", folder.path / "link");
  save_safetensors(folder.path / "link", {});
  EXPECT_TRUE(fs::is_symlink(folder.path / "link"));
  EXPECT_EQ(contents_of(folder.path / "target"), safetensors("{}      ", 0));
  EXPECT_EQ(fs::status(folder.path / "target").permissions(),
            fs::perms::owner_read | fs::perms::owner_write);
}

// Format version 1 of: concatenate({x * [2, 3] + 0.5, x[1:] - 1}), for an input of float32[2].
std::string first_format() {
  return from_hex(
             "54544752415048000100000000000000fb00000000000000740d5ac58288dced137e881166c7aa1a"
             "5e75ec6daa16fb9a0676f04c7e6cf8a9010b01020101082fd848aa90e817e10e20985de4e8ac6a09"
             "b0fe70623d6b952e46800be6b025b904250e636f72653a3a6d756c7469706c79000b000208000b01"
             "020108000b01020102010b0102010100020000000000000000001b09636f72653a3a616464000b00"
             "0208000b0102010d02010b0102010300000000000000e03f0000000000000000200e636f72653a3a"
             "7375627472616374000b000208000b0101010d02010b0101010101000000000000f03f0000000000"
             "0000002c11636f72653a3a636f6e636174656e617465000b0002070208000b01020108000b010101"
             "020002010b010301040005000000000000000000010b01030106000000004000004040")
      .value_or("");
}

Floats run_file(const fs::path& path) {
  return values_of(
      Graph::load(path).on(Device::host())({Tensor::from(Floats{1, 10}, Device::host())})[0]);
}

TEST(GraphFile, TheFirstFormatStillLoads) {
  const Scratch folder;
  EXPECT_EQ(run_file(folder.write("file", first_format())), (Floats{2.5, 30.5, 9}));
}

TEST(GraphFile, EveryTruncationAndEveryChangedByteIsRefused) {
  const Scratch folder;
  const std::string entire = first_format();
  for (std::size_t i = 0; i < entire.size(); ++i) {
    expect_error(ErrorKind::kFormat, "it is truncated",
                 [&] { Graph::load(folder.write("file", entire.substr(0, i))); });
    std::string changed = entire;
    changed[i] ^= 2;
    const char* const cause = i < 8    ? "not written by Graph::save"
                              : i < 16 ? "upgrade teletensor"
                              : i < 24 ? ""
                                       : "it is damaged";
    expect_error(ErrorKind::kFormat, cause, [&] { Graph::load(folder.write("file", changed)); });
  }
  expect_error(ErrorKind::kFormat, "bytes left over",
               [&] { Graph::load(folder.write("file", entire + "x")); });
}

TEST(GraphFile, AnInconsistentProgramWithAGoodChecksumIsRefusedOrRunsSafely) {
  constexpr std::size_t kHeaderBytes = 56;
  const Scratch folder;
  const std::string entire = first_format();
  const std::size_t program_bytes = entire.size() - kHeaderBytes - 8;
  int refused = 0;
  for (std::size_t i = 0; i < program_bytes; ++i) {
    for (const char value : {0, 1, 3, 9, 127}) {
      std::string changed = entire;
      changed[kHeaderBytes + i] = value;
      changed.replace(24, 32, net::sha256(changed.substr(kHeaderBytes, program_bytes)));
      try {
        run_file(folder.write("file", changed));
      } catch (const Error& error) {
        refused += int(std::string_view(error.what()).find("it is inconsistent: ") !=
                       std::string_view::npos);
      }
    }
  }
  EXPECT_GT(refused, 300);
}

}  // namespace
}  // namespace teletensor::testing
