// Which CUDA kernels of the norms are built, and which serves a call.
#pragma once

#include "cuda/plan.hpp"
#include "ops/norm/problem.hpp"

namespace fusenorm::cuda {
namespace norm {

inline constexpr int small_batch_threads = 512;
// See staged.cu. Eight rows are an aligned stretch at any width, and three blocks share an SM.
inline constexpr int piece = 4 * vector_width, staged_threads = 288;
inline constexpr int staged_width = staged_threads / 8 * piece;

enum Option : uint8_t {
  with_residual = 1,  // an untyped kernel looks for itself
  with_fp8 = 2,
  small_batch = 4,  // see small_batch.cuh
  rounds_sum = 8,   // of a small batch; the others look for themselves
  lean = 16,        // see lean.cuh
  staged = 32,      // see staged.cu
  // Of a lean kernel: the most that its team has. `Choice::option_bits` has no bit to spare.
  one_warp = rounds_sum,
};

// Whether a norm has the registers for FP8 beside four vectors, without being lean.
constexpr bool quantizes_four(Form form, int element_size) {
  return form == Form::rms || (form == Form::any && element_size == 2);
}

constexpr bool is_usual_in_16_bits(Choice choice) {
  return choice.is_typed() && choice.element_size() == 2 && choice.form != Form::any &&
         !choice.streamed;
}

// With three vectors, one kernel serves any team. Narrow ragged rows are staged.
constexpr bool lean_is_built(Choice choice) {
  if (!is_usual_in_16_bits(choice) || (choice.options & ~one_warp) != (lean | with_fp8))
    return false;
  if (!choice.has(one_warp)) return choice.vectors == 3 || choice.vectors == 4;
  return choice.vectors == 5 || (!choice.ragged && choice.vectors % 2 == 0);
}

constexpr bool staged_is_built(Choice choice) {
  return is_usual_in_16_bits(choice) && choice.ragged && choice.vectors == general_vectors &&
         (choice.options & ~with_fp8) == staged;
}

constexpr bool forward_is_built(Choice choice) {
  if (!choice.is_typed()) return is_general(choice, with_fp8);
  if (choice.has(lean)) return lean_is_built(choice);
  if (choice.vectors > 4 || choice.has(staged)) return false;
  const bool residual = choice.has(with_residual), fp8 = choice.has(with_fp8);
  const bool narrow = choice.vectors == general_vectors;
  if (choice.streamed || (residual && choice.form == Form::layer)) return false;
  if (choice.has(small_batch)) {
    return narrow && !choice.ragged && choice.form == Form::rms && choice.element_size() == 2 &&
           (residual || !choice.has(rounds_sum));
  }
  if (choice.has(rounds_sum)) return false;
  if (choice.ragged) {
    return narrow && choice.form != Form::any &&
           (!fp8 || (!residual && choice.element_size() == 2));
  }
  return has_room_for(choice.vectors, residual ? 2 : 1, choice.element_size()) &&
         (!fp8 || choice.vectors < 4 || quantizes_four(choice.form, choice.element_size()));
}

constexpr bool takes_any_codes(Choice choice) { return choice.has(with_fp8) && !choice.has(lean); }

constexpr bool backward_is_built(Choice choice) {
  if (choice.form == Form::any) return is_general(choice);
  const bool three = choice.vectors == 3 && choice.element_size() == 2 && !choice.ragged;
  return choice.is_typed() && (choice.vectors == general_vectors || three) && !choice.streamed &&
         choice.options == 0;
}

// See `Geometry`.
unsigned rows_ahead(const NormForward& problem, const Plan& plan, const Gpu& gpu);

void launch_staged(const NormForward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace norm

Plan plan_for(const NormForward& problem, const Gpu& gpu);
Plan plan_for(const NormBackward& problem, const Gpu& gpu);

void launch_planned(const NormForward& problem, const Plan& plan, const DeviceScope& device);
void launch_planned(const NormBackward& problem, const Plan& plan, const DeviceScope& device);

}  // namespace fusenorm::cuda
