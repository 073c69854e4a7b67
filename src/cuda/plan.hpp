// Which kernel serves a problem, and with which threads. No choice made here changes a forward bit.
#pragma once

#include "core/problems.hpp"
#include "cuda/device.hpp"

namespace fusenorm::cuda {

inline constexpr int vector_width = 8;  // consecutive elements that one thread moves together
inline constexpr int warp_lanes = 32;
inline constexpr int forward_threads = 1024;  // the largest block, at 64 registers a thread
inline constexpr int backward_threads = 512;  // at 128: the sums over rows live in registers
inline constexpr int small_batch_threads = 512;
inline constexpr int tile_threads = 256;  // 8 by 8 elements each
inline constexpr int largest_cluster = 8;
inline constexpr int general_vectors = 2;  // a thread's, in all but some forward kernels

// Element-wise addresses and repeated passes do not fit in 64 registers.
FUSENORM_INLINE constexpr int most_forward_threads(bool ragged, bool streamed) {
  return ragged || streamed ? forward_threads / 2 : forward_threads;
}

FUSENORM_INLINE constexpr int most_rope_threads(bool uniform) {
  return most_forward_threads(!uniform, false);
}

// The usual calls: one dtype, one row stride, a weight and no rarer option. Testing for those
// options at run time takes more instructions than a thread's arithmetic does.
enum class Form : uint8_t {
  any,
  rms,
  layer,  // without a residual, whose bytes would hide the instructions
};

// Whether a uniform forward kernel that loads one or two row streams at once exists with this many
// vectors a thread. With no count of streams it has the general number only.
FUSENORM_INLINE constexpr bool is_built(int vectors, int streams, int element_size) {
  return vectors == general_vectors || streams == 1 ||
         (streams == 2 && vectors == 4 && element_size == 2);
}

// Whether a uniform kernel also takes a float32 weight. A usual one with two vectors has no room,
// since it loads its weight early; nor has any other with four.
FUSENORM_INLINE constexpr bool takes_wide_weight(Form form, int vectors) {
  return form == Form::any ? vectors < 4 : vectors > 2;
}

// Whether a norm has the registers for FP8 beside four vectors. None has for a mean as well.
FUSENORM_INLINE constexpr bool quantizes_four(Form form, int element_size) {
  return form == Form::rms || (form == Form::any && element_size == 2);
}

// A team of lanes * warps * segments threads shares a row. A warp holds an aligned run of
// `vectors * lanes` vectors, of which lane l has l, l + lanes, and so on.
struct Geometry {
  int lanes = warp_lanes;   // a power of two, at least `vectors`; 32 if warps > 1 or vectors is 4
  int warps = 1;            // of one block; a power of two if clustered or streamed
  int segments = 1;         // blocks
  int teams = 1;            // rows that a block works on at once
  int64_t row_blocks = 1;   // blocks along the rows; too few to cover them, and each one loops
  unsigned slices = 1;      // parts of a row that are normalised apart, each by blocks of its own
  bool clustered = false;   // the segments can reduce together
  unsigned first_wave = 0;  // row blocks that may start before the kernel before has finished
  unsigned rows_ahead = 0;  // from a team's row to the one that it prefetches, if any
};

enum class Access : uint8_t {
  uniform,  // 16-byte accesses; every row stream has x's dtype, and two strides under 2 GiB
  mixed,    // 16-byte accesses; dtypes are read at run time
  ragged,   // any width, alignment and column stride, an element at a time
};

struct Plan {
  Geometry geometry;
  Access access = Access::ragged;
  int vectors = general_vectors;
  Form form = Form::any;
  bool small_batch = false;  // see small_batch.cuh
  bool streamed = false;     // the row does not fit its team's registers: each pass reads it again

  [[nodiscard]] LaunchShape shape() const;
};

Plan plan_for(const NormForward& problem, const Gpu& gpu);
Plan plan_for(const NormBackward& problem, const Gpu& gpu);
Plan plan_for(const RopeForward& problem, const Gpu& gpu);
Plan plan_for(const RopeBackward& problem, const Gpu& gpu);
Plan plan_for(const GatedNormForward& problem, const Gpu& gpu);
Plan plan_for(const GatedNormBackward& problem, const Gpu& gpu);
Plan plan_for(const ActivationForward& problem, const Gpu& gpu);
Plan plan_for(const ActivationBackward& problem, const Gpu& gpu);
Plan plan_for(const Dequantize& problem, const Gpu& gpu);
Plan plan_for(const TileCast& problem, const Gpu& gpu);

// The threads of a kernel that sums over rows. They set the order of that sum, so they depend on
// the shape alone.
Geometry summing_geometry(int64_t rows, int64_t width);

}  // namespace fusenorm::cuda
