// A way into the raw operators that skips PyTorch's dispatcher, which takes as long as a launch.
//
// It names neither Python nor libtorch: python/direct.h reads the arguments, and binding/bind.h
// registers every operator.
#pragma once

#include <cstdint>
#include <vector>

#include "pcops/core.h"

namespace pcops {

enum class Kind : uint8_t { kTensor, kMaybeTensor, kInteger, kBool, kReal, kIntegers, kReals };

// Only the member of its kind is set.
struct Argument {
  void* tensor = nullptr;  // a borrowed TensorImpl, or null for None
  int64_t integer = 0;
  double real = 0;
  std::vector<int64_t> integers;
  std::vector<double> reals;
};

struct Direct {
  std::vector<Kind> kinds;
  // Returns false, having done nothing, if a tensor is one that only the dispatcher can handle.
  bool (*call)(Argument* arguments);
};

// The entry of the raw operator `name`, empty until that is registered.
PCOPS_API Direct* pcops_direct(const char* name);

}  // namespace pcops
