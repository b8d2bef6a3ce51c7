// Between a module's parameters and a checkpoint's pieces, with all ranks in step.

#include "teletensor/checkpoint.h"

#include <set>

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/checkpoint_folder.h"
#include "client/cpp/sharding/ranks.h"
#include "shared/net/crypto.h"
#include "shared/ops/bytes.h"

namespace teletensor::sharding {

using namespace detail;
using nn::NamedParameter;

namespace {

// Which elements of the whole parameter, over all owners and ranks, this one's value starts with.
Place place_of(std::string_view op, const NamedParameter& named) {
  const nn::Parameter& parameter = named.parameter;
  const std::string name = "'" + printable(named.name) + "'";
  check_shard(op, name, parameter);
  Place place{parameter.shape(), 0, count_elements(parameter.shape())};
  if (const std::optional<nn::Slicing>& slicing = parameter.slicing()) {
    place.start = std::min(slicing->rank * slice_length(*slicing), place.count);
    place.count = std::min(slice_length(*slicing), place.count - place.start);
  }
  if (!named.rows) return place;
  require(named.rows->first != nn::Rows::kNowhere, op, "the blocks of ", name,
          " don't line up with the other owners'; narrow each owner's from one quantized stack");
  require(!place.shape.empty() && named.rows->first >= 0 &&
              place.shape[0] <= named.rows->total - named.rows->first,
          op, name, " is not within the ", named.rows->total, " rows that its module claims");
  place.shape[0] = named.rows->total;
  place.start += named.rows->first * count_elements(Sizes(place.shape).subspan(1));
  return place;
}

std::vector<NamedParameter> chosen(std::string_view op, const nn::Module& module,
                                   const CheckpointOptions& options) {
  ModuleAccess::validate(module);
  std::vector<NamedParameter> all = module.named_parameters(options.parameters);
  require(!all.empty(), op, "the module has no parameter of the kind that the options select");
  return all;
}

std::string moment_name(const std::string& parameter, std::size_t i) {
  return concat(parameter, ":moment", i);
}

const Place& steps_place() {
  static const Place kPlace{{1}, 0, 1};
  return kPlace;
}

std::map<std::string, Piece> pieces_of(const nn::Module& module, const CheckpointOptions& options) {
  std::map<std::string, Piece> pieces;
  for (const NamedParameter& named : chosen("save_checkpoint", module, options)) {
    const Place place = place_of("save_checkpoint", named);
    const auto add = [&](const std::string& name, const Tensor& values) {
      pieces[name] = {place, values.detach().flatten()[Slice(0, place.count)]};
    };
    add(named.name, named.parameter.value());
    if (options.optimizer == nullptr || !options.optimizer->has(named.parameter)) continue;
    const nn::Optimizer::State state = options.optimizer->state(named.parameter);
    if (state.steps == 0) continue;
    pieces[named.name + ":steps"] = {steps_place(),
                                     Tensor::from(Shape{state.steps}, Device::host())};
    for (std::size_t i = 0; i < state.moments.size(); ++i)
      add(moment_name(named.name, i), state.moments[i]);
  }
  return pieces;
}

// New values, which are all on their devices before any takes an old one's place.
class Staged {
 public:
  Staged(const CheckpointReader& reader, const nn::Module& module, const CheckpointOptions& options)
      : optimizer_(options.optimizer), parameters_(chosen("load_checkpoint", module, options)) {
    if (optimizer_ != nullptr && !reader.manifest().optimizer)
      throw reader.refusal(ErrorKind::kValue, "it was saved without an optimizer; pass none");
    if (!options.allow_extra && options.parameters == nn::Selection::kAll) refuse_extra(reader);
    Tensors all;
    for (const NamedParameter& named : parameters_) {
      const Tensor& old = named.parameter.value();
      const Place place = place_of("load_checkpoint", named);
      const auto read = [&](const std::string& name, DType dtype) {
        return all.emplace_back(
            reader.read(name, place, old.numel(), dtype, old.device()).reshape(old.shape()));
      };
      values_.push_back(read(named.name, old.dtype()));
      nn::Optimizer::State& state = states_.emplace_back();
      if (!is_optimized(named) || !reader.runs().contains(named.name + ":steps")) continue;
      state.steps =
          reader.read(named.name + ":steps", steps_place(), 1, DType::kI64, Device::host())
              .item<std::int64_t>();
      for (std::size_t i = 0; reader.runs().contains(moment_name(named.name, i)); ++i)
        state.moments.push_back(read(moment_name(named.name, i), moment_dtype(old.dtype())));
      if (state.steps < 1 || state.moments.size() != optimizer_->moments()) {
        throw reader.refusal(ErrorKind::kValue, "its state for '", printable(named.name),
                             "' is from another kind of optimizer; pass none");
      }
    }
    confirm(all);
  }

  void apply() const {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      parameters_[i].parameter.set(values_[i]);
      if (is_optimized(parameters_[i])) optimizer_->set_state(parameters_[i].parameter, states_[i]);
    }
  }

 private:
  bool is_optimized(const NamedParameter& named) const {
    return optimizer_ != nullptr && optimizer_->has(named.parameter);
  }

  void refuse_extra(const CheckpointReader& reader) const {
    std::set<std::string_view> known;
    for (const NamedParameter& named : parameters_) known.insert(named.name);
    for (const auto& [name, runs] : reader.runs()) {
      if (known.contains(name) || known.contains(std::string_view(name).substr(0, name.rfind(':'))))
        continue;
      throw reader.refusal(ErrorKind::kValue, "the module has no '", printable(name),
                           "'; set allow_extra to ignore it");
    }
  }

  nn::Optimizer* optimizer_;
  std::vector<NamedParameter> parameters_;
  Tensors values_;
  std::vector<nn::Optimizer::State> states_;
};

// Rank 0's.
std::uint64_t shared_id(const Context& context) {
  const Shape own = {ByteReader(net::random_bytes(8)).get_fixed<std::int64_t>()};
  return collective::all_gather(context.state()->peer(), Tensor::from(own, context.device()))
      .wait()[0]
      .item<std::int64_t>();
}

}  // namespace

void save_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const Context& context, const CheckpointOptions& options) {
  const Ranks& ranks = *context.state();
  Manifest manifest{0, context.world(), options.parameters, options.optimizer != nullptr};
  std::map<std::string, Piece> pieces;
  ranks.all_or_none([&] {
    context.device().synchronize();
    pieces = pieces_of(module, options);
    prepare_folder(folder, manifest);
  });
  manifest.save = ranks.guarded([&] { return shared_id(context); });
  try {
    ranks.all_or_none([&] { write_shard(folder, manifest, context.rank(), pieces); });
  } catch (const Error& error) {
    // After a rank's own failure rank 0 surely won't commit. After a lost link it still may.
    if (error.kind() == ErrorKind::kRuntime || error.kind() == ErrorKind::kFile)
      discard_shard(folder, manifest, context.rank());
    throw;
  }
  ranks.all_or_none([&] {
    if (context.rank() == 0) commit_save(folder, manifest);
  });
}

void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const Context& context, const CheckpointOptions& options) {
  std::unique_ptr<Staged> staged;
  context.state()->all_or_none([&] {
    staged = std::make_unique<Staged>(CheckpointReader(folder, context.rank()), module, options);
  });
  staged->apply();
}

void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const CheckpointOptions& options) {
  Staged(CheckpointReader(folder, 0), module, options).apply();
}

}  // namespace teletensor::sharding
