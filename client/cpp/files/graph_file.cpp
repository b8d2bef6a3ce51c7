#include "client/cpp/files/graph_file.h"

#include "shared/files/file.h"
#include "shared/net/crypto.h"
#include "shared/ops/call_writer.h"
#include "shared/ops/core/table.h"

namespace teletensor::detail {
namespace {

using namespace std::string_view_literals;
using capture::Place;
using capture::Program;

constexpr std::string_view kMagic = "TTGRAPH\0"sv;
constexpr std::uint64_t kVersion = 1;
constexpr std::size_t kDigestBytes = 32;

void put(ByteWriter& out, const Layout& layout) { put_layout(out, layout.view()); }
void put(ByteWriter& out, std::int64_t integral) { out.put_int(integral); }
void put(ByteWriter& out, double real) { out.put_fixed(real); }

void put(ByteWriter& out, const Place& place) {
  out.put_uint(place.slot ? *place.slot + 1 : 0);
  if (place.slot) out.put_uint(place.offset);
}

void put(ByteWriter& out, const Program& program) {
  out.put_uint(program.inputs.size());
  for (const Layout& input : program.inputs) put(out, input);
  out.put_uint(program.constants.size());
  for (const auto& constant : program.constants) {
    out.put_uint(constant->size());
    out.put_raw(net::sha256(*constant));
  }
  out.put_uint(program.steps.size());
  for (const capture::Step& step : program.steps) {
    out.put_bytes(step.signature->encode());
    for (const auto& operand : step.operands)
      std::visit([&](const auto& value) { put(out, value); }, operand);
    out.put_fixed(step.seed);
  }
  out.put_uint(program.outputs.size());
  for (const auto& [layout, place] : program.outputs) {
    put(out, layout);
    put(out, place);
  }
}

Place get_place(ByteReader& in) {
  const std::uint64_t tag = in.get_uint();
  return tag == 0 ? Place() : Place{tag - 1, in.get_uint()};
}

capture::Step get_step(ByteReader& in) {
  capture::Step step{std::make_shared<Signature>(Signature::decode(in.get_bytes()))};
  ops::check(*step.signature);  // After this, the only other operands are numbers.
  for (const Argument* const argument : step.signature->operand_arguments()) {
    if (argument->tensor) {
      step.operands.emplace_back(get_place(in));
    } else if (argument->kind == ArgumentKind::kReal) {
      step.operands.emplace_back(in.get_fixed<double>());
    } else {
      step.operands.emplace_back(in.get_int());
    }
  }
  step.seed = in.get_fixed<std::uint64_t>();
  return step;
}

std::string read_checked(InputFile& file, std::uint64_t size_bytes, std::string_view digest,
                         const std::string& what) {
  std::string bytes = file.read(size_bytes, what);
  if (net::sha256(bytes) != digest)
    throw file.malformed("it is damaged: ", what, " doesn't match its checksum; copy it again");
  return bytes;
}

Program get_program(ByteReader in, InputFile& file) {
  Program program;
  for (auto count = in.get_uint(); count > 0; --count) program.inputs.push_back(decode_layout(in));
  for (auto count = in.get_uint(); count > 0; --count) {
    const std::uint64_t size_bytes = in.get_uint();
    program.constants.push_back(
        std::make_shared<std::string>(read_checked(file, size_bytes, in.get_raw(kDigestBytes),
                                                   concat("constant ", program.constants.size()))));
  }
  for (auto count = in.get_uint(); count > 0; --count) program.steps.push_back(get_step(in));
  for (auto count = in.get_uint(); count > 0; --count)
    program.outputs.push_back({decode_layout(in), get_place(in)});
  if (!in.done() || file.remaining_bytes() > 0) throw file.malformed("it has bytes left over");
  program.check();
  return program;
}

}  // namespace

void save_program(const std::filesystem::path& path, const Program& program) {
  ByteWriter body;
  put(body, program);
  ByteWriter head;
  head.put_raw(kMagic);
  head.put_fixed(kVersion);
  head.put_fixed(std::uint64_t{body.size()});
  head.put_raw(net::sha256(body.view()));
  Replacement file(path);
  file.write(head.view());
  file.write(body.view());
  for (const auto& constant : program.constants) file.write(*constant);
  file.commit();
}

Program load_program(const std::filesystem::path& path) {
  InputFile file(path, "a graph");
  if (file.read(kMagic.size(), "the header") != kMagic)
    throw file.malformed("it was not written by Graph::save");
  const auto number = [&] {
    return ByteReader(file.read(8, "the header")).get_fixed<std::uint64_t>();
  };
  if (const std::uint64_t version = number(); version != kVersion) {
    throw file.malformed("it has format version ", version, ", and this release reads version ",
                         kVersion, "; upgrade teletensor");
  }
  const std::uint64_t size_bytes = number();
  const std::string digest = file.read(kDigestBytes, "the header");
  const std::string body = read_checked(file, size_bytes, digest, "the program");
  try {
    return get_program(ByteReader(body), file);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kFormat || error.kind() == ErrorKind::kFile) throw;
    throw file.malformed("it is inconsistent: ", error.what());
  }
}

}  // namespace teletensor::detail
