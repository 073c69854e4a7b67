"""What can be told of a module without running it."""

import inspect

from torch import Tensor
from torch.nn import Module

# Code of these libraries has no side effects, and their linear layers treat each token by itself.
LIBRARIES = ("torch.nn.modules.", "transformers.", "peft.", "bitsandbytes.")


def is_a(value: object, *kinds: str) -> bool:
    """`isinstance`, for classes named as "package.Class". None of them need be installed."""
    return any(
        f"{kind.__module__.partition('.')[0]}.{kind.__name__}" in kinds
        for kind in type(value).__mro__
    )


def is_from_a_library(module: Module) -> bool:
    return str(getattr(type(module).forward, "__module__", "")).startswith(LIBRARIES)


def unwrapped(module: Module) -> Module:
    """What PyTorch's checkpoint wrapper holds."""
    inner = module._modules.get("_checkpoint_wrapped_module")
    return module if inner is None else inner


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """DeepSpeed's ZeRO-3 empties parameters between their uses, and notes their shapes."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def own_tensors(module: Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)])


def has_parameters(module: Module) -> bool:
    return next(module.parameters(), None) is not None


def is_projection(module: Module | None) -> bool:
    """Whether it is a linear layer, or takes the place of one, as LoRA and quantised layers do."""
    return all(
        isinstance(getattr(module, size, None), int) for size in ("in_features", "out_features")
    )


def output_width(module: Module | None) -> int | None:
    """Of a projection, or of GPT-2's `Conv1D`."""
    width = getattr(module, "out_features" if is_projection(module) else "nf", None)
    return width if isinstance(width, int) else None


def is_dense(module: Module | None) -> bool:
    return output_width(module) is not None


def parameters(kind: type[Module]) -> list[inspect.Parameter]:
    """Those of `forward` that have a place and a name, without `self`."""
    try:
        found = list(inspect.signature(kind.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):  # TorchScript's have no signature
        return []
    return [p for p in found[1:] if p.kind == p.POSITIONAL_OR_KEYWORD]
