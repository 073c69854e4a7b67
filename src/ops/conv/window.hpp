// The convolution over one run of tokens, for both back ends. A window of the last inputs slides
// through registers, so each input is read once.
//
// `Lanes` stands for a few neighbouring channels. It has `Math`, and `Values`, which are `width` of
// its Floats. `fetch(array, row, wanted)` starts to read a row, or gives zeros; `unpack` makes
// Values of that; `put(array, row, values)` writes them; `prefetch(row)` is a hint; and
// `parameters` reads a weight's columns.
#pragma once

#include "core/activations.hpp"
#include "ops/conv/problem.hpp"

#ifdef __CUDACC__
#define FUSENORM_EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#else
// NOLINTNEXTLINE(bugprone-macro-parentheses): `index` is declared here.
#define FUSENORM_EACH(index, count) for (int index = 0; index < (count); ++index)
#endif

namespace fusenorm {

// It takes up to kTaps taps. Entry j of each array belongs to the token j places back.
template <class Lanes, int kTaps>
class Window {
 public:
  using Math = typename Lanes::Math;
  using Values = typename Lanes::Values;
  static constexpr int taps = kTaps, width = Lanes::width;

  FUSENORM_MATH Window(const Conv& conv, const Lanes& lanes, const Sequence& sequence)
      : conv_(conv), lanes_(lanes), sequence_(sequence) {
    lanes.parameters(conv.weight, conv.taps, weights_);
    if (conv.bias) lanes.parameters(conv.bias, 1, bias_);
  }

  // The run that starts at token `first`. The sequence's first run also writes the final state.
  FUSENORM_MATH void forward(const ConvForward& problem, int first) {
    constexpr int batch = 8;  // loads that are in flight together
    const int end = smaller(first + Conv::run, sequence_.length);
    start_at(first);
    const char* x = sequence_.row(conv_.x, first);
    char* y = sequence_.row(problem.y, first);
    for (int token = first; token < end; token += batch) {
      typename Lanes::Fetched inputs[batch];
      fetch_rows(conv_.x, x, end - token, inputs);
      FUSENORM_EACH(step, batch) {
        Values sums = slide(Lanes::unpack(inputs[step]));
        if (conv_.silu) FUSENORM_EACH(i, width) sums.at[i] = silu(sums.at[i]).value;
        if (token + step < end) lanes_.put(problem.y, y, sums);
        y += problem.y.strides[1];
      }
    }
    if (first != 0 || !problem.final_state) return;
    start_at(sequence_.length);
    FUSENORM_EACH(back, kTaps - 1) {
      if (back + 1 >= conv_.taps) continue;
      lanes_.put(problem.final_state, state_row(problem.final_state, -1 - back), inputs_[back]);
    }
  }

  // Instructions nearly bound this pass, so training's usual calls have walks without rarer tests.
  FUSENORM_MATH void backward(const ConvBackward& problem, int first, Values (&dweights)[kTaps],
                              Values& dbias) {
    if constexpr (kTaps == Conv::usual_taps) {
      if (problem.dx_rows && !problem.dstate && !problem.dfinal_state) {
        const bool inside = sequence_.length - first >= Conv::run + kTaps - 1;
        if (inside && problem.dy && conv_.silu && conv_.taps == kTaps)
          return walk_gradients<Run::usual>(problem, first, dweights, dbias);
        return walk_gradients<Run::stateless>(problem, first, dweights, dbias);
      }
    }
    walk_gradients<Run::any>(problem, first, dweights, dbias);
  }

 private:
  // A usual run is stateless, has all the taps and SiLU, and does not meet its sequence's end.
  enum class Run : uint8_t { any, stateless, usual };

  // An input's gradient needs those of the sums after it, so the walk goes on past the run's end
  // and writes behind itself. The sequence's first run thus writes the state's gradient too.
  template <Run kRun>
  FUSENORM_MATH void walk_gradients(const ConvBackward& problem, int first,
                                    Values (&dweights)[kTaps], Values& dbias) {
    constexpr int batch = 7, lag = kTaps - 1;
    constexpr bool usual = kRun == Run::usual;
    static_assert(!usual || (Conv::run + lag) % batch == 0);
    const int end = usual ? first + Conv::run : smaller(first + Conv::run, sequence_.length);
    const int known = usual ? end + lag : smaller(end + lag, sequence_.length);
    start_at(first);
    const char *x = sequence_.row(conv_.x, first), *dy = sequence_.row(problem.dy, first);
    char* dx = sequence_.row(problem.dx_rows, first - lag);
    Values dsums[kTaps] = {};  // entry j is that of the sum j places after the input
    for (int token = first; token < end + lag; token += batch) {
      typename Lanes::Fetched inputs[batch], incoming[batch];
      const int left = !usual ? known - token : token + batch < known ? 2 * batch : batch;
      fetch_rows(conv_.x, x, left, inputs);
      fetch_rows(problem.dy, dy, usual || problem.dy ? left : 0, incoming);
      FUSENORM_EACH(step, batch) {
        const Values sums = slide<usual>(Lanes::unpack(inputs[step]));
        Values dsum = Lanes::unpack(incoming[step]);
        if (usual || (conv_.silu && token + step < known))
          FUSENORM_EACH(i, width) dsum.at[i] *= silu(sums.at[i]).slope;
        if ((usual && step < batch - lag) || token + step < end) {
          FUSENORM_EACH(back, kTaps) add_product(dweights[back], dsum, inputs_[back]);
          FUSENORM_EACH(i, width) dbias.at[i] += dsum.at[i];
        }
        FUSENORM_EACH(j, lag) dsums[j] = dsums[j + 1];
        dsums[lag] = dsum;
        const int input = token + step - lag;
        const Values gradient = weighted<usual>(Values{}, dsums);
        if constexpr (usual) {
          if (step >= lag || token != first) lanes_.put(problem.dx_rows, dx, gradient);
        } else if constexpr (kRun == Run::stateless) {
          if (input < end && input >= first) lanes_.put(problem.dx_rows, dx, gradient);
        } else if (input < end && input >= (first == 0 ? 1 - conv_.taps : first)) {
          put_gradient(problem, input, dx, gradient);
        }
        dx += problem.dx_rows.strides[1];
      }
    }
  }

  static FUSENORM_MATH auto silu(typename Math::Float sum) { return Activations<Math>::silu(sum); }

  static FUSENORM_MATH void add_product(Values& sums, const Values& a, const Values& b) {
    FUSENORM_EACH(i, width) sums.at[i] = Math::multiply_add(a.at[i], b.at[i], sums.at[i]);
  }

  // Absent taps are skipped: a weight of zero would make a NaN of an infinite input.
  template <bool kAllTaps>
  [[nodiscard]] FUSENORM_MATH Values weighted(Values sums, const Values (&terms)[kTaps]) const {
    FUSENORM_EACH(j, kTaps) {
      const int back = kTaps - 1 - j;
      if (kAllTaps || back < conv_.taps) add_product(sums, weights_[back], terms[back]);
    }
    return sums;
  }

  template <bool kAllTaps = false>
  FUSENORM_MATH Values slide(const Values& input) {
    FUSENORM_EACH(j, kTaps - 1) inputs_[kTaps - 1 - j] = inputs_[kTaps - 2 - j];
    inputs_[0] = input;
    return weighted<kAllTaps>(bias_[0], inputs_);
  }

  // `token` counts back from the end of the state, and so is negative.
  [[nodiscard]] FUSENORM_MATH char* state_row(const Array& state, int token) const {
    return state.at(sequence_.index, conv_.taps - 1 + token);
  }

  FUSENORM_MATH void start_at(int first) {
    typename Lanes::Fetched before[kTaps - 1];
    FUSENORM_EACH(back, kTaps - 1) {
      const int token = first - 1 - back;
      const Array& source = token < 0 ? conv_.state : conv_.x;
      const char* row = token < 0 ? state_row(source, token) : sequence_.row(source, token);
      before[back] = lanes_.fetch(source, row, source && back + 1 < conv_.taps);
    }
    FUSENORM_EACH(back, kTaps - 1) inputs_[back] = Lanes::unpack(before[back]);
  }

  // Moves `row` past them. Those from the `count`th on are zeros. The next batch starts on its
  // way to the cache, so that memory does not idle while this one is used.
  template <int kRows>
  FUSENORM_MATH void fetch_rows(const Array& array, const char*& row, int count,
                                typename Lanes::Fetched (&rows)[kRows]) const {
    FUSENORM_EACH(step, kRows) {
      rows[step] = lanes_.fetch(array, row, step < count);
      if (step + kRows < count) lanes_.prefetch(row + kRows * array.strides[1]);
      row += array.strides[1];
    }
  }

  FUSENORM_MATH void put_gradient(const ConvBackward& problem, int input, char* row,
                                  Values gradient) const {
    const Array& last = problem.dfinal_state;
    if (const int token = input - sequence_.length; last && token + conv_.taps > 0) {
      const Values kept = Lanes::unpack(lanes_.fetch(last, state_row(last, token), true));
      FUSENORM_EACH(i, width) gradient.at[i] += kept.at[i];
    }
    if (input >= 0) {
      if (problem.dx_rows) lanes_.put(problem.dx_rows, row, gradient);
    } else if (problem.dstate) {
      lanes_.put(problem.dstate, state_row(problem.dstate, input), gradient);
    }
  }

  const Conv& conv_;
  Lanes lanes_;
  Sequence sequence_;
  Values weights_[kTaps] = {}, bias_[1] = {}, inputs_[kTaps] = {};
};

// An empty sequence has a first run too, for its state.
FUSENORM_INLINE bool has_run_at(const Sequence& sequence, int first) {
  return first == 0 || first < sequence.length;
}

}  // namespace fusenorm
