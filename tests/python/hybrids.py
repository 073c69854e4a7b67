"""Small hybrid models."""

from small_models import LINEAR, build

MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 8}
# Only heads of 64 or 128 lose their padding on a GPU.
WIDE = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
DELTA, SCAN = {"causal_conv1d", "gated_delta_rule"}, {"causal_conv1d", "gated_scan"}
MODELS = {
    "qwen3_5_text": (
        LINEAR | WIDE | {"layer_types": ["linear_attention", "full_attention"]},
        DELTA,
    ),
    "qwen3_next": (WIDE, DELTA),
    "mamba2": ({"n_groups": 2, "num_heads": 2, "head_dim": 64, "state_size": 64}, SCAN),
    "nemotron_h": (
        {"layers_block_type": ["mamba", "mlp", "attention"], "num_hidden_layers": 3}
        | {
            "mamba_num_heads": 2,
            "mamba_head_dim": 64,
            "ssm_state_size": 64,
            "n_groups": 2,
            "chunk_size": 8,
        },
        SCAN,
    ),
    "granitemoehybrid": (
        MAMBA | {"layer_types": ["mamba", "attention"], "num_local_experts": 0},
        SCAN,
    ),
    "falcon_h1": (MAMBA | {"mamba_d_ssm": 128, "mamba_d_state": 256}, SCAN),
    "lfm2": ({"layer_types": ["conv", "full_attention"], "conv_bias": True}, {"causal_conv1d"}),
}


def hybrid(architecture, device, **settings):
    """Its states fade slowly, so one that crosses a border shows, and 16 bits are enough."""
    model = build(architecture, device, **MODELS[architecture][0] | settings)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data = parameter.data.sigmoid() - 4
    return model
