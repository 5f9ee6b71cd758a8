// The tensor-free part of the binding: what was built, and which kernels run.
#include <pybind11/pybind11.h>

#include <cstdio>
#include <mutex>
#include <string>
#include <utility>

#include "pcops/kernels.h"

namespace {

std::mutex record_mutex;
std::string record;

void print_kernel(const char* name) { std::fprintf(stderr, "torch_pcops: %s\n", name); }

void record_kernel(const char* name) {
  const std::scoped_lock lock(record_mutex);
  record.append(name).push_back(' ');
}

std::string take_record() {
  const std::scoped_lock lock(record_mutex);
  return std::exchange(record, {});
}

}  // namespace

PYBIND11_MODULE(_settings, module) {
  module.def("best_isa", [] { return static_cast<int>(pcops_best_isa()); });
  module.def("current_isa", [] { return static_cast<int>(pcops_current_isa()); });
  module.def("set_isa", [](int isa) { return pcops_set_isa(static_cast<pcops_isa>(isa)); });
  module.def("cuda_baseline", &pcops_cuda_baseline);
  module.def("set_cuda_baseline", &pcops_set_cuda_baseline);
  module.def("cuda_targets", &pcops_cuda_targets);
  module.def("cuda_version", &pcops_cuda_version);
  module.def("kernel_name", &pcops_kernel_name);
  module.def("force_kernel", &pcops_force_kernel);
  module.def("free_kernels", &pcops_free_kernels);
  module.def("print_kernels", [](bool on) { pcops_watch_kernels(on ? print_kernel : nullptr); });
  module.def("record_kernels", [] { pcops_watch_kernels(record_kernel); });
  module.def("take_record", &take_record);
}
