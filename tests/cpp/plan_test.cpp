#include <gtest/gtest.h>

#include <vector>

#include "ops/loss/plan.hpp"
#include "ops/norm/plan.hpp"

namespace fusenorm::cuda {
namespace {

constexpr Gpu h100{.multiprocessors = 132, .hopper = true, .largest_cluster = 8};
constexpr Gpu a100{.multiprocessors = 108, .hopper = false};

// In place, on an address that is never read.
Plan plan_rms_norm(int64_t rows, int64_t width, const Gpu& gpu, int offset = 0) {
  alignas(16) static std::array<char, 32> memory;
  const View x = dense(&memory[offset], DType::bfloat16, {rows, width});
  return plan_for(prepare(NormInputs{.x = x}, {.y = {x}}), gpu);
}

// With a weight, into FP8 alone.
Plan plan_quantising(Norm kind, int64_t rows, int64_t width, int group) {
  static std::vector<float> x(1 << 20), codes(1 << 20), scales(1 << 16), weight(1 << 14);
  const Fp8Options options{.group = group};
  const NormInputs in{.kind = kind,
                      .x = dense(x.data(), DType::bfloat16, {rows, width}),
                      .weight = dense(weight.data(), DType::bfloat16, {width})};
  const Fp8Tensor fp8{dense(codes.data(), DType::float8_e4m3, {rows, width}), scales.data(),
                      scale_bytes(rows, width, options), options};
  constexpr Gpu one{.multiprocessors = 1, .hopper = true};  // for which no batch is small
  return plan_for(prepare(in, {.y = {.fp8 = fp8}}), one);
}

TEST(PlanTest, Fp8AloneLeavesRoomForMoreVectors) {
  for (const int64_t width : {64, 96, 128, 320, 448, 544, 800, 1056, 1280, 1536, 3072, 8224}) {
    for (const int group : {0, 32})
      EXPECT_TRUE(plan_quantising(Norm::layer, 64, width, group).choice.has(norm::lean)) << width;
  }
  for (const int64_t width : {1153, 1531, 2049, 4095, 16383})
    EXPECT_TRUE(plan_quantising(Norm::layer, 64, width, 0).choice.has(norm::lean)) << width;
  EXPECT_EQ(plan_quantising(Norm::layer, 64, 128, 32).choice.vectors, 4);
  EXPECT_EQ(plan_quantising(Norm::layer, 64, 320, 32).geometry.lanes, 8);
  EXPECT_EQ(plan_quantising(Norm::rms, 64, 1056, 32).choice.vectors, 5);
}

TEST(PlanTest, ManyOddRowsAreStaged) {
  for (const int64_t width : {33, 67, 100, 131, 515, 1151}) {
    EXPECT_TRUE(
        plan_quantising(Norm::layer, (1 << 17) / width + 1, width, 0).choice.has(norm::staged))
        << width;
    EXPECT_FALSE(plan_quantising(Norm::layer, 64, width, 0).choice.has(norm::staged)) << width;
  }
  EXPECT_FALSE(plan_quantising(Norm::rms, 512, 1153, 0).choice.has(norm::staged));
}

TEST(PlanTest, AClusterHoldsTheLogitsOfEveryUsualVocabulary) {
  alignas(16) static std::array<char, 16> memory;
  const auto plan = [](int64_t classes, const Gpu& gpu) {
    LossBoth problem;
    problem.extent = {.rows = 1, .width = classes};
    problem.logits =
        problem.dlogits = {.data = memory.data(), .column_stride = 2, .dtype = DType::bfloat16};
    return plan_for(problem, gpu);
  };
  for (const int64_t classes : {8, 32000, 128256, 151936, 201088, 262144})
    EXPECT_FALSE(plan(classes, h100).choice.streamed) << classes;
  EXPECT_TRUE(plan(262152, h100).choice.streamed);
  EXPECT_TRUE(plan(151936, a100).choice.streamed);
}

TEST(PlanTest, AlignedRowsAreReadOnceWithWholeVectors) {
  for (int64_t width = 8; width <= 262144; width += width < 4096 ? 8 : 1000) {
    for (const int64_t rows : {1, 100000}) {
      const Plan plan = plan_rms_norm(rows, width, h100);
      const Geometry& team = plan.geometry;
      ASSERT_EQ(plan.choice.element, Element::bfloat16) << width;
      ASSERT_FALSE(plan.choice.streamed || plan.choice.ragged) << width;
      ASSERT_GE(team.lanes * team.warps * team.segments * plan.choice.vectors * vector_width,
                width);
      ASSERT_GE(team.row_blocks * team.teams, rows);
      ASSERT_LE(team.lanes * team.warps * team.teams, forward_threads);
    }
  }
}

TEST(PlanTest, OtherRowsFallBack) {
  EXPECT_TRUE(plan_rms_norm(64, 4096, h100, 2).choice.ragged);
  EXPECT_TRUE(plan_rms_norm(64, 4095, h100).choice.ragged);
  EXPECT_EQ(plan_rms_norm(int64_t{1} << 32, 8, h100).choice, Choice{});
  EXPECT_TRUE(plan_rms_norm(64, 1 << 20, h100).choice.streamed);
  EXPECT_TRUE(plan_rms_norm(64, 65536, a100).choice.streamed);
}

TEST(PlanTest, ASliceOfACardGetsNoClusterThatItCannotHold) {
  constexpr Gpu slice{.multiprocessors = 16, .hopper = true, .largest_cluster = 4};
  int most = 0;
  for (int64_t width = 8192; width <= 262144; width += 4096) {
    for (const Plan& plan :
         {plan_rms_norm(1000, width, slice),
          plan_summing({.rows = 1000, .width = width}, Access::uniform, DType::bfloat16, slice)}) {
      ASSERT_TRUE(plan.geometry.clustered || plan.geometry.segments == 1) << width;
      most = std::max(most, plan.geometry.segments);
    }
  }
  EXPECT_EQ(most, 4);
}

TEST(PlanTest, AWidthJustPastAPowerOfTwoLeavesAtMostAThirdOfThePlacesEmpty) {
  for (const int64_t width : {72, 136, 264, 520, 1032, 2056, 4104}) {
    const Plan plan = plan_rms_norm(100000, width, h100);
    const int places = plan.geometry.lanes * plan.geometry.warps * plan.choice.vectors;
    EXPECT_GE(3 * width, 2 * places * vector_width) << width;
  }
}

TEST(PlanTest, TheGridCoversAnyNumberOfRows) {
  const LaunchShape shape = plan_rms_norm(10'000'019, 4096, h100).shape();
  EXPECT_LE(shape.grid_y, 65535U);
  EXPECT_GE(int64_t{shape.grid_y} * shape.grid_z * shape.block_y, 10'000'019);
}

TEST(PlanTest, TheWorkspaceStopsGrowingWithTheRows) {
  for (const Device device : {Device::cpu, Device::cuda}) {
    EXPECT_EQ(workspace_bytes(device, 1 << 16, 4096, 1), workspace_bytes(device, 1 << 30, 4096, 1));
  }
}

}  // namespace
}  // namespace fusenorm::cuda
