// The checks of a Call, and their messages.
#include <stdexcept>

#include "binding/call.h"
#include "common/base.h"

namespace pcops {
namespace {

struct TypeName {
  int32_t code;
  const char* name;
};

// In pcops_dtype's order.
const std::array<TypeName, PCOPS_BOOL + 1> kTypeNames = {{
    {aoti_torch_dtype_float32(), "float32"},
    {aoti_torch_dtype_float64(), "float64"},
    {aoti_torch_dtype_float16(), "float16"},
    {aoti_torch_dtype_bfloat16(), "bfloat16"},
    {aoti_torch_dtype_int8(), "int8"},
    {aoti_torch_dtype_int16(), "int16"},
    {aoti_torch_dtype_int32(), "int32"},
    {aoti_torch_dtype_int64(), "int64"},
    {aoti_torch_dtype_uint8(), "uint8"},
    {aoti_torch_dtype_uint16(), "uint16"},
    {aoti_torch_dtype_uint32(), "uint32"},
    {aoti_torch_dtype_uint64(), "uint64"},
    {aoti_torch_dtype_bool(), "bool"},
}};

void append(std::string& list, const char* separator, const std::string& item) {
  if (!list.empty()) list += separator;
  list += item;
}

std::string device_name(int device) {
  return device == PCOPS_CPU ? "cpu" : "cuda:" + std::to_string(device);
}

pcops_dtype checked_dtype(const char* op, const char* name, const Tensor& tensor, Types types) {
  const int32_t code = tensor.ask(aoti_torch_get_dtype);
  size_t found = 0;
  while (found < kTypeNames.size() && kTypeNames[found].code != code) found++;
  if ((types.bits >> found & 1U) != 0) return static_cast<pcops_dtype>(found);
  std::string expected;
  for (size_t i = 0; i < kTypeNames.size(); i++) {
    if ((types.bits >> i & 1U) != 0) append(expected, " or ", kTypeNames[i].name);
  }
  const char* got = found < kTypeNames.size() ? kTypeNames[found].name : "an unsupported dtype";
  raise(Error::kType, op, std::string(name) + " must be " + expected + ", got " + got);
}

}  // namespace

// An exception's type does not survive the stable ABI, so it travels in the text, and
// torch_pcops/_core/operator.py restores it.
void raise(Error error, const char* op, const std::string& why) {
  static constexpr std::array kNames = {"ValueError",       "TypeError",    "IndexError",
                                        "OutOfMemoryError", "RuntimeError", "KeyboardInterrupt"};
  throw std::runtime_error(std::string("[") + kNames[static_cast<size_t>(error)] + "] " + op +
                           ": " + why);
}

Array Call::unwrap(const char* name, const Tensor& tensor, Types types, Shape shape, bool written) {
  if (!tensor.defined()) {
    raise(Error::kType, op_, std::string(name) + " must be a tensor, got None");
  }
  check_device(name, tensor);
  const pcops_dtype dtype = checked_dtype(op_, name, tensor, types);
  if (tensor.ask(aoti_torch_get_layout) != aoti_torch_layout_strided() ||
      !tensor.ask(aoti_torch_is_contiguous)) {
    raise(Error::kValue, op_, std::string(name) + " must be dense and contiguous");
  }
  check_shape(name, tensor, shape);
  // Asking for a mutable pointer would copy a copy-on-write input.
  void* data = written ? tensor.ask(torch_get_mutable_data_ptr)
                       : const_cast<void*>(tensor.ask(torch_get_const_data_ptr));
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const int64_t element = pcops_dtype_size(dtype);
  const int64_t count = tensor.ask(aoti_torch_get_numel);
  const int64_t last = tensor.ask(aoti_torch_get_storage_offset) + count;
  if (count > 0 && last * element > tensor.ask(aoti_torch_get_storage_size)) {
    raise(Error::kValue, op_, std::string(name) + " is larger than its storage");
  }
  if (begin % element != 0) {
    raise(Error::kValue, op_, std::string(name) + " must be aligned to its element size");
  }
  check_overlap({name, begin, begin + static_cast<uintptr_t>(count * element), written});
  return {data, dtype};
}

void Call::check_device(const char* name, const Tensor& tensor) {
  const int32_t type = tensor.ask(aoti_torch_get_device_type);
  const bool cuda = type == aoti_torch_device_type_cuda();
  if (!cuda && type != aoti_torch_device_type_cpu()) {
    raise(Error::kValue, op_, std::string(name) + " must be on the CPU or a CUDA device");
  }
  const int device = cuda ? tensor.ask(aoti_torch_get_device_index) : PCOPS_CPU;
  if (span_count_ > 0 && device != device_) {
    raise(Error::kValue, op_,
          std::string(name) + " must be on " + device_name(device_) + " like " + spans_[0].name +
              ", got " + device_name(device));
  }
  device_ = device;
}

void Call::check_shape(const char* name, const Tensor& tensor, Shape shape) const {
  const auto rank = static_cast<size_t>(tensor.dim());
  const int64_t* sizes = tensor.ask(aoti_torch_get_sizes);
  bool matches = rank == shape.size();
  for (size_t i = 0; matches && i < rank; i++) {
    const Extent& extent = shape.begin()[i];
    if (extent.dim != nullptr && extent.dim->size < 0) extent.dim->size = sizes[i];
    matches = sizes[i] == (extent.dim != nullptr ? extent.dim->size : extent.size);
  }
  if (matches) return;
  std::string expected;
  std::string got;
  for (const Extent& extent : shape) {
    append(expected, ", ", extent.dim != nullptr ? extent.dim->name : std::to_string(extent.size));
    if (extent.dim != nullptr && extent.dim->size >= 0) {
      append(expected, "=", std::to_string(extent.dim->size));
    }
  }
  for (size_t i = 0; i < rank; i++) append(got, ", ", std::to_string(sizes[i]));
  raise(Error::kValue, op_,
        std::string(name) + " must have shape (" + expected + "), got (" + got + ")");
}

void Call::check_overlap(const Span& span) {
  for (size_t i = 0; i < span_count_; i++) {
    const Span& other = spans_[i];
    if ((span.written || other.written) &&
        std::max(span.begin, other.begin) < std::min(span.end, other.end)) {
      raise(Error::kValue, op_, std::string(span.name) + " must not overlap " + other.name);
    }
  }
  spans_.at(span_count_++) = span;
}

int64_t Call::within(const char* name, int64_t value, int64_t low, int64_t high) const {
  if (value < low || value > high) {
    raise(Error::kValue, op_,
          std::string(name) + " must be from " + std::to_string(low) + " to " +
              std::to_string(high) + ", got " + std::to_string(value));
  }
  return value;
}

}  // namespace pcops
