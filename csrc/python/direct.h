// Reads Python's arguments for a direct call: see binding/direct.h.
#pragma once

#include <pybind11/pybind11.h>

#include "binding/direct.h"

namespace pcops {

// A callable that runs a raw operator and returns true, or else returns false. It takes only
// arguments of exactly the expected types, and leaves conversions and errors to the dispatcher.
class DirectCall {
 public:
  // `plain` holds the two tensor classes that are taken. The descriptor `address` gives a tensor's
  // TensorImpl.
  DirectCall(const char* name, pybind11::tuple plain, pybind11::object address)
      : direct_(*pcops_direct(name)), plain_(std::move(plain)), address_(std::move(address)) {}

  bool operator()(const pybind11::tuple& given) const {
    if (given.size() != direct_.kinds.size()) return false;
    std::vector<Argument> arguments(given.size());
    for (size_t i = 0; i < arguments.size(); i++) {
      if (!read(PyTuple_GET_ITEM(given.ptr(), i), direct_.kinds[i], arguments[i])) return false;
    }
    const pybind11::gil_scoped_release released;
    return direct_.call(arguments.data());
  }

 private:
  static bool read(PyObject* value, int64_t& integer) {
    int overflow = 1;
    if (PyLong_CheckExact(value)) integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow == 0;
  }

  static bool read(PyObject* value, double& real) {
    if (PyFloat_CheckExact(value)) real = PyFloat_AS_DOUBLE(value);
    return PyFloat_CheckExact(value);
  }

  template <typename T>
  static bool read(PyObject* value, std::vector<T>& numbers) {
    if (!PyTuple_CheckExact(value) && !PyList_CheckExact(value)) return false;
    numbers.resize(PySequence_Fast_GET_SIZE(value));
    for (size_t i = 0; i < numbers.size(); i++) {
      if (!read(PySequence_Fast_GET_ITEM(value, i), numbers[i])) return false;
    }
    return true;
  }

  bool read(PyObject* value, void*& tensor) const {
    auto* type = reinterpret_cast<PyObject*>(Py_TYPE(value));
    if (type != PyTuple_GET_ITEM(plain_.ptr(), 0) && type != PyTuple_GET_ITEM(plain_.ptr(), 1))
      return false;
    PyObject* number = Py_TYPE(address_.ptr())->tp_descr_get(address_.ptr(), value, type);
    if (number == nullptr) throw pybind11::error_already_set();
    tensor = PyLong_AsVoidPtr(number);
    Py_DECREF(number);
    return true;
  }

  bool read(PyObject* value, Kind kind, Argument& argument) const {
    switch (kind) {
      case Kind::kTensor:
      case Kind::kMaybeTensor:
        return value == Py_None ? kind == Kind::kMaybeTensor : read(value, argument.tensor);
      case Kind::kBool:
        argument.integer = value == Py_True;
        return PyBool_Check(value);
      case Kind::kInteger:
        return read(value, argument.integer);
      case Kind::kReal:
        return read(value, argument.real);
      case Kind::kIntegers:
        return read(value, argument.integers);
      default:
        return read(value, argument.reals);
    }
  }

  const Direct& direct_;
  pybind11::tuple plain_;
  pybind11::object address_;
};

}  // namespace pcops
