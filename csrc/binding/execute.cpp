// Lends a Call PyTorch's threads, memory and stream, and raises the faults that kernels report.
#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "binding/call.h"

namespace pcops {
namespace {

constexpr int kMaxDevices = 64;

// The fault word of each device that has run an operator.
std::array<std::atomic<uint32_t*>, kMaxDevices> fault_words;

// A fault's tag is its operator's place in this list.
std::vector<const char*> tagged_ops;
std::mutex tag_mutex;

uint32_t tag_of(const char* op) {
  const std::scoped_lock lock(tag_mutex);
  const auto tag = std::ranges::find(tagged_ops, op) - tagged_ops.begin();
  if (tag == std::ssize(tagged_ops)) tagged_ops.push_back(op);
  return static_cast<uint32_t>(tag);
}

const char* op_of(uint32_t tag) {
  const std::scoped_lock lock(tag_mutex);
  return tagged_ops.at(tag);
}

[[noreturn]] void raise_fault(const char* op, uint32_t word, const std::string& note) {
  switch (static_cast<pcops_fault>(word & 0xffU)) {
    case PCOPS_FAULT_LENGTH:
      raise(Error::kIndex, op, "lengths must be from 0 to the padded number of points" + note);
    case PCOPS_FAULT_START:
      raise(Error::kIndex, op, "start holds an index outside its cloud, or one twice" + note);
    case PCOPS_FAULT_PAIR:
      raise(Error::kIndex, op, "the map holds a pair with a row out of range" + note);
    case PCOPS_FAULT_REPEATED_PAIR:
      raise(Error::kValue, op, "the map holds a row twice within one kernel offset" + note);
    case PCOPS_FAULT_DUPLICATE_VOXEL:
      raise(Error::kValue, op, "coords holds duplicate voxels" + note);
    case PCOPS_FAULT_COORDINATE:
      raise(Error::kValue, op, "a coordinate or batch index is outside the supported range" + note);
    default:
      raise(Error::kIndex, op, "an index is out of range: each must be -1 or a position" + note);
  }
}

void raise_deferred_fault(uint32_t* word) {
  if (word == nullptr || __atomic_load_n(word, __ATOMIC_RELAXED) == 0) return;
  if (const uint32_t fault = __atomic_exchange_n(word, 0, __ATOMIC_RELAXED)) {
    raise_fault(op_of(fault >> 8), fault, " (found on the GPU, and reported after that call)");
  }
}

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

struct DeviceRestorer {
  int device, previous;
  ~DeviceRestorer() {
    pcops_context ignored{};
    if (previous != device) pcops_cuda_set_device(&ignored, previous, &device);
  }
};

void raise_faults(int64_t device) { raise_deferred_fault(fault_words.at(device)); }

bool device_used(int64_t device) { return fault_words.at(device) != nullptr; }

}  // namespace

void* Call::allocate(void* owner, size_t bytes) {
  auto* call = static_cast<Call*>(owner);
  const auto size = static_cast<int64_t>(bytes);
  const int64_t stride = 1;
  const bool cpu = call->device_ == PCOPS_CPU;
  const int32_t type = cpu ? aoti_torch_device_type_cpu() : aoti_torch_device_type_cuda();
  AtenTensorHandle handle = nullptr;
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
    uint32_t fault = 0;
    ctx.threads = static_cast<int>(threads);
    ctx.parallel_for = parallel_for;
    ctx.fault.word = &fault;
    check(entry(&ctx, bound), ctx);
    if (fault != 0) raise_fault(op_, fault, "");
    return;
  }
  DeviceRestorer restorer{device_, device_};
  check(pcops_cuda_set_device(&ctx, device_, &restorer.previous), ctx);
  check(pcops_cuda_open(&ctx), ctx);
  fault_words[device_].store(ctx.fault.word, std::memory_order_release);
  raise_deferred_fault(ctx.fault.word);
  ctx.fault.tag = tag_of(op_);
  ctx.stream = current_stream(device_);
  check(entry(&ctx, bound), ctx);
}

PCOPS_BIND(raise_faults, "int device")

STABLE_TORCH_LIBRARY_FRAGMENT(torch_pcops_raw, m) { m.def("device_used(int device) -> bool"); }
STABLE_TORCH_LIBRARY_IMPL(torch_pcops_raw, CompositeExplicitAutograd, m) {
  m.impl("device_used", TORCH_BOX(&device_used));
}

}  // namespace pcops
