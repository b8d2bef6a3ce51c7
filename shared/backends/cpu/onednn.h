// This wraps oneDNN's primitives so that several threads can run one at once.
#pragma once

#include <dnnl.hpp>

#include "shared/backends/cpu/allocator.h"

namespace teletensor::cpu {

inline const dnnl::engine& engine() {
  static const dnnl::engine& cpu = *new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return cpu;
}

// For every description that a Primitive is made from: each run brings its own scratch memory.
inline dnnl::primitive_attr own_scratch() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return attributes;
}

class Primitive {
 public:
  explicit Primitive(const dnnl::primitive_desc_base& description)
      : primitive_(description.get()), scratch_(description.scratchpad_desc()) {}

  void run(std::unordered_map<int, dnnl::memory> arguments) const {
    const std::shared_ptr<void> room = allocate(scratch_.get_size());
    arguments.try_emplace(DNNL_ARG_SCRATCHPAD, scratch_, engine(), room.get());
    dnnl::stream stream(engine());
    primitive_.execute(stream, arguments);
    stream.wait();
  }

 private:
  dnnl::primitive primitive_;
  dnnl::memory::desc scratch_;
};

}  // namespace teletensor::cpu
