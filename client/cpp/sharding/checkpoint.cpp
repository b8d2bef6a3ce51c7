// Between a module's parameters and a checkpoint's pieces, with all ranks in step.

#include "teletensor/checkpoint.h"

#include <set>

#include "client/cpp/ops/checks.h"
#include "client/cpp/sharding/checkpoint_reader.h"
#include "client/cpp/sharding/ranks.h"
#include "shared/net/crypto.h"
#include "shared/ops/bytes.h"

namespace teletensor::sharding {

using namespace detail;
using nn::NamedParameter;

namespace {

struct Piece {
  Place place;
  Tensor values;  // Flat.
};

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

Shape as_rank_0_has_them(const Shape& numbers, const Context& context) {
  Shape all =
      collective::all_gather(context.state()->peer(), Tensor::from(numbers, context.device()))
          .wait()
          .to_vector<std::int64_t>();
  all.resize(numbers.size());
  return all;
}

void require_replaceable(Shelf& shelf, const Manifest& manifest) {
  const std::optional<Manifest> old = shelf.find_manifest();
  if (!old || old->parameters == manifest.parameters || manifest.parameters == nn::Selection::kAll)
    return;
  throw shelf.unsaved("the one there has the parameters '", old->describe_parameters(),
                      "', which '", manifest.describe_parameters(), "' would replace; use another ",
                      shelf.is_shared() ? "folder" : "name");
}

void write_shard(Shelf& shelf, const Manifest& manifest, std::int64_t rank,
                 const std::map<std::string, Piece>& pieces) {
  TensorsByName tensors;
  Metadata metadata = {{"save", manifest.id()}, {"rank", std::to_string(rank)}};
  for (const auto& [name, piece] : pieces) {
    tensors[name] = piece.values;
    metadata["place:" + name] = encode_place(piece.place);
  }
  shelf.write(manifest.shard_name(rank), tensors, metadata);
}

void require_all_shards(Shelf& shelf, const Manifest& manifest) {
  const std::vector<std::string> names = shelf.list();
  for (std::int64_t rank = 0; rank < manifest.world; ++rank) {
    if (std::ranges::count(names, manifest.shard_name(rank)) > 0) continue;
    throw shelf.unsaved("rank 0 can't see the shard of rank ", rank,
                        "; all ranks must name the same folder, on one file system");
  }
}

void remove_other_saves(Shelf& shelf, const Manifest& manifest) {
  for (const std::string& name : shelf.list()) {
    if (save_of(name).value_or(manifest.save) != manifest.save) shelf.remove(name);
  }
}

void save_to(Shelf& shelf, const nn::Module& module, const Context& context,
             const CheckpointOptions& options) {
  const Ranks& ranks = *context.state();
  Manifest manifest{0, context.world(), options.parameters, options.optimizer != nullptr};
  std::map<std::string, Piece> pieces;
  ranks.all_or_none([&] {
    context.device().synchronize();
    pieces = pieces_of(module, options);
    shelf.prepare();
    require_replaceable(shelf, manifest);
  });
  manifest.save = ranks.guarded([&] {
    return as_rank_0_has_them({ByteReader(net::random_bytes(8)).get_fixed<std::int64_t>()},
                              context)[0];
  });
  try {
    ranks.all_or_none([&] { write_shard(shelf, manifest, context.rank(), pieces); });
  } catch (const Error& error) {
    // After a rank's own failure rank 0 surely won't commit. After a lost link it still may.
    if (error.kind() == ErrorKind::kRuntime || error.kind() == ErrorKind::kFile)
      shelf.remove(manifest.shard_name(context.rank()));
    throw;
  }
  const bool commits = context.rank() == 0 || !shelf.is_shared();
  ranks.all_or_none([&] {
    if (commits && shelf.is_shared()) require_all_shards(shelf, manifest);
    if (commits) shelf.write_manifest(manifest);
  });
  // No rank may start its next save while another is still clearing up.
  ranks.all_or_none([&] {
    if (commits) remove_other_saves(shelf, manifest);
  });
}

Manifest manifest_on(Shelf& shelf) {
  if (const std::optional<Manifest> found = shelf.find_manifest()) return *found;
  throw shelf.refusal(ErrorKind::kFile, shelf.explain_absence());
}

void load_from(Shelf& shelf, const nn::Module& module, const Context& context,
               const CheckpointOptions& options) {
  const Ranks& ranks = *context.state();
  Manifest manifest;
  ranks.all_or_none([&] {
    if (context.rank() == 0 || shelf.is_shared()) manifest = manifest_on(shelf);
  });
  if (!shelf.is_shared()) {
    const Shape fields = ranks.guarded([&] {
      return as_rank_0_has_them({std::int64_t(manifest.save), manifest.world,
                                 std::int64_t(manifest.parameters), manifest.optimizer ? 1 : 0},
                                context);
    });
    manifest = {std::uint64_t(fields[0]), fields[1], nn::Selection(fields[2]), fields[3] != 0};
  }
  std::unique_ptr<Staged> staged;
  ranks.all_or_none([&] {
    staged = std::make_unique<Staged>(CheckpointReader(shelf, manifest, context.rank()), module,
                                      options);
  });
  staged->apply();
}

void load_from(Shelf& shelf, const nn::Module& module, const CheckpointOptions& options) {
  Staged(CheckpointReader(shelf, manifest_on(shelf), 0), module, options).apply();
}

}  // namespace

void save_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const Context& context, const CheckpointOptions& options) {
  save_to(*folder_shelf(folder), module, context, options);
}

void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const Context& context, const CheckpointOptions& options) {
  load_from(*folder_shelf(folder), module, context, options);
}

void load_checkpoint(const std::filesystem::path& folder, const nn::Module& module,
                     const CheckpointOptions& options) {
  load_from(*folder_shelf(folder), module, options);
}

void save_checkpoint(const InStore& place, const nn::Module& module, const Context& context,
                     const CheckpointOptions& options) {
  save_to(*store_shelf(place.name, context.device()), module, context, options);
}

void load_checkpoint(const InStore& place, const nn::Module& module, const Context& context,
                     const CheckpointOptions& options) {
  load_from(*store_shelf(place.name, context.device()), module, context, options);
}

void load_checkpoint(const InStore& place, const nn::Module& module,
                     const CheckpointOptions& options) {
  const Device device =
      chosen("load_checkpoint", module, options).front().parameter.value().device();
  load_from(*store_shelf(place.name, device), module, options);
}

}  // namespace teletensor::sharding
