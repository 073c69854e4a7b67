"""What the tests of replayed layers share."""

import copy

import torch

import fusenorm
from padded import precision
from support import assert_near


def near(got, expected, device):
    assert_near(got, expected, 2e-2 if device == "cuda" else 1e-4)


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: gradient for name, gradient in found.items() if "key.bias" not in name}


def loss_of(model, given):
    with precision(given["input_ids"].device.type):
        return 64 * model(**given).loss


def step(model, given):
    """The loss with the gradients, and how many layers were replayed."""
    model.zero_grad()
    with fusenorm.trace() as calls:
        loss = loss_of(model, given)
    loss.backward()
    return gradients(model) | {"loss": loss.detach()}, [call.op for call in calls].count("replay")


def warmed(stock, given, replays=2, **options):
    """A patched copy that has just been captured."""
    fusenorm.patch(patched := copy.deepcopy(stock), **{"keep_logits": False} | options)
    assert [step(patched, given)[1] for _ in range(3)] == [0, 0, replays], fusenorm.report(patched)
    patched.zero_grad()
    return patched


def checkpointed(model, reentrant=False):
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.config.use_cache = False
    return model


def reasons(model):
    return str(fusenorm.report(model)).partition("from a graph")[2]


def uneven(device, lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 97, mask.shape, generator=generator) * mask
    found = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    return {name: tensor.to(device) for name, tensor in found.items()}
