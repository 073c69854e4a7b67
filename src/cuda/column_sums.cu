// total[column] = the sum of that column of the partial rows, rounded once.
//
// A block takes 32 columns of one total. Thread (x, y) adds rows y, y + 32, ... of four of them,
// and the first warp adds each column's 32 sums pairwise.
#include "cuda/team.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int side = 32;
constexpr int each = 4;  // columns; partial rows are padded to a multiple of this

struct Square {
  float at[side][side + 1];  // the extra column puts a row's neighbours in different banks
};

FUSENORM_KERNEL(side* side / each)
void column_sums_kernel(FUSENORM_PARAMETER ColumnSums sums, FUSENORM_PARAMETER int64_t width,
                        FUSENORM_PARAMETER Divisor blocks_across) {
  let_next_kernel_start();
  const ColumnSum& sum = block_yz() == 0 && sums.weight.total ? sums.weight : sums.bias;
  const uint32_t which = blocks_across.divide_short(block_x());
  const int64_t left = (block_x() - which * divide_up<int64_t>(width, side)) * side;
  const float* partials = sum.partials + which * sums.pitch;
  const int64_t column = left + thread_x() * each;
  const int64_t rows = column < width ? sums.partial_rows : 0;
  wait_for_previous_kernel();

  // Batches of loads in flight together: one covers the usual number of partial rows.
  constexpr int batch = 5;
  float totals[each] = {};
  for (int64_t top = thread_y(); top < rows; top += batch * side) {
    uint32_t terms[batch][each] = {};
    FUSENORM_UNROLL
    for (int i = 0; i < batch; ++i) {
      const int64_t row = top + i * side;
      const auto* address =
          reinterpret_cast<const char*>(partials + column + row * (sums.totals * sums.pitch));
      load_16_bytes<Reuse::once>(address, row < rows, terms[i]);
    }
    FUSENORM_UNROLL
    for (int i = 0; i < batch * each; ++i) {
      totals[i % each] += reinterpret_bits<float>(terms[i / each][i % each]);
    }
  }
  Square& square = shared<Square>();
  FUSENORM_UNROLL
  for (int i = 0; i < each; ++i) square.at[thread_x() * each + i][thread_y()] = totals[i];
  sync_block();
  const int thread = thread_y() * (side / each) + thread_x();
  if (thread >= side || left + thread >= width) return;

  using Single = Variant<void, 1, Form::any, true>;
  const Values<1> result{{{pairwise<Sum, side>(square.at[thread])}}};
  const Tile tile{
      .row = which, .column = left + thread, .step = 0, .remaining = 1, .last_pass = true};
  TileAccess<Single>{Extent{}, tile}.store(sum.total, result);
}

}  // namespace

void launch_column_sums(const ColumnSums& sums, int64_t width, const DeviceScope& device) {
  const auto across = divide_up<int64_t>(width, side);
  const LaunchShape shape{.grid_x = static_cast<unsigned>(across * sums.totals),
                          .grid_y = sums.weight.total && sums.bias.total ? 2U : 1U,
                          .block_x = side / each,
                          .block_y = side};
  launch(column_sums_kernel, shape, device, sums, width, Divisor::of(across));
}

}  // namespace fusenorm::cuda
