"""`decode_attention`, against a softmax in float64."""

import dataclasses

import pytest
import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import fusenorm
from fusenorm._ops.attention.decode import decode_attention
from support import DTYPES, assert_same_bits

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@dataclasses.dataclass
class Step:
    """One call, with NaN in every slot that it may not read."""

    device: str
    batch: int = 2
    key_heads: int = 2
    group: int = 2
    width: int = 64
    position: int = 37
    first: int = 0
    starts: list[int] | None = None
    dtype: torch.dtype = BF16
    cache_dtype: torch.dtype | None = None
    inputs: tuple[torch.dtype, ...] | None = None
    window: int | None = None
    softcap: float | None = None
    sinks: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    def __post_init__(self):
        self.cache_dtype = self.cache_dtype or self.dtype
        counts = (self.key_heads * self.group, self.key_heads, self.key_heads)
        # With gaps, and with the heads before the batch.
        self.q, self.k, self.v = (
            self.random(count, self.batch, self.width + 3).to(dtype)[..., 3:].transpose(0, 1)
            for count, dtype in zip(counts, self.inputs or [self.dtype] * 3, strict=True)
        )
        self.slot, self.scale = self.position - self.first, self.width**-0.5
        shape = (2, self.batch, self.key_heads, self.slot + 3, self.width)
        self.begins = self.integers(self.starts or [0] * self.batch)
        at = torch.arange(shape[3], device=self.device) + self.first
        recent = (at <= self.position) & (at > self.position - (self.window or 2**40))
        self.seen = (at >= self.begins[:, None]) & recent
        filled = (self.seen & (at != self.position))[:, None, :, None]
        self.cache = self.random(*shape).to(self.cache_dtype).where(filled, torch.nan)
        self.table = self.integers([*(c.data_ptr() for c in self.cache), shape[3], self.first])
        self.now = self.integers([self.position])

    def random(self, *shape):
        return torch.randn(shape, device=self.device)

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def __call__(self, **changes):
        names = ["q", "k", "v", "table", "cache_dtype", "dtype", "scale", "window", "softcap"]
        arguments = {name: getattr(self, name) for name in [*names, "sinks", "bias"]}
        return decode_attention(
            **arguments | {"position": self.now, "starts": self.begins} | changes
        )

    def exact(self, cache):
        """The result, and the weighted mean of the values' magnitudes, which scales its errors."""
        keys, values = cache.double().where(self.seen[:, None, :, None], 0)
        logits = self.q.double().unflatten(1, (self.key_heads, -1)) @ keys.mT * self.scale
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        if self.bias is not None:
            back = self.slot - torch.arange(keys.shape[2], device=self.device)
            columns = -1 - back.clamp(0, self.bias.shape[1] - 1)
            logits += self.bias[:, columns].unflatten(0, (self.key_heads, -1))
        logits = logits.where(self.seen[:, None, None], -torch.inf)
        total = logits.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.double().view(self.key_heads, -1, 1))
        weights = (logits - total).exp().nan_to_num(0)
        return (weights @ values).flatten(1, 2), (weights @ values.abs()).flatten(1, 2)

    def check(self, run=None):
        expected = self.cache.clone()
        expected[0, :, :, self.slot], expected[1, :, :, self.slot] = self.k, self.v
        y = (run or self)()
        assert (y.dtype, y.shape, y.is_contiguous()) == (self.dtype, self.q.shape, True)
        assert_same_bits(self.cache, expected)
        exact, size = self.exact(expected)
        # The weights and the result are each rounded by half an eps. Rounding q, the keys and the
        # values too, or any arithmetic in float32, moves the logits by a few eps.
        rounds_inputs = self.dtype == F32 or {self.q.dtype, self.cache_dtype} != {self.dtype}
        allowed = torch.finfo(self.dtype).eps * (8 if rounds_inputs else 1.01)
        assert ((y - exact).abs() <= allowed * size + 1e-7).all()
        return y


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [8, 64, 80, 128, 136, 256])
def test_each_width(kernels, dtype, width):
    Step(kernels.device, width=width, dtype=dtype, starts=[0, 20]).check()


# On a GPU these take a second kernel, clusters of 8, 4 and 2, and lone blocks of 8 and 4 warps.
@pytest.mark.parametrize(
    ("batch", "key_heads", "group", "position"),
    [
        (1, 1, 7, 600),
        (1, 3, 1, 1100),
        (4, 1, 71, 20),
        (17, 4, 3, 17),
        (19, 7, 1, 3),
        (27, 5, 16, 1),
    ],
)
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_each_way_to_share_the_work(kernels, batch, key_heads, group, position, dtype):
    step = Step(kernels.device, batch, key_heads, group, 16, position, dtype=dtype)
    y = step.check()
    if batch == 1:
        assert_same_bits(step(), y)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cache_dtype", DTYPES)
def test_each_tensor_has_its_own_dtype(kernels, dtype, cache_dtype):
    Step(kernels.device, dtype=dtype, cache_dtype=cache_dtype, inputs=(F32, F16, BF16)).check()


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize(
    "options",
    [
        {"position": 0},
        {"window": 1},
        {"window": 17, "starts": [0, 30]},
        {"first": 2**33, "position": 2**33 + 20, "starts": [5, 2**33 + 4]},
        {"starts": [37, 38]},
        {"softcap": 1.5},
    ],
    ids=str,
)
def test_the_range_and_the_cap(kernels, dtype, options):
    Step(kernels.device, dtype=dtype, **options).check()


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_sinks_join_the_denominator(kernels, dtype):
    sinks = torch.tensor([3.0, -torch.inf, 200.0, -1.0], dtype=F16, device=kernels.device)
    Step(kernels.device, dtype=dtype, sinks=sinks, starts=[0, 99]).check()


@pytest.mark.parametrize(("dtype", "width"), [(BF16, 64), (F16, 24), (BF16, 72), (F32, 64)])
def test_a_bias_goes_by_the_distance_and_its_first_column_serves_the_rest(kernels, dtype, width):
    bias = 2 * torch.randn(6, 23, device=kernels.device)
    Step(kernels.device, group=3, width=width, dtype=dtype, bias=bias, starts=[0, 20]).check()


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("key_heads", [1, 2])
def test_without_a_new_token_it_only_reads_up_to_each_rows_end(kernels, dtype, key_heads):
    step = Step(kernels.device, 2, key_heads, 1, dtype=dtype, starts=[0, 3])
    ends = step.integers([step.position, 11])
    step.seen &= torch.arange(step.seen.shape[1], device=step.device) <= ends[:, None]
    step.cache[:, 0, :, step.slot] = torch.stack([step.k[0], step.v[0]])
    step.cache[:, 1, :, 12:] = step.k[1] = step.v[1] = torch.nan
    step.check(lambda: step(k=None, v=None, position=ends))


def test_the_layout_of_the_queries_changes_no_bit(kernels):
    step = Step(kernels.device)
    y = step.check()
    for q in (step.q.contiguous(), step.q.mT.contiguous().mT):
        assert_same_bits(step(q=q), y)


def test_logits_far_apart_do_not_overflow(kernels):
    step = Step(kernels.device, position=150)
    step.q *= 64
    step.check()


@pytest.mark.parametrize("batch", [1, 2])
def test_without_a_slot_it_gives_nan_and_leaves_the_cache(kernels, batch):
    step = Step(kernels.device, batch, first=10)
    before = step.cache.clone()
    for position in (9, 10 + step.cache.shape[3]):
        assert step(position=step.integers(position)).isnan().all()
    assert step(table=step.table + step.integers([2, 0, 0, 0])).isnan().all()
    assert_same_bits(step.cache, before)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_it_is_as_accurate_as_pytorch(kernels, dtype):
    step = Step(kernels.device, group=8, position=200, dtype=dtype)
    ours = step.check()
    filled, exact = step.cache[..., :201, :], step.exact(step.cache)[0]
    q = step.q.contiguous()[:, :, None]
    theirs = functional.scaled_dot_product_attention(q, *filled, enable_gqa=True)[:, :, 0]
    assert (ours - exact).norm() <= 1.1 * (theirs - exact).norm()


def test_a_mode_sees_one_operator_that_mutates_nothing(device):
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    step = Step(device, window=9, softcap=2.0)
    with fusenorm.trace() as calls, Watch():
        y = step()
    assert seen == [torch.ops.fusenorm.decode_attention.default]
    assert not seen[0]._schema.is_mutable
    assert [call.backend for call in calls] == [device]
    assert_same_bits(y, step.check())


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("q", lambda step: step.q[..., :12], ValueError),
        ("q", lambda step: step.q[0], ValueError),
        ("k", lambda step: step.q[:, :3], ValueError),
        ("v", lambda step: step.v[:1], ValueError),
        ("table", lambda step: step.table.int(), TypeError),
        ("position", lambda step: step.begins, ValueError),
        ("position", lambda step: 3, TypeError),
        ("starts", lambda step: step.now, ValueError),
        ("sinks", lambda step: step.random(3), ValueError),
        ("k", lambda step: None, TypeError),
        ("bias", lambda step: step.random(4, 0), ValueError),
        ("bias", lambda step: step.random(4, 2).half(), TypeError),
        ("window", lambda step: 0, ValueError),
        ("softcap", lambda step: 0.0, ValueError),
        ("cache_dtype", lambda step: torch.int8, TypeError),
    ],
)
def test_a_bad_argument_is_named(device, name, change, error):
    step = Step(device)
    step()
    with pytest.raises(error, match=f"^{name}: expected"):
        step(**{name: change(step)})


@needs_gpu
@pytest.mark.parametrize(
    ("batch", "key_heads", "group", "width", "position"),
    [
        (1, 8, 4, 128, 8000),
        (1, 2, 7, 64, 20000),
        (8, 4, 2, 256, 1000),
        (32, 8, 2, 128, 300),
        (256, 8, 4, 128, 300),
        (9001, 8, 1, 64, 3),
    ],
)
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(BF16, BF16), (F16, F32), (F32, F32)])
def test_large_caches(batch, key_heads, group, width, position, dtype, cache_dtype):
    step = Step(
        "cuda", batch, key_heads, group, width, position, dtype=dtype, cache_dtype=cache_dtype
    )
    assert_same_bits(step.check(), step())


@needs_gpu
@pytest.mark.parametrize("batch", [1, 4])
def test_one_graph_serves_a_cache_that_grows_and_moves(batch):
    captured, graph = Step("cuda", batch), torch.cuda.CUDAGraph()
    captured()
    with torch.cuda.graph(graph):
        y = captured()

    for position in (5, 3000):
        step = Step("cuda", batch, position=position)
        for name in ("q", "k", "v", "table", "now"):
            getattr(captured, name).copy_(getattr(step, name))
        step.check(lambda: graph.replay() or y)
