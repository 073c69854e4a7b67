// The extension module. python/fusenorm/_C.pyi describes its functions.
#include <cstdlib>
#include <memory>

#include "core/overlap.hpp"
#include "cpu/kernels.hpp"
#include "cuda/fault.hpp"
#include "ops/adamw/binding.hpp"
#include "python/outline.hpp"
#include "python/plan.hpp"

namespace fusenorm::python {
namespace {

using Arguments = std::span<PyObject* const>;

constexpr const char* plan_name = "fusenorm plan";

PyObject* to_python(std::string_view text) {
  return PyUnicode_FromStringAndSize(text.data(), static_cast<Py_ssize_t>(text.size()));
}

PyObject* to_python(bool flag) { return PyBool_FromLong(static_cast<long>(flag)); }

const Plan& plan_in(PyObject* capsule) {
  const void* plan = PyCapsule_GetPointer(capsule, plan_name);
  if (plan == nullptr) throw PythonError{};
  return *static_cast<const Plan*>(plan);
}

PyObject* make_plan(Arguments given) {
  auto plan = std::make_unique<Plan>(
      make_tuple(given.size(), [&](std::size_t index) { return Py_NewRef(given[index]); }).get());
  PyObject* capsule = checked(PyCapsule_New(plan.get(), plan_name, [](PyObject* self) {
    delete static_cast<Plan*>(PyCapsule_GetPointer(self, plan_name));
  }));
  std::ignore = plan.release();
  return capsule;
}

PyObject* run_planned(Arguments given, bool in_operator) {
  Signature signature(given[1], given[2], in_operator);
  PyObject* found = signature.exists() ? PyDict_GetItem(given[0], signature.key().get()) : nullptr;
  if (found == nullptr || found == Py_None) return Py_NewRef(Py_NotImplemented);
  const Owned kept(Py_NewRef(found));  // another thread may empty the dict while the kernel runs
  const Plan& plan = plan_in(found);
  try {
    std::optional<Owned> result = plan.run(signature);
    return result ? result->release() : Py_NewRef(Py_NotImplemented);
  } catch (const std::invalid_argument&) {
    plan.explain(given[1], given[2]);
    throw;
  }
}

PyObject* replay(Arguments given) {
  const Observers observers;
  return observers.any() ? Py_NewRef(Py_NotImplemented) : run_planned(given, false);
}

PyObject* replay_in_operator(Arguments given) { return run_planned(given, true); }

PyObject* read_signature(Arguments given) {
  const Signature signature(given[0], given[1], given[2] == Py_True);
  if (!signature.exists()) return Py_NewRef(Py_None);
  const Owned slots = make_tuple(signature.slots.size(), [&](std::size_t index) {
    return Py_NewRef(signature.slots[static_cast<int>(index)]);
  });
  const Owned sizes = make_tuple(signature.sizes().size(), [&](std::size_t index) {
    return PyLong_FromLongLong(signature.sizes()[index]);
  });
  return PyTuple_Pack(3, signature.key().get(), slots.get(), sizes.get());
}

PyObject* is_observed(Arguments /*given*/) { return to_python(Observers().any()); }

PyObject* is_plain(Arguments given) {
  return to_python(has_plain_type(given[0]) && describe_if_plain(given[0]));
}

PyObject* make_outline(Arguments given) {
  const auto depth = static_cast<int>(to_integer(given[2]));
  return PyLong_FromUnsignedLongLong(outline(given[0], given[1], depth));
}

PyObject* check_overlaps(Arguments given) {
  struct Named {
    const char* name;
    ConstView view;
    bool written, rows;
  };
  std::vector<Named> tensors;
  for_each_item(given[0], [&](PyObject* named) {
    DLTensor tensor = describe(item(named, 1));
    // Only the size of an element matters, and the core knows no dtypes of scales.
    tensor.dtype.code = tensor.dtype.bits <= 8 ? kDLFloat8_e4m3fn : kDLFloat;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): Python ends its texts with a null.
    tensors.push_back({to_text(item(named, 0)).data(), view_of(tensor), item(named, 2) == Py_True,
                       item(named, 3) == Py_True});
  });
  for (const Named& output : tensors) {
    if (!output.written) continue;
    require_distinct_elements(output.name, output.view);
    for (const Named& other : tensors) {
      if (&other == &output) continue;
      require_apart(output.name, output.view, other.name, other.view,
                    other.rows && !other.written ? Aliasing::exact : Aliasing::forbidden);
    }
  }
  return Py_NewRef(Py_None);
}

PyObject* gradient_norm(Arguments given) {
  const Profiled profiled("gradient_norm");
  return take_gradient_norm(given);
}

PyObject* adamw_step(Arguments given) {
  const Profiled profiled("adamw_step");
  return take_adamw_step(given);
}

// What a signature sees, which os.environ may not.
PyObject* backend_variable(Arguments /*given*/) {
  const char* value = std::getenv("FUSENORM_BACKEND");
  return PyUnicode_DecodeFSDefault(value == nullptr ? "" : value);
}

template <std::string_view (*kFunction)()>
PyObject* text_of(Arguments /*given*/) {
  return to_python(kFunction());
}

PyObject* gpu_fault(Arguments given) {
  return to_python(cuda::fault_of(static_cast<int>(to_integer(given[0]))));
}

PyObject* use_instruction_set(Arguments given) {
  return to_python(cpu::use_instruction_set(to_text(given[0])));
}

// Makes a Python function of a C++ one, and Python exceptions of what it throws.
template <PyObject* (*kFunction)(Arguments), Py_ssize_t kCount>
PyObject* translate(PyObject* /*module*/, PyObject* const* items, Py_ssize_t count) {
  try {
    if (count == kCount) return kFunction({items, kCount});
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", kCount, count);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <PyObject* (*kFunction)(Arguments), Py_ssize_t kCount>
PyMethodDef method(const char* name) noexcept {
  const auto erased = reinterpret_cast<void (*)()>(translate<kFunction, kCount>);
  return {name, reinterpret_cast<PyCFunction>(erased), METH_FASTCALL, nullptr};
}

PyObject* create_module() {
  static std::array methods{method<make_plan, 9>("plan"),
                            method<replay, 3>("replay"),
                            method<replay_in_operator, 3>("replay_in_operator"),
                            method<read_signature, 3>("signature"),
                            method<is_observed, 0>("is_observed"),
                            method<is_plain, 1>("is_plain"),
                            method<make_outline, 3>("outline"),
                            method<check_overlaps, 1>("check_overlaps"),
                            method<gradient_norm, 2>("gradient_norm"),
                            method<adamw_step, 4>("adamw_step"),
                            method<backend_variable, 0>("backend_variable"),
                            method<text_of<version>, 0>("version"),
                            method<text_of<cuda_architectures>, 0>("cuda_architectures"),
                            method<text_of<cpu_instruction_set>, 0>("cpu_instruction_set"),
                            method<gpu_fault, 1>("gpu_fault"),
                            method<use_instruction_set, 1>("use_instruction_set"),
                            PyMethodDef{}};
  static PyModuleDef definition{PyModuleDef_HEAD_INIT, "fusenorm._C", nullptr, -1, methods.data()};
  try {
    connect_to_torch();
  } catch (const PythonError&) {
    return nullptr;
  }
  return PyModule_Create(&definition);
}

}  // namespace
}  // namespace fusenorm::python

#ifdef FUSENORM_EMULATED
PyMODINIT_FUNC PyInit__emulated() { return fusenorm::python::create_module(); }
#else
// NOLINTNEXTLINE(bugprone-reserved-identifier): Python chooses this name.
PyMODINIT_FUNC PyInit__C() { return fusenorm::python::create_module(); }
#endif
