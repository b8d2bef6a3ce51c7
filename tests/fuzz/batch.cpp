// A batch's instructions, through the interpreter to the host backend.

#include <capnp/message.h>
#include <capnp/serialize.h>

#include <future>

#include "server/worker/interpreter.h"
#include "shared/backends/host/host_backend.h"
#include "shared/net/rpc_connection.h"
#include "shared/ops/call_writer.h"
#include "tests/fuzz/targets.h"

namespace teletensor::fuzz {
namespace {

// A replay may repeat its ops as often as its client likes.
struct CountedKernel final : Kernel {
  CountedKernel(std::unique_ptr<Kernel> counted, std::size_t& count)
      : kernel(std::move(counted)), runs(count) {}

  void run(Call& call) override {
    if (++runs > 1000) throw Error(ErrorKind::kValue, "too slow to fuzz");
    kernel->run(call);
  }

  std::unique_ptr<Kernel> kernel;
  std::size_t& runs;
};

// A valid op may take as long as its client likes, which a fuzzer would report as a hang.
class QuickBackend final : public host::HostBackend {
 public:
  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    constexpr std::int64_t kLargest = 256;
    ops::check(signature);
    for (const Argument& argument : signature.arguments) {
      const bool large =
          (argument.tensor && count_elements(argument.tensor->sizes()) > kLargest) ||
          std::ranges::any_of(argument.integers, [](std::int64_t size) { return size > kLargest; });
      if (large) throw Error(ErrorKind::kValue, "too slow to fuzz");
    }
    return std::make_unique<CountedKernel>(HostBackend::prepare(signature), runs);
  }

  std::size_t runs = 0;
};

// Allocates and writes storage 1, runs the op into storage 2, and frees storage 1.
std::string seed_for(std::string_view op, int tensors, std::optional<std::int64_t> axis) {
  const Layout layout = contiguous_layout(DType::kF32, {2, 2});
  CallWriter call(op, DeviceId{}, DType::kF32, false, tensors + (axis ? 1 : 0));
  for (int i = 0; i < tensors; ++i) call.tensor(layout.view(), {}, StorageId{1}, 0);
  if (axis) call.integer(*axis);
  ByteWriter code;
  for (const int number : {int(instruction::Allocate::kFormat.opcode), 1, 0, 16,
                           int(instruction::Write::kFormat.opcode), 1, 0, 16,
                           int(instruction::Define::kFormat.opcode)})
    code.put_uint(number);
  code.put_bytes(call.signature({layout}));
  code.put_uint(instruction::kFirstSignature);
  code.put_raw(call.operands().bytes.view());
  for (const int number : {2, int(instruction::Free::kFormat.opcode), 1}) code.put_uint(number);
  return std::string(code.view());
}

// Defines a program that takes the exponential of storage 2 twice, the second time into storage 3,
// and replays it three times.
std::string program_seed() {
  const Layout layout = contiguous_layout(DType::kF32, {2, 2});
  CallWriter call("core::exp", DeviceId{}, DType::kF32, false, 1);
  call.tensor(layout.view(), {}, {}, 0);
  const auto put = [](ByteWriter& out, std::initializer_list<int> numbers) {
    for (const int number : numbers) out.put_uint(number);
  };
  ByteWriter steps;
  put(steps, {instruction::Define::kFormat.opcode});
  steps.put_bytes(call.signature({layout}));
  put(steps, {instruction::kFirstSignature, 2, 2, instruction::kFirstSignature, 4, 3});
  ByteWriter program;
  put(program, {3, 1, 3, 3, 1, 1, 0, 0, 0});
  program.put_bytes(steps.view());
  ByteWriter code;
  put(code, {instruction::Allocate::kFormat.opcode, 3, 0, 16, instruction::Program::kFormat.opcode,
             0, 1});
  code.put_bytes(program.view());
  put(code,
      {instruction::Replay::kFormat.opcode, 0, 3, 1, 2, instruction::Drop::kFormat.opcode, 0});
  return seed_for("core::exp", 1, {}) + std::string(code.view());
}

// A call of a group that the session is not in.
std::string group_seed() {
  capnp::MallocMessageBuilder message;
  const collective::Declaration declared{
      .operation = collective::Operation::kAllReduce, .inputs = {4}, .outputs = {4}};
  auto call = message.initRoot<wire::GroupRequest>().initCall();
  call.setDeclaration(net::as_data(declared.encode()));
  call.initInputs(1)[0].setStorage(2);
  call.initOutputs(1)[0].setStorage(2);
  const auto words = capnp::messageToFlatArray(message);
  ByteWriter code;
  code.put_uint(instruction::Start::kFormat.opcode);
  code.put_uint(0);
  code.put_bytes({words.asChars().begin(), words.asChars().size()});
  return seed_for("core::exp", 1, {}) + std::string(code.view());
}

}  // namespace

std::vector<std::string> batch_seeds() {
  return {seed_for("core::exp", 1, {}),
          seed_for("core::add", 2, {}),
          seed_for("core::matmul", 2, {}),
          seed_for("core::softmax", 1, 1),
          group_seed(),
          program_seed()};
}

void run_batch(std::string_view input) {
  static QuickBackend backend;
  static const server::Ledger kLedger = server::Ledger::create();
  // Nothing is ever dialled.
  static server::Cluster& cluster = *new server::Cluster(
      net::PrivateKey::generate(), [](std::uint64_t, const collective::Entry&) {});
  backend.runs = 0;
  kLedger.close_row(0);
  kLedger.open_row(0, 1);
  const server::Quota quota(server::Ledger(Descriptor(dup(kLedger.descriptor()))), 0, {{{"cpu"}}},
                            1 << 16);
  server::Interpreter interpreter(backend, quota, nullptr, cluster,
                                  {[](std::uint64_t, const collective::Completion&) {},
                                   [](DeviceId, bool) { return false; }, [](const Descriptor&) {}});
  // A worker's interpreter is never destroyed, so the cluster's thread must be done with this one
  // first.
  const auto wait_for_cluster = kj::defer([] {
    std::promise<void> done;
    cluster.abort({"none", 0}, "", [&](const collective::Completion&) { done.set_value(); });
    done.get_future().wait();
  });
  interpreter.execute({input, input});
  std::array<char, 16> room{};
  interpreter.read(StorageId{2}, 0, room);
  interpreter.ask(input.substr(input.size() / 2));
}

}  // namespace teletensor::fuzz
