"""Finds the models in whatever `patch` is given."""

from torch.nn import Module

from fusenorm._base import checks

# By package and class. None of them need be installed.
_HOLDERS = {
    ("transformers", "Trainer"),
    ("transformers", "Pipeline"),
    ("diffusers", "DiffusionPipeline"),
    ("diffusers", "ModularPipeline"),
}


def modules_of(holder: object) -> list[tuple[str, Module]]:
    """Each module once, parents first, under the name by which it is reached from the holder."""
    if isinstance(holder, Module):
        return list(holder.named_modules())
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(holder).__mro__}
    if not kinds & _HOLDERS:
        error = checks.wrong_type("model", "a torch.nn.Module", holder)
        raise TypeError(f"{error}. A trainer or a pipeline that holds one will do too.")
    models: dict[str, object] = {}
    # `model` first: a trainer also holds it wrapped.
    for name, value in sorted(vars(holder).items(), key=lambda item: item[0] != "model"):
        if isinstance(value, (list, tuple)):  # such as reward models
            models |= {f"{name}.{index}": part for index, part in enumerate(value)}
        else:
            models[name] = value
    seen: set[Module] = set()
    found = [(name, model) for name, model in models.items() if isinstance(model, Module)]
    return [entry for name, model in found for entry in model.named_modules(seen, name)]
