// Probes each device once, launches kernels, and explains the runtime's errors.
#include "cuda/base/runtime.cuh"

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

namespace pcops {
namespace {

constexpr int kMaxDevices = 64;
constexpr int kTuringSharedBytes = 64 * 1024, kAmpereSharedBytes = 99 * 1024;

// The driver picks among the compiled targets. The probe's launch bound tells the host which kind
// it picked, with no launch and no copy.
enum ProbeBound { kTuring = 32, kAmpere = 64, kWgmma = 96 };
__global__ void __launch_bounds__(kCompilingForWgmma    ? kWgmma
                                  : kCompilingForAmpere ? kAmpere
                                                        : kTuring) probe() {}

struct Device {
  std::atomic<bool> ready;
  DeviceInfo info;
  uint32_t* fault_word;
};

Device devices[kMaxDevices];
std::mutex setup_mutex;

// A device's first call may come during graph capture, which otherwise forbids allocation.
cudaError_t allocate_fault_word(uint32_t** word) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t error = cudaHostAlloc(word, PCOPS_FAULT_WORDS * sizeof **word,
                                          cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error == cudaSuccess) std::fill_n(*word, PCOPS_FAULT_WORDS, 0);
  return error;
}

// Needs `index` to be the current device.
pcops_status prepare(pcops_context* ctx, int index) {
  if (index < 0 || index >= kMaxDevices) {
    return pcops_fail(ctx, PCOPS_INVALID_ARGUMENT, "the device index must be below 64");
  }
  Device& device = devices[index];
  if (device.ready) return PCOPS_OK;
  const std::lock_guard<std::mutex> lock(setup_mutex);
  if (device.ready) return PCOPS_OK;
  cudaFuncAttributes loaded;
  PCOPS_TRY(check(ctx, cudaFuncGetAttributes(&loaded, probe)));
  DeviceInfo& info = device.info;
  info.ampere = loaded.maxThreadsPerBlock >= kAmpere;
  info.wgmma = loaded.maxThreadsPerBlock == kWgmma;
  PCOPS_TRY(check(
      ctx, cudaDeviceGetAttribute(&info.multiprocessors, cudaDevAttrMultiProcessorCount, index)));
  PCOPS_TRY(check(ctx, cudaDeviceGetAttribute(&info.shared_bytes,
                                              cudaDevAttrMaxSharedMemoryPerBlockOptin, index)));
  int slowdown;
  PCOPS_TRY(check(
      ctx, cudaDeviceGetAttribute(&slowdown, cudaDevAttrSingleToDoublePrecisionPerfRatio, index)));
  info.quick_doubles = slowdown <= 4;
  PCOPS_TRY(check(ctx, allocate_fault_word(&device.fault_word)));
  device.ready = true;
  return PCOPS_OK;
}

const char* explain(cudaError_t error) {
  switch (error) {
    case cudaErrorInsufficientDriver:
    case cudaErrorUnsupportedPtxVersion:
      return "the NVIDIA driver is missing or older than the CUDA toolkit that built torch_pcops: "
             "update the driver, or build from source with an older toolkit. ROCm is not supported";
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorInvalidDeviceFunction:
      return "this build of torch_pcops has no code for this GPU: it needs compute capability 7.5 "
             "or newer; for such a GPU, build from source with it in TORCH_CUDA_ARCH_LIST";
    default:
      return cudaGetErrorString(error);
  }
}

}  // namespace

DeviceInfo device_info(const pcops_context* ctx) {
  DeviceInfo info = devices[ctx->device].info;
  if (pcops_cuda_baseline()) {
    info.shared_bytes =
        std::min(info.shared_bytes, info.ampere ? kAmpereSharedBytes : kTuringSharedBytes);
    info.wgmma = info.quick_doubles = false;
  }
  return info;
}

pcops_status check(pcops_context* ctx, cudaError_t error) {
  if (error == cudaSuccess) return PCOPS_OK;
  cudaGetLastError();  // so that the next call does not inherit it
  return pcops_fail(ctx, PCOPS_DEVICE_ERROR, explain(error));
}

// Lets `kernel` use all the shared memory that a block can have, and checks that `bytes` fit.
static pcops_status allow_shared_memory(pcops_context* ctx, const void* kernel, size_t bytes) {
  static std::map<std::pair<int, const void*>, int> static_bytes;
  const std::lock_guard<std::mutex> lock(setup_mutex);
  auto known = static_bytes.find({ctx->device, kernel});
  if (known == static_bytes.end()) {
    cudaFuncAttributes attributes;
    PCOPS_TRY(check(ctx, cudaFuncGetAttributes(&attributes, kernel)));
    const auto taken = static_cast<int>(attributes.sharedSizeBytes);
    PCOPS_TRY(check(ctx, cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                              devices[ctx->device].info.shared_bytes - taken)));
    known = static_bytes.insert({{ctx->device, kernel}, taken}).first;
  }
  if (known->second + bytes <= static_cast<size_t>(device_info(ctx).shared_bytes)) return PCOPS_OK;
  return pcops_fail(ctx, PCOPS_DEVICE_ERROR, "a kernel needs more shared memory than exists");
}

pcops_status launch_untyped(pcops_context* ctx, const void* kernel, const Shape& shape,
                            void** arguments) {
  if (shape.shared_bytes > 0) PCOPS_TRY(allow_shared_memory(ctx, kernel, shape.shared_bytes));
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  const cudaLaunchConfig_t config = {shape.grid,     shape.block,  shape.shared_bytes,
                                     stream_of(ctx), &cooperative, shape.cooperative ? 1U : 0U};
  return check(ctx, cudaLaunchKernelExC(&config, kernel, arguments));
}

}  // namespace pcops

#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)

const char* pcops_cuda_targets(void) { return TEXT(PCOPS_CUDA_TARGETS); }
int pcops_cuda_version(void) { return CUDART_VERSION; }

pcops_status pcops_cuda_set_device(pcops_context* ctx, int device, int* previous) {
  *previous = device;
  PCOPS_TRY(pcops::check(ctx, cudaGetDevice(previous)));
  if (*previous != device) PCOPS_TRY(pcops::check(ctx, cudaSetDevice(device)));
  return PCOPS_OK;
}

pcops_status pcops_cuda_open(pcops_context* ctx) {
  PCOPS_TRY(pcops::prepare(ctx, ctx->device));
  ctx->fault.word = pcops::devices[ctx->device].fault_word;
  return PCOPS_OK;
}

pcops_status pcops_cuda_wait(pcops_context* ctx, bool* waited) {
  cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
  PCOPS_TRY(pcops::check(ctx, cudaStreamIsCapturing(pcops::stream_of(ctx), &capture)));
  *waited = capture == cudaStreamCaptureStatusNone;
  return *waited ? pcops::check(ctx, cudaDeviceSynchronize()) : PCOPS_OK;
}
