// What is the C interface's own. The kernel tests run through it too.
#include <gtest/gtest.h>

#include "c/convert.hpp"

namespace fusenorm {
namespace {

// The size, then each field's name and offset.
template <class C, class Cpp>
std::string layout() {
  const C c{};
  const Cpp cpp{};
  std::string text = std::to_string(sizeof c);
  c::for_each_field(c, cpp, [&](const auto& field, const auto& /*twin*/, const char* name) {
    const auto offset = reinterpret_cast<const char*>(&field) - reinterpret_cast<const char*>(&c);
    text += std::string(" ") + name + "@" + std::to_string(offset);
  });
  return text;
}

// Programs are compiled against these. A new field starts at the old size, past any padding.
TEST(CInterface, KeepsItsLayouts) {
  EXPECT_EQ((layout<fusenorm_view, View>()), "144 data@0 dtype@8 rank@12 shape@16 strides@80");
  EXPECT_EQ(
      (layout<fusenorm_fp8_options, Fp8Options>()),
      "64 group@0 power_of_two@4 layout@8 fixed_scale@12 min_amax@16 format@20 global_scale@24");
  EXPECT_EQ((layout<fusenorm_fp8_tensor, Fp8Tensor>()),
            "224 data@0 scales@144 scale_bytes@152 options@160");
  EXPECT_EQ((layout<fusenorm_output, Output>()), "376 plain@0 fp8@144 dtype@368");
  EXPECT_EQ((layout<fusenorm_routing, Routing>()), "288 rows@0 offsets@144");
  EXPECT_EQ((layout<fusenorm_context, Context>()),
            "48 device@8 device_index@12 stream@16 threads@24 workspace@32 workspace_bytes@40");
  EXPECT_EQ((layout<fusenorm_norm_inputs, NormInputs>()),
            "1192 x@8 x2@152 residual@296 weight@440 bias@584 shift@728 scale@872 gate@1016 "
            "kind@1160 eps@1164 x_scale@1168 weight_offset@1176 out_scale@1180 "
            "round_before_weight@1184 round_sum@1188");
  EXPECT_EQ((layout<fusenorm_norm_outputs, NormOutputs>()),
            "672 y@8 new_residual@384 statistics@528");
  EXPECT_EQ((layout<fusenorm_norm_gradients, NormGradients>()),
            "1600 dy@8 dnew_residual@152 statistics@296 new_residual@440 dx@584 dresidual@728 "
            "dweight@872 dbias@1016 dscale@1160 dshift@1304 dgate@1448 dx_scale@1592");
  EXPECT_EQ((layout<fusenorm_activation_inputs, ActivationInputs>()),
            "616 x@8 up@152 bias@296 counts@440 kind@584 gated@588 limit@592 alpha@600 "
            "up_offset@604 interleaved@608 round_activation@612");
  EXPECT_EQ((layout<fusenorm_activation_gradients, ActivationGradients>()),
            "1016 dy@8 dx@152 dup@296 dbias@440 y@584 row_scale@728 drow_scale@872");
  EXPECT_EQ((layout<fusenorm_gated_norm_inputs, GatedNormInputs>()),
            "464 x@8 gate@152 weight@296 group@440 eps@448 gate_first@452 round_before_weight@456");
  EXPECT_EQ((layout<fusenorm_gated_norm_outputs, GatedNormOutputs>()), "528 y@8 statistics@384");
  EXPECT_EQ((layout<fusenorm_gated_norm_gradients, GatedNormGradients>()),
            "728 dy@8 statistics@152 dx@296 dgate@440 dweight@584");
  EXPECT_EQ((layout<fusenorm_rope_inputs, RopeInputs>()),
            "1040 q@8 k@152 q_weight@296 k_weight@440 cos@584 sin@728 eps@872 weight_offset@876 "
            "round_before_weight@880 interleaved@884 normalise@888 positions@896");
  EXPECT_EQ((layout<fusenorm_rope_outputs, RopeOutputs>()),
            "584 q@8 k@152 q_statistics@296 k_statistics@440");
  EXPECT_EQ((layout<fusenorm_rope_gradients, RopeGradients>()),
            "1160 dq_out@8 dk_out@152 q_statistics@296 k_statistics@440 dq@584 dk@728 "
            "dq_weight@872 dk_weight@1016");
  EXPECT_EQ((layout<fusenorm_loss_inputs, LossInputs>()),
            "328 logits@8 labels@152 ignore_index@296 softcap@304 logit_scale@312 temperature@316 "
            "label_smoothing@320 z_loss@324");
  EXPECT_EQ((layout<fusenorm_loss_outputs, LossOutputs>()),
            "1592 loss@8 log_prob@152 entropy@296 logsumexp@440 argmax@584 mean_logit@728 "
            "max_logit@872 statistics@1016 sum@1160 mean@1304 count@1448");
  EXPECT_EQ((layout<fusenorm_loss_gradients, LossGradients>()),
            "1160 statistics@8 dloss@152 dlog_prob@296 dentropy@440 dlogsumexp@584 dmean_logit@728 "
            "divisor@872 dlogits@1016");
  EXPECT_EQ((layout<fusenorm_combine_inputs, CombineInputs>()), "584 y@8 routing@152 weights@440");
  EXPECT_EQ((layout<fusenorm_combine_gradients, CombineGradients>()),
            "440 dout@8 dy@152 dweights@296");
  EXPECT_EQ((layout<fusenorm_tile_outputs, TileOutputs>()),
            "448 data@8 transposed@152 scales@296 per_column@440 min_amax@444");
  EXPECT_EQ((layout<fusenorm_four_bit_tensor, FourBitTensor>()),
            "744 data@8 scales@152 scale_codes@296 scale_table@440 scale_offset@584 kind@728 "
            "rounding@732 block@736 scale_block@740");
  EXPECT_EQ((layout<fusenorm_gradient, Gradient>()), "24 data@0 count@8 dtype@16");
  EXPECT_EQ((layout<fusenorm_adamw_tensor, AdamWTensor>()),
            "88 gradient@0 parameter@24 exp_avg@32 exp_avg_sq@40 master@48 step@56 dtype@64 "
            "group@68");
  EXPECT_EQ((layout<fusenorm_adamw_group, AdamWGroup>()),
            "104 lr@0 beta1@8 beta2@16 eps@24 weight_decay@32 device_lr@40 device_beta1@48 "
            "device_beta2@56 maximize@64");
  EXPECT_EQ((layout<fusenorm_adamw_options, AdamWOptions>()),
            "40 grad_scale@8 found_inf@16 grad_norm@24 max_grad_norm@32");
  EXPECT_EQ((layout<fusenorm_conv_inputs, ConvInputs>()),
            "736 x@8 weight@152 bias@296 state@440 cu_seqlens@584 silu@728");
  EXPECT_EQ((layout<fusenorm_conv_outputs, ConvOutputs>()), "296 y@8 final_state@152");
  EXPECT_EQ((layout<fusenorm_conv_gradients, ConvGradients>()),
            "872 dy@8 dfinal_state@152 dx@296 dweight@440 dbias@584 dstate@728");
  EXPECT_EQ(
      (layout<fusenorm_recurrence_inputs, RecurrenceInputs>()),
      "1024 q@8 k@152 v@296 g@440 beta@584 state@728 cu_seqlens@872 scale@1016 normalize_qk@1020");
  EXPECT_EQ((layout<fusenorm_recurrence_outputs, RecurrenceOutputs>()),
            "296 out@8 final_state@152");
  EXPECT_EQ((layout<fusenorm_recurrence_gradients, RecurrenceGradients>()),
            "1160 dout@8 dfinal_state@152 dq@296 dk@440 dv@584 dg@728 dbeta@872 dstate@1016");
  EXPECT_EQ((layout<fusenorm_filter_inputs, FilterInputs>()),
            "752 logits@8 temperatures@152 top_ks@296 top_ps@440 min_ps@584 temperature@728 "
            "top_k@736 top_p@744 min_p@748");
  EXPECT_EQ((layout<fusenorm_filter_outputs, FilterOutputs>()), "296 scores@8 kept@152");
  EXPECT_EQ((layout<fusenorm_filter_gradients, FilterGradients>()),
            "592 dscores@8 kept@152 temperatures@296 dlogits@440 temperature@584");
  EXPECT_EQ(offsetof(fusenorm_norm_gradients, initialised), 1596);
  EXPECT_EQ(offsetof(fusenorm_gated_norm_inputs, initialised), 460);
  EXPECT_EQ(offsetof(fusenorm_rope_inputs, initialised), 892);
  EXPECT_EQ(sizeof(fusenorm_error), 256);
  EXPECT_EQ(offsetof(fusenorm_optional, value), 4);
}

TEST(CInterface, NumbersItsConstantsAsTheCoreDoes) {
  EXPECT_EQ(FUSENORM_CUDA, static_cast<int>(Device::cuda));
  EXPECT_EQ(FUSENORM_BFLOAT16, static_cast<int>(DType::bfloat16));
  EXPECT_EQ(FUSENORM_FLOAT4_E2M1X2, static_cast<int>(DType::float4_e2m1x2));
  EXPECT_EQ(FUSENORM_UINT8, static_cast<int>(DType::uint8));
  EXPECT_EQ(FUSENORM_FOUR_BIT_FP4, static_cast<int>(FourBitKind::fp4));
  EXPECT_EQ(FUSENORM_LAYOUT_MX, static_cast<int>(ScaleLayout::mx));
  EXPECT_EQ(FUSENORM_FORMAT_MXFP4_EVEN, static_cast<int>(Format::mxfp4_even));
  EXPECT_EQ(FUSENORM_NORM_L2, static_cast<int>(Norm::l2));
  EXPECT_EQ(FUSENORM_RELU_SQUARED, static_cast<int>(Activation::relu_squared));
}

class CCall : public ::testing::Test {
 protected:
  CCall() {
    fusenorm_norm_inputs_init(&later.inputs, sizeof later);
    fusenorm_norm_outputs_init(&outputs, sizeof outputs);
    fusenorm_context_init(&context, sizeof context);
    later.inputs.x = outputs.y.plain = {x, FUSENORM_FLOAT32, 1, {4}, {1}};
  }

  fusenorm_status run() { return fusenorm_norm_forward(&later.inputs, &outputs, &context, &error); }

  void expect_refused(const char* message) {
    EXPECT_EQ(run(), FUSENORM_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, message, error.message);
    EXPECT_EQ(x[0], 6);
  }

  float x[4] = {6, 0, 0, 0};
  struct {  // as a later release's header might have it
    fusenorm_norm_inputs inputs;
    int64_t added = 1;
  } later;
  fusenorm_norm_outputs outputs;
  fusenorm_context context;
  fusenorm_error error{};
};

TEST_F(CCall, TakesALongerStructUnlessItsNewFieldsAreSet) {
  later.added = 1;
  expect_refused("inputs: expected zeros in the fields that this release");
  later.added = 0;
  EXPECT_EQ(run(), FUSENORM_OK);
  EXPECT_NEAR(x[0], 2, 1e-5);
}

TEST_F(CCall, TakesTheShorterStructOfAnEarlierRelease) {
  float k[4] = {}, cos[4] = {}, sin[4] = {1, 1, 1, 1};
  fusenorm_rope_inputs rope;
  std::memset(&rope, 0xFF, sizeof rope);  // what lies past its end is not ours to read
  fusenorm_rope_inputs_init(&rope, 896);
  rope.q = rope.k = {x, FUSENORM_FLOAT32, 2, {1, 4}, {4, 1}};
  rope.cos = rope.sin = {cos, FUSENORM_FLOAT32, 1, {4}, {1}};
  rope.k.data = k;
  rope.sin.data = sin;
  rope.normalise = 0;
  const fusenorm_rope_outputs in_place{.size = sizeof in_place, .q = rope.q, .k = rope.k};
  ASSERT_EQ(fusenorm_rope_forward(&rope, &in_place, nullptr, &error), FUSENORM_OK) << error.message;
  EXPECT_EQ(x[2], 6);
  rope.size = 888;
  EXPECT_EQ(fusenorm_rope_forward(&rope, &in_place, nullptr, &error), FUSENORM_INVALID_ARGUMENT);
}

TEST_F(CCall, RefusesWhatOnlyCCanSay) {
  context.threads = int64_t{1} << 40;
  expect_refused("threads: expected 32 bits");
  context.threads = 0;
  outputs.y.fp8.options.reserved[3] = 1;
  expect_refused("options: expected zeros");
  outputs.y.plain.dtype = 256;
  expect_refused("dtype: expected one of its constants, got 256");
  outputs.y.plain.rank = 9;
  expect_refused("plain: expected a rank from 0 to 8");
  outputs.size = 0;
  expect_refused("outputs: expected a size of at least");
  EXPECT_EQ(fusenorm_norm_forward(nullptr, nullptr, nullptr, nullptr), FUSENORM_INVALID_ARGUMENT);
  EXPECT_EQ(fusenorm_workspace_bytes(0, 1, 1, 1, nullptr, nullptr), FUSENORM_INVALID_ARGUMENT);
}

TEST_F(CCall, RefusesAStructThatItsInitDidNotFill) {
  const fusenorm_view rows = later.inputs.x;
  const auto expect_init = [&](fusenorm_status status) {
    EXPECT_EQ(status, FUSENORM_INVALID_ARGUMENT);
    EXPECT_PRED_FORMAT2(::testing::IsSubstring, "that its _init function filled", error.message);
    EXPECT_EQ(x[0], 6);
    error = {};
  };
  const fusenorm_norm_inputs norm{.size = sizeof norm, .x = rows, .eps = 1e-6F};
  expect_init(fusenorm_norm_forward(&norm, &outputs, nullptr, &error));
  const fusenorm_norm_gradients gradients{.size = sizeof gradients, .dy = rows, .dx = rows};
  expect_init(fusenorm_norm_backward(&later.inputs, &gradients, nullptr, &error));
  const fusenorm_activation_inputs activation{.size = sizeof activation, .x = rows};
  expect_init(fusenorm_activation_forward(&activation, &outputs.y, nullptr, &error));
  const fusenorm_gated_norm_inputs gated{.size = sizeof gated, .x = rows, .gate = rows};
  const fusenorm_gated_norm_outputs gated_outputs{.size = sizeof gated_outputs, .y = outputs.y};
  expect_init(fusenorm_gated_norm_forward(&gated, &gated_outputs, nullptr, &error));
  const fusenorm_rope_inputs rope{.size = sizeof rope, .q = rows, .k = rows, .eps = 1e-6F};
  const fusenorm_rope_outputs rope_outputs{.size = sizeof rope_outputs};
  expect_init(fusenorm_rope_forward(&rope, &rope_outputs, nullptr, &error));
  const fusenorm_loss_inputs loss{.size = sizeof loss, .logits = rows, .temperature = 1};
  const fusenorm_loss_outputs loss_outputs{.size = sizeof loss_outputs};
  expect_init(fusenorm_loss_forward(&loss, &loss_outputs, nullptr, &error));
}

TEST_F(CCall, RefusesCastsWhoseOptionsWereLeftAtZero) {
  char data[4] = {};
  float scale = 0;
  const fusenorm_view matrix{x, FUSENORM_FLOAT32, 2, {1, 4}, {4, 1}};
  const fusenorm_view codes{data, FUSENORM_FLOAT8_E4M3, 2, {1, 4}, {4, 1}};
  const fusenorm_fp8_tensor fp8{.data = codes, .scales = &scale, .scale_bytes = sizeof scale};
  EXPECT_EQ(fusenorm_quantize(&matrix, &fp8, nullptr, &error), FUSENORM_INVALID_ARGUMENT);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "min_amax", error.message);
  const fusenorm_tile_outputs tiles{
      .size = sizeof tiles, .data = codes, .scales = {&scale, FUSENORM_FLOAT32, 2, {1, 1}, {1, 1}}};
  error = {};
  EXPECT_EQ(fusenorm_quantize_tiles(&matrix, &tiles, nullptr, &error), FUSENORM_INVALID_ARGUMENT);
  EXPECT_PRED_FORMAT2(::testing::IsSubstring, "min_amax", error.message);
}

TEST_F(CCall, ReportsTheCoreSFaults) {
  later.inputs.eps = -1;
  expect_refused("eps");
  EXPECT_EQ(fusenorm_check_gpu(1000, &error), FUSENORM_DEVICE_ERROR);
  EXPECT_TRUE(std::strstr(error.message, "driver") || std::strstr(error.message, "CUDA"));
}

TEST(CInterface, DescribesTheBuild) {
  const char* name = nullptr;
  ASSERT_EQ(fusenorm_cpu_instruction_set(&name, nullptr), FUSENORM_OK);
  EXPECT_TRUE(std::string(name) == "baseline" || std::string(name).starts_with("avx"));
  EXPECT_STREQ(fusenorm_version(), FUSENORM_VERSION);
}

TEST(CInterface, InitWritesNoMoreThanItsSize) {
  fusenorm_context context{.workspace_bytes = 7};
  fusenorm_context_init(&context, offsetof(fusenorm_context, workspace_bytes));
  EXPECT_EQ(context.device_index, -1);
  EXPECT_EQ(context.workspace_bytes, 7);
}

}  // namespace
}  // namespace fusenorm
