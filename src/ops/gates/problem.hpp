// The mixers' gates: within a decoding step, on a state that is updated in place; and as a factor
// for each head. They are private to the Python package, whose _ops/mixers describes the arguments.
#pragma once

#include <cmath>

#include "core/activations.hpp"
#include "core/sequences.hpp"

namespace fusenorm {

struct ConvStepArguments {
  ConstView x, weight, bias, address;
  DType state_dtype = DType::float32;
  bool silu = false;
};

struct RecurrenceStepArguments {
  ConstView q, k, v, g, beta, log_rates, bias, skip, address;
  bool normalize_qk = false, beta_is_logit = false;
};

void conv_step(const ConvStepArguments& arguments, const View& y, const Context& context);
void recurrence_step(const RecurrenceStepArguments& arguments, const View& y,
                     const Context& context);

// Without `dots`, y is x * factors + other. With it, y is x * factors, and each head's dot product
// of x and other goes there. That is the backward pass of the first.
void scale_heads(const ConstView& x, const ConstView& factors, const ConstView& other,
                 const View& y, const View& dots, const Context& context);

struct HeadScaling {
  Extent extent;  // a row for each head of each token
  Array x, factors, other, y, dots;
  unsigned tokens = 0, heads = 0;

  // An array's row, or its one number for that row.
  [[nodiscard]] FUSENORM_INLINE char* at(const Array& array, unsigned row) const {
    const unsigned token = row / heads;
    return array.at(token / tokens, token % tokens, row % heads);
  }
};

FUSENORM_MATH float logistic(float x) { return 1.0F / (1.0F + expf(-x)); }

// A number on its way from memory. `Array::read` waits for each load inside a branch on the dtype,
// whereas any number of these are in flight together. An absent array gives zero.
class Pending {
 public:
  Pending() = default;

  FUSENORM_INLINE Pending(const Array& array, int64_t a, int64_t b = 0, int64_t c = 0)
      : dtype_(array.dtype) {
    if (array && dtype_ == DType::float32) wide_ = *reinterpret_cast<float*>(array.at(a, b, c));
    if (array && dtype_ != DType::float32)
      narrow_ = *reinterpret_cast<uint16_t*>(array.at(a, b, c));
  }

  [[nodiscard]] FUSENORM_INLINE float value() const {
    const auto* bits = reinterpret_cast<const char*>(&narrow_);
    if (dtype_ == DType::float32) return wide_;
    return dtype_ == DType::bfloat16 ? read_number(BFloat16{}, bits) : read_number(Float16{}, bits);
  }

 private:
  DType dtype_ = DType::float32;
  float wide_ = 0;
  uint16_t narrow_ = 0;
};

struct ConvStep {
  static constexpr int most_taps = 8;

  Extent extent;  // the batch, by the channels
  Array x, weight, bias, y;
  const int64_t* address = nullptr;
  DType state_dtype = DType::float32;
  int taps = 0;
  bool silu = false;

  FUSENORM_MATH void advance(int64_t row, int64_t channel) const {
    const int size = state_dtype == DType::float32 ? 4 : 2;
    const Array state{.data = reinterpret_bits<char*>(*address),
                      .strides = {extent.width * taps * size, int64_t{taps} * size, size},
                      .dtype = state_dtype};
    const Pending newest(x, row, channel), offset(bias, channel);
    Pending inputs[most_taps], weights[most_taps];
    for (int tap = 0; tap < most_taps; ++tap) {
      if (tap < taps) weights[tap] = Pending(weight, channel, tap);
      if (tap + 1 < taps) inputs[tap] = Pending(state, row, channel, tap + 1);
    }
    float sum = offset.value();
    for (int tap = 0; tap < most_taps; ++tap) {
      if (tap >= taps) continue;
      const float input = tap + 1 < taps ? inputs[tap].value() : newest.value();
      sum += weights[tap].value() * input;
      if (state) state.write(state.at(row, channel, tap), input);
    }
    y.write(y.at(row, channel), silu ? sum * logistic(sum) : sum);
  }
};

// What one head makes of its gates.
struct Gates {
  float decay;
  float strength;  // of the write: the delta rule's beta, or the scan's step
  float skip;
};

// The sums over the keys' width that one column of a state needs.
struct ColumnDots {
  static constexpr int count = 5, of_scan = 2;  // which needs the first ones only
  float at[count] = {};

  FUSENORM_INLINE void add(float q, float k, float state) {
    const float terms[count] = {q * state, q * k, k * state, q * q, k * k};
    for (int i = 0; i < count; ++i) at[i] += terms[i];
  }
};

struct RecurrenceStep {
  static constexpr int most_width = 256;
  static constexpr float eps = 1e-6F;

  Extent extent;  // a "row" for each head of each row
  Array q, k, v, g, beta, log_rates, bias, skip, y;
  const int64_t* address = nullptr;
  int heads = 0, group = 0, key_width = 0, value_width = 0;
  float scale = 1;
  bool normalize = false, beta_is_logit = false;

  // Null if there is none.
  [[nodiscard]] FUSENORM_INLINE float* state_of(int64_t index) const {
    auto* first = reinterpret_bits<float*>(*address);
    return first == nullptr ? nullptr : first + index * key_width * value_width;
  }

  [[nodiscard]] FUSENORM_MATH Gates gates(int64_t row, int head) const {
    const Pending gate(g, row, head), offset(bias, head), log_rate(log_rates, head);
    const Pending write(beta, row, head), skipped(skip, head);
    const float given = gate.value() + offset.value(), b = write.value();
    const float step = given > 20.0F ? given : log1pf(expf(given));
    const float strength = beta_is_logit ? logistic(b) : b;
    return {expf(log_rates ? -expf(log_rate.value()) * step : given), beta ? strength : step,
            skipped.value()};
  }

  struct Column {
    float y, written;  // the state gains k, as it was given, times `written`
  };

  // The result comes from the old state, so that one reduction serves both products.
  [[nodiscard]] FUSENORM_MATH Column delta_column(const Gates& gate, const ColumnDots& sums,
                                                  float value) const {
    const auto [read, overlap, recalled, q_squares, k_squares] = sums.at;
    const float q_factor = normalize ? scale / sqrtf(q_squares + eps) : scale;
    const float k_factor = normalize ? 1.0F / sqrtf(k_squares + eps) : 1.0F;
    const float written = k_factor * gate.strength * (value - gate.decay * k_factor * recalled);
    return {q_factor * (gate.decay * read + overlap * written), written};
  }

  static FUSENORM_MATH Column scan_column(const Gates& gate, const ColumnDots& sums, float value) {
    const float written = gate.strength * value;
    return {gate.decay * sums.at[0] + sums.at[1] * written + gate.skip * value, written};
  }
};

}  // namespace fusenorm
