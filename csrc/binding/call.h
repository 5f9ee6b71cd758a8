// One call of a raw operator: checks its tensors, unwraps them, and runs the C entry point.
//
// Raw operators live in torch.ops.torch_pcops_raw. They fill the tensors they are given and
// return nothing. No argument can make one touch memory that is not its own.
#pragma once

#include <array>
#include <atomic>
#include <initializer_list>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "binding/bind.h"
#include "pcops/core.h"

namespace pcops {

// A set of element types.
struct Types {
  uint32_t bits;
  constexpr Types(pcops_dtype dtype) : bits(1U << dtype) {}
  constexpr Types(std::initializer_list<Types> sets) : bits(0) {
    for (const Types set : sets) bits |= set.bits;
  }
};

inline constexpr Types kReals = {PCOPS_F32, PCOPS_F64};
inline constexpr Types kFloats = {kReals, PCOPS_F16, PCOPS_BF16};
inline constexpr Types kIndices = {PCOPS_I32, PCOPS_I64};
inline constexpr Types kIntegers = {kIndices,  PCOPS_I8,  PCOPS_I16, PCOPS_U8,
                                    PCOPS_U16, PCOPS_U32, PCOPS_U64};

// A named size. The first tensor that has it sets it, and the later ones must agree.
struct Dim {
  const char* name;
  int64_t size = -1;
  operator int64_t() const { return size; }
};

// One entry of an expected shape: a Dim or a number.
struct Extent {
  Extent(Dim& named) : dim(&named) {}
  Extent(int64_t fixed) : size(fixed) {}
  Dim* dim = nullptr;
  int64_t size = 0;
};
using Shape = std::initializer_list<Extent>;

// A checked, contiguous tensor. `data` is null if it was left out, and may be if it is empty.
struct Array {
  void* data = nullptr;
  pcops_dtype dtype = PCOPS_I64;
  pcops_indices indices() const { return {data, dtype}; }
  template <typename T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// The Python exception that an error becomes.
enum class Error : uint8_t { kValue, kType, kIndex, kOutOfMemory, kRuntime, kInterrupt };

[[noreturn]] void raise(Error error, const char* op, const std::string& why);

class Call {
 public:
  // `op` is a string literal: the public name that errors and deferred faults carry.
  explicit Call(const char* op) : op_(op) {}
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  // The first tensor sets the device. An output may overlap no other tensor.
  Array in(const char* name, const Tensor& tensor, Types types, Shape shape) {
    return unwrap(name, tensor, types, shape, false);
  }
  Array out(const char* name, const Tensor& tensor, Types types, Shape shape) {
    return unwrap(name, tensor, types, shape, true);
  }
  Array in(const char* name, const MaybeTensor& tensor, Types types, Shape shape) {
    return tensor ? in(name, *tensor, types, shape) : Array{};
  }
  Array out(const char* name, const MaybeTensor& tensor, Types types, Shape shape) {
    return tensor ? out(name, *tensor, types, shape) : Array{};
  }

  // Returns `value`, or raises ValueError if it lies outside [low, high].
  int64_t within(const char* name, int64_t value, int64_t low, int64_t high) const;

  template <typename Args>
  void run(pcops_status (*entry)(pcops_context*, const Args*), const Args& args) {
    const auto untyped = [&](pcops_context* ctx) { return entry(ctx, &args); };
    execute([](pcops_context* ctx,
               const void* bound) { return (*static_cast<decltype(&untyped)>(bound))(ctx); },
            &untyped);
  }

  // Raises the oldest fault that a GPU has met for this thread, if there is one.
  void raise_faults(int device, bool of_any_thread) const;

 private:
  struct Span {
    const char* name;
    uintptr_t begin, end;
    bool written;
  };

  Array unwrap(const char* name, const Tensor& tensor, Types types, Shape shape, bool written);
  void check_device(const char* name, const Tensor& tensor);
  void check_shape(const char* name, const Tensor& tensor, Shape shape) const;
  void check_overlap(const Span& span);
  void execute(pcops_status (*entry)(pcops_context*, const void*), const void* bound);
  void check(pcops_status status, const pcops_context& ctx) const;
  void open_device(pcops_context& ctx, int* previous, bool of_any_thread) const;
  static bool is_stopped(void* owner);
  static void* allocate(void* owner, size_t bytes);

  const char* op_;
  int device_ = PCOPS_CPU;
  std::array<Span, 24> spans_;
  size_t span_count_ = 0;
  std::vector<torch::stable::Tensor> scratch_;
  size_t refused_bytes_ = 0;
  std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<bool> stopped_ = false;
  int64_t asked_at_ = 0;
};

}  // namespace pcops
