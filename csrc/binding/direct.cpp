// The table of direct calls, and the tensors that they take.
#include <map>
#include <string>

#include "binding/bind.h"

namespace pcops {
namespace {

// Python makes no direct call unless this is the address of the tensor's TensorImpl.
int64_t first_word(const torch::stable::Tensor& tensor) {
  return *reinterpret_cast<int64_t*>(tensor.get());
}

// A lazily zero tensor's storage has a size, but starts at address 0.
bool has_memory(const Tensor& tensor, int64_t bytes) {
  void* data = nullptr;
  return bytes > 0 && aoti_torch_get_data_ptr(tensor.get(), &data) == AOTI_TORCH_SUCCESS &&
         reinterpret_cast<uintptr_t>(data) > static_cast<uintptr_t>(bytes);
}

}  // namespace

Direct* pcops_direct(const char* name) {
  static std::map<std::string, Direct> table;
  return &table[name];
}

// The dispatcher handles meta tensors, and lazily zero or negated ones. The imaginary part
// of a conjugate is negated, and is contiguous only if it has one element.
bool is_plain(Argument& argument) {
  if (argument.tensor == nullptr) return true;
  const Tensor tensor(argument);
  const int32_t device = tensor.ask(aoti_torch_get_device_type);
  const int64_t count = tensor.ask(aoti_torch_get_numel);
  int64_t bytes = 0;
  return (device == aoti_torch_device_type_cuda() || device == aoti_torch_device_type_cpu()) &&
         tensor.ask(aoti_torch_get_layout) == aoti_torch_layout_strided() &&
         aoti_torch_get_storage_size(tensor.get(), &bytes) == AOTI_TORCH_SUCCESS &&
         (count == 0 || has_memory(tensor, bytes)) &&
         (count != 1 || tensor.ask(aoti_torch_get_dtype) == aoti_torch_dtype_int64());
}

STABLE_TORCH_LIBRARY_FRAGMENT(torch_pcops_raw, m) { m.def("first_word(Tensor tensor) -> int"); }
STABLE_TORCH_LIBRARY_IMPL(torch_pcops_raw, CompositeExplicitAutograd, m) {
  m.impl("first_word", TORCH_BOX(&first_word));
}

}  // namespace pcops
