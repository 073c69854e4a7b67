#include "core/operands.hpp"

#include <cmath>
#include <new>
#include <span>
#include <sstream>

#include "core/backend.hpp"
#include "core/overlap.hpp"

namespace fusenorm {
namespace {

// Sizes and offsets below this leave room for the kernels' 64-bit arithmetic.
constexpr double size_limit = 0x1p56;

std::string text(DType dtype) {
  constexpr std::array names{"float32", "float16", "bfloat16", "float8_e4m3",   "float8_e5m2",
                             "int32",   "int64",   "int8",     "float4_e2m1x2", "uint8"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < names.size() ? names[index] : "an unknown dtype";
}

std::string text(float value) { return (std::ostringstream{} << value).str(); }

std::string text(const std::array<int64_t, max_rank>& values, int rank) {
  std::string result = "[";
  for (int axis = 0; axis < rank; ++axis) {
    result += (axis == 0 ? "" : ", ") + std::to_string(values[axis]);
  }
  return result + "]";
}

Stream stream_of(const ConstView& view) {
  const int last = view.rank - 1;
  const int64_t step = view.shape[last] == 1 ? 1 : view.strides[last];
  return {.data = static_cast<char*>(const_cast<void*>(view.data)),
          .column_stride = step * size_of(view.dtype),
          .dtype = view.dtype};
}

}  // namespace

void refuse(const char* name, const std::string& expected, const std::string& got) {
  throw std::invalid_argument(std::string(name) + ": expected " + expected + ", got " + got);
}

void require_aligned(const char* name, const void* data, int alignment) {
  if (data == nullptr) refuse(name, "memory", "a null pointer");
  if ((reinterpret_cast<std::uintptr_t>(data) & (alignment - 1U)) != 0) {
    refuse(name, "an address aligned to " + std::to_string(alignment) + " bytes", "another");
  }
}

void* require_workspace(const Context& context, std::size_t bytes) {
  if (context.workspace_bytes < bytes)
    refuse("workspace", std::to_string(bytes) + " bytes", std::to_string(context.workspace_bytes));
  if (bytes != 0) require_aligned("workspace", context.workspace, 16);
  return context.workspace;
}

void require_well_formed(const char* name, const ConstView& view) {
  if (view.rank < 1 || view.rank > max_rank) {
    refuse(name, "1 to 8 dimensions", std::to_string(view.rank));
  }
  double volume = 1;
  double last_offset = 0;
  bool empty = false;
  for (int axis = 0; axis < view.rank; ++axis) {
    const auto size = static_cast<double>(view.shape[axis]);
    if (size < 0) refuse(name, "no negative size", text(view.shape, view.rank));
    if (view.strides[axis] < 0) refuse(name, "no negative stride", text(view.strides, view.rank));
    empty = empty || size == 0;
    volume *= larger(size, 1.0);
    last_offset += larger(size - 1, 0.0) * static_cast<double>(view.strides[axis]);
  }
  if (volume >= size_limit || last_offset >= size_limit) {
    refuse(name, "sizes and offsets below 2^56", "shape " + text(view.shape, view.rank));
  }
  if (!empty) require_aligned(name, view.data, size_of(view.dtype));
}

void require_dtype(const char* name, const ConstView& view, DType dtype, DType alternative) {
  if (!view.present() || view.dtype == dtype || view.dtype == alternative) return;
  refuse(name, text(dtype) + (alternative == dtype ? "" : " or " + text(alternative)),
         text(view.dtype));
}

void require_floating(const char* name, DType dtype) {
  if (dtype > DType::bfloat16) refuse(name, "float32, float16 or bfloat16", text(dtype));
}

void require_present(const char* name, const ConstView& view) {
  if (!view.present()) refuse(name, "a view", "none");
}

void require_absent(const char* name, bool present, const char* reason) {
  if (present) refuse(name, std::string("none ") + reason, "one");
}

void require_finite(const char* name, float value) {
  if (!std::isfinite(value)) refuse(name, "a finite number", text(value));
}

void require_shape(const char* name, const ConstView& view, const ConstView& like) {
  bool same = view.rank == like.rank;
  for (int axis = 0; same && axis < view.rank; ++axis) same = view.shape[axis] == like.shape[axis];
  if (!same) refuse(name, "shape " + text(like.shape, like.rank), text(view.shape, view.rank));
}

void require_within(const char* name, float value, float least, float most) {
  require_finite(name, value);
  if (value < least) refuse(name, "a number of at least " + text(least), text(value));
  if (value > most) refuse(name, "a number of at most " + text(most), text(value));
}

void require_eps(float eps) { require_within("eps", eps, 0); }

void require_valid(const Fp8Options& options) {
  const int group = options.group;
  const Format format = options.format;
  if (format > Format::mxfp4_even) refuse("format", "a Format", "another value");
  require_absent("global_scale", options.global_scale && format != Format::nvfp4, "but for NVFP4");
  require_absent("fixed_scale", options.fixed_scale && format != Format::fp8, "but for FP8");
  if (format == Format::int8 && options.layout != ScaleLayout::row)
    refuse("layout", "row for INT8", "another");
  if (format >= Format::nvfp4) {
    if (options.layout != ScaleLayout::row && options.layout != ScaleLayout::mx)
      refuse("layout", "row or mx for FP4", "another");
    if (group != (format == Format::nvfp4 ? 16 : 32))
      refuse("group", "16 for NVFP4, and 32 for MXFP4", std::to_string(group));
    return;
  }
  if (group != 0 && group != 32 && group != 64 && group != 128) {
    refuse("group", "0, 32, 64 or 128", std::to_string(group));
  }
  if (options.layout > ScaleLayout::mx) refuse("layout", "a ScaleLayout", "another value");
  require_finite("min_amax", options.min_amax);
  if (options.min_amax < 1e-30F) refuse("min_amax", "at least 1e-30", text(options.min_amax));
  if (options.layout >= ScaleLayout::packed_ue8m0 && !options.power_of_two) {
    refuse("power_of_two", "true for a layout that stores exponents", "false");
  }
  if (options.layout == ScaleLayout::mx && group != 32) {
    refuse("group", "32 for the mx layout", std::to_string(group));
  }
  if (options.fixed_scale &&
      (group != 128 || options.power_of_two || options.layout != ScaleLayout::row)) {
    refuse("fixed_scale", "the default group, layout and power_of_two", "others");
  }
}

int64_t rows_of(const ConstView& view) {
  int64_t rows = 1;
  for (int axis = 0; axis < view.rank - 1; ++axis) rows *= view.shape[axis];
  return rows;
}

Operands::Operands(const char* name, const ConstView& first) : first_(first) {
  require_present(name, first);
  require_well_formed(name, first);
  width_ = first.shape[first.rank - 1];
  rows_ = rows_of(first);
}

void Operands::add(const char* name, const ConstView& view, Use use, Stream* row_stream) {
  const auto begin = reinterpret_cast<std::uintptr_t>(view.data);
  new (&operands_.at(count_++)) Operand{name, view, use, row_stream, begin, begin + span(view)};
}

void Operands::add_rows(const char* name, const ConstView& view, Use use, Stream& stream) {
  require_well_formed(name, view);
  require_shape(name, view, first_);
  stream = stream_of(view);
  add(name, view, use, &stream);
}

void Operands::add_short_rows(const char* name, const ConstView& view, Use use, int64_t width,
                              Stream& stream) {
  ConstView like = first_;
  like.shape[like.rank - 1] = width;
  require_shape(name, view, like);
  require_well_formed(name, view);
  stream = stream_of(view);
  add(name, view, use, &stream);
  operands_[count_ - 1].shared = true;
}

void Operands::add_bytes(const char* name, const void* data, int64_t bytes, int alignment,
                         Use use) {
  if (bytes == 0) return;
  require_aligned(name, data, alignment);
  add(name, dense(data, DType::float8_e4m3, {bytes}), use, nullptr);
}

void Operands::rows(const char* name, const ConstView& view, Use use, Stream& stream) {
  if (!view.present()) return;
  require_floating(name, view.dtype);
  add_rows(name, view, use, stream);
}

void Operands::short_rows(const char* name, const ConstView& view, int64_t width, Stream& stream) {
  require_floating(name, view.dtype);
  add_short_rows(name, view, Use::read, width, stream);
}

void Operands::broadcast_rows(const char* name, const ConstView& view, Use use, Stream& stream) {
  if (!view.present()) return;
  require_floating(name, view.dtype);
  require_well_formed(name, view);
  if (view.rank != 1 && view.rank != first_.rank) require_shape(name, view, first_);
  ConstView whole{view.data, view.dtype, first_.rank, first_.shape};
  for (int own = 0, axis = first_.rank - view.rank; own < view.rank; ++own, ++axis) {
    if (view.shape[own] == 1 && own + 1 < view.rank) continue;
    whole.shape[axis] = view.shape[own];
    whole.strides[axis] = view.strides[own];
  }
  add_short_rows(name, whole, use, width_, stream);
}

void Operands::numbers(const char* name, const ConstView& view, Use use, Stream& stream,
                       DType dtype, std::optional<DType> alternative) {
  if (!view.present()) return;
  require_dtype(name, view, dtype, alternative.value_or(dtype));
  add_short_rows(name, view, use, 1, stream);
}

float* Operands::scalar(const char* name, const ConstView& view, Use use) {
  if (!view.present()) return nullptr;
  require_well_formed(name, view);
  require_dtype(name, view, DType::float32, DType::float32);
  require_shape(name, view, {.rank = 1, .shape = {1}});
  add(name, view, use, nullptr);
  return static_cast<float*>(const_cast<void*>(view.data));
}

void Operands::apart(const char* name, const ConstView& view, Use use) {
  if (!view.present()) return;
  require_well_formed(name, view);
  add(name, view, use, nullptr);
}

void Operands::columns(const char* name, const ConstView& view, Use use, Stream& stream) {
  if (!view.present()) return;
  require_floating(name, view.dtype);
  require_well_formed(name, view);
  require_shape(name, view, {.rank = 1, .shape = {width_}});
  stream = stream_of(view);
  add(name, view, use, nullptr);
}

void Operands::fp8(const ConstFp8Tensor& tensor, Use use, Stream& stream, Scales& scales,
                   int64_t matrices) {
  require_present("fp8.data", tensor.data);
  const Fp8Options& options = tensor.options;
  require_valid(options);
  scales = lay_out_scales(rows_ / matrices, width_, options);
  if (scales.is_fp4()) {
    require_dtype("fp8.data", tensor.data, DType::float4_e2m1x2, DType::float4_e2m1x2);
    if (width_ % options.group != 0)
      refuse("x", "a width that is a multiple of FP4's block", std::to_string(width_));
    add_short_rows("fp8.data", tensor.data, use, width_ / 2, stream);
    if (options.format == Format::nvfp4)
      add_bytes("global_scale", options.global_scale, 4, 4, Use::read);
  } else {
    const bool integers = options.format == Format::int8;
    require_dtype("fp8.data", tensor.data, integers ? DType::int8 : DType::float8_e4m3,
                  integers ? DType::int8 : DType::float8_e5m2);
    add_rows("fp8.data", tensor.data, use, stream);
  }
  scales.data = static_cast<char*>(const_cast<void*>(tensor.scales));
  scales.format_max = stream.dtype == DType::float8_e4m3 ? E4M3::largest : E5M2::largest;
  const int64_t bytes = scales.bytes() * (scales.fixed ? 1 : matrices);
  if (tensor.scale_bytes < static_cast<std::size_t>(bytes)) {
    refuse("fp8.scales", std::to_string(bytes) + " bytes, padding included",
           std::to_string(tensor.scale_bytes));
  }
  add_bytes("fp8.scales", scales.data, bytes, scales.is_fp4() ? 1 : 4,
            scales.fixed ? Use::read : use);
}

void Operands::sink(const Output& output, DType default_rounding, Sink& sink, int64_t matrices) {
  if (output.fp8.data.present()) {
    fp8(output.fp8, Use::write, sink.fp8, sink.scales, matrices);
  } else {
    require_present("out", output.plain);
  }
  rows("out", output.plain, Use::write, sink.plain);
  sink.rounding =
      output.dtype.value_or(output.plain.present() ? output.plain.dtype : default_rounding);
  require_floating("out_dtype", sink.rounding);
  require_dtype("out", output.plain, sink.rounding, sink.rounding);
}

void Operands::fp8_rows(const char* name, const ConstView& view, Stream& stream) {
  require_dtype(name, view, DType::float8_e4m3, DType::float8_e4m3);
  if (view.present()) add_rows(name, view, Use::write, stream);
}

char* Operands::dense_tensor(const char* name, const ConstView& view, Use use,
                             const ConstView& like, int alignment) {
  if (!view.present()) return nullptr;
  require_well_formed(name, view);
  require_dtype(name, view, like.dtype, like.dtype);
  require_shape(name, view, like);
  if (rows_ == 0 || width_ == 0) return nullptr;
  require_aligned(name, view.data, alignment);
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) {
      refuse(name, "dense strides", text(view.strides, view.rank));
    }
    stride *= view.shape[axis];
  }
  add(name, view, use, nullptr);
  return static_cast<char*>(const_cast<void*>(view.data));
}

float* Operands::statistics(const ConstView& view, Use use, int64_t per_row) {
  ConstView like{.dtype = DType::float32, .rank = first_.rank, .shape = first_.shape};
  like.shape[like.rank - 1] = per_row;
  return reinterpret_cast<float*>(dense_tensor("statistics", view, use, like, 4));
}

void Operands::totals(const char* name, const View& view, int64_t count, Stream& stream) {
  if (view.rank != 2) return columns(name, view, Use::write, stream);
  require_floating(name, view.dtype);
  require_well_formed(name, view);
  require_shape(name, view, {.rank = 2, .shape = {count, width_}});
  stream = stream_of(view);
  stream.row_stride = view.strides[0] * size_of(view.dtype);
  add(name, view, Use::write, nullptr);
}

float* Operands::workspace(const Context& context, std::size_t bytes) {
  add_bytes("workspace", require_workspace(context, bytes), static_cast<int64_t>(bytes), 16,
            Use::write);
  return static_cast<float*>(context.workspace);
}

void Operands::column_sums(const View& dweight, const View& dbias, const Context& context,
                           ColumnSums& sums, std::array<const char*, 2> names) {
  totals(names[0], dweight, sums.totals, sums.weight.total);
  totals(names[1], dbias, sums.totals, sums.bias.total);
  if (rows_ == 0 || width_ == 0) return;
  const int count = static_cast<int>(dweight.present()) + static_cast<int>(dbias.present());
  float* next =
      workspace(context, partial_bytes(context.device, rows_, width_, sums.totals) * count);
  sums.partial_rows = partial_rows(context.device, rows_, width_, sums.totals);
  sums.pitch = partial_pitch(width_);
  for (ColumnSum* sum : {&sums.weight, &sums.bias}) {
    if (!sum->total) continue;
    sum->partials = next;
    next += sums.partial_rows * sums.totals * sums.pitch;
  }
}

void Operands::refuse_overlaps() const {
  const std::span operands(operands_.data(), count_);
  for (const Operand& output : operands) {
    if (output.use != Use::write) continue;
    require_distinct_elements(output.name, output.view);
    for (const Operand& other : operands) {
      if (&other == &output || other.end <= output.begin || output.end <= other.begin) continue;
      // Every kernel reads an element of each input before it writes that element of an output.
      const bool in_place = other.use == Use::read && !other.shared && !output.shared &&
                            other.row_stream != nullptr && output.row_stream != nullptr;
      require_apart(output.name, output.view, other.name, other.view,
                    in_place ? Aliasing::exact : Aliasing::forbidden);
    }
  }
}

bool Operands::continues(int outer_axis, int inner_axis) const {
  for (int index = 0; index < count_; ++index) {
    const ConstView& view = operands_[index].view;
    if (operands_[index].row_stream != nullptr &&
        view.strides[outer_axis] != view.strides[inner_axis] * view.shape[inner_axis]) {
      return false;
    }
  }
  return true;
}

Extent Operands::finish() {
  refuse_overlaps();
  Extent extent{.rows = rows_, .width = width_};
  if (rows_ == 0 || width_ == 0) return extent;

  // Runs of leading axes that every operand walks with one stride, innermost first.
  std::array<int, 3> axes{};
  std::array<int64_t, 3> sizes{1, 1, 1};
  int runs = 0;
  for (int axis = first_.rank - 2, previous = 0; axis >= 0; --axis) {
    if (first_.shape[axis] == 1) continue;
    if (runs == 0 || !continues(axis, previous)) {
      if (runs == 3) throw TooManyStrides("strides: expected at most 3 leading strides, got more");
      axes[runs++] = axis;
    }
    sizes[runs - 1] *= first_.shape[axis];
    previous = axis;
  }

  extent.nested = runs > 1;
  if (extent.nested) {
    extent.inner = Divisor::of(sizes[0]);
    extent.middle = Divisor::of(sizes[1]);
  }
  for (const Operand& operand : std::span(operands_.data(), count_)) {
    if (operand.row_stream == nullptr) continue;
    const auto stride = [&](int run) {
      return operand.view.strides[axes[run]] * size_of(operand.view.dtype);
    };
    if (runs > 0) operand.row_stream->row_stride = stride(0);
    if (runs > 1) operand.row_stream->middle_carry = stride(1) - sizes[0] * stride(0);
    if (runs > 2) operand.row_stream->outer_carry = stride(2) - sizes[1] * stride(1);
  }
  return extent;
}

}  // namespace fusenorm
