"""`patch` changes only what runs, depends on no global setting, and keeps nothing alive."""

import concurrent.futures
import contextlib
import copy
import functools
import gc
import inspect
import itertools
import os
import pickle
import random
import subprocess
import sys
import threading
import warnings
import weakref

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import fusenorm
import own_models
from comparing import WIDTH, Each, assert_alike, built, sample, step
from promises import STORED
from small_models import adapted, build, counts, tokens

OWN = {"rms_norm": 1, "add_rms_norm": 2, "add_layer_norm": 2, "rope": 2, "silu_and_mul": 2}


class Cache:
    def __init__(self):
        self.keys, self.length = [], torch.zeros((), dtype=torch.long)

    def update(self, k):
        self.keys.append(k.detach())
        self.length += k.shape[1]
        return torch.cat([*self.keys[:-1], k], 1)


class Attends(nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.q, self.k, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.cache = cache

    def forward(self, x):
        h = self.norm(x)
        q, k = self.q(h), self.k(h)
        k = self.remember(k)
        return x + self.o(functional.scaled_dot_product_attention(q, k, k))

    def remember(self, k):
        return self.cache.update(k)


class InADict(Attends):
    def remember(self, k):
        return self.cache["layers"][0].update(k)


class InAClosure(Attends):
    def remember(self, k):
        return self.cache(k)


class InTheClass(Attends):
    def remember(self, k):
        return type(self).shared.update(k)


def in_the_class():
    InTheClass.shared = Cache()
    return InTheClass(InTheClass.shared)


def in_a_closure():
    cache = Cache()
    return InAClosure(lambda k: cache.update(k))


CACHES = {
    "object": lambda: Attends(Cache()),
    "dict": lambda: InADict({"layers": [Cache()]}),
    "bound method": lambda: InAClosure(Cache().update),
    "closure": in_a_closure,
    "class": in_the_class,
}


@pytest.mark.parametrize("make", CACHES.values(), ids=CACHES)
def test_a_cache_of_the_model_s_own_gets_no_probe_s_keys(device, make):
    ran = assert_alike(make, lambda model: [step(model, sample(device)) for _ in range(2)], device)
    assert ran["layer_norm"] == 2


class Noisy(Attends):
    def remember(self, k):
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return k + noise * torch.rand((), generator=self.cache)


class NoisyNorm(own_models.RMSNorm):
    def forward(self, x):
        return super().forward(x) + 0 * (random.random() + np.random.rand() + torch.rand(()))


def test_no_random_state_moves(device):
    generator = torch.Generator()
    model = Each(Noisy(generator), NoisyNorm(WIDTH), own_models.LanguageModel()).to(device)

    def states():
        tensors = [torch.get_rng_state(), generator.get_state()]
        tensors += torch.cuda.get_rng_state_all() if device == "cuda" else []
        numpy = np.random.get_state()
        return [t.tolist() for t in tensors], random.getstate(), numpy[1].tolist(), numpy[2:]

    before = states()
    fusenorm.patch(model)
    assert states() == before
    assert counts(model[2], tokens(device)) == OWN


def test_no_hook_fires(device):
    model, fired = built(own_models.LanguageModel, device), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: fired.append("forward"))
    for parameter in model.parameters():
        parameter.register_hook(lambda _: fired.append("gradient"))
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: fired.append("global")):
        fusenorm.patch(model)
    assert not fired
    assert all(parameter.grad is None for parameter in model.parameters())
    assert counts(model, tokens(device))["rms_norm"] == 3


def test_a_lazy_module_stays_lazy(device):
    model = own_models.Mlp(WIDTH, 8)
    model.gate = nn.LazyLinear(8)
    fusenorm.patch(model.to(device))
    assert model.gate.has_uninitialized_params()
    assert model(sample(device)).shape == (2, 5, WIDTH)


def attributes(model):
    return {name: set(vars(module)) for name, module in model.named_modules()}


@pytest.mark.parametrize("keep_logits", [True, False])
@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@pytest.mark.parametrize("architecture", ["own", "qwen3_moe"])
def test_unpatch_leaves_nothing_behind(architecture, copied, keep_logits):
    model = own_models.LanguageModel() if architecture == "own" else build(architecture, "cpu")
    ids, kinds = tokens("cpu"), {type(module) for module in model.modules()}
    model(ids, labels=ids)
    before, classes = attributes(copied(model)), {kind: dict(vars(kind)) for kind in kinds}
    fusenorm.patch(model, keep_logits=keep_logits)
    model = copied(model)
    assert counts(model, ids, labels=ids)["silu_and_mul"] == 2
    fusenorm.unpatch(model)
    assert attributes(model) == before
    assert b"fusenorm" not in pickle.dumps(model)
    for kind, fields in classes.items():
        assert vars(kind).get("forward") is fields.get("forward")


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("**/pickles*/*.pt")), ids=lambda f: str(f.relative_to(STORED))
)
def test_unpatch_leaves_nothing_behind_in_a_stored_pickle(file):
    if file.stem not in ("layers", "own") and not transformers.__version__.startswith("5.17."):
        pytest.skip("other libraries' classes are pickled for one release of them, patched or not")
    for model, *_ in torch.load(file, weights_only=False).values():
        fusenorm.unpatch(model)
        names = set().union(*attributes(model).values())
        assert not [name for name in names if name.startswith("_fusenorm")]
        assert not names & {"forward", "__reduce_ex__", "__setstate__"}


# Other threads.


@contextlib.contextmanager
def meanwhile(action):
    """Another thread runs `action` again and again, and the threads take short turns."""
    results, done, interval = [], threading.Event(), sys.getswitchinterval()

    def repeat():
        while not done.wait(2e-4):
            results.append(action())

    sys.setswitchinterval(1e-4)
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        running = other.submit(repeat)
        try:
            yield results
        finally:
            done.set()
            sys.setswitchinterval(interval)
        running.result()


def unseen(eps):
    """A model for which no verdict is known, after whatever the first `patch` imports."""
    fusenorm.patch(own_models.LanguageModel())
    model = built(own_models.LanguageModel, "cpu")
    model.norm.eps = eps
    return model


def test_another_thread_s_random_numbers_go_on_in_order():
    model = unseen(1e-3)
    torch.manual_seed(5)
    with meanwhile(lambda: torch.rand(()).item()) as drawn:
        fusenorm.patch(model)
    drawn.append(torch.rand(()).item())
    torch.manual_seed(5)
    assert len(drawn) > 10
    assert drawn == [torch.rand(()).item() for _ in drawn]


def test_another_thread_sees_no_setting_change():
    def settings():
        return (
            tuple(warnings.filters),
            warnings.showwarning,
            (sys.stdout, sys.stderr),
            (torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()),
            (torch.initial_seed(), torch.are_deterministic_algorithms_enabled(), gc.isenabled()),
            (functional.linear, nn.Linear.forward, nn.Module.__call__, own_models.apply_rope),
            len(nn.modules.module._global_forward_pre_hooks),
        )

    model = unseen(2e-3)
    torch.manual_seed(5)
    before = settings()
    with meanwhile(settings) as seen:
        fusenorm.patch(model)
    assert set(seen) == {before}


def test_another_thread_may_run_the_model_meanwhile():
    model, ids = unseen(3e-3), tokens("cpu")
    expected = model(ids)["logits"]
    with meanwhile(lambda: model(ids)["logits"]) as seen:
        fusenorm.patch(model)
    assert seen
    torch.testing.assert_close(seen, [expected] * len(seen), rtol=1e-4, atol=1e-4)
    assert counts(model, ids) == OWN


def test_two_threads_patch_at_once():
    """The second starts while the first is halfway, and ends after it."""
    models, ids = [unseen(4e-3), unseen(5e-3)], tokens("cpu")
    expected = [model(ids)["logits"] for model in models]
    filters, state = list(warnings.filters), torch.get_rng_state()
    halfway, ended = [threading.Event(), threading.Event()], threading.Event()

    def patch(index):
        calls = itertools.count()

        def pause(frame, event, _):
            if event == "call" and next(calls) == 2000:
                halfway[index].set()
                (ended if index else halfway[1]).wait(timeout=2)  # a lock may hold the other up

        if index:
            assert halfway[0].wait(timeout=60)
        sys.setprofile(pause)
        try:
            return fusenorm.patch(models[index])
        finally:
            sys.setprofile(None)
            halfway[index].set()
            ended.set()

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        reports = list(threads.map(patch, range(2)))
    assert warnings.filters == filters
    assert torch.equal(torch.get_rng_state(), state)
    for model, report, logits in zip(models, reports, expected, strict=True):
        assert not report.skipped
        assert counts(model, ids) == OWN
        torch.testing.assert_close(model(ids)["logits"], logits, rtol=1e-4, atol=1e-4)


# No setting of the process changes a verdict.


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def warnings_as_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


SETTINGS = {
    "bfloat16": lambda: default_dtype(torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
    "meta": lambda: torch.device("meta"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "saved tensors on the CPU": torch.autograd.graph.save_on_cpu,
    "warnings as errors": warnings_as_errors,
    "fp8_autocast": fusenorm.fp8_autocast,
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_the_settings_around_patch_change_no_verdict(setting):
    model, ids = unseen(1e-6), tokens("cpu")
    for module in model.modules():  # classes for which no verdict is known
        if type(module).__module__ == own_models.__name__:
            module.__class__ = type(type(module).__name__, (type(module),), {})
    with setting():
        report = fusenorm.patch(model)
    assert not report.skipped
    assert report.patched == fusenorm.patch(own_models.LanguageModel()).patched
    assert counts(model, ids) == OWN


FIRST_PATCH = """
import torch, fusenorm, small_models

for dtype in (torch.bfloat16, torch.float32):
    torch.set_default_dtype(dtype)
    model = small_models.adapted(small_models.build("qwen3", "cpu"))
    report = fusenorm.patch(model)
    assert not report.skipped, report
    assert "LoRA" in report.patched["base_model.model.model.layers.0.self_attn.q_proj"]
    ran = small_models.counts(model, small_models.tokens("cpu"))
    assert ran == small_models.QWEN3 | {"lora": 8}, ran
"""


def test_a_default_dtype_of_bfloat16_at_the_first_patch_of_a_process():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-c", FIRST_PATCH], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


# Memory.


@functools.cache
def warm_up():
    """A first call of each kind may import modules, which leaves cycles that hold its frames."""
    for make in MODELS.values():
        fusenorm.patch(model := make())
        model(tokens("cpu"), labels=tokens("cpu"))["loss"].backward()


@pytest.fixture
def no_collector():
    warm_up()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def quick_collector():
    """A full collection then looks only at what the test makes."""
    gc.freeze()
    yield
    gc.unfreeze()


def references(model):
    return [weakref.ref(part) for part in (*model.modules(), *model.parameters())]


def alive(references):
    return [type(part).__name__ for reference in references if (part := reference()) is not None]


MODELS = {
    "own": own_models.LanguageModel,
    "qwen3": lambda: build("qwen3", "cpu"),
    "experts": lambda: build("qwen3_moe", "cpu"),
}


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("then", ["nothing", "a step", "a step without logits", "copy", "unpatch"])
@pytest.mark.parametrize("name", MODELS)
def test_a_deleted_model_is_freed_at_once(name, then):
    model, ids = MODELS[name](), tokens("cpu")
    report = fusenorm.patch(model, keep_logits=then != "a step without logits")
    if then == "copy":
        model = copy.deepcopy(model)
    elif then == "unpatch":
        fusenorm.unpatch(model)
    elif then != "nothing":
        model(ids, labels=ids)["loss"].backward()
    parts = references(model)
    del model
    assert not alive(parts)
    assert report.patched  # which is still held


@pytest.mark.usefixtures("no_collector")
def test_a_forward_that_is_held_keeps_its_model_and_no_longer():
    model, ids = built(own_models.LanguageModel, "cpu"), tokens("cpu")
    expected = model(ids)["logits"].detach()
    fusenorm.patch(model)
    forward, parts = model.forward, references(model)
    del model
    torch.testing.assert_close(forward(ids)["logits"], expected, rtol=1e-4, atol=1e-4)
    assert counts(forward, ids) == OWN
    del forward
    assert not alive(parts)


def test_a_backward_pass_outlives_its_model():
    def gradients(patch):
        model, ids = built(own_models.LanguageModel, "cpu"), tokens("cpu")
        patch(model)
        loss, parameters = model(ids, ids)["loss"], list(model.parameters())
        del model
        return torch.autograd.grad(loss, parameters)

    torch.testing.assert_close(gradients(fusenorm.patch), gradients(id), rtol=1e-4, atol=1e-5)


class Convolves(nn.Module):
    def __init__(self, normed):
        super().__init__()
        self.conv, self.norm = normed(nn.Conv1d(WIDTH, WIDTH, 1)), nn.LayerNorm(WIDTH)
        self.fc, self.act = nn.Linear(WIDTH, WIDTH), nn.GELU()

    def forward(self, x):
        return self.norm(x + self.act(self.conv(self.fc(x).mT)).mT)


class HoldsALambda(own_models.Mlp):
    def __init__(self, owner=None):
        super().__init__(WIDTH, 8)
        self.limit, holder = 3.0, [self if owner is None else owner]
        self.act = lambda x: functional.silu(x) if holder[0].limit else x

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


class LambdaOverItself(HoldsALambda):
    def __init__(self):
        super().__init__()
        self.act = lambda x: functional.silu(x) if self.limit else x


def parametrised_mlp():
    mlp = own_models.Mlp(WIDTH, 8)
    nn.utils.parametrizations.weight_norm(mlp.gate)
    return mlp


def wav2vec2():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "conv_dim": [8], "conv_stride": [2], "conv_kernel": [2]}
    config = transformers.Wav2Vec2Config(num_conv_pos_embeddings=4, **sizes)
    return transformers.Wav2Vec2Model(config)


# The stock models refer to themselves, so the collector must free them.
CYCLIC = {
    "weight_norm": lambda: Convolves(nn.utils.parametrizations.weight_norm),
    "the older weight_norm": lambda: Convolves(nn.utils.weight_norm),
    "weight_norm in an MLP": parametrised_mlp,
    "Wav2Vec2": wav2vec2,
    "a lambda over itself": LambdaOverItself,
    "a lambda over a list": HoldsALambda,
    "LoRA": lambda: adapted(own_models.LanguageModel(), target_modules=["q", "k", "down"]),
}


@pytest.mark.usefixtures("quick_collector")
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("unpatches", [False, True])
@pytest.mark.parametrize("make", CYCLIC.values(), ids=CYCLIC)
def test_nothing_of_the_package_keeps_a_model_alive(make, unpatches):
    pytest.importorskip("bitsandbytes")  # whose first import would keep the frames of PEFT
    model = make()
    fusenorm.patch(model)
    if unpatches:
        fusenorm.unpatch(model)
    parts = references(model)
    del model
    gc.collect(), gc.collect()  # a parametrised module's class goes first
    assert not alive(parts)


@pytest.mark.usefixtures("quick_collector")
def test_a_class_is_freed_with_its_last_model():
    kind = type("Norm", (own_models.RMSNorm,), {})
    assert fusenorm.patch(kind(WIDTH)).patched
    reference = weakref.ref(kind)
    del kind
    # Up to Python 3.12.3, `inspect.getattr_static` keeps the latest 128 classes that it has seen.
    if cache := getattr(inspect, "_shadowed_dict_from_mro_tuple", None):
        cache.cache_clear()
    gc.collect(), gc.collect()
    assert reference() is None


@pytest.mark.parametrize("over", ["itself", "the model"])
def test_patch_s_work_grows_as_the_layers_that_each_hold_a_lambda(over):
    def python_calls(layers):
        model, calls = nn.ModuleList(), 0
        model.limit = 3.0
        model.extend(
            LambdaOverItself() if over == "itself" else HoldsALambda(model) for _ in range(layers)
        )

        def count(frame, event, _):
            nonlocal calls
            calls += event == "call"

        sys.setprofile(count)
        try:
            fusenorm.patch(model)
        finally:
            sys.setprofile(None)
        return calls

    python_calls(1)
    first, second, third = (python_calls(layers) for layers in (2, 32, 62))
    assert third - second < 1.02 * (second - first)


def test_a_collection_during_a_probe_changes_no_verdict_and_loses_no_callback():
    class Garbage:
        def __init__(self):
            self.me = self
            made.append(weakref.ref(self, lambda _: freed.append(patching and not Garbage())))

    made, freed, patching, threshold = [], [], True, gc.get_threshold()
    collections = []
    model, expected = unseen(4e-3), fusenorm.patch(own_models.LanguageModel())
    Garbage()
    gc.set_threshold(20, 1000, 1000)
    gc.callbacks.append(callback := lambda *_: collections.append(1))
    try:
        report = fusenorm.patch(model)
    finally:
        patching = False
        gc.callbacks.remove(callback)
        gc.set_threshold(*threshold)
    assert (report.patched.keys(), report.skipped) == (expected.patched.keys(), expected.skipped)
    assert len(freed) == len(made) - 1 > 50
