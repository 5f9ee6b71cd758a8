// The part of the binding that knows Python: what was built, which kernels run, direct calls, and
// Ctrl-C.
#include <pybind11/pybind11.h>

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <mutex>
#include <string>
#include <utility>

#include "pcops/interrupts.h"
#include "pcops/kernels.h"
#include "pcops/voxel_sort.h"
#include "python/direct.h"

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

// What a signal's handler raised during an operator, until the operator has been left.
std::exception_ptr interrupt;

// Python runs signal handlers on its main thread only.
bool run_signal_handlers() {
  if (syscall(SYS_gettid) != getpid()) return false;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() == 0) return false;
  interrupt = std::make_exception_ptr(pybind11::error_already_set());
  return true;
}

}  // namespace

PYBIND11_MODULE(_settings, module) {
  pcops_set_interrupt_check(run_signal_handlers);
  module.def("raise_interrupt", [] {
    if (interrupt) std::rethrow_exception(std::exchange(interrupt, nullptr));
  });
  module.def("direct_call", [](const char* name, pybind11::tuple plain, pybind11::object address) {
    return pybind11::cpp_function(pcops::DirectCall(name, std::move(plain), std::move(address)));
  });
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
  module.def("voxel_sort_chosen", &pcops_voxel_sort_chosen);
  module.def("print_kernels", [](bool on) { pcops_watch_kernels(on ? print_kernel : nullptr); });
  module.def("record_kernels", [] { pcops_watch_kernels(record_kernel); });
  module.def("take_record", &take_record);
}
