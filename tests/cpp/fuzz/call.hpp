// Draws a call's arguments from the fuzzer's bytes.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <fusenorm/fusenorm.hpp>
#include <numeric>
#include <vector>

#include "core/formats.hpp"

namespace fusenorm {

inline constexpr int64_t arena_bytes = 1 << 18;
using Shape = std::vector<int64_t>;

// Thrown for a view that would leave the arena, which no library could detect.
struct OutOfBounds {};

inline void for_each_offset(const View& view, const std::function<void(int64_t)>& visit,
                            int axis = 0, int64_t offset = 0) {
  if (axis == view.rank) return visit(offset * size_of(view.dtype));
  for (int64_t i = 0; i < view.shape[axis]; ++i)
    for_each_offset(view, visit, axis + 1, offset + i * view.strides[axis]);
}

// Draws one call's arguments. The same bytes give the same call, in the arena or on dense copies.
class Call {
 public:
  Call(const uint8_t* data, std::size_t size, char* arena, bool copies)
      : draw(data, size), arena_(arena), copies_(copies) {
    for (int axis = between(0, 4); axis > 0; --axis) shape.push_back(between(0, 5));
    shape.push_back(int64_t{between(0, 40)} * draw.PickValueInArray({1, 2, 8, 32}));
    dtype = static_cast<DType>(between(0, 2));
    context = {.device = flag() ? Device::cuda : Device::cpu, .threads = 1};
  }

  int between(int least, int most) { return draw.ConsumeIntegralInRange(least, most); }
  bool flag() { return draw.ConsumeBool(); }
  bool rarely() { return between(0, 31) == 31; }
  float number(float usual) {
    return rarely() ? reinterpret_bits<float>(draw.ConsumeIntegral<uint32_t>()) : usual;
  }

  View tensor(Shape sizes, DType type, bool written, bool dense_only = false) {
    if (rarely()) sizes[between(0, static_cast<int>(sizes.size()) - 1)] = between(-1, 9);
    View view{.dtype = rarely() ? static_cast<DType>(between(0, 9)) : type,
              .rank = static_cast<int>(sizes.size())};
    View packed = view;
    int64_t stride = 1, count = 1, last = 0;
    for (int axis = view.rank - 1; axis >= 0; --axis) {
      if (!dense_only && between(0, 7) == 7)
        stride = flag() ? between(-1, 70) : stride + between(1, 16);
      view.shape[axis] = packed.shape[axis] = sizes[axis];
      view.strides[axis] = stride;
      packed.strides[axis] = count;
      last += std::max<int64_t>(stride * (sizes[axis] - 1), 0);
      stride *= std::max<int64_t>(sizes[axis], 1);
      count *= std::max<int64_t>(sizes[axis], 1);
    }
    const int64_t size = size_of(view.dtype);
    if (between(0, 7) == 7) next_ = flag() ? previous_ : between(0, static_cast<int>(next_));
    previous_ = next_;
    view.data = arena_ + next_;
    next_ = round_up(next_ + (last + 1) * size, 16) + (between(0, 7) == 7 ? size : 0);
    if (next_ > arena_bytes || count > arena_bytes) throw OutOfBounds{};
    if (copies_) {
      char* target = buffers_.emplace_back(count * size).data();
      packed.data = target;
      const bool unread = std::ranges::min(view.strides) < 0;  // or the call had been refused
      for_each_offset(view, [&](int64_t offset) {
        if (!unread) std::memcpy(target, static_cast<char*>(view.data) + offset, size);
        target += size;
      });
      view = packed;
    }
    if (written) outputs.push_back(view);
    return view;
  }

  View input() { return tensor(shape, dtype, false); }
  View output() { return tensor(shape, dtype, true); }
  View maybe_input() { return flag() ? input() : View{}; }
  View maybe_output() { return flag() ? output() : View{}; }
  View columns(bool written) {
    return flag() ? tensor({shape.back()}, flag() ? DType::float32 : dtype, written) : View{};
  }

  // Of a modulation: some of the leading sizes are 1. Its gradient has ones from some axis on.
  View broadcast(bool written) {
    Shape sizes = shape;
    const int kept = between(0, 4);
    for (int axis = 0; axis + 1 < std::ssize(sizes); ++axis) {
      if (written ? axis >= kept : flag()) sizes[axis] = 1;
    }
    return flag() ? tensor(sizes, flag() ? DType::float32 : dtype, written, written) : View{};
  }

  View numbers(bool written, DType type = DType::float32) {
    Shape rows = shape;
    rows.back() = 1;
    return flag() ? tensor(rows, type, written) : View{};
  }
  View scalar(bool written) { return flag() ? tensor({1}, DType::float32, written) : View{}; }

  View labels() {
    Shape rows = shape;
    rows.back() = 1;
    return integers(rows, flag() ? DType::int64 : DType::int32, shape.back());
  }

  // The arena's bytes are no small integers, so these lie outside it. Some are -1, or out of range.
  View integers(const Shape& sizes, DType type, int64_t end) {
    View view{.dtype = type, .rank = static_cast<int>(sizes.size())};
    std::copy(sizes.begin(), sizes.end(), view.shape.begin());
    int64_t count = 1;
    for (int axis = view.rank - 1; axis >= 0; count *= view.shape[axis--])
      view.strides[axis] = count;
    const int size = size_of(view.dtype), spare = rarely() ? 3 : 1;
    const int64_t step = between(1, 99);
    view.data = buffers_.emplace_back(count * size).data();
    for (int64_t index = 0; index < count; ++index) {
      const int64_t label = (index + 1) * step % (end + spare) - (spare + 1) / 2;
      std::memcpy(static_cast<char*>(view.data) + index * size, &label, size);
    }
    return view;
  }

  View statistics(Shape rows, int64_t each, bool written) {
    rows.back() = each;
    return tensor(rows, DType::float32, written, true);
  }

  Fp8Tensor fp8(bool written) {
    Fp8Options options{
        .group = rarely() ? between(-1, 300) : draw.PickValueInArray({128, 32, 64, 0}),
        .power_of_two = flag(),
        .layout = static_cast<ScaleLayout>(between(0, 5)),
        .fixed_scale = rarely(),
        .min_amax = number(1e-4F)};
    Shape packed = shape;
    DType type = flag() ? DType::float8_e5m2 : DType::float8_e4m3;
    if (flag()) {
      options.format = static_cast<Format>(between(1, 6));
      type = options.format == Format::int8 ? DType::int8 : DType::float4_e2m1x2;
      if (!rarely()) options.layout = flag() ? ScaleLayout::mx : ScaleLayout::row;
      if (type != DType::int8) packed.back() /= 2;
      if (options.format == Format::nvfp4) {
        static const float global = 300;
        options.global_scale = &global;
        options.group = 16;
      }
    }
    int64_t rows = 1;
    for (std::size_t axis = 0; axis + 1 < shape.size(); ++axis) rows *= shape[axis];
    const auto bytes = static_cast<int64_t>(scale_bytes(rows, shape.back(), options));
    const bool floats =
        options.layout < ScaleLayout::packed_ue8m0 && options.format < Format::nvfp4;
    const View data = tensor(packed, type, written);
    const View scales =
        tensor({floats ? bytes / 4 : bytes}, floats ? DType::float32 : DType::float8_e4m3,
               written && !options.fixed_scale, true);
    return {data, scales.data,
            static_cast<std::size_t>(std::max<int64_t>(scales.shape[0], 0) * size_of(scales.dtype)),
            options};
  }

  Output sink() { return flag() ? Output{maybe_output(), fp8(true)} : Output{output()}; }

  Context with_workspace() {
    std::vector<char>& memory = buffers_.emplace_back(rarely() ? 64 : 1 << 20);
    context.workspace = memory.data();
    context.workspace_bytes = memory.size();
    return context;
  }

  FuzzedDataProvider draw;
  Shape shape;
  DType dtype;
  Context context;
  std::vector<View> outputs;

 private:
  char* arena_;
  bool copies_;
  int64_t next_ = 0, previous_ = 0;
  std::deque<std::vector<char>> buffers_;
};

// Draws an operation too, and makes the call.
void run_any(Call& call);

}  // namespace fusenorm
