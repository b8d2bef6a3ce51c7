// The linker makes a shader from a kernel and just those declarations of the folder wgsl/ that it
// needs. Those files are WGSL with three additions, since WGSL has no templates:
//
// - T is the type that the shader computes in: Float, Double, Long or ULong. T_exp is then
// Float_exp.
// - With no Float_exp, that is made from Real_exp, in which T is Float. Long and ULong fall back on
//   Integer_ in the same way, and all four on Any_.
// - The lines between `#for i N` and `#end` are repeated, with $i from 0 to N - 1.
//
// A declaration starts in a line's first column. Any thread may call these.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "teletensor/dtype.h"

namespace teletensor::wgpu {

// The type that a dtype computes in.
std::string_view type_for(DType dtype);

struct Shader {
  // Differs for any two that would link differently.
  std::string key() const;

  std::string_view type;
  // The shader's own, with its `main`.
  std::string declarations;
  // What stands for each of the names that kernels leave open, which are in capitals.
  std::map<std::string, std::string, std::less<>> names;
};

std::string link(const Shader& shader);

std::string replaced(std::string text, std::string_view old, std::string_view with);

// The files of wgsl/, which the build puts in the plugin.
std::string_view library_text();

}  // namespace teletensor::wgpu
