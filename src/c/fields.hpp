// Pairs each field of the C structs with the C++ field of the same name.
#pragma once

#include <fusenorm/fusenorm.h>

#include <concepts>
#include <type_traits>

namespace fusenorm::c {

// Calls `visit(c_field, cpp_field, name)` for each. Either struct may be const.
#define F(field) visit(c.field, cpp.field, #field)
#define FUSENORM_STRUCT(name, ...)                                 \
  template <class C, class Cpp, class Visit>                       \
    requires std::same_as<std::remove_const_t<C>, fusenorm_##name> \
  void for_each_field(C& c, Cpp& cpp, const Visit& visit) {        \
    __VA_ARGS__;                                                   \
  }

FUSENORM_STRUCT(view, F(data), F(dtype), F(rank), F(shape), F(strides))
FUSENORM_STRUCT(fp8_options, F(group), F(power_of_two), F(layout), F(fixed_scale), F(min_amax),
                F(format), F(global_scale))
FUSENORM_STRUCT(fp8_tensor, F(data), F(scales), F(scale_bytes), F(options))
FUSENORM_STRUCT(output, F(plain), F(fp8), F(dtype))
FUSENORM_STRUCT(routing, F(rows), F(offsets))
FUSENORM_STRUCT(context, F(device), F(device_index), F(stream), F(threads), F(workspace),
                F(workspace_bytes))
FUSENORM_STRUCT(norm_inputs, F(x), F(x2), F(residual), F(weight), F(bias), F(shift), F(scale),
                F(gate), F(kind), F(eps), F(x_scale), F(weight_offset), F(out_scale),
                F(round_before_weight), F(round_sum))
FUSENORM_STRUCT(norm_outputs, F(y), F(new_residual), F(statistics))
FUSENORM_STRUCT(norm_gradients, F(dy), F(dnew_residual), F(statistics), F(new_residual), F(dx),
                F(dresidual), F(dweight), F(dbias), F(dscale), F(dshift), F(dgate), F(dx_scale))
FUSENORM_STRUCT(activation_inputs, F(x), F(up), F(bias), F(counts), F(kind), F(gated), F(limit),
                F(alpha), F(up_offset), F(interleaved), F(round_activation))
FUSENORM_STRUCT(activation_gradients, F(dy), F(dx), F(dup), F(dbias), F(y), F(row_scale),
                F(drow_scale))
FUSENORM_STRUCT(gated_norm_inputs, F(x), F(gate), F(weight), F(group), F(eps), F(gate_first),
                F(round_before_weight))
FUSENORM_STRUCT(gated_norm_outputs, F(y), F(statistics))
FUSENORM_STRUCT(gated_norm_gradients, F(dy), F(statistics), F(dx), F(dgate), F(dweight))
FUSENORM_STRUCT(rope_inputs, F(q), F(k), F(q_weight), F(k_weight), F(cos), F(sin), F(eps),
                F(weight_offset), F(round_before_weight), F(interleaved), F(normalise),
                F(positions))
FUSENORM_STRUCT(rope_outputs, F(q), F(k), F(q_statistics), F(k_statistics))
FUSENORM_STRUCT(rope_gradients, F(dq_out), F(dk_out), F(q_statistics), F(k_statistics), F(dq),
                F(dk), F(dq_weight), F(dk_weight))
FUSENORM_STRUCT(loss_inputs, F(logits), F(labels), F(ignore_index), F(softcap), F(logit_scale),
                F(temperature), F(label_smoothing), F(z_loss))
FUSENORM_STRUCT(loss_outputs, F(loss), F(log_prob), F(entropy), F(logsumexp), F(argmax),
                F(mean_logit), F(max_logit), F(statistics), F(sum), F(mean), F(count))
FUSENORM_STRUCT(loss_gradients, F(statistics), F(dloss), F(dlog_prob), F(dentropy), F(dlogsumexp),
                F(dmean_logit), F(divisor), F(dlogits))
FUSENORM_STRUCT(combine_inputs, F(y), F(routing), F(weights))
FUSENORM_STRUCT(combine_gradients, F(dout), F(dy), F(dweights))
FUSENORM_STRUCT(tile_outputs, F(data), F(transposed), F(scales), F(per_column), F(min_amax))
FUSENORM_STRUCT(four_bit_tensor, F(data), F(scales), F(scale_codes), F(scale_table),
                F(scale_offset), F(kind), F(rounding), F(block), F(scale_block))
FUSENORM_STRUCT(gradient, F(data), F(count), F(dtype))
FUSENORM_STRUCT(adamw_tensor, F(gradient), F(parameter), F(exp_avg), F(exp_avg_sq), F(master),
                F(step), F(dtype), F(group))
FUSENORM_STRUCT(adamw_group, F(lr), F(beta1), F(beta2), F(eps), F(weight_decay), F(device_lr),
                F(device_beta1), F(device_beta2), F(maximize))
FUSENORM_STRUCT(adamw_options, F(grad_scale), F(found_inf), F(grad_norm), F(max_grad_norm))
FUSENORM_STRUCT(conv_inputs, F(x), F(weight), F(bias), F(state), F(cu_seqlens), F(silu))
FUSENORM_STRUCT(conv_outputs, F(y), F(final_state))
FUSENORM_STRUCT(conv_gradients, F(dy), F(dfinal_state), F(dx), F(dweight), F(dbias), F(dstate))
FUSENORM_STRUCT(recurrence_inputs, F(q), F(k), F(v), F(g), F(beta), F(state), F(cu_seqlens),
                F(scale), F(normalize_qk))
FUSENORM_STRUCT(recurrence_outputs, F(out), F(final_state))
FUSENORM_STRUCT(recurrence_gradients, F(dout), F(dfinal_state), F(dq), F(dk), F(dv), F(dg),
                F(dbeta), F(dstate))
FUSENORM_STRUCT(filter_inputs, F(logits), F(temperatures), F(top_ks), F(top_ps), F(min_ps),
                F(temperature), F(top_k), F(top_p), F(min_p))
FUSENORM_STRUCT(filter_outputs, F(scores), F(kept))
FUSENORM_STRUCT(filter_gradients, F(dscores), F(kept), F(temperatures), F(dlogits), F(temperature))

#undef FUSENORM_STRUCT
#undef F

}  // namespace fusenorm::c
