"""Decoder layers shaped like Llama's or Gemma 2's: the add after attention joins its norm."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fusenorm._base.checks import FLOAT_DTYPES
from fusenorm._patch import forward, probe
from fusenorm._patch.norm import NormPatch

_PARTS = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
_SANDWICH = {"pre_feedforward_layernorm", "post_feedforward_layernorm"}


@dataclasses.dataclass(frozen=True)
class LayerMatch:
    sandwich: bool  # attention's and the MLP's results are normalised too
    defaults: tuple[tuple[str, Any], ...]
    dtypes: frozenset[torch.dtype] = frozenset(FLOAT_DTYPES)

    @property
    def adding_norm(self) -> str:
        return "pre_feedforward_layernorm" if self.sandwich else "post_attention_layernorm"

    def __str__(self) -> str:
        return f"residual add in {self.adding_norm}{probe.dtype_note(set(self.dtypes))}"


class LayerPatch(forward.Patch[LayerMatch]):
    def fused(self, arguments: dict[str, Any]) -> Any:
        module, match, x = self.module, self.match, arguments.get("hidden_states")
        if not isinstance(x, Tensor) or x.dtype not in match.dtypes:
            return None
        options = {**dict(match.defaults), **arguments, "hidden_states": module.input_layernorm(x)}
        attended = module.self_attn(**options)[0]
        if match.sandwich:
            attended = module.post_attention_layernorm(attended)
        normalised, total = _add_and_normalise(getattr(module, match.adding_norm), attended, x)
        y = module.mlp(normalised)
        y = y[0] if isinstance(y, tuple) else y  # a mixture of experts may add its router's scores
        return total + (module.post_feedforward_layernorm(y) if match.sandwich else y)


def _add_and_normalise(norm: Module, x: Tensor, residual: Tensor) -> Any:
    patch = forward.bypassable(norm, NormPatch)
    alike = x.dtype == residual.dtype and x.shape == residual.shape
    fused = patch.normalise(x, residual) if patch is not None and alike else None
    if fused is not None:
        return fused
    total = residual + x
    return norm(total), total


def is_candidate(module: Module) -> bool:
    return {name for name, _ in module.named_children()} >= _PARTS


def match(module: Module) -> LayerMatch:
    children = dict(module.named_children())
    sandwich = set(children) >= _SANDWICH
    norms = (_PARTS | _SANDWICH if sandwich else _PARTS) - {"self_attn", "mlp"}
    if probe.own_tensors(module) or len(children) != len(norms) + 2:
        raise probe.Mismatch("it has parts that Llama's and Gemma's layers lack")
    if forward.parameter_names(module)[:1] != ("hidden_states",):
        raise probe.Mismatch("it does not take the arguments of Llama's layer")
    patches = [forward.installed(children[name]) for name in norms]
    shapes = {patch.match.shape if isinstance(patch, NormPatch) else () for patch in patches} - {
        None
    }
    if len(shapes) > 1 or any(len(shape or ()) != 1 for shape in shapes):
        raise probe.Mismatch("its norms are not all patched norms of one width")
    shape = next(iter(shapes), None) or (64,)
    optional = [p for p in forward.parameters(module) if p.default is not p.empty]
    found = LayerMatch(sandwich, tuple((p.name, p.default) for p in optional))

    def difference(dtype: torch.dtype, training: bool, every_argument: bool) -> str | None:
        log: probe.Log = {}
        attended, y = (probe.rows(name, shape, dtype) for name in ("attended", "y"))
        stand_ins = {
            "self_attn": probe.StandIn("self_attn", log, lambda *_, **__: (attended.clone(), None)),
            "mlp": probe.StandIn("mlp", log, lambda *_, **__: y.clone()),
        }
        copy = probe.twin(module, dtype, training, stand_ins)
        names = [p.name for p in forward.parameters(module) if every_argument or p not in optional]
        names += ["output_attentions", "output_router_logits"] if every_argument else []
        arguments: dict[str, Any] = {name: f"a {name}" for name in names}
        x = probe.rows("x", shape, dtype)
        expected = probe.logged(
            log, probe.run_original, copy, **{**arguments, "hidden_states": x.clone()}
        )
        got = probe.logged(log, LayerPatch(copy, found).fused, {**arguments, "hidden_states": x})
        return probe.first_difference(got, expected)

    for training, every_argument in itertools.product((False, True), repeat=2):
        if where := difference(torch.float32, training, every_argument):
            raise probe.Mismatch(f"it differs from Llama's and Gemma's layers in {where}")
    covered = [dtype for dtype in FLOAT_DTYPES[1:] if not difference(dtype, False, True)]
    return dataclasses.replace(found, dtypes=frozenset([torch.float32, *covered]))
