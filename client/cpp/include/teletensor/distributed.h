// In data-parallel training a model has replicas on several devices. Their gradients are reduced in
// buckets while the backward pass goes on. All the replicas are in this process. One thread can
// drive them all, or each can have its own.
//
//   distributed::start_communication_server(devices);
//   for (auto& model : models) distributed::mark(model);
//   ...
//   for (i...) gradients[i] = loss(models[i], batches[i]).backward();
//   for (i...) optimizers[i].step(gradients[i]);  // Each has the mean of all.
//
// Nothing here waits for a server, once a group has formed. So on Remote devices a failure in
// mid-exchange is like an op's: its results have no values, and the next readback throws it.
#pragma once

#include <map>

#include "teletensor/collective.h"
#include "teletensor/nn.h"

namespace teletensor {

namespace detail {
struct Awaited;
}

namespace distributed {

struct DistributedConfig {
  // Sum or Mean.
  collective::Reduction gradients = collective::Reduction::kMean;
  // Only its strategies count. The rest follows from the devices.
  collective::CollectiveConfig collective;
  // Gradients are sent together once this many bytes of them are ready.
  std::uint64_t bucket_bytes = std::uint64_t{4} << 20;
  // How long a replica waits for the others.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
};

// Makes the devices replicas of each other, and waits until their servers have linked. From then
// on, their backward passes match in order. With no devices nothing happens.
TELETENSOR_API void start_communication_server(const std::vector<Device>& devices,
                                               const DistributedConfig& config = {});
// Ends every set of replicas that has this device, for all of its devices, and lets go of their
// sessions. What has been sent still finishes; what waits for a replica fails.
TELETENSOR_API void close_communication_server(const Device& device);

// A result that other replicas have a part in. It is unresolved until `sync_collective`.
// TELETENSOR_API is spelled out, since GCC 12 refuses it beside a standard attribute.
class [[nodiscard, gnu::visibility("default")]] CollectiveTensor {
 public:
  explicit CollectiveTensor(std::shared_ptr<detail::Awaited> state) : state_(std::move(state)) {}

  bool is_resolved() const;
  // Throws if it is unresolved, or has failed.
  const Tensor& tensor() const;

 private:
  std::shared_ptr<detail::Awaited> state_;
};

// Of a float tensor that is on one of the devices. Each of them must make the same call, and those
// on the same devices match in order. The first one links them, with the config of the tensor's
// communication server if it has one, until `close_communication_server`.
//
// Its gradient is the same all-reduce, of the replicas' gradients. If one thread drives several
// replicas, it calls `backward` for each before it uses the gradients of any.
TELETENSOR_API CollectiveTensor all_reduce(const Tensor& tensor, collective::Reduction reduction,
                                           const std::vector<Device>& devices);

// Says that this replica has submitted all the gradients that it will for its latest backward pass.
// If it has announced more, that pass fails for all replicas.
TELETENSOR_API void submit_sync_collective(const Device& device);
// Does that, waits until the other replicas have done their part, and resolves this device's
// results. Throws the first failure among them.
TELETENSOR_API void sync_collective(const Device& device);

struct DistributedParams {
  // The same for all replicas of one parameter.
  nn::ParameterId param_id{};

  bool operator==(const DistributedParams&) const = default;
};

// Makes a leaf's gradient distributed, and returns the leaf. A Parameter keeps its mark when it is
// loaded, moved or frozen. A backward pass that reaches the leaf needs a communication server on
// its device.
TELETENSOR_API Tensor mark(const Tensor& tensor, nn::ParameterId param_id);
// Marks each float parameter, with an id that follows from the prefix and its name.
TELETENSOR_API void mark(const nn::Module& module, const std::string& prefix = {});
TELETENSOR_API void unmark(const Tensor& tensor);
// The tensor must have autodiff enabled.
TELETENSOR_API std::optional<DistributedParams> params(const Tensor& tensor);

// A backward pass makes these three calls itself. They are for gradients that you compute.

// Starts the replica's next pass, and announces the gradients that it will submit.
TELETENSOR_API void register_sync_parameters(const Device& device,
                                             const std::vector<DistributedParams>& parameters);
// The result is reduced over the replicas that have announced it. Don't change the gradient in
// place until then.
TELETENSOR_API CollectiveTensor submit_gradient_sync(const Tensor& gradient,
                                                     const DistributedParams& parameter);
// Waits for the other replicas, and returns the gradients of this pass that only they have
// announced. Apply them too, so that all copies of those parameters stay equal.
TELETENSOR_API std::map<nn::ParameterId, Tensor> gradients_from_others(const Device& device);

}  // namespace distributed
}  // namespace teletensor
