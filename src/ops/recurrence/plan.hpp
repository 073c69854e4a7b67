// Which of the recurrence's kernels take a call. Only its shapes and dtype decide on chunks.
#pragma once

#include "cuda/plan.hpp"
#include "ops/recurrence/problem.hpp"

namespace fusenorm::cuda {

inline constexpr int walked_columns = 64;  // of the state, that a block of the chunked walk holds

bool runs_in_chunks(const Recurrence& problem, DType dtype);

struct RecurrencePlan {
  static constexpr int most_step_keys = 128;

  bool chunked = false;
  bool one_step = false;  // a single token, and states whose rows are aligned
  // If the walks leave multiprocessors idle, each block gets warps that only move its data. And
  // several blocks share a walk. Each finds the results of one segment, but carries the state from
  // the start.
  bool movers = false;
  int segments = 1;
};

RecurrencePlan plan_for(const Recurrence& problem, const Gpu& gpu);
RecurrencePlan plan_for(const RecurrenceTotals& problem, const Gpu& gpu);

void launch_planned(const Recurrence& problem, RecurrencePlan plan, const DeviceScope& device);
void launch_planned(const RecurrenceTotals& problem, RecurrencePlan plan,
                    const DeviceScope& device);

void launch_step(const Recurrence& problem, const DeviceScope& device);

// The chunked path, in order. The last is for a backward pass.
void launch_summaries(const Recurrence& problem, const DeviceScope& device);
void launch_walks(const Recurrence& problem, RecurrencePlan plan, const DeviceScope& device);
void launch_chunk_gradients(const Recurrence& problem, const DeviceScope& device);

}  // namespace fusenorm::cuda
