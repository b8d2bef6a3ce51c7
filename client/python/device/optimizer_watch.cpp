#include "client/python/device/optimizer_watch.h"

#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "client/python/device/bindings.h"
#include "client/python/device/python.h"
#include "client/python/device/rollback.h"

namespace py = pybind11;

namespace teletensor::device {
namespace {

const at::Tensor* as_tensor(py::handle object) {
  const bool is_tensor =
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
  return is_tensor ? &THPVariable_Unpack(object.ptr()) : nullptr;
}

// Null unless it is a remote tensor.
client::Connection* session_of(py::handle parameter) {
  const at::Tensor* const tensor = as_tensor(parameter);
  if (tensor == nullptr || !tensor->is_privateuseone()) return nullptr;
  return device_at(tensor->device().index())->connection.get();
}

// A CPU tensor of one number, with the bytes that it had when it was last looked at.
struct Counter {
  static bool fits(const at::Tensor& tensor) {
    return tensor.is_cpu() && tensor.numel() == 1 && tensor.itemsize() <= sizeof bits &&
           tensor.layout() == at::kStrided && !tensor.key_set().has(c10::DispatchKey::Python);
  }

  std::uint64_t read() const {
    std::uint64_t now = 0;
    if (const void* const bytes = data()) std::memcpy(&now, bytes, tensor.itemsize());
    return now;
  }
  void restore() const {
    if (data() != nullptr) std::memcpy(data(), &bits, tensor.itemsize());
  }
  void* data() const { return fits(tensor) ? tensor.data_ptr() : nullptr; }

  at::Tensor tensor;
  std::uint64_t bits = 0;
};

// One parameter's state, or one group's options.
struct Watched {
  client::Connection* session;
  py::dict dict;
  py::dict seen;  // A copy, from when it was last looked at.
  std::vector<Counter> counters;
};

class Watch {
 public:
  Watch(py::dict state, const py::list& groups) : state_(std::move(state)) {
    for (const py::handle group : groups) {
      for (const py::handle parameter : group["params"]) {
        client::Connection* const session = session_of(parameter);
        if (session == nullptr) continue;
        add(session, py::reinterpret_borrow<py::dict>(group));
        break;
      }
    }
    sessions_ = all_sessions();
    for (const auto& session : sessions_) session->stream().commit();
    if (!watched_.empty()) add_new_states(/*is_change=*/false);
  }

  bool is_idle() const { return watched_.empty(); }

  // It runs before every op, so it looks at only some of the states unless it is to be thorough.
  // Optimizers take their parameters in order, so it starts at the last change. A second search
  // goes round all of them in the course of some ops, for an optimizer that has jumped.
  void observe(bool is_thorough) {
    if (PyDict_GET_SIZE(state_.ptr()) != known_states_) {
      const py::gil_scoped_acquire gil;
      observe_from(last_changed_, kNearby);
      last_changed_ = watched_.size();
      add_new_states(/*is_change=*/true);
    }
    observe_from(last_changed_, is_thorough ? watched_.size() : kNearby);
    if (!is_thorough && watched_.size() > kNearby) observe_from(turn_ += kNearby, kNearby);
  }

  // Values that have been replaced are found only now, and so count as the step's last change.
  void finish() {
    if (is_idle()) return;
    observe(/*is_thorough=*/true);
    std::ranges::for_each(watched_, compare);
  }

 private:
  static constexpr std::size_t kNearby = 8;

  // Goes on until that many in a row have not changed. It takes the GIL only for a dict that has
  // grown or shrunk.
  void observe_from(std::size_t first, std::size_t quiet_count) {
    const std::size_t count = watched_.size();
    std::vector<Counter> changed;
    client::Connection* session = nullptr;
    for (std::size_t i = 0, quiet = 0; i < count && quiet < quiet_count; ++i) {
      const std::size_t place = (first + i) % count;
      Watched& own = watched_[place];
      if (own.session != session && !changed.empty())
        remember_counters(*session, std::exchange(changed, {}));
      session = own.session;
      const std::size_t before = changed.size();
      for (Counter& counter : own.counters) {
        const std::uint64_t bits = counter.read();
        if (bits != counter.bits)
          changed.push_back({counter.tensor, std::exchange(counter.bits, bits)});
      }
      const bool has_resized = PyDict_GET_SIZE(own.dict.ptr()) != PyDict_GET_SIZE(own.seen.ptr());
      if (has_resized) {
        const py::gil_scoped_acquire gil;
        compare(own);
      }
      quiet = has_resized || changed.size() > before ? 0 : quiet + 1;
      if (quiet == 0) last_changed_ = place;
    }
    if (!changed.empty()) remember_counters(*session, std::move(changed));
  }

  static void look_at(Watched& own) {
    own.seen = py::reinterpret_steal<py::dict>(PyDict_Copy(own.dict.ptr()));
    own.counters.clear();
    for (const auto& [key, value] : own.dict) {
      const at::Tensor* const tensor = as_tensor(value);
      if (tensor == nullptr || !Counter::fits(*tensor)) continue;
      Counter& counter = own.counters.emplace_back(Counter{*tensor});
      counter.bits = counter.read();
    }
  }

  static void remember_counters(client::Connection& session, std::vector<Counter> earlier) {
    const std::size_t size_bytes = earlier.size() * sizeof(Counter);
    session.undo_log().remember(
        [earlier = std::move(earlier)](std::uint64_t) {
          std::ranges::for_each(earlier, &Counter::restore);
        },
        size_bytes);
  }

  // A null value stands for a key that the dict didn't have.
  static void remember_item(client::Connection& session, const py::dict& dict, py::handle key,
                            py::handle value) {
    const at::Tensor* const tensor = value ? as_tensor(value) : nullptr;
    const auto change = shared_with_any_thread(value ? py::tuple(py::make_tuple(dict, key, value))
                                                     : py::tuple(py::make_tuple(dict, key)));
    session.undo_log().remember(
        [change](std::uint64_t) {
          const py::gil_scoped_acquire gil;
          const py::tuple parts = *change;
          if (parts.size() == 3) {
            parts[0][parts[1]] = parts[2];
          } else {
            parts[0].attr("pop")(parts[1], py::none());
          }
        },
        tensor != nullptr ? tensor->numel() * tensor->itemsize() : 0);
  }

  static void compare(Watched& own) {
    bool differs = false;
    for (const auto& [key, value] : own.seen) {
      if (PyDict_GetItem(own.dict.ptr(), key.ptr()) == value.ptr()) continue;
      remember_item(*own.session, own.dict, key, value);
      differs = true;
    }
    for (const auto& [key, value] : own.dict) {
      if (own.seen.contains(key)) continue;
      remember_item(*own.session, own.dict, key, {});
      differs = true;
    }
    if (differs) look_at(own);
  }

  void add(client::Connection* session, py::dict dict) {
    look_at(watched_.emplace_back(Watched{session, std::move(dict)}));
  }

  void add_new_states(bool is_change) {
    const Py_ssize_t known = std::exchange(known_states_, PyDict_GET_SIZE(state_.ptr()));
    Py_ssize_t place = 0;
    for (const auto& [parameter, own] : state_) {
      if (place++ < known || !PyDict_Check(own.ptr())) continue;  // New keys come last.
      client::Connection* const session = session_of(parameter);
      if (session == nullptr) continue;
      add(session, py::reinterpret_borrow<py::dict>(own));
      if (!is_change) continue;
      remember_item(*session, state_, parameter, {});
    }
  }

  py::dict state_;
  Py_ssize_t known_states_ = 0;
  std::vector<std::shared_ptr<client::Connection>> sessions_;  // Those that `watched_` points to.
  std::vector<Watched> watched_;
  std::size_t last_changed_ = 0;
  std::size_t turn_ = 0;
};

// A step may call another optimizer's. Python owns the watches, so one whose step has raised goes
// with its optimizer.
thread_local std::vector<std::weak_ptr<Watch>> watches;

std::shared_ptr<Watch> begin_step(py::dict state, const py::list& groups) {
  const auto destroy = [](Watch* own) {
    const py::gil_scoped_acquire gil;
    delete own;
  };
  std::shared_ptr<Watch> watch(
      raising_in_python([&] { return new Watch(std::move(state), groups); }), destroy);
  std::erase_if(watches, [](const auto& known) { return known.expired(); });
  if (!watch->is_idle()) watches.push_back(watch);
  return watch;
}

}  // namespace

void observe_optimizers(bool is_thorough) {
  for (const std::weak_ptr<Watch>& known : watches) {
    if (const std::shared_ptr<Watch> watch = known.lock()) watch->observe(is_thorough);
  }
}

void stop_watching_optimizers() { watches.clear(); }

void define_optimizer_watch(py::module_& module) {
  py::class_<Watch, std::shared_ptr<Watch>>(module, "OptimizerWatch")
      .def(py::init(&begin_step))
      .def("finish", [](const std::shared_ptr<Watch>& watch) {
        const auto is_it = [&](const std::weak_ptr<Watch>& known) { return known.lock() == watch; };
        if (std::erase_if(watches, is_it) > 0) raising_in_python([&] { watch->finish(); });
      });
}

}  // namespace teletensor::device
