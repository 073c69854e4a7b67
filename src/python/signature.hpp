// A call's signature: all that its checks and its plan depend on.
//
// It holds each option's value, and each tensor's dtype, device, rank, width, kind of layout and
// need of a gradient. Of the other sizes it holds only which are 0, 1 or equal to each other, and
// of a float only its sign and range. So a new batch size or scale is no new signature.
#pragma once

#include <array>

#include "python/torch.hpp"

namespace fusenorm::python {

// The objects of one call, by number: its arguments first, then what its plan adds.
class Slots {
 public:
  static constexpr int capacity = 128;

  Slots() {}  // NOLINT(modernize-use-equals-default): that would clear the array
  ~Slots();
  Slots(const Slots&) = delete;
  Slots& operator=(const Slots&) = delete;

  void add(PyObject* object);
  void add(PyObject* tensor, const DLTensor& described);
  void replace(int index, Owned object);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] PyObject* operator[](int index) const { return slots_[index].object; }
  const DLTensor& tensor(int index);

  // The memory from a buffer's first element on, once its plan has made or checked it.
  std::size_t& bytes(int index) { return slots_[index].bytes; }

 private:
  struct Slot {
    PyObject* object;
    bool described;
    DLTensor tensor;
    std::size_t bytes;
  };

  std::array<Slot, capacity> slots_;
  int size_ = 0;
};

class Signature {
 public:
  // `keywords` is a dict or None. `in_operator`, autograd and subclasses have had their say.
  Signature(PyObject* arguments, PyObject* keywords, bool in_operator);

  // False if a tensor is not plain, or an argument is of a type that no operation takes.
  [[nodiscard]] bool exists() const { return exists_ && device_.has_value(); }
  [[nodiscard]] Owned key() const;
  [[nodiscard]] DLDevice device() const { return device_.value_or(DLDevice{kDLCPU, 0}); }
  // The distinct leading sizes above 1, in the order that they came.
  [[nodiscard]] Shape sizes() const { return Shape(sizes_).first(size_count_); }

  // Its tensors, floats and records, each once.
  Slots slots;

 private:
  void write(std::string_view bytes);
  template <class... Values>
  void write_values(char tag, Values... values);
  void write_text(char tag, std::string_view text);

  void read(PyObject* object, bool in_record);
  void read_tensor(PyObject* object);
  bool is_repeated(PyObject* object);
  std::uint8_t number_of(std::int64_t size);

  bool in_operator_, differentiated_;
  bool exists_ = true;
  std::optional<DLDevice> device_;
  std::optional<int> first_rank_;
  std::optional<Shape> labels_;
  std::array<char, 2048> key_;
  std::size_t key_size_ = 0;
  std::array<std::int64_t, 32> sizes_;
  std::size_t size_count_ = 0;
};

}  // namespace fusenorm::python
