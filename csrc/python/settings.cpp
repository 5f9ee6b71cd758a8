// The tensor-free part of the binding: what was built, and which kernels run.
#include <pybind11/pybind11.h>

#include "pcops/core.h"

PYBIND11_MODULE(_settings, module) {
  module.def("best_isa", [] { return static_cast<int>(pcops_best_isa()); });
  module.def("current_isa", [] { return static_cast<int>(pcops_current_isa()); });
  module.def("set_isa", [](int isa) { return pcops_set_isa(static_cast<pcops_isa>(isa)); });
  module.def("cuda_baseline", &pcops_cuda_baseline);
  module.def("set_cuda_baseline", &pcops_set_cuda_baseline);
  module.def("cuda_targets", &pcops_cuda_targets);
  module.def("cuda_version", &pcops_cuda_version);
}
