// The activations and their slopes, for both back ends.
//
// `Math` gives the type `Float` (a float or a SIMD vector) and exp2, reciprocal, multiply_add,
// absolute, at_most and at_least. The last two keep a NaN.
#pragma once

#include <fusenorm/activation.hpp>

#include "core/portable.hpp"

#ifdef __CUDACC__
#define FUSENORM_MATH __device__ __forceinline__
#else
#define FUSENORM_MATH FUSENORM_INLINE
#endif

namespace fusenorm {

template <class Float>
struct Activated {
  Float value;
  Float slope;  // the compiler drops it where only the value is used
};

// A gated activation's options.
struct Gating {
  float limit = 0;  // infinite if there is none
  float alpha = 1;
  float up_offset = -0.0F;  // adding -0.0 changes no value, not even a zero's sign
};

template <class Math, class Float = typename Math::Float>
struct Activations {
  static constexpr float log2_e = 1.44269504F;
  // Past this magnitude both GELUs' gates are exactly 0 or 1 in float32. Clamping there keeps
  // powers of the input finite, and so keeps inf * 0 out of the results.
  static constexpr float saturation = 15.0F;

  // Calls `function` with a callable that takes a Float to an Activated<Float>.
  template <class Function>
  static FUSENORM_MATH void visit(Activation kind, Function function) {
    if (kind == Activation::silu) {
      function([](Float x) { return silu(x); });
    } else if (kind == Activation::gelu) {
      function([](Float x) { return gelu(x); });
    } else if (kind == Activation::gelu_tanh) {
      function([](Float x) { return gelu_tanh(x); });
    } else {
      function([squared = kind == Activation::relu_squared](Float x) { return relu(x, squared); });
    }
  }

  static FUSENORM_MATH Float clamp(Float x, float limit) {
    return Math::at_least(Math::at_most(x, limit), -limit);
  }

  // The same for a gate, which the callable clamps.
  template <class Function>
  static FUSENORM_MATH void visit(Activation kind, Gating gating, Function function) {
    const auto clamping = [&](auto inner) {
      function([=](Float x) { return inner(Math::at_most(x, gating.limit)); });
    };
    if (kind != Activation::silu) return visit(kind, clamping);
    clamping([alpha = gating.alpha](Float x) {
      const Float gate = Math::reciprocal(1.0F + Math::exp2(x * (alpha * -log2_e)));
      const Float value = x * gate;
      return Activated<Float>{value, Math::multiply_add(value, (1.0F - gate) * alpha, gate)};
    });
  }

  static FUSENORM_MATH Float factor(Gating gating, Float up) {
    return clamp(up, gating.limit) + gating.up_offset;
  }

  template <class Function>
  static FUSENORM_MATH void to_gradients(Function function, Gating gating, Float dy, Float& gate,
                                         Float& up) {
    const Activated<Float> activated = function(gate);
    gate = gate > gating.limit ? Float{} : dy * activated.slope * factor(gating, up);
    up = Math::absolute(up) > gating.limit ? Float{} : dy * activated.value;
  }

  // Replaces gate and up with their gradients, and returns the forward result. A clamp passes the
  // gradient at its boundary.
  template <class Function>
  static FUSENORM_MATH Float to_gradients(Function function, float limit, Float dy, Float& gate,
                                          Float& up) {
    const Activated<Float> activated = function(Math::at_most(gate, limit));
    const Float result = activated.value * clamp(up, limit);
    gate = gate > limit ? Float{} : dy * activated.slope * clamp(up, limit);
    up = Math::absolute(up) > limit ? Float{} : dy * activated.value;
    return result;
  }

  static FUSENORM_MATH Activated<Float> silu(Float x) {
    const Float gate = Math::reciprocal(1.0F + Math::exp2(x * -log2_e));
    const Float value = x * gate;
    return {value, Math::multiply_add(value, 1.0F - gate, gate)};
  }

  // The polynomial with these coefficients, the constant first.
  template <class... Rest>
  static FUSENORM_MATH Float horner(Float x, float constant, Rest... rest) {
    const Float spread = constant - Float{};
    if constexpr (sizeof...(rest) == 0) {
      return spread;
    } else {
      return Math::multiply_add(horner(x, rest...), x, spread);
    }
  }

 private:
  static FUSENORM_MATH Activated<Float> relu(Float x, bool squared) {
    const Float value = Math::at_least(x, 0.0F);
    if (squared) return {value * value, 2.0F * value};
    return {value, x > 0.0F ? 1.0F - Float{} : Float{}};
  }

  // 0.5 * (1 + tanh(u)) is sigmoid(2u), which does not cancel for negative x.
  static FUSENORM_MATH Activated<Float> gelu_tanh(Float x) {
    constexpr float linear = 1.59576912F;  // 2 * sqrt(2 / pi)
    constexpr float cubic = linear * 0.044715F;
    const Float floored = Math::at_least(x, -saturation);
    const Float near = Math::at_most(floored, saturation);
    const Float square = near * near;
    const Float gate = Math::reciprocal(
        1.0F + Math::exp2(near * horner(square, -log2_e * linear, -log2_e * cubic)));
    const Float rate = near * horner(square, linear, 3.0F * cubic);
    return {floored * gate, Math::multiply_add(gate * (1.0F - gate), rate, gate)};
  }

  // The normal tail past |x| is exp(-x^2 / 2) times a polynomial in t = 1 / (1 + 0.3 |x|). The
  // coefficients are a minimax fit on [0, 14.5], with a relative error under 2e-7.
  static FUSENORM_MATH Activated<Float> gelu(Float x) {
    constexpr float density_at_zero = 0.398942280F;
    const Float floored = Math::at_least(x, -saturation);
    const Float near = Math::at_most(floored, saturation);
    const Float t = Math::reciprocal(horner(Math::absolute(near), 1.0F, 0.3F));
    const Float bell = Math::exp2(near * near * (-0.5F * log2_e));
    const Float tail = bell * t *
                       horner(t, 0.119632003F, 0.120712209F, 0.100175483F, 0.127693342F,
                              -0.0520370549F, 0.204560166F, -0.156160461F, 0.0354242314F);
    const Float gate = near < 0.0F ? tail : 1.0F - tail;
    return {floored * gate, Math::multiply_add(near * density_at_zero, bell, gate)};
  }
};

}  // namespace fusenorm
