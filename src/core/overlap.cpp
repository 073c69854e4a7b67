#include "core/overlap.hpp"

#include <algorithm>
#include <string>

#include "core/formats.hpp"

namespace fusenorm {
namespace {

// The offsets stride * (0 .. last), in bytes.
struct Axis {
  int64_t stride, last;
};

// Sums of one offset from each axis. Axes are kept longest stride first.
class Lattice {
 public:
  void add(Axis axis) {
    if (axis.stride == 0 || axis.last == 0) return;
    Axis* end = axes_.data() + count_;
    Axis* place = std::find_if(axes_.data(), end, [&](Axis a) { return a.stride <= axis.stride; });
    if (place != end && place->stride == axis.stride) {
      place->last += axis.last;
    } else {
      std::copy_backward(place, end, end + 1);
      *place = axis;
      ++count_;
    }
    reach_ += axis.stride * axis.last;
  }

  void add(const ConstView& view) {
    const int64_t size = size_of(view.dtype);
    add({1, size - 1});
    for (int axis = 0; axis < view.rank; ++axis) {
      add({view.strides[axis] * size, view.shape[axis] - 1});
    }
  }

  // Nested layouts leave two or three candidates an axis. Others could take very long, so past a
  // budget the answer is the cautious one.
  bool may_contain(int64_t offset) { return search(offset, 0, reach_); }

 private:
  // NOLINTNEXTLINE(misc-no-recursion): one level an axis.
  bool search(int64_t offset, int index, int64_t reach) {
    if (offset < 0 || offset > reach) return false;
    if (index == count_ || --budget_ < 0) return true;
    const Axis axis = axes_[index];
    const int64_t rest = reach - axis.stride * axis.last;
    const int64_t first = divide_up(std::max<int64_t>(offset - rest, 0), axis.stride);
    const int64_t last = std::min(axis.last, offset / axis.stride);
    for (int64_t step = first; step <= last; ++step) {
      if (search(offset - step * axis.stride, index + 1, rest)) return true;
    }
    return false;
  }

  std::array<Axis, 2 * max_rank + 1> axes_{};
  int count_ = 0;
  int64_t reach_ = 0;
  int64_t budget_ = int64_t{1} << 22;
};

bool same_elements(const ConstView& a, const ConstView& b) {
  if (a.data != b.data || size_of(a.dtype) != size_of(b.dtype) || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool share_memory(const ConstView& a, const ConstView& b) {
  const int64_t a_span = span(a);
  const int64_t b_span = span(b);
  const auto distance = static_cast<int64_t>(reinterpret_cast<std::uintptr_t>(b.data) -
                                             reinterpret_cast<std::uintptr_t>(a.data));
  if (a_span == 0 || b_span == 0 || distance >= a_span || -distance >= b_span) return false;
  // Counting b's bytes from its end makes "a's byte is b's byte" a sum of offsets from both.
  Lattice lattice;
  lattice.add(a);
  lattice.add(b);
  return lattice.may_contain(distance + b_span - 1);
}

}  // namespace

int64_t span(const ConstView& view) {
  int64_t last = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 0) return 0;
    last += view.strides[axis] * (view.shape[axis] - 1);
  }
  return (last + 1) * size_of(view.dtype);
}

void require_distinct_elements(const char* name, const ConstView& output) {
  if (span(output) == 0) return;
  for (int axis = 0; axis < output.rank; ++axis) {
    if (output.shape[axis] == 1) continue;
    int64_t covered = 0;
    for (int other = 0; other < output.rank; ++other) {
      if (other != axis && output.strides[other] <= output.strides[axis]) {
        covered += output.strides[other] * (output.shape[other] - 1);
      }
    }
    if (output.strides[axis] <= covered) {
      throw std::invalid_argument(std::string(name) +
                                  ": expected a place for each element, got strides that "
                                  "overlap, as an expanded tensor's do");
    }
  }
}

void require_apart(const char* name, const ConstView& output, const char* other_name,
                   const ConstView& other, Aliasing allowed) {
  const bool may_alias = allowed == Aliasing::exact;
  if ((may_alias && same_elements(output, other)) || !share_memory(output, other)) return;
  throw std::invalid_argument(std::string(name) + ": expected memory apart from " + other_name +
                              (may_alias ? ", or exactly the same" : "") + ", got an overlap");
}

}  // namespace fusenorm
