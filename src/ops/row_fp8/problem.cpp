#include "ops/row_fp8/problem.hpp"

#include "core/backend.hpp"
#include "core/operands.hpp"
#include "ops/row_fp8/plan.hpp"

namespace fusenorm {
namespace {

constexpr int alignment = cuda::row_fp8::packet_bytes;

// The shape of x with its padding.
Extent padded(const ConstView& x) {
  if (x.rank != 2) refuse("x", "2 dimensions", std::to_string(x.rank));
  require_floating("x", x.dtype);
  const int64_t rows = x.shape[0], width = x.shape[1];
  if (rows <= 0 || rows > 1 << 30) refuse("x", "1 to 2^30 rows", std::to_string(rows));
  if (width <= 0 || width % product_multiple != 0 || width > 1 << 24)
    refuse("x", "a width that is a multiple of 16, up to 2^24", std::to_string(width));
  return {.rows = round_up(rows, product_multiple), .width = width};
}

Stream rows_of_packets(Operands& operands, const char* name, const ConstView& x) {
  operands.apart(name, x);
  const int size = size_of(x.dtype);
  const int64_t stride = x.shape[0] == 1 ? 0 : x.strides[0] * size;
  if (x.strides[1] != 1 || stride % alignment != 0)
    refuse(name, "dense rows that are a multiple of 16 bytes apart", "others");
  require_aligned(name, x.data, alignment);
  return {.data = static_cast<char*>(const_cast<void*>(x.data)),
          .row_stride = stride,
          .column_stride = size,
          .dtype = x.dtype};
}

Stream codes(Operands& operands, const View& data, int64_t rows, int64_t width) {
  const ConstView like{.dtype = DType::float8_e4m3, .rank = 2, .shape = {rows, width}};
  return {.data = operands.dense_tensor("data", data, Use::write, like, alignment),
          .row_stride = width,
          .column_stride = 1,
          .dtype = like.dtype};
}

float* scales_in(Operands& operands, const char* name, const ConstView& view, Use use,
                 int64_t count) {
  const ConstView like{.rank = 2, .shape = {count, 1}};
  return reinterpret_cast<float*>(operands.dense_tensor(name, view, use, like, alignment));
}

int64_t runs_of_rows(const ConstView& x, Device device) {
  const Extent extent = padded(x);
  if (device != Device::cuda) return cpu::partial_rows(extent.rows);
  return cuda::row_fp8::walk_over(extent.rows, extent.width, x.dtype).blocks;
}

ColumnCast column_cast(Operands& operands, const ConstView& x, const ConstView& scales,
                       const View& data) {
  const Extent extent = padded(x);
  require_present("scales", scales);
  require_present("data", data);
  return {.extent = extent,
          .rows = x.shape[0],
          .x = rows_of_packets(operands, "x", x),
          .data = codes(operands, data, extent.width, extent.rows),
          .scales = scales_in(operands, "scales", scales, Use::read, extent.width)};
}

Stream input_like(Operands& operands, const char* name, const ConstView& view, const ConstView& x) {
  require_shape(name, view, x);
  require_dtype(name, view, x.dtype, x.dtype);
  return rows_of_packets(operands, name, view);
}

Stream output_like(Operands& operands, const char* name, const View& view, const ConstView& x) {
  require_present(name, view);
  return {.data = operands.dense_tensor(name, view, Use::write, x, alignment),
          .row_stride = x.shape[1] * size_of(x.dtype),
          .column_stride = size_of(x.dtype),
          .dtype = x.dtype};
}

// For dgate and dup.
float* two_columns(Operands& operands, const char* name, const View& view, int64_t count) {
  require_present(name, view);
  const ConstView like{.rank = 3, .shape = {2, count, 1}};
  return reinterpret_cast<float*>(operands.dense_tensor(name, view, Use::write, like, alignment));
}

void require_activation(Activation kind) {
  if (kind > Activation::relu_squared) refuse("kind", "an Activation", "another value");
}

// The workspace of a GatedCast: the maxima, and then the exponents.
struct Runs {
  Extent extent;
  int64_t of_rows = cpu::partial_rows(extent.rows), of_columns = 1;

  Runs(const ConstView& gate, Device device) : extent(padded(gate)) {
    if (device != Device::cuda) return;
    const cuda::Geometry tiles = cuda::row_fp8::tiles_over(extent, gate.dtype, cuda::warp_lanes);
    of_rows = tiles.row_blocks;
    of_columns = tiles.segments;
  }

  [[nodiscard]] int64_t maxima() const { return of_columns * 2 * extent.rows; }
  [[nodiscard]] std::size_t bytes() const {
    return maxima() * sizeof(float) + of_rows * 2 * extent.width;
  }
};

}  // namespace

std::size_t fp8_rows_workspace(const ConstView& x, Device device) {
  return runs_of_rows(x, device) * x.shape[1];
}

void fp8_rows(const ConstView& x, const ConstView& up, Activation kind, DType rounding,
              const View& data, const View& scales, const View& column_scales,
              const Context& context) {
  const Extent extent = padded(x);
  require_floating("rounding", rounding);
  if (rounding != x.dtype && (x.dtype != DType::float32 || up.present()))
    refuse("rounding", "x's dtype, unless that is float32 and there is no up", "another");
  if (up.present()) require_activation(kind);
  if (data.present() != scales.present()) refuse("scales", "one exactly with data", "the opposite");
  Operands operands("x", x);
  RowCast problem{.extent = extent,
                  .rows = x.shape[0],
                  .x = rows_of_packets(operands, "x", x),
                  .up = up.present() ? input_like(operands, "up", up, x) : Stream{},
                  .data = codes(operands, data, extent.rows, extent.width),
                  .kind = kind,
                  .rounding = rounding,
                  .scales = scales_in(operands, "scales", scales, Use::write, extent.rows),
                  .exponents = {.rows = runs_of_rows(x, context.device)}};
  float* columns = scales_in(operands, "column_scales", column_scales, Use::write, extent.width);
  if (columns != nullptr) {
    float* workspace = operands.workspace(context, fp8_rows_workspace(x, context.device));
    problem.exponents.data = reinterpret_cast<uint8_t*>(workspace);
  }
  operands.finish();
  run(problem, context, problem.exponents.rows, {});
  if (columns != nullptr)
    run(ColumnScales{{.rows = 1, .width = extent.width}, problem.exponents, columns}, context);
}

void fp8_columns(const ConstView& x, const ConstView& scales, const View& data,
                 const Context& context) {
  Operands operands("x", x);
  const ColumnCast problem = column_cast(operands, x, scales, data);
  operands.finish();
  run(problem, context);
}

void fp8_rows_and_columns(const ConstView& x, const ConstView& largest,
                          const ConstView& column_scales, const View& data, const View& scales,
                          const View& transposed, const Context& context) {
  require_present("largest", largest);
  require_present("data", data);
  require_present("scales", scales);
  const Extent extent = padded(x);
  Operands operands("x", x);
  const BothCasts problem{
      .columns = column_cast(operands, x, column_scales, transposed),
      .data = codes(operands, data, extent.rows, extent.width),
      .largest = scales_in(operands, "largest", largest, Use::read, extent.rows),
      .scales = scales_in(operands, "scales", scales, Use::write, extent.rows)};
  operands.finish();
  run(problem, context);
}

std::size_t fp8_gated_backward_workspace(const ConstView& gate, Device device) {
  return Runs(gate, device).bytes();
}

void fp8_gated_backward(const ConstView& dy, const ConstView& gate, const ConstView& up,
                        Activation kind, const ConstView& scales, const View& dgate,
                        const View& dup, const View& transposed, const View& largest,
                        const View& column_scales, const Context& context) {
  require_activation(kind);
  const Runs runs(gate, context.device);
  const Extent extent = runs.extent;
  Operands operands("x", gate);
  float* workspace = operands.workspace(context, runs.bytes());
  const GatedCast problem{
      .columns = column_cast(operands, gate, scales, transposed),
      .up = input_like(operands, "up", up, gate),
      .dy = input_like(operands, "dy", dy, gate),
      .dgate = output_like(operands, "dx", dgate, gate),
      .dup = output_like(operands, "dup", dup, gate),
      .kind = kind,
      .exponents = {reinterpret_cast<uint8_t*>(workspace + runs.maxima()), runs.of_rows},
      .maxima = {workspace, runs.of_columns}};
  const RowMaxima rows{{.rows = 1, .width = 2 * extent.rows},
                       problem.maxima,
                       two_columns(operands, "largest", largest, extent.rows)};
  const ColumnScales columns{{.rows = 1, .width = 2 * extent.width},
                             problem.exponents,
                             two_columns(operands, "column_scales", column_scales, extent.width)};
  operands.finish();
  run(problem, context, runs.of_rows, {});
  run(rows, context);
  run(columns, context);
}

}  // namespace fusenorm
