// An op library such as a lab might write.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <fstream>

namespace {

at::Tensor blend(const at::Tensor& first, const at::Tensor& second, double share) {
  at::Tensor result = first.clone(at::MemoryFormat::Contiguous);
  const at::Tensor other = second.contiguous();
  for (std::int64_t i = 0; i < result.numel(); ++i) {
    float& value = result.data_ptr<float>()[i];
    value += float(share) * (other.data_ptr<float>()[i] - value);
  }
  return result;
}

at::Tensor positives(const at::Tensor& x) { return x.masked_select(x.gt(0)); }

void negate(const at::Tensor& x) { x.neg_(); }

bool can_read(const at::Tensor& /*where*/, const std::string& path) {
  return std::ifstream(path).good();
}

}  // namespace

TORCH_LIBRARY(lab, library) {
  library.def("blend(Tensor first, Tensor second, float share) -> Tensor");
  library.def("positives(Tensor x) -> Tensor");
  library.def("negate(Tensor(a!) x) -> ()");
  library.def("can_read(Tensor where, str path) -> bool");
}

TORCH_LIBRARY_IMPL(lab, CPU, library) {
  library.impl("blend", blend);
  library.impl("positives", positives);
  library.impl("negate", negate);
  library.impl("can_read", can_read);
}
