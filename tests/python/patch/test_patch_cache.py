"""A subclass that renames attention's cache and hands it the keywords, around `super().forward`."""

import copy
from types import SimpleNamespace

import pytest
import torch
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import fusenorm
from small_models import build
from support import assert_near


class Attention(qwen3.Qwen3Attention):
    def forward(self, hidden_states, position_embeddings, attention_mask, cache=None, **kwargs):
        cache = kwargs.pop("past_key_values", cache)
        told = cache and SimpleNamespace(
            update=lambda *args, **_: cache.update(*args, kwargs=kwargs)
        )
        return super().forward(hidden_states, position_embeddings, attention_mask, told, **kwargs)


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_the_cache_is_updated_under_either_name(device, name):
    stock = build("qwen3", device).model.layers[0].self_attn
    stock.__class__ = Attention
    patched = copy.deepcopy(stock)
    assert not fusenorm.patch(patched).skipped
    x, angles = torch.randn(2, 1, 64, device=device), torch.randn(2, 1, 16, device=device)

    def run(attention):
        seen = {}

        def update(k, v, layer, kwargs):
            assert (layer, kwargs) == (0, {"note": 7})
            seen.update(k=k, v=v)
            return torch.cat([-k, k], 2), torch.cat([2 * v, v], 2)

        cache = {name: SimpleNamespace(update=update)}
        y, _ = attention(x, (angles.cos(), angles.sin()), None, note=7, **cache)
        return {"y": y, "k": seen["k"], "v": seen["v"]}

    with fusenorm.trace() as calls:
        assert_near(run(patched), run(stock), 1e-5)
    assert [call.op for call in calls] == ["qk_norm_rope"]
