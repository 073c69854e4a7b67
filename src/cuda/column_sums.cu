// total[column] = the sum of that column of the partial rows, rounded once.
//
// A block takes 32 columns. Thread (x, y) adds rows y, y + 32, ... of column x, and the first warp
// adds those 32 sums pairwise.
#include "cuda/kernels.hpp"
#include "cuda/team.cuh"

namespace fusenorm::cuda {
namespace {

constexpr int side = 32;

struct Square {
  float at[side][side + 1];  // the extra column puts a row's neighbours in different banks
};

FUSENORM_KERNEL(side* side)
void column_sums_kernel(FUSENORM_PARAMETER ColumnSums sums, FUSENORM_PARAMETER int64_t width) {
  wait_for_previous_kernel();
  const ColumnSum& sum = block_yz() == 0 && sums.weight.total ? sums.weight : sums.bias;
  const int64_t column = int64_t{block_x()} * side + thread_x();
  float total = 0;
  if (column < width) {
    // Batches of loads in flight together: one covers the usual number of partial rows.
    constexpr int batch = 9;
    for (int64_t first = thread_y(); first < sums.partial_rows; first += batch * side) {
      float terms[batch];
      FUSENORM_UNROLL
      for (int i = 0; i < batch; ++i) {
        const int64_t row = first + i * side;
        terms[i] = row < sums.partial_rows ? sum.partials[row * sums.pitch + column] : 0.0F;
      }
      FUSENORM_UNROLL
      for (const float term : terms) total += term;
    }
  }
  Square& square = shared<Square>();
  square.at[thread_x()][thread_y()] = total;
  sync_block();
  if (thread_y() != 0 || column >= width) return;

  using Single = Variant<void, 1, true>;
  const Values<1> result{{{pairwise<Sum, side>(square.at[thread_x()])}}};
  const Tile tile{.row = 0, .column = column, .step = 0, .remaining = 1, .last_pass = true};
  TileAccess<Single>{Extent{}, tile}.store(sum.total, result);
}

}  // namespace

void launch_column_sums(const ColumnSums& sums, int64_t width, const DeviceScope& device) {
  const LaunchShape shape{.grid_x = static_cast<unsigned>(divide_up<int64_t>(width, side)),
                          .grid_y = sums.weight.total && sums.bias.total ? 2U : 1U,
                          .block_x = side,
                          .block_y = side};
  launch(column_sums_kernel, shape, device, sums, width);
}

}  // namespace fusenorm::cuda
