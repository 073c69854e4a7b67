"""Whose work an `fp8_autocast` block changes."""

import concurrent.futures
import contextlib
import types

import pytest
import torch
from torch.nn.parallel import parallel_apply

import fusenorm
from fusenorm import fp8_autocast, nn

pytestmark = pytest.mark.filterwarnings("ignore:fp8_autocast")


@pytest.fixture
def uses_fp8(device):
    layer, x = nn.Linear(16, 16, device=device), torch.ones(2, 16, device=device)

    def run(*_):
        with fusenorm.trace() as calls:
            layer(x)
        return "quantize_tiles" in [call.op for call in calls]

    return run


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def in_a_backward_pass(function, device):
    x, found = torch.ones(1, device=device, requires_grad=True), []
    x.register_hook(lambda _: found.append(function()))
    (2 * x).backward()
    return found[0]


@pytest.fixture
def in_workers(device, monkeypatch):
    """`DataParallel`'s own threads. Without a GPU, the accelerator's calls do nothing."""
    if device == "cpu":
        for name, value in {
            "is_available": True,
            "current_accelerator": types.SimpleNamespace(type="cpu"),
            "current_stream": contextlib.nullcontext(),
            "device_index": contextlib.nullcontext(),
        }.items():
            monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value, **__: value)
    return lambda function: parallel_apply([function] * 2, [(), ()], devices=[0, 0])


def test_another_thread_is_not_affected(uses_fp8):
    with fp8_autocast():
        assert uses_fp8()
        assert not on_another_thread(uses_fp8)


def test_data_parallel_s_workers_follow_their_caller_only(uses_fp8, in_workers):
    with fp8_autocast():
        assert in_workers(uses_fp8) == [True, True]
        assert in_workers(fp8_autocast(False)(uses_fp8)) == [False, False]
        assert on_another_thread(lambda: in_workers(uses_fp8)) == [False, False]
        assert in_workers(lambda: on_another_thread(uses_fp8)) == [False, False]


def test_a_backward_pass_follows_its_caller_only(uses_fp8, device):
    with fp8_autocast():
        assert in_a_backward_pass(uses_fp8, device)
        assert not on_another_thread(lambda: in_a_backward_pass(uses_fp8, device))
        assert not in_a_backward_pass(lambda: on_another_thread(uses_fp8), device)
