"""Small Hugging Face models with random weights."""

import torch
import transformers

from support import randomised

SIZES = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "experts_implementation": "eager",
}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
WHOLE = {"rms_norm", "add_rms_norm", "rope", "silu_and_mul"}

# Each architecture's own settings, and the operations that it runs once patched.
ARCHITECTURES = {
    "llama": ({}, WHOLE),
    "mistral": ({"sliding_window": 4}, WHOLE),
    "qwen2": ({}, WHOLE),
    "qwen3": ({}, WHOLE - {"rope"} | {"qk_norm_rope"}),
    "qwen3_moe": (EXPERTS, {"rms_norm", "add_rms_norm", "qk_norm_rope"}),
    "gemma": ({}, WHOLE - {"silu_and_mul"} | {"gelu_tanh_and_mul"}),
    "gemma2": (
        {"sliding_window": 4, "attn_implementation": "eager", "attn_logit_softcapping": 2.0},
        WHOLE - {"silu_and_mul"} | {"gelu_tanh_and_mul"},
    ),
    "gemma3_text": (
        {"sliding_window": 4},
        {"rms_norm", "add_rms_norm", "qk_norm_rope", "gelu_tanh_and_mul"},
    ),
    "phi3": ({}, {"rms_norm", "silu_and_mul"}),
    "olmo2": ({}, {"rms_norm", "silu_and_mul"}),
    "granite": ({"residual_multiplier": 0.5}, WHOLE - {"add_rms_norm"}),
    "cohere": ({}, {"layer_norm", "silu_and_mul"}),
    "gpt2": ({}, {"layer_norm"}),
    "mamba2": (
        {"num_heads": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
        {"rms_norm", "gated_rms_norm"},
    ),
    "qwen3_next": (
        {
            **EXPERTS,
            **LINEAR,
            "shared_expert_intermediate_size": 32,
            "layer_types": ["linear_attention", "full_attention"],
        },
        {"rms_norm", "gated_rms_norm", "silu_and_mul"},
    ),
}


def build(architecture, device, **settings):
    settings = SIZES | ARCHITECTURES.get(architecture, [{}])[0] | settings
    config = transformers.AutoConfig.for_model(architecture, **settings)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model if device == "meta" else randomised(model)


def tokens(device, length=9):
    return torch.randint(3, 97, (2, length), generator=torch.Generator().manual_seed(0)).to(device)


def results(model, ids):
    """The logits, and every gradient."""
    model.zero_grad()
    logits = model(ids, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits.detach(), **gradients}
