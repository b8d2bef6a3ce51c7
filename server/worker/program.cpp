#include "server/worker/program.h"

#include <set>
#include <utility>

namespace teletensor::server {
namespace {

using Kind = Program::Slot::Kind;

void require(bool condition, std::string_view what) {
  if (!condition) throw Error(ErrorKind::kProtocol, "a program ", what);
}

class Parser {
 public:
  explicit Parser(Program& program) : program_(program), in_(program.bytes) {}

  void parse() {
    const std::uint64_t count = in_.get_below(std::min(in_.remaining(), kMaxStorages), "slots");
    program_.slots.resize(count + 1);
    program_.slots.front().kind = Kind::kBound;
    parse_bindings();
    program_.inputs = parse_list(Kind::kInput);
    program_.outputs = parse_list(Kind::kOutput);
    program_.strides.resize(in_.get_below(in_.remaining() / 8 + 1, "generator count"));
    for (std::uint64_t& stride : program_.strides) stride = in_.get_fixed<std::uint64_t>();
    std::vector<std::pair<std::uint64_t, std::size_t>> draws(parse_count());
    for (auto& [step, generator] : draws) {
      step = in_.get_uint();
      generator = in_.get_below(program_.strides.size(), "generator");
    }
    parse_code(ByteReader(in_.get_bytes()));
    require(in_.done(), "has bytes left over");
    for (const auto& [step, generator] : draws) {
      require(step < program_.steps.size(), "draws in a step that it lacks");
      program_.steps[step].generator = generator;
    }
    plan_frees();
  }

 private:
  std::size_t parse_count() { return in_.get_below(in_.remaining(), "count"); }

  StorageId parse_slot(Kind kind) {
    const auto id = StorageId(in_.get_below(program_.slots.size(), "slot"));
    require(std::exchange(slot(id).kind, kind) == Kind::kLocal, "lists a slot twice");
    return id;
  }

  std::vector<StorageId> parse_list(Kind kind) {
    std::vector<StorageId> list(parse_count());
    for (StorageId& id : list) id = parse_slot(kind);
    return list;
  }

  void parse_bindings() {
    std::set<StorageId> ids{StorageId::kEmpty};
    program_.bound.resize(parse_count());
    for (Program::Binding& binding : program_.bound) {
      binding.slot = parse_slot(Kind::kBound);
      binding.id = StorageId(in_.get_below(kMaxStorages, "storage id"));
      require(ids.insert(binding.id).second, "binds a storage twice");
    }
  }

  void parse_code(ByteReader code) {
    is_used_.resize(program_.slots.size());
    is_used_.front() = true;
    for (ByteReader no_data({}); !code.done();) {
      const auto decoded = program_.decoder.next(code, no_data);
      if (OpCall* const* const op = std::get_if<OpCall*>(&decoded)) {
        add_op(**op);
        continue;
      }
      const auto& other = std::get<instruction::Any>(decoded);
      if (const auto* const allocate = std::get_if<instruction::Allocate>(&other)) {
        add_allocation(*allocate);
      } else if (const auto* const define = std::get_if<instruction::Define>(&other)) {
        program_.decoder.define(define->signature);
      } else {
        require(std::holds_alternative<instruction::Relative>(other),
                "has an instruction that only a batch may have");
        program_.decoder.use_relative_ids();
      }
    }
  }

  void add_op(const OpCall& op) {
    for (const OpCall::Tensor& tensor : op.tensors) {
      const Program::Slot& used = use(tensor.id);
      require(
          used.made_in != Program::kNever || used.kind == Kind::kBound || used.kind == Kind::kInput,
          "uses a slot before it is made");
    }
    const Signature& signature = op.definition->signature;
    auto output = op.outputs.begin();
    for (const auto& layout : signature.outputs) {
      if (layout) make(*output++, signature.device, layout->extent_bytes());
    }
    program_.steps.push_back({op});
  }

  // A bound slot has its memory already, so that step does nothing.
  void add_allocation(const instruction::Allocate& allocate) {
    const StorageId id = allocate.id.value;
    OpCall call;
    if (slot(id).kind != Kind::kBound) {
      make(id, allocate.device, allocate.size_bytes);
      call.outputs = {id};
    }
    program_.steps.push_back({std::move(call)});
  }

  Program::Slot& slot(StorageId id) {
    require(std::size_t(id) < program_.slots.size(), "names a slot that it lacks");
    return program_.slots[std::size_t(id)];
  }

  Program::Slot& use(StorageId id) {
    Program::Slot& used = slot(id);
    used.last_use = program_.steps.size();
    is_used_[std::size_t(id)] = true;
    return used;
  }

  void make(StorageId id, DeviceId device, std::uint64_t size_bytes) {
    require(slot(id).kind != Kind::kInput && !is_used_[std::size_t(id)],
            "makes a slot that it has already");
    Program::Slot& made = use(id);
    made.made_in = made.last_use;
    made.device = device;
    made.size_bytes = size_bytes;
  }

  void plan_frees() {
    for (std::size_t i = 0; i < program_.slots.size(); ++i) {
      const Program::Slot& each = program_.slots[i];
      const bool is_made = each.made_in != Program::kNever;
      require(is_made || each.kind != Kind::kOutput, "doesn't make one of its outputs");
      if (is_made && each.kind == Kind::kLocal)
        program_.steps[each.last_use].frees.push_back(StorageId(i));
    }
  }

  Program& program_;
  ByteReader in_;
  std::vector<bool> is_used_;  // By slot.
};

}  // namespace

Program::Program(std::string encoded, std::size_t device_count)
    : bytes(std::move(encoded)), decoder(device_count) {
  Parser(*this).parse();
}

}  // namespace teletensor::server
