// Finishing a recording, and running it.

#include <set>

#include "client/cpp/devices/remote_function.h"
#include "client/cpp/files/graph_file.h"
#include "client/cpp/ops/checks.h"
#include "shared/backends/capture/capture_backend.h"
#include "teletensor/capture.h"

namespace teletensor {

using namespace detail;
using capture::Slot;

namespace {

capture::CaptureBackend& backend_of(std::string_view op, const Device& recorder) {
  require(recorder.kind() == DeviceKind::kCapture, op, "it needs a Capture device, not ", recorder,
          "; make one with Device::capture()");
  return static_cast<capture::CaptureBackend&>(*Internals::state(recorder)->backend);
}

// A program with its initial values on a device.
class Loaded {
 public:
  Loaded(std::shared_ptr<const capture::Program> program, const Device& device)
      : program_(std::move(program)), device_(device.with_autodiff({})) {
    for (const auto& bytes : program_->constants) {
      constants_.push_back(Tensor::from_bytes(std::as_bytes(std::span(*bytes)),
                                              {std::ssize(*bytes)}, DType::kU8, device_));
    }
    uses_.resize(program_->inputs.size() + constants_.size());
    for (std::size_t i = 0; i < program_->steps.size(); ++i) {
      const capture::Step& step = program_->steps[i];
      each_tensor(step, [&](const Argument& argument, Slot slot) {
        uses_[slot].last_step = i;
        uses_[slot].needs_copy |= argument.flags.access != Access::kRead;
      });
      uses_.resize(uses_.size() + step.signature->outputs.size());
    }
    for (const capture::Output& output : program_->outputs) {
      if (output.place.slot) uses_[*output.place.slot] = {SIZE_MAX, true};
    }
  }

  // On a server the first call turns the steps into a program.
  Tensors operator()(const Tensors& given) {
    const autodiff::NoGrad unrecorded;
    const Tensors inputs = checked(given);
    std::call_once(captured_, [&] {
      remote_ = RemoteFunction::capture(device_, inputs,
                                        [this](const Tensors& own) { return run_steps(own); });
    });
    return remote_ ? (*remote_)(inputs) : run_steps(inputs);
  }

 private:
  struct Use {
    std::size_t last_step = 0;
    // If it is an input or a constant: a step changes it, or the caller gets it and could.
    bool needs_copy = false;
  };

  Tensors run_steps(Tensors slots) const {
    slots.insert(slots.end(), constants_.begin(), constants_.end());
    for (Slot slot = 0; slot < slots.size(); ++slot) {
      if (uses_[slot].needs_copy) slots[slot] = slots[slot].clone();
    }
    for (std::size_t i = 0; i < program_->steps.size(); ++i) {
      run_step(program_->steps[i], slots);
      each_tensor(program_->steps[i], [&](const Argument&, Slot slot) {
        if (uses_[slot].last_step == i) slots[slot] = {};
      });
    }
    Tensors outputs;
    for (const auto& [layout, place] : program_->outputs)
      outputs.push_back(view(layout, place, slots));
    return outputs;
  }

  // Each is contiguous, at the start of a storage that no other has.
  Tensors checked(const Tensors& inputs) const {
    require(inputs.size() == program_->inputs.size(), "graph", "it takes ", program_->inputs.size(),
            " inputs, not ", inputs.size());
    Tensors plain;
    std::set<const Storage*> storages;
    for (const Tensor& input : inputs) {
      const Layout& expected = program_->inputs[plain.size()];
      require(input.shape() == expected.sizes() && input.dtype() == expected.dtype() &&
                  !input.is_quantized(),
              "graph", "input ", plain.size(), " must be ", expected, ", not ", Described{input});
      require(input.device() == device_, "graph", "input ", plain.size(), " is on ", input.device(),
              ", not ", device_, "; move it with to_device");
      const bool is_usable = input.is_contiguous() && state_of(input).offset == 0 &&
                             storages.insert(state_of(input).storage.get()).second;
      plain.push_back(is_usable ? input.with_context({}) : input.with_context({}).clone());
    }
    return plain;
  }

  Tensor view(const Layout& layout, const capture::Place& place, const Tensors& slots) const {
    if (!place.slot) return allocate(device_, layout.dtype(), layout.sizes());
    return Internals::make({.storage = state_of(slots[*place.slot]).storage,
                            .dtype = layout.dtype(),
                            .shape = layout.sizes(),
                            .strides = layout.strides(),
                            .offset = std::int64_t(place.offset)});
  }

  void run_step(const capture::Step& step, Tensors& slots) const {
    auto operand = step.operands.begin();
    const auto next_tensor = [&](const Argument& argument) {
      return view(argument.layout(), std::get<capture::Place>(*operand++), slots);
    };
    // What the inputs refer to.
    Tensors tensors(step.signature->arguments.size());
    Tensors list;
    const Target target{tensors.front()};
    std::vector<Input> inputs;
    for (const Argument& argument : step.signature->arguments) {
      Tensor& tensor = tensors[inputs.size()];
      if (argument.tensor) tensor = next_tensor(argument);
      for (const Argument& element : argument.elements) list.push_back(next_tensor(element));
      inputs.push_back([&]() -> Input {
        switch (argument.kind) {
          case ArgumentKind::kBoolean:
            return argument.integer != 0;
          case ArgumentKind::kInteger:
            return argument.integer;
          case ArgumentKind::kIntegers:
            return argument.integers;
          case ArgumentKind::kDType:
            return argument.dtype;
          case ArgumentKind::kList:
            return list;
          case ArgumentKind::kIntScalar:
            return Number(std::get<std::int64_t>(*operand++));
          case ArgumentKind::kReal:
            return Number(std::get<double>(*operand++));
          default:
            return argument.flags.access == Access::kRead ? Input(tensor) : Input(target);
        }
      }());
    }
    const auto outputs =
        run_all(std::string_view(step.signature->op).substr(ops::kPrefix.size()), inputs,
                {&device_, step.signature->seeded ? std::optional(step.seed) : std::nullopt});
    slots.insert(slots.end(), outputs.begin(),
                 outputs.begin() + std::ssize(step.signature->outputs));
  }

  std::shared_ptr<const capture::Program> program_;
  Device device_;
  Tensors constants_;
  std::vector<Use> uses_;  // By slot.
  std::once_flag captured_;
  std::unique_ptr<RemoteFunction> remote_;
};

}  // namespace

Tensor Graph::input(const Shape& shape, const Device& recorder, DType dtype) {
  const Layout layout = naming("Graph::input", [&] { return contiguous_layout(dtype, shape); });
  ops::require_dtype(layout, kCoreDTypes, "Graph::input: a tensor");
  return adopt(Internals::state(recorder),
               backend_of("Graph::input", recorder).declare_input(layout), layout, {});
}

Graph Graph::finish(const std::vector<Tensor>& outputs) {
  constexpr std::string_view kOp = "Graph::finish";
  require(!outputs.empty(), kOp, "it needs at least one output");
  const Device recorder = outputs.front().device();
  std::vector<std::pair<Layout, View>> views;
  for (const Tensor& output : outputs) {
    require(output.device() == recorder, kOp, "the outputs are on different devices, ", recorder,
            " and ", output.device());
    require(!output.is_quantized(), kOp, "an output is ", Described{output},
            "; use dequantize or quantized_parts");
    const TensorState& state = state_of(output);
    views.emplace_back(Layout(state.dtype, state.shape, state.strides),
                       output.numel() == 0
                           ? View{}
                           : View{state.storage->buffer.get(), std::uint64_t(state.offset)});
  }
  return Graph(std::make_shared<capture::Program>(backend_of(kOp, recorder).finish(views)));
}

Graph::Runner Graph::on(const Device& device) const {
  return [loaded = std::make_shared<Loaded>(program_, device)](const Tensors& inputs) {
    return (*loaded)(inputs);
  };
}

void Graph::save(const std::filesystem::path& path) const { save_program(path, *program_); }

Graph Graph::load(const std::filesystem::path& path) {
  return Graph(std::make_shared<capture::Program>(load_program(path)));
}

std::string Graph::to_string() const { return program_->to_string(); }

}  // namespace teletensor
