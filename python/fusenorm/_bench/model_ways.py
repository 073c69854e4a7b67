"""The ways to run a Qwen3 model: stock, or made faster by us or by a peer.

Each changes the model that it is given, and returns its forward pass: from tokens to the loss, or
for a model without a head from embeddings to hidden states.
"""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fusenorm

Forward = Callable[[Tensor], Tensor]
Ways = dict[str, Callable[[Any], Forward]]


def has_head(model: Any) -> bool:
    return model is not model.base_model


def _stock(model: Any) -> Forward:
    def forward(x: Tensor) -> Any:
        if not has_head(model):
            return model(inputs_embeds=x, use_cache=False).last_hidden_state
        return model(x, labels=x if torch.is_grad_enabled() else None, use_cache=False)[0]

    return forward


def _replace_norms(model: Any, function: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    for norm in model.modules():
        if type(norm) is type(model.base_model.norm):
            norm.forward = lambda x, norm=norm: function(x, norm.weight, norm.variance_epsilon)


def _aten(model: Any) -> Forward:
    _replace_norms(model, lambda x, w, eps: torch.nn.functional.rms_norm(x, w.shape, w, eps))
    return _stock(model)


def _liger(model: Any) -> Forward:
    from liger_kernel import ops
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, swiglu

    def gated(mlp: Any, x: Tensor) -> Any:
        return mlp.down_proj(ops.LigerSiLUMulFunction.apply(mlp.gate_proj(x), mlp.up_proj(x)))

    def forward(ids: Tensor) -> Any:
        if not (has_head(model) and torch.is_grad_enabled()):
            return _stock(model)(ids)
        x = model.model(ids, use_cache=False).last_hidden_state
        labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
        return loss(model.lm_head.weight, x.flatten(0, 1), labels.flatten())

    last, loss = model.base_model.norm.weight, LigerFusedLinearCrossEntropyLoss()
    _replace_norms(
        model,
        lambda x, w, eps: ops.LigerRMSNormFunction.apply(x, w, eps, 0.0, "llama", w is not last),
    )
    for layer in model.base_model.layers:
        if experts := getattr(layer.mlp, "experts", None):
            experts.forward = functools.partial(swiglu.LigerExperts.forward, experts)
        else:
            layer.mlp.forward = functools.partial(gated, layer.mlp)
    rotation = f"{type(model).__module__}.apply_rotary_pos_emb"
    return mock.patch(rotation, ops.LigerRopeFunction.apply)(forward)


def _with_compiled_layers(model: Any) -> Forward:
    for layer in model.base_model.layers:
        layer.compile(fullgraph=not hasattr(layer.mlp, "experts"), dynamic=False)
    return _stock(model)


def _compiled(model: Any) -> Forward:
    if has_head(model):
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    return _with_compiled_layers(model)


def _patched(
    model: Any, then: Callable[[Any], Forward] = _stock, keep_logits: bool = True
) -> Forward:
    if skipped := fusenorm.patch(model, keep_logits=keep_logits).skipped:
        raise ValueError(f"patch left modules of Qwen3 as they were: {skipped}")
    return then(model)


def ways(peers: list[str], with_head: bool) -> Ways:
    known: Ways = {"aten": _aten, "liger": _liger, "compile": _compiled}
    found: Ways = {"stock": _stock, **{n: way for n, way in known.items() if n in peers}}
    found["fusenorm.patch"] = _patched
    if with_head:
        found["fusenorm.patch, keep_logits=False"] = functools.partial(_patched, keep_logits=False)
    if "compile" in peers:
        found["fusenorm.patch + compile"] = functools.partial(_patched, then=_with_compiled_layers)
    return found
