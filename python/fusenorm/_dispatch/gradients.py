"""What the backward kernels share: their own derivatives."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from fusenorm._dispatch.record import Call, Named, Route, Wanted
from fusenorm._torch import internals


class Gradients(Call):
    """Second derivatives are rare, and come from differentiating the formula in PyTorch."""

    @classmethod
    def of_wanted(cls, forward: Call, route: Route, wanted: Iterable[str], **more: object) -> Named:
        """Launch a kernel that has a flag `want_dx` for the field `x`, and so on."""
        flags = {f"want_d{name}": True for name in wanted}
        return of_fields(route.launch(cls.like(forward, **flags, **more), {}))

    def kept(self) -> Sequence[str]:
        return list(self.tensors())

    def backward(self, route: Route, kept: Named, incoming: Named, wanted: Wanted) -> Named:
        return _pulled_back(self, list(wanted), incoming)


def _pulled_back(call: Call, fields: Sequence[str], incoming: Named) -> Named:
    """Those fields' gradients by the call's formula, which can themselves be differentiated."""

    def outputs(varied: Named) -> Named:
        computed = call.replaced(**varied).formula()
        return {name: computed[name].float() for name in incoming}

    present = {name: tensor for name, tensor in call.tensors().items() if name in fields}
    pull = torch.func.vjp(outputs, present)[1]
    seeds = {name: gradient.float() for name, gradient in incoming.items()}
    # Only with a graph does SiLU's backward pass take a form that has a forward-mode derivative.
    found: Named = pull(seeds, create_graph=torch.is_grad_enabled() or internals.in_forward_mode())[
        0
    ]
    return found


def by_formula(forward: Call, incoming: Named) -> Named:
    """`dx` for the field `x`, and so on. In float32, the formula rounds no gradient."""
    constant = forward.marked("constant")
    wide = {n: tensor.float() for n, tensor in forward.tensors().items() if n not in constant}
    found = _pulled_back(forward.replaced(**wide), list(wide), incoming)
    return {f"d{name}": gradient for name, gradient in found.items()}


def of_fields(gradients: Named) -> Named:
    """For a kernel whose output `dx` is the gradient of the field `x`, and so on."""
    return {name[1:]: gradient for name, gradient in gradients.items()}


def dtype_if(wanted: bool, tensor: Tensor | None) -> torch.dtype | None:
    return tensor.dtype if wanted and tensor is not None else None
