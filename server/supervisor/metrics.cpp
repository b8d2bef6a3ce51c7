#include "server/supervisor/metrics.h"

#include "server/supervisor/listener.h"
#include "shared/base/text.h"

namespace teletensor::server {
namespace {

using namespace std::chrono_literals;

constexpr auto kRequestTime = 5s;
constexpr std::size_t kMaxRequestBytes = 8192;
constexpr std::size_t kMaxRequests = 32;

// The state file is the operator's to edit, so a name there could be anything.
std::string label(std::string_view name, std::string_view value) {
  std::string escaped;
  for (const char c : printable(value))
    escaped += c == '"' || c == '\\' ? std::string{'\\', c} : std::string{c};
  return concat(name, "=\"", escaped, "\"");
}

// Prometheus' text format, which wants each metric's samples together.
class Exposition {
 public:
  void add(std::string_view name, std::string_view help, const std::string& labels,
           std::uint64_t value) {
    Metric& metric = by_name_[name];
    metric.help = help;
    metric.by_labels[labels] += value;
  }

  std::string text() const {
    std::ostringstream out;
    for (const auto& [name, metric] : by_name_) {
      out << "# HELP teletensor_" << name << ' ' << metric.help << "\n# TYPE teletensor_" << name
          << (name.ends_with("_total") ? " counter\n" : " gauge\n");
      for (const auto& [labels, value] : metric.by_labels)
        out << "teletensor_" << name << (labels.empty() ? "" : "{" + labels + "}") << ' ' << value
            << '\n';
    }
    return std::move(out).str();
  }

 private:
  struct Metric {
    std::string_view help;
    std::map<std::string, std::uint64_t> by_labels;
  };

  std::map<std::string_view, Metric> by_name_;
};

std::string metrics_of(const Sessions& sessions) {
  Exposition out;
  out.add("info", "The server's version.", label("version", TELETENSOR_VERSION), 1);
  out.add("draining", "Whether it refuses new sessions.", "", sessions.is_draining() ? 1 : 0);
  const auto count = [&](const std::string& user, const Totals& totals) {
    const std::string who = label("user", user);
    out.add("sessions_total", "Sessions started.", who, totals.sessions);
    out.add("ops_total", "Ops run.", who, totals.usage.ops);
    out.add("received_bytes_total", "Bytes from clients.", who, totals.usage.received_bytes);
    out.add("sent_bytes_total", "Bytes to clients.", who, totals.usage.sent_bytes);
  };
  for (const auto& [user, totals] : sessions.ended_by_user()) count(user, totals);
  for (const SessionRecord* const record : sessions.all()) {
    const std::string who = label("user", record->user);
    const WorkerProcess& worker = *record->worker;
    if (!worker.is_running()) continue;  // It is among the ended ones.
    count(record->user, {1, worker.usage()});
    out.add("sessions", "Open sessions.",
            who + "," + label("state", worker.is_connected() ? "connected" : "disconnected"), 1);
    out.add("host_memory_bytes", "Memory of workers on the host.", who, worker.host_memory_bytes());
    for (const std::uint32_t device : record->devices) {
      out.add("device_memory_bytes", "Memory of tensors.",
              who + "," + label("device", sessions.devices()[device]),
              record->memory().held_bytes.at(device));
    }
  }
  for (const SessionView& view : sessions.views()) {
    if (view.state != "parked") continue;
    out.add("sessions", "Open sessions.", label("user", view.user) + "," + label("state", "parked"),
            1);
    out.add("parked_bytes", "Disk space of parked sessions.", label("user", view.user),
            view.disk_bytes);
  }
  return out.text();
}

std::string response_to(const std::string& request, const Sessions& sessions,
                        const GpuWatch& gpus) {
  std::string method;
  std::string target;
  std::istringstream(request) >> method >> target;
  const std::string path = target.substr(0, target.find('?'));
  const auto respond = [&](std::string_view status, const std::string& body) {
    return concat("HTTP/1.1 ", status,
                  "\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\nContent-Length: ",
                  body.size(), "\r\nConnection: close\r\n\r\n", method == "HEAD" ? "" : body);
  };
  if (method != "GET" && method != "HEAD") return respond("501 Not Implemented", "use GET\n");
  if (path == "/metrics") return respond("200 OK", metrics_of(sessions));
  if (path != "/health") return respond("404 Not Found", "there are /metrics and /health\n");
  if (const auto& trouble = gpus.trouble())
    return respond("503 Service Unavailable", *trouble + "\n");
  return sessions.is_draining() ? respond("503 Service Unavailable", "draining\n")
                                : respond("200 OK", "ok\n");
}

// One request, and its response.
struct Exchange {
  kj::Promise<void> read() {
    return socket.readable().then([this]() -> kj::Promise<void> {
      std::array<char, 1024> bytes{};
      const ssize_t count = ::recv(socket.number(), bytes.data(), bytes.size(), 0);
      if (count == 0 || (count < 0 && !net::would_block(errno)) || text.size() > kMaxRequestBytes)
        return kj::READY_NOW;
      if (count > 0) text.append(bytes.data(), count);
      if (text.find("\r\n\r\n") == std::string::npos && text.find("\n\n") == std::string::npos)
        return read();
      text = response_to(text, sessions, gpus);
      return write();
    });
  }

  kj::Promise<void> write() {
    const ssize_t count = socket.send(text);
    if (count > 0) text.erase(0, count);
    if (text.empty() || (count < 0 && !net::would_block(errno))) return kj::READY_NOW;
    return socket.writable().then([this] { return write(); });
  }

  net::Socket socket;
  const Sessions& sessions;
  const GpuWatch& gpus;
  std::string text;
};

}  // namespace

nlohmann::json describe_sessions(const Sessions& sessions) {
  nlohmann::json list = nlohmann::json::array();
  for (const SessionRecord* const record : sessions.all()) {
    const WorkerProcess& worker = *record->worker;
    nlohmann::json by_device = nlohmann::json::object();
    for (const std::uint32_t device : record->devices) {
      if (const std::uint64_t bytes = record->memory().held_bytes.at(device))
        by_device[sessions.devices()[device]] = bytes;
    }
    list.push_back({{"id", record->id},
                    {"user", record->user},
                    {"peer", record->peer},
                    {"pid", worker.pid()},
                    {"seconds", record->age().count()},
                    {"connected", worker.is_connected()},
                    {"detached", worker.activity().is_detached},
                    {"ops", worker.usage().ops},
                    {"received_bytes", worker.usage().received_bytes},
                    {"sent_bytes", worker.usage().sent_bytes},
                    {"memory_bytes", record->memory().total_bytes()},
                    {"reserved_memory_bytes", record->memory().total_reserved_bytes()},
                    {"memory_bytes_by_device", by_device},
                    {"host_memory_bytes", worker.host_memory_bytes()}});
  }
  return list;
}

// The answer to an operator must fit one packet.
nlohmann::json describe_parked(const Sessions& sessions) {
  constexpr std::size_t kMostListed = 256;
  nlohmann::json list = nlohmann::json::array();
  for (const SessionView& view : sessions.views()) {
    if (view.has_worker || view.disk_bytes == 0 || list.size() == kMostListed) continue;
    list.push_back({{"id", view.id},
                    {"user", view.user},
                    {"peer", view.peer},
                    {"seconds", view.age.count()},
                    {"disk_bytes", view.disk_bytes}});
  }
  return list;
}

kj::Promise<void> serve_metrics(net::EventLoop& loop, Descriptor listener, const Sessions& sessions,
                                const GpuWatch& gpus) {
  struct Open {
    std::size_t count = 0;
    net::Tasks tasks;
  };
  return accept_each(loop, std::move(listener),
                     [&loop, &sessions, &gpus, open = std::make_shared<Open>()](
                         Descriptor socket, const net::Address&) {
                       if (open->count == kMaxRequests) return;
                       std::unique_ptr<Exchange> exchange(
                           new Exchange{net::Socket(loop, std::move(socket)), sessions, gpus});
                       ++open->count;
                       kj::Promise<void> done = loop.within(kRequestTime, exchange->read());
                       open->tasks.add(done.attach(std::move(exchange),
                                                   kj::defer([&count = open->count] { --count; })));
                     });
}

}  // namespace teletensor::server
