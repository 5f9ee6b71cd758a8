// Lends a Call PyTorch's threads, memory and stream.
#include <dlfcn.h>

#include <ctime>
#include <thread>

#include "binding/call.h"
#include "binding/faults.h"
#include "pcops/interrupts.h"

namespace pcops {
namespace {

void parallel_for(int64_t count, pcops_task task, void* state) {
  torch_parallel_for(0, count, 1, task, state);
}

// CPU-only PyTorch lacks this function, so it cannot be linked.
void* current_stream(int device) {
  using Getter = AOTITorchError (*)(int32_t, void**);
  static const auto getter = reinterpret_cast<Getter>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_NOLOAD | RTLD_LAZY), "aoti_torch_get_current_cuda_stream"));
  STD_TORCH_CHECK(getter != nullptr, "torch_pcops needs a CUDA build of PyTorch for GPU tensors");
  void* stream = nullptr;
  TORCH_ERROR_CODE_CHECK(getter(device, &stream));
  return stream;
}

// Older PyTorch logs a C++ trace of every allocation that fails, though the error may well be
// caught.
class QuietLog {
 public:
  QuietLog() { set(kFatal); }
  ~QuietLog() { set(usual_); }

 private:
  static void set(int value) {
    if (level_ != nullptr) __atomic_store_n(level_, value, __ATOMIC_RELAXED);
  }

  static constexpr int kFatal = 3;
  static inline int* const level_ =
      static_cast<int*>(dlsym(RTLD_DEFAULT, "FLAGS_caffe2_log_level"));
  static inline const int usual_ = level_ != nullptr ? *level_ : 0;
};

struct DeviceRestorer {
  int device, previous;
  ~DeviceRestorer() {
    pcops_context ignored{};
    if (previous != device) pcops_cuda_set_device(&ignored, previous, &device);
  }
};

int64_t milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
}

// With `of_any_thread`, for the end of the program.
void raise_faults(int64_t device, bool of_any_thread) {
  Call("check_errors").raise_faults(static_cast<int>(device), of_any_thread);
}

}  // namespace

void* Call::allocate(void* owner, size_t bytes) {
  auto* call = static_cast<Call*>(owner);
  const auto size = static_cast<int64_t>(bytes);
  const int64_t stride = 1;
  const bool cpu = call->device_ == PCOPS_CPU;
  const int32_t type = cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
  const QuietLog quiet;
  if (aoti_torch_empty_strided(1, &size, &stride, aoti_torch_dtype_uint8(), type,
                               cpu ? 0 : call->device_, &handle) != AOTI_TORCH_SUCCESS) {
    call->refused_bytes_ = bytes;
    return nullptr;
  }
  return call->scratch_.emplace_back(handle).mutable_data_ptr();
}

void Call::check(pcops_status status, const pcops_context& ctx) const {
  switch (status) {
    case PCOPS_OK:
      return;
    case PCOPS_INVALID_ARGUMENT:
      raise(Error::kValue, op_, ctx.error);
    case PCOPS_INVALID_TYPE:
      raise(Error::kType, op_, ctx.error);
    case PCOPS_OUT_OF_MEMORY:
      raise(Error::kOutOfMemory, op_,
            refused_bytes_ == 0
                ? ctx.error
                : "out of memory for " + std::to_string(refused_bytes_) + " bytes of scratch");
    default:
      raise(Error::kRuntime, op_, ctx.error);
  }
}

void Call::execute(pcops_status (*entry)(pcops_context*, const void*), const void* bound) {
  pcops_context ctx{};
  ctx.device = device_;
  ctx.scratch = allocate;
  ctx.owner = this;
  if (device_ == PCOPS_CPU) {
    uint32_t threads = 1;
    TORCH_ERROR_CODE_CHECK(torch_get_num_threads(&threads));
    std::array<uint32_t, 3> words{};
    ctx.threads = static_cast<int>(threads);
    ctx.parallel_for = parallel_for;
    ctx.fault = {.word = words.data(), .tag = 0, .slot = 1};
    ctx.stopped = is_stopped;
    ctx.leave = [](void* call) {
      raise(Error::kInterrupt, static_cast<Call*>(call)->op_, "stopped");
    };
    check(entry(&ctx, bound), ctx);
    if (words[1] != 0) raise_fault(op_, words[1], words[2], "");
    return;
  }
  DeviceRestorer restorer{device_, device_};
  open_device(ctx, &restorer.previous, false);
  DeferredFaults::of(device_).enter(op_, &ctx.fault);
  check(entry(&ctx, bound), ctx);
}

// Asking the interpreter takes its lock, so only the calling thread does, ten times a second.
bool Call::is_stopped(void* owner) {
  constexpr int64_t kPeriod = 100;
  auto* call = static_cast<Call*>(owner);
  if (call->stopped_ || std::this_thread::get_id() != call->thread_) return call->stopped_;
  const int64_t now = milliseconds();
  if (call->asked_at_ == 0) call->asked_at_ = now;
  if (now - call->asked_at_ >= kPeriod) {
    call->stopped_ = pcops_interrupted();
    call->asked_at_ = milliseconds();
  }
  return call->stopped_;
}

void Call::open_device(pcops_context& ctx, int* previous, bool of_any_thread) const {
  check(pcops_cuda_set_device(&ctx, ctx.device, previous), ctx);
  check(pcops_cuda_open(&ctx), ctx);
  ctx.stream = current_stream(ctx.device);
  DeferredFaults& faults = DeferredFaults::of(ctx.device);
  if (__atomic_load_n(ctx.fault.word, __ATOMIC_RELAXED) != 0) {
    // The kernel that met the fault may still be running, and would report it again.
    bool waited = false;
    faults.collect(ctx.fault.word, [&] {
      check(pcops_cuda_wait(&ctx, &waited), ctx);
      return waited;
    });
  }
  faults.raise_oldest(of_any_thread);
}

void Call::raise_faults(int device, bool of_any_thread) const {
  pcops_context ctx{};
  ctx.device = device;
  DeviceRestorer restorer{device, device};
  open_device(ctx, &restorer.previous, of_any_thread);
}

static bool device_used(int64_t device) {
  return DeferredFaults::of(static_cast<int>(device)).used();
}

PCOPS_BIND(raise_faults, "int device, bool of_any_thread")

STABLE_TORCH_LIBRARY_FRAGMENT(torch_pcops_raw, m) { m.def("device_used(int device) -> bool"); }
STABLE_TORCH_LIBRARY_IMPL(torch_pcops_raw, CompositeExplicitAutograd, m) {
  m.impl("device_used", TORCH_BOX(&device_used));
}

}  // namespace pcops
