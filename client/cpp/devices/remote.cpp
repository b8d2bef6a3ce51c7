#include "client/cpp/devices/remote.h"

#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "client/connection/saved_servers.h"
#include "shared/ops/call_writer.h"
#include "shared/tensor/shape.h"
#include "teletensor/limits.h"

namespace teletensor {

using namespace detail;

namespace {

struct RemoteBuffer final : Buffer {
  RemoteBuffer(client::Stream& owner, StorageId number, DeviceId device, std::int64_t size)
      : stream(owner), id(number), account(owner.account(device)), size_bytes(size) {
    account.add(size_bytes);
  }
  ~RemoteBuffer() override {
    account.add(-size_bytes);
    stream.release(id);
  }

  client::Stream& stream;
  StorageId id;
  client::MemoryAccount& account;
  std::int64_t size_bytes;
};

double guess_seconds(const Signature& signature, bool on_gpu) {
  client::OpTime time;
  const auto add = [&](const std::optional<Layout>& layout) {
    if (layout) time.add_tensor(layout->dtype(), double(count_elements(layout->sizes())));
  };
  for (const Argument& argument : signature.arguments) add(argument.tensor);
  std::ranges::for_each(signature.outputs, add);
  return time.seconds(signature.op, on_gpu);
}

class RemoteKernel final : public Kernel {
 public:
  RemoteKernel(client::Stream& stream, const Signature& signature, bool on_gpu)
      : stream_(stream),
        signature_(signature),
        encoded_{signature.encode(), guess_seconds(signature, on_gpu)} {}

  void run(Call& call) override {
    Operands operands;
    for (const Operand& operand : call.operands) {
      if (const auto* const view = std::get_if<View>(&operand)) {
        operands.put_view(id_of(view->buffer), view->offset);
      } else if (const auto* const real = std::get_if<double>(&operand)) {
        operands.bytes.put_fixed(*real);
      } else {
        operands.bytes.put_int(std::get<std::int64_t>(operand));
      }
    }
    if (signature_.seeded) operands.bytes.put_fixed(call.seed);
    std::array<StorageId, 2> room{};
    const std::span<StorageId> ids(room.data(), signature_.outputs.size());
    stream_.run(encoded_, operands, ids);
    for (std::size_t i = 0; i < ids.size(); ++i) {
      const std::optional<Layout>& layout = signature_.outputs[i];
      call.outputs.push_back(std::make_unique<RemoteBuffer>(stream_, ids[i], signature_.device,
                                                            layout ? layout->extent_bytes() : 0));
    }
    if (!ids.empty() && !stream_.account(signature_.device).has_room(0))
      stream_.confirm_allocation(signature_.device);
  }

 private:
  client::Stream& stream_;
  const Signature& signature_;
  client::EncodedSignature encoded_;
};

client::ConnectionOptions connection_options(const RemoteOptions& options) {
  if (options.silence_limit && *options.silence_limit < std::chrono::seconds(2)) {
    throw Error(ErrorKind::kValue,
                "the silence limit must be at least 2 s, since a server is heard from once a "
                "second; use a Deadline for less");
  }
  const auto notify = [log = options.log](client::Event event, std::string_view message) {
    const LogLevel level = event == client::Event::kLost ? LogLevel::kError
                           : event == client::Event::kSilent || event == client::Event::kNotice ||
                                   event == client::Event::kWarning
                               ? LogLevel::kWarning
                               : LogLevel::kInfo;
    try {
      if (log) log(level, message);
    } catch (...) {  // NOLINT(bugprone-empty-catch): a broken log must not take the session with it
    }
  };
  const auto blocker = [](const std::function<bool()>& wait_briefly) {
    do {
      check_limits(/*is_blocked=*/true);
    } while (!wait_briefly());
  };
  return {.native_backend = !options.libtorch,
          .notify = notify,
          .silence_limit = options.silence_limit,
          .blocker = blocker};
}

// One session. Its devices keep it alive.
class RemoteBackend final : public Backend, public std::enable_shared_from_this<RemoteBackend> {
 public:
  RemoteBackend(const net::Link& link, const RemoteOptions& options)
      : connection_(link, connection_options(options)),
        libtorch_(options.libtorch),
        shared_(!options.own_session),
        log_(options.log),
        states_(connection_.devices().size()) {}

  ~RemoteBackend() override { finish(); }

  // A failure that no call has thrown goes to the log, or else to standard error.
  void finish() noexcept try {
    if (getpid() != process_) return;  // A forked child has none of the session's threads.
    const auto report = [this](const Error& error) {
      const std::string line =
          concat("an op failed, and no call has thrown its error: ", error.what());
      log_ ? log_(LogLevel::kError, line) : void(std::cerr << "teletensor: " << line << '\n');
    };
    if (const std::optional<Error> failure = connection_.finish_saves()) report(*failure);
    const Deadline limit(client::kFinishTime);
    std::ranges::for_each(connection_.finish(), report);
  } catch (...) {  // NOLINT(bugprone-empty-catch): the log is broken
  }

  client::Connection& connection() { return connection_; }
  bool is_libtorch() const { return libtorch_; }
  bool has_one_device() const { return !shared_ || states_.size() == 1; }

  bool serves(const net::Link& link, const RemoteOptions& options) {
    return shared_ && !options.own_session && libtorch_ == options.libtorch &&
           connection_.link() == link && !stream().ended();
  }

  Device device(unsigned index) {
    const net::Endpoint& server = connection_.link().endpoint;
    if (index >= states_.size()) {
      throw Error(ErrorKind::kValue, "the server at ", server, " has no device ", index,
                  "; its devices are 0 to ", states_.size() - 1);
    }
    const std::scoped_lock lock(mutex_);
    DevicePointer state = states_[index].lock();
    if (!state) {
      state = std::make_shared<DeviceState>(
          DeviceKind::kRemote,
          concat("remote:", index, libtorch_ ? " (libtorch)" : "", " at ", server),
          shared_from_this(), DeviceId(index));
      states_[index] = state;
    }
    return Internals::make(state);
  }

  std::vector<DeviceName> devices() const override { return connection_.devices(); }

  std::unique_ptr<Buffer> allocate(DeviceId device, std::uint64_t size_bytes) override {
    auto buffer = std::make_unique<RemoteBuffer>(stream(), stream().allocate(device, size_bytes),
                                                 device, size_bytes);
    if (!stream().account(device).has_room(0)) stream().confirm_allocation(device);
    return buffer;
  }

  void write(Buffer& buffer, std::uint64_t offset_bytes, std::string_view from) override {
    stream().upload(id_of(&buffer), offset_bytes, from, nullptr);
  }

  void read(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into) override {
    stream().download(id_of(&buffer), offset_bytes, into);
  }

  void read_later(Buffer& buffer, std::uint64_t offset_bytes, std::span<char> into,
                  const std::function<void(std::exception_ptr)>& done) override {
    stream().download_later(id_of(&buffer), offset_bytes, into, done);
  }

  std::unique_ptr<Kernel> prepare(const Signature& signature) override {
    const bool on_gpu = connection_.devices().at(std::size_t(signature.device)).kind != "cpu";
    return std::make_unique<RemoteKernel>(stream(), signature, on_gpu);
  }

  void synchronize() override { stream().synchronize(); }

 private:
  client::Stream& stream() { return connection_.stream(); }

  client::Connection connection_;
  bool libtorch_;
  bool shared_;
  decltype(RemoteOptions::log) log_;
  pid_t process_ = getpid();
  std::mutex mutex_;
  std::vector<std::weak_ptr<DeviceState>> states_;
};

// The process's live sessions.
class Sessions {
 public:
  // Never destroyed, so that it can be used during exit.
  static Sessions& all() {
    static Sessions& sessions = *new Sessions;
    return sessions;
  }

  std::shared_ptr<RemoteBackend> find_or_open(const net::Link& link, const RemoteOptions& options) {
    const auto serving = [&](const std::vector<std::shared_ptr<RemoteBackend>>& sessions) {
      const auto found = std::ranges::find_if(
          sessions, [&](const auto& session) { return session->serves(link, options); });
      return found != sessions.end() ? *found : nullptr;
    };
    if (auto found = serving(live(nullptr))) return found;
    // Connecting holds no lock. Of threads that race here, all take the first session to be listed.
    const auto opened = std::make_shared<RemoteBackend>(link, options);
    // OpenSSL frees its state at exit. This is registered after it has started, so it runs first.
    std::call_once(exit_hooked_, [] { std::atexit([] { all().close(); }); });
    const auto first = serving(live(opened));
    return first ? first : opened;
  }

 private:
  std::vector<std::shared_ptr<RemoteBackend>> live(const std::shared_ptr<RemoteBackend>& added) {
    std::vector<std::shared_ptr<RemoteBackend>> found;
    const std::scoped_lock lock(mutex_);
    if (added) sessions_.push_back(added);
    std::erase_if(sessions_, [](const auto& session) { return session.expired(); });
    for (const auto& session : sessions_) {
      if (auto alive = session.lock()) found.push_back(std::move(alive));
    }
    return found;
  }

  void close() {
    if (getpid() != process_) return;  // A forked child has none of the sessions' threads.
    for (const auto& session : live(nullptr)) {
      session->finish();
      session->connection().close();
    }
  }

  std::mutex mutex_;
  std::vector<std::weak_ptr<RemoteBackend>> sessions_;
  std::once_flag exit_hooked_;
  pid_t process_ = getpid();
};

}  // namespace

std::shared_ptr<client::Connection> detail::connection_of(const DeviceState& device) {
  return {device.backend, &static_cast<RemoteBackend&>(*device.backend).connection()};
}

bool detail::uses_libtorch(const DeviceState& device) {
  return static_cast<RemoteBackend&>(*device.backend).is_libtorch();
}

bool detail::is_only_device(const DeviceState& device) {
  return static_cast<RemoteBackend&>(*device.backend).has_one_device();
}

StorageId detail::id_of(const Buffer* buffer) {
  return buffer != nullptr ? static_cast<const RemoteBuffer*>(buffer)->id : StorageId::kEmpty;
}

std::unique_ptr<Buffer> detail::adopt_remote(const DeviceState& device, StorageId id,
                                             std::uint64_t size_bytes) {
  return std::make_unique<RemoteBuffer>(connection_of(device)->stream(), id, device.id, size_bytes);
}

client::Place detail::place_of(const Region& region) {
  return {id_of(region.buffer), region.offset_bytes};
}

Device Device::remote(std::string_view link, const RemoteOptions& options) {
  const net::Link found =
      client::find_link(strip_pasted(link).empty() ? std::nullopt : std::optional(link));
  return Sessions::all().find_or_open(found, options)->device(options.index);
}

}  // namespace teletensor
