"""Padded batches, and small encoders to run them."""

import torch
import transformers

from small_models import SIZES
from support import randomised

MASKS = {
    "right": ["111111111111", "111111100000", "110000000000"],
    "left": ["111111111111", "000001111111", "000000000011"],
    "middle": ["111001111111", "001111001100", "110000000011"],
    "an empty row": ["111111111100", "000000000000", "111000000000"],
    "single tokens": ["111111111111", "100000000000", "100000000000"],
    "none": ["111111111111"] * 3,
    "one row": ["111111100000"],
}


def batch(device, kind="right"):
    """No label lies on a pad, or is predicted from one."""
    mask = torch.tensor([[int(bit) for bit in row] for row in MASKS[kind]], device="cpu")
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 97, mask.shape, generator=generator, device="cpu") * mask
    labels = ids.masked_fill(mask * mask.roll(1, 1) == 0, -100)
    found = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    return {name: tensor.to(device) for name, tensor in found.items()}


def precision(device):
    """Float32 attention stays padded on a GPU."""
    return torch.autocast(device, torch.float16, enabled=device == "cuda")


def encoder(architecture, device, auto=transformers.AutoModel):
    sizes = {name: SIZES[name] for name in SIZES if name != "head_dim"}
    sizes |= {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2, "hidden_dim": 96}
    config = transformers.AutoConfig.for_model(architecture, **sizes)
    return randomised(auto.from_config(config)).to(device).eval()
