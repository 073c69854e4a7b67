// All that a call does once it is checked, recorded once for each signature: steps before the
// kernel, its buffers, the kernel, and steps that make the result. Each puts an object in a slot.
// python/fusenorm/_dispatch/plans.py records it.
#pragma once

#include "python/call.hpp"

namespace fusenorm::python {

class Plan {
 public:
  // _C.pyi names the parts.
  explicit Plan(PyObject* parts);

  // Nothing, before any write, if one of the caller's buffers is not laid out as expected.
  std::optional<Owned> run(Signature& signature) const;

  // Checks the arguments in Python, whose errors use the caller's names for them.
  void explain(PyObject* arguments, PyObject* keywords) const;

 private:
  // A size, as arithmetic on the signature's sizes, in postfix order.
  class Size {
   public:
    explicit Size(PyObject* expression) { append(expression); }
    [[nodiscard]] std::int64_t evaluate(Shape sizes) const;

   private:
    void append(PyObject* expression);

    std::vector<std::pair<char, std::int64_t>> operations_;
  };

  struct Buffer {
    int slot;
    PyObject* dtype;  // None for a tensor of the caller's
    int element_size;
    std::vector<Size> shape;
    std::optional<Size> pitch;  // between the columns of a column-major matrix
  };

  // A tuple; or with a function a call; or with names too an instance of that class.
  struct Step {
    int slot;
    PyObject *function, *names;
    std::vector<int> arguments;
  };

  static std::vector<Step> read_steps(PyObject* steps);
  static void take(const Step& step, Slots& slots);
  static bool provide(const Buffer& buffer, Signature& signature, const OnDevice& device);

  Owned parts_;  // keeps every other object alive
  Binding::Function kernel_;
  std::vector<PyObject*> constants_;
  std::vector<Field> fields_;
  std::vector<Step> before_, after_;
  std::vector<Buffer> buffers_;
  int result_;
  PyObject* explain_;
  std::string_view label_;  // for a profiler
};

}  // namespace fusenorm::python
