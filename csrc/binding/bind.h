// Registers a raw operator, both with PyTorch's dispatcher and for direct calls.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "binding/direct.h"

// Registers the function `name` with the given argument list.
#define PCOPS_BIND(name, arguments)                                                           \
  STABLE_TORCH_LIBRARY_FRAGMENT(torch_pcops_raw, m) { m.def(#name "(" arguments ") -> ()"); } \
  STABLE_TORCH_LIBRARY_IMPL(torch_pcops_raw, CompositeExplicitAutograd, m) {                  \
    m.impl(#name, TORCH_BOX(&Entries<name>::dispatched));                                     \
    *pcops_direct(#name) = Entries<name>::direct();                                           \
  }

namespace pcops {

// A borrowed tensor. To own one that Python holds would take the interpreter's lock twice.
class Tensor {
 public:
  Tensor(const torch::stable::Tensor& owner) : handle_(owner.get()) {}
  // A handle points to an at::Tensor, which is a pointer to its TensorImpl and nothing more.
  explicit Tensor(Argument& argument)
      : handle_(reinterpret_cast<AtenTensorHandle>(&argument.tensor)) {}

  template <typename T>
  T ask(AOTITorchError (*getter)(AtenTensorHandle, T*)) const {
    T value{};
    TORCH_ERROR_CODE_CHECK(getter(handle_, &value));
    return value;
  }
  AtenTensorHandle get() const { return handle_; }
  bool defined() const { return ask(aoti_torch_is_defined); }
  int64_t dim() const { return ask(aoti_torch_get_dim); }
  bool is_cpu() const { return ask(aoti_torch_get_device_type) == aoti_torch_device_type_cpu(); }

 private:
  AtenTensorHandle handle_;
};

using MaybeTensor = std::optional<Tensor>;
using Integers = std::vector<int64_t>;
using Reals = std::vector<double>;

// Whether an argument means the same without the dispatcher.
bool is_plain(Argument& argument);

// A parameter's type for the dispatcher, and its kind and value in a direct call.
template <typename T>
struct Parameter;
#define PCOPS_PARAMETER(Type, Owner, kind, value)   \
  template <>                                       \
  struct Parameter<Type> {                          \
    using Dispatched = Owner;                       \
    static constexpr Kind kKind = Kind::kind;       \
    static Type from(Argument& a) { return value; } \
  };
PCOPS_PARAMETER(Tensor, torch::stable::Tensor, kTensor, Tensor(a))
PCOPS_PARAMETER(MaybeTensor, std::optional<torch::stable::Tensor>, kMaybeTensor,
                a.tensor ? MaybeTensor(Tensor(a)) : std::nullopt)
PCOPS_PARAMETER(int64_t, int64_t, kInteger, a.integer)
PCOPS_PARAMETER(bool, bool, kBool, a.integer != 0)
PCOPS_PARAMETER(double, double, kReal, a.real)
PCOPS_PARAMETER(Integers, Integers, kIntegers, std::move(a.integers))
PCOPS_PARAMETER(Reals, Reals, kReals, std::move(a.reals))
#undef PCOPS_PARAMETER

template <auto kFunction>
struct Entries;

template <typename... Types, void (*kFunction)(Types...)>
struct Entries<kFunction> {
  static void dispatched(const typename Parameter<std::decay_t<Types>>::Dispatched&... arguments) {
    kFunction(arguments...);
  }

  static bool call(Argument* arguments) {
    if (!std::all_of(arguments, arguments + sizeof...(Types), is_plain)) return false;
    [&]<size_t... kPlaces>(std::index_sequence<kPlaces...>) {
      kFunction(Parameter<std::decay_t<Types>>::from(arguments[kPlaces])...);
    }(std::index_sequence_for<Types...>());
    return true;
  }

  static Direct direct() { return {{Parameter<std::decay_t<Types>>::kKind...}, call}; }
};

}  // namespace pcops
