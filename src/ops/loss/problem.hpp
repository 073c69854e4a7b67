// The checked calls of the losses.
#pragma once

#include "core/problems.hpp"

namespace fusenorm {

// What the forward pass keeps of a row. The largest class is left out of `rest`, so that a
// confident token's 1 - p does not cancel.
struct LossStatistics {
  float top;   // the largest z, or the lowest finite number if every z is -inf
  float rest;  // the sum of exp(z - top) over the other classes; NaN if the row has no softmax
  float entropy;
};

struct Loss {
  Extent extent;
  Stream logits, labels;
  LossStatistics* statistics = nullptr;
  int64_t ignore_index = 0;
  // z = outer * logit, or if capped outer * tanh(inner * logit).
  float inner = 1, outer = 1;
  float smoothing = 0, z_loss = 0;
  bool capped = false;

  [[nodiscard]] FUSENORM_INLINE int64_t label(int64_t row) const {
    return labels.dtype == DType::int64 ? extent.at<int64_t>(labels, row)
                                        : extent.at<std::int32_t>(labels, row);
  }

  [[nodiscard]] FUSENORM_INLINE bool selects(int64_t label) const {
    return label != ignore_index && label >= 0 && label < extent.width;
  }

  [[nodiscard]] FUSENORM_INLINE bool is_stray(int64_t label) const {
    return label != ignore_index && !selects(label);
  }
};

struct LossForward : Loss {
  Stream loss, log_prob, entropy, logsumexp, argmax, mean_logit, max_logit;
  bool reads_ignored = false;
};

struct LossBackward : Loss {
  Stream dloss, dlog_prob, dentropy, dlogsumexp, dmean_logit, dlogits;
  const float* divisor = nullptr;
};

struct LossBoth : LossBackward {
  LossForward forward;
};

// Adds up the tokens' losses. Its own extent is the one number that results.
struct LossTotal {
  Extent extent{.rows = 1, .width = 1};
  Loss tokens;
  Stream loss;
  float *sum = nullptr, *mean = nullptr, *count = nullptr;

  struct Part {
    double sum = 0;
    int64_t count = 0;
  };

  [[nodiscard]] FUSENORM_INLINE Part part(int64_t first, int64_t step) const {
    Part found;
    for (int64_t row = first; row < tokens.extent.rows; row += step) {
      found.sum += tokens.extent.at<float>(loss, row);
      found.count += static_cast<int64_t>(tokens.label(row) != tokens.ignore_index);
    }
    return found;
  }

  FUSENORM_INLINE void write(Part whole) const {
    if (sum != nullptr) *sum = static_cast<float>(whole.sum);
    if (mean != nullptr) *mean = static_cast<float>(whole.sum / static_cast<double>(whole.count));
    if (count != nullptr) *count = static_cast<float>(whole.count);
  }
};

}  // namespace fusenorm
