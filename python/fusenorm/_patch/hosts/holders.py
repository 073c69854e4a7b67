"""Finds the models in whatever `patch` is given."""

from collections.abc import Iterator, Mapping

from torch.nn import Module

from fusenorm._patch.analysis.modules import is_a

_HOLDERS = (
    "transformers.Trainer",
    "transformers.Pipeline",
    "diffusers.DiffusionPipeline",
    "diffusers.ModularPipeline",
)


def modules_of(holder: object) -> list[tuple[str, Module]]:
    """Each module once, parents first, under the name by which it is reached from the holder."""
    if isinstance(holder, Module):
        return list(holder.named_modules())
    if not is_a(holder, *_HOLDERS):
        kind = type(holder)
        got = f"{kind.__module__.partition('.')[0]}.{kind.__name__}".removeprefix("builtins.")
        raise TypeError(
            "model: expected a torch.nn.Module, or a trainer or a pipeline of transformers, TRL or"
            f" diffusers, got {got}. For any other trainer, pass the module that it trains."
        )
    # `model` first: a trainer also holds it wrapped.
    fields = sorted(vars(holder).items(), key=lambda item: item[0] != "model")
    seen: set[Module] = set()
    models = [found for name, value in fields for found in _models(name, value, 2)]
    return [entry for name, model in models for entry in model.named_modules(seen, name)]


def _models(name: str, value: object, depth: int) -> Iterator[tuple[str, Module]]:
    """Reward models come in a list, and teachers in a dictionary."""
    if isinstance(value, Module):
        yield name, value
    elif depth and type(value) in (list, tuple, dict) and isinstance(value, (list, tuple, dict)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _models(f"{name}.{key}", part, depth - 1)
