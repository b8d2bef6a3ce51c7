// Trains one model on several devices at once. Each replica takes a share of every batch, and the
// servers average the gradients among themselves while the backward pass goes on.
//
//   data_parallel [--save WEIGHTS.safetensors] [--from WEIGHTS.safetensors] [LINK...]
//
// Each link adds a replica, and repeating one takes that server's next device. With no links it
// starts two servers on this machine.

#include <teletensor/teletensor.h>

#include <iostream>
#include <map>

namespace tt = teletensor;

namespace {

constexpr int kSteps = 20;
constexpr std::int64_t kInputs = 16;
constexpr std::int64_t kRowsPerReplica = 32;

struct Regressor : tt::nn::Module {
  explicit Regressor(const tt::Device& device) : hidden(kInputs, 64, device), out(64, 1, device) {}

  void visit(tt::nn::Visitor& visitor) const override { visitor("hidden", hidden)("out", out); }
  tt::Tensor operator()(const tt::Tensor& x) const { return out(tt::tanh(hidden(x))); }

  tt::nn::Linear hidden, out;
};

// Stands in for a data set: rows from `first` on, of a formula.
tt::Tensor loss_on(const Regressor& model, std::int64_t first, const tt::Device& device) {
  const tt::Tensor index =
      tt::arange(first * kInputs, (first + kRowsPerReplica) * kInputs, 1, device);
  const tt::Tensor x = tt::sin((index * index % 1009).reshape({kRowsPerReplica, kInputs}));
  const tt::Tensor error = model(x) - tt::sum(x[{tt::Slice(), tt::Slice(0, 4)}], {1}, true);
  return tt::mean(error * error);
}

void train(const std::vector<tt::Device>& devices, const std::string& from,
           const std::string& save) {
  const auto replicas = std::ssize(devices);
  tt::distributed::start_communication_server(devices);
  std::vector<Regressor> models;
  std::vector<tt::nn::Sgd> optimizers;
  for (const tt::Device& device : devices) {
    const Regressor& model = models.emplace_back(device);
    if (models.size() > 1) {
      model.load_state(models.front().state());  // From server to server.
    } else if (!from.empty()) {
      model.load(from);
    }
    tt::distributed::mark(model);
    optimizers.emplace_back(model.parameters(),
                            tt::nn::SgdOptions{.learning_rate = 0.05, .momentum = 0.5});
  }

  for (int step = 0; step < kSteps; ++step) {
    std::vector<tt::Tensor> losses(replicas);
    std::vector<tt::autodiff::Gradients> gradients(replicas);
    for (int i = 0; i < replicas; ++i) {
      losses[i] = loss_on(models[i], ((step * replicas) + i) * kRowsPerReplica, devices[i]);
      gradients[i] = losses[i].backward();
    }
    // Each has the mean of all the replicas' gradients, so their weights stay equal.
    for (int i = 0; i < replicas; ++i) optimizers[i].step(gradients[i]);
    double total = 0;
    for (const tt::Tensor& loss : losses) total += loss.item<double>();
    std::cout << "step " << step + 1 << ": loss " << total / double(replicas) << '\n';
  }
  if (!save.empty()) models.back().save(save);
  tt::distributed::close_communication_server(devices.front());
}

}  // namespace

int main(int argc, char** argv) {
  std::map<std::string, std::string> paths = {{"--from", ""}, {"--save", ""}};
  std::vector<std::string> links;
  for (int i = 1; i < argc; ++i) {
    if (paths.contains(argv[i]) && i + 1 < argc) {
      paths[argv[i]] = argv[i + 1];
      ++i;
    } else if (argv[i][0] != '-') {
      links.emplace_back(argv[i]);
    } else {
      std::cerr << "usage: data_parallel [--save FILE] [--from FILE] [LINK...]\n";
      return 2;
    }
  }
  try {
    std::vector<tt::LocalServer> servers(links.empty() ? 2 : 0);
    for (const tt::LocalServer& server : servers) links.push_back(server.link());
    std::map<std::string, unsigned> taken;
    std::vector<tt::Device> devices;
    devices.reserve(links.size());
    for (const std::string& link : links)
      devices.push_back(tt::Device::remote(link, {.index = taken[link]++}));
    train(devices, paths["--from"], paths["--save"]);
  } catch (const tt::Error& error) {
    std::cerr << "data_parallel: " << error.what() << '\n';
    return 1;
  }
}
