// A libFuzzer target: any call is refused or correct. It reaches C++ through the C interface.
//
// All views lie in one small arena, so they often overlap. A refused call must leave the arena as
// it was. Any other must change nothing but its outputs, and give them the bits that the same call
// gives on dense copies that lie apart; the other tests hold those against the references.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <fusenorm/fusenorm.hpp>
#include <numeric>
#include <vector>

#include "core/formats.hpp"

namespace fusenorm {
namespace {

constexpr int64_t arena_bytes = 1 << 18;
using Shape = std::vector<int64_t>;

// Thrown for a view that would leave the arena, which no library could detect.
struct OutOfBounds {};

void require(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "fuzz: %s\n", fault);
  std::abort();
}

void for_each_offset(const View& view, const std::function<void(int64_t)>& visit, int axis = 0,
                     int64_t offset = 0) {
  if (axis == view.rank) return visit(offset * size_of(view.dtype));
  for (int64_t i = 0; i < view.shape[axis]; ++i)
    for_each_offset(view, visit, axis + 1, offset + i * view.strides[axis]);
}

bool is_nan(DType dtype, const char* bytes) {
  if (dtype >= DType::int32) return false;
  uint32_t code = 0;
  std::memcpy(&code, bytes, size_of(dtype));
  if (dtype == DType::float16) return (code & 0x7FFF) > 0x7C00;
  if (dtype == DType::bfloat16) code <<= 16;
  return size_of(dtype) > 1 && (code & magnitude_mask) > infinity_bits;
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
    View view{.dtype = rarely() ? static_cast<DType>(between(0, 8)) : type,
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

// Braced initialisers draw from left to right.
void norm(Call& c) {
  NormInputs in{.kind = static_cast<Norm>(c.between(0, 3)),
                .x = c.input(),
                .x2 = c.maybe_input(),
                .residual = c.maybe_input(),
                .weight = c.columns(false),
                .bias = c.columns(false),
                .eps = c.number(1e-6F),
                .weight_offset = c.number(0),
                .out_scale = c.number(1),
                .round_before_weight = c.flag(),
                .round_sum = c.flag(),
                .shift = c.maybe_input()};
  if (c.rarely()) in.x_scale = c.number(2);
  const bool modulated = c.flag();
  if (modulated) {
    in.scale = c.broadcast(false);
    in.shift = c.broadcast(false);
    in.gate = c.broadcast(false);
  }
  const bool forward = c.flag();
  const View statistics = c.statistics(c.shape, in.kind == Norm::layer ? 2 : 1, forward);
  if (forward) return norm_forward(in, {c.sink(), c.maybe_output(), statistics}, c.context);
  NormGradients gradients{c.input(),        c.maybe_input(), statistics,     c.maybe_output(),
                          c.maybe_output(), c.columns(true), c.columns(true)};
  if (modulated) {
    if (c.flag() && c.flag()) gradients.dy = {};
    gradients.new_residual = c.maybe_input();
    gradients.dscale = c.broadcast(true);
    gradients.dshift = c.broadcast(true);
    gradients.dgate = c.broadcast(true);
  }
  norm_backward(in, gradients, c.with_workspace());
}

void activation(Call& c) {
  ActivationInputs in{.kind = static_cast<Activation>(c.between(0, 5)),
                      .gated = c.flag(),
                      .up = c.maybe_input(),
                      .bias = c.columns(false)};
  if (c.flag()) in.limit = c.number(1);
  if (c.flag()) {
    in.alpha = c.number(c.flag() ? 1.702F : 1);
    in.up_offset = c.number(1);
    in.interleaved = c.flag();
    in.round_activation = c.flag();
    if (c.flag()) in.counts = c.integers({c.shape[0]}, DType::int32, 7);
  }
  Shape wide = c.shape;
  wide.back() *= in.gated && !in.up.present() ? 2 : 1;
  in.x = c.tensor(wide, c.dtype, false);
  if (c.flag()) return activation_forward(in, c.sink(), c.context);
  const ActivationGradients gradients{c.input(), c.tensor(wide, c.dtype, true), c.maybe_output(),
                                      c.columns(true), c.maybe_output()};
  activation_backward(in, gradients, c.with_workspace());
}

void rope(Call& c) {
  Shape keys = c.shape, table = c.shape;
  if (keys.size() > 1) {
    keys.end()[-2] = c.between(0, 5);
    table.erase(table.end() - 2);
  }
  table.back() /= c.between(1, 3);
  const RopeInputs in{c.input(),
                      c.tensor(keys, c.dtype, false),
                      c.columns(false),
                      c.columns(false),
                      c.tensor(table, c.dtype, false),
                      c.tensor(table, c.dtype, false),
                      c.number(1e-6F),
                      c.number(0),
                      c.flag(),
                      c.flag(),
                      !c.flag()};
  const bool forward = c.flag();
  const View q = in.normalise ? c.statistics(c.shape, 1, forward) : View{};
  const View k = in.normalise ? c.statistics(keys, 1, forward) : View{};
  if (forward)
    return rope_forward(in, {c.output(), c.tensor(keys, c.dtype, true), q, k}, c.context);
  const RopeGradients gradients{c.maybe_input(),
                                c.tensor(keys, c.dtype, false),
                                q,
                                k,
                                c.maybe_output(),
                                c.tensor(keys, c.dtype, true),
                                c.columns(true),
                                c.columns(true)};
  rope_backward(in, gradients, c.with_workspace());
}

void gated_norm(Call& c) {
  const int slices = c.between(1, 4);
  const GatedNormInputs in{
      c.input(),       c.input(), c.columns(false),
      c.number(1e-6F), c.flag(),  c.rarely() ? c.between(-1, 9) : c.shape.back() / slices,
      c.flag()};
  const bool forward = c.flag();
  const View statistics = c.statistics(c.shape, slices, forward);
  if (forward) return gated_norm_forward(in, {c.sink(), statistics}, c.context);
  const GatedNormGradients gradients{c.input(), statistics, c.maybe_output(), c.maybe_output(),
                                     c.columns(true)};
  gated_norm_backward(in, gradients, c.with_workspace());
}

void loss(Call& c) {
  LossInputs in{.logits = c.input(),
                .labels = c.rarely() ? c.numbers(false, DType::int64) : c.labels(),
                .ignore_index = -1,
                .logit_scale = c.number(2),
                .temperature = c.number(1),
                .label_smoothing = c.number(c.flag() ? 0.1F : 0),
                .z_loss = c.number(c.flag() ? 0.1F : 0)};
  if (c.flag()) in.softcap = c.number(3);
  const bool forward = c.flag();
  const View statistics = c.statistics(c.shape, 3, forward);
  if (forward) {
    const LossOutputs out{c.numbers(true),
                          c.numbers(true),
                          c.numbers(true),
                          c.numbers(true),
                          c.numbers(true, DType::int64),
                          c.numbers(true),
                          c.numbers(true),
                          statistics,
                          c.scalar(true),
                          c.scalar(true),
                          c.scalar(true)};
    return loss_forward(in, out, c.context);
  }
  const LossGradients gradients{statistics,       c.numbers(false), c.numbers(false),
                                c.numbers(false), c.numbers(false), c.numbers(false),
                                c.scalar(false),  c.output()};
  loss_backward(in, gradients, c.context);
}

void experts(Call& c) {
  const int count = c.between(1, 9);
  Shape choices = c.shape;
  choices.back() = c.between(1, 3);
  const View ids = c.integers(choices, c.flag() ? DType::int64 : DType::int32, count);
  if (c.between(0, 4) == 0) {
    const View rows = c.tensor(choices, DType::int32, true, true);
    return moe_route(ids, rows, c.tensor({count}, DType::int32, true, true), c.context);
  }
  const View rows = c.integers(choices, DType::int32, 1);
  const View offsets = c.integers({count}, DType::int32, 1);
  moe_route(ids, rows, offsets);
  const auto numbers = [&](bool written) {
    return c.flag() ? c.tensor(choices, c.dtype, written, true) : View{};
  };

  const int kind = c.between(0, 3);
  const View of_tokens = c.tensor(c.shape, c.dtype, kind == 0);
  c.shape = {std::reduce(choices.begin(), choices.end(), 1, std::multiplies{}), c.shape.back()};
  if (kind == 1) return moe_permute(of_tokens, {rows, offsets}, c.sink(), c.context);
  if (kind == 2) {
    const View bias = c.flag() ? c.tensor({count, c.shape.back()}, c.dtype, false) : View{};
    return moe_add_bias(c.output(), bias, offsets, c.context);
  }
  const CombineInputs in{c.input(), {rows, offsets}, numbers(false)};
  if (kind == 0) return moe_combine_forward(in, of_tokens, c.context);
  moe_combine_backward(in, {of_tokens, c.maybe_output(), numbers(true)}, c.context);
}

void casts(Call& c) {
  const bool forward = c.flag();
  const View plain = c.tensor(c.shape, c.dtype, !forward);
  const Fp8Tensor fp8 = c.fp8(forward);
  if (forward) return quantize(plain, fp8, c.context);
  dequantize({fp8.data, fp8.scales, fp8.scale_bytes, fp8.options}, plain, c.context);
}

void tiles(Call& c) {
  c.shape = {c.between(0, 260), c.between(0, 200)};
  const int64_t down = divide_up<int64_t>(c.shape[0], 128);
  const View x = c.input();
  const bool per_column = c.flag();
  const TileOutputs out{
      c.flag() ? c.tensor(c.shape, DType::float8_e4m3, true) : View{},
      c.flag() ? c.tensor({c.shape[1], 128 * down}, DType::float8_e4m3, true, true) : View{},
      c.statistics({down, 0}, per_column ? c.shape[1] : divide_up<int64_t>(c.shape[1], 128), true),
      per_column, c.number(1e-4F)};
  quantize_tiles(x, out, c.context);
}

bool runs(Call& call) {
  try {
    call.draw.PickValueInArray({norm, activation, rope, gated_norm, casts, tiles, loss, experts})(
        call);
    return true;
  } catch (const std::invalid_argument&) {
  } catch (const OutOfBounds&) {
  }
  return false;
}

// Bytes that are moderate numbers in every dtype, with an infinity or a NaN here and there.
std::vector<char> starting_arena() {
  std::vector<char> bytes(arena_bytes);
  uint32_t state = 1;
  for (int64_t at = 0; at < arena_bytes; ++at) {
    state = state * 1664525 + 1013904223;
    bytes[at] = static_cast<char>(at % 2 == 0      ? state >> 24
                                  : at % 9001 == 1 ? 0x7F
                                                   : (state >> 24 & 0x83) | 0x3C);
  }
  return bytes;
}

void check(const uint8_t* data, std::size_t size) {
  static std::vector<char> before = starting_arena();
  std::vector<char> arena = before;
  Call call(data, size, arena.data(), false);
  if (runs(call)) {
    Call on_copies(data, size, before.data(), true);
    require(runs(on_copies), "a call was taken, but refused on dense copies");
    for (std::size_t index = 0; index < call.outputs.size(); ++index) {
      const View& view = call.outputs[index];
      const auto* expected = static_cast<const char*>(on_copies.outputs[index].data);
      const int bytes = size_of(view.dtype);
      for_each_offset(view, [&](int64_t offset) {
        char* got = static_cast<char*>(view.data) + offset;
        require(std::memcmp(got, expected, bytes) == 0 ||
                    (is_nan(view.dtype, got) && is_nan(view.dtype, expected)),
                "a result differs from that on dense copies");
        std::memcpy(got, &before[got - arena.data()], bytes);
        expected += bytes;
      });
    }
  }
  require(arena == before, "memory outside the outputs changed");
}

}  // namespace
}  // namespace fusenorm

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, std::size_t size) {
  fusenorm::check(data, size);
  return 0;
}
