// A Device is where tensors live and ops run. It is a cheap handle, and any thread may use it.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "teletensor/dtype.h"
#include "teletensor/error.h"

namespace teletensor {

namespace detail {
struct DeviceState;
struct Internals;
}  // namespace detail

namespace autodiff {

enum class Checkpointing : std::uint8_t {
  kDisabled,  // Keeps every value that the backward pass needs.
  kBalanced,  // Keeps the results of costly ops, and recomputes cheap ones.
  kCustom,
};

// The result of an op, as a custom rule sees it.
struct Step {
  std::string_view op;
  const Shape& shape;
  DType dtype;
  bool cheap;  // Whether kBalanced would recompute it.
};

// Whether autodiff follows a tensor, and how it trades memory for time. New tensors take their
// device's context, and results take their inputs'.
class Context {
 public:
  using Rule = std::function<bool(const Step&)>;

  // Disabled.
  Context() = default;
  static Context enabled() { return Context(Checkpointing::kDisabled); }
  static Context balanced() { return Context(Checkpointing::kBalanced); }
  // The rule says whether to recompute a result rather than keep it.
  static Context custom(Rule recompute) {
    Context context(Checkpointing::kCustom);
    context.rule_ = std::make_shared<const Rule>(std::move(recompute));
    return context;
  }

  bool is_enabled() const { return enabled_; }
  Checkpointing checkpointing() const { return checkpointing_; }
  bool recomputes(const Step& step) const {
    return rule_ ? (*rule_)(step) : checkpointing_ == Checkpointing::kBalanced && step.cheap;
  }
  bool operator==(const Context&) const = default;

 private:
  explicit Context(Checkpointing checkpointing) : enabled_(true), checkpointing_(checkpointing) {}

  bool enabled_ = false;
  Checkpointing checkpointing_ = Checkpointing::kDisabled;
  std::shared_ptr<const Rule> rule_;
};

}  // namespace autodiff

enum class DeviceKind : std::uint8_t {
  kHost,
  kCpu,
  kCuda,
  kLibTorch,
  kRemote,
  kCapture,
  kPlugin,
  kWgpu,
  kRocm
};

enum class LogLevel : std::uint8_t { kInfo, kWarning, kError };

struct RemoteOptions {
  // Which of the server's devices.
  unsigned index = 0;
  // Asks for the server's LibTorch backend in place of its native one.
  bool libtorch = false;
  // Devices with the same link and backend share a session, which the first one's other options
  // set up. This asks for a session of its own.
  bool own_session = false;
  // How long the server may be out of reach before calls that wait for it throw kSilence. Without
  // it they wait while the session reconnects, for as long as the server would keep it.
  std::optional<std::chrono::milliseconds> silence_limit;
  // Hears when the session starts, loses its link, gets it back and ends, and the operator's
  // notices. It is called on the session's network thread, so it must be quick, and must not use a
  // device or a tensor.
  std::function<void(LogLevel, std::string_view)> log;
};

struct DeviceStats {
  // What this process's tensors take on the device.
  std::uint64_t memory_bytes = 0;
  std::uint64_t peak_memory_bytes = 0;
  // Of a Remote device's whole session.
  std::uint64_t ops = 0;
  std::uint64_t round_trips = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

class TELETENSOR_API Device {
 public:
  // Plain loops on the calling thread. It needs no plugin.
  static Device host();
  // The tuned CPU backend, on OMP_NUM_THREADS threads or else all cores. Each index is a device of
  // its own on those same cores, which is for trying several replicas without a server.
  static Device cpu(unsigned index = 0);
  // An NVIDIA or an AMD GPU of this machine, with no PyTorch involved.
  static Device cuda(unsigned index = 0);
  static Device rocm(unsigned index = 0);
  // A GPU of this machine from any maker, through WebGPU.
  static Device wgpu(unsigned index = 0);
  // ATen, on "cpu", "cuda:N" or "rocm:N".
  static Device libtorch(std::string_view where = "cpu");
  // A device of any backend that is installed as libteletensor-NAME.so.
  static Device plugin(std::string_view name, unsigned index = 0);
  // Connects to a server, by its link or by the name that `teletensor login` has given it. An empty
  // one stands for $TELETENSOR_SERVER, or else for the only server that is saved.
  static Device remote(std::string_view link = {}, const RemoteOptions& options = {});
  // Records ops and runs none; see teletensor/capture.h. Each call starts a new recording.
  static Device capture();

  DeviceKind kind() const;
  // "cpu", "libtorch:cuda:0", "remote:0 at gpu-box:7447". It holds no token.
  const std::string& name() const;

  // The same device, giving that context to the tensors made on it.
  Device with_autodiff(autodiff::Context context = autodiff::Context::enabled()) const;
  const autodiff::Context& context() const { return context_; }

  // Waits for the ops so far, and throws the first failure among this thread's.
  void synchronize() const;

  // Ends a Remote device's session now, and fails the calls that wait on it. Otherwise a session
  // ends with its last device and tensor. It does nothing on other devices.
  void close() const;

  DeviceStats stats() const;
  void reset_peak_memory() const;

  // Contexts are not compared.
  bool operator==(const Device& other) const { return state_ == other.state_; }

 private:
  friend struct detail::Internals;
  Device(std::shared_ptr<detail::DeviceState> state, autodiff::Context context)
      : state_(std::move(state)), context_(std::move(context)) {}

  std::shared_ptr<detail::DeviceState> state_;
  autodiff::Context context_;
};

inline std::ostream& operator<<(std::ostream& out, const Device& device) {
  return out << device.name();
}

}  // namespace teletensor
