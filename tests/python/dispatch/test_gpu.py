"""What only a real GPU can show."""

import concurrent.futures
import ctypes

import pytest
import torch
from torch.utils import _pytree as pytree

import fusenorm
from fusenorm import Fp8
from support import OPS, assert_same_bits, floats_of, outputs_and_gradients, sample_call, trainable

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 72, 264, 512, 576, 1536, 4096, 7168, 32768, 131072, 4099])
def test_large_batches_have_the_cpu_s_bits(dtype, width):
    call = sample_call("add_layer_norm", "cuda", dtype, (3_000_000 // width,), width)
    x, residual, weight, bias = call.values()
    quants = [None, Fp8(), Fp8(None), Fp8(32, layout="mx", power_of_two=True)]

    def results(x, residual, weight, bias):
        return [
            [
                fusenorm.rms_norm(x, weight, quant=quant),
                fusenorm.rms_norm(x[:100], weight, quant=quant),
                fusenorm.add_rms_norm(x[:50], residual[:50], weight, quant=quant),
                fusenorm.add_rms_norm(x[:50], residual[:50], weight, quant=quant, round_sum=False),
                fusenorm.layer_norm(x, weight.float(), bias, quant=quant),
                fusenorm.add_layer_norm(x, residual, weight, bias, quant=quant),
                fusenorm.quantize(x, quant or Fp8(64)),
            ]
            for quant in quants
        ]

    assert_same_bits(results(x, residual, weight, bias), results(*(t.cpu() for t in call.values())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [64, 96, 100, 128, 256])
def test_large_batches_of_heads_have_the_cpu_s_bits(dtype, width):
    call = sample_call("qk_norm_rope", "cuda", dtype, (3, 1500), width)
    on_the_cpu = fusenorm.qk_norm_rope(*(tensor.cpu() for tensor in call.values()))
    assert_same_bits(fusenorm.qk_norm_rope(**call), on_the_cpu)


@pytest.mark.parametrize("tables", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("heads", "width", "interleaved"), [(14, 64, False), (9, 128, True)])
def test_runs_of_heads_turn_both_ways_as_on_the_cpu(tables, heads, width, interleaved):
    call = {
        "q": torch.randn(2, 999, heads, width).bfloat16(),
        "k": torch.randn(2, 999, 2, width).bfloat16(),
        "cos": torch.randn(999, width).to(tables),
        "sin": torch.randn(999, width).to(tables),
    }
    results = []
    for device in ("cuda", "cpu"):
        moved = {key: t.detach().to(device).requires_grad_(key in "qk") for key, t in call.items()}
        results.append(outputs_and_gradients(fusenorm.rope, moved | {"interleaved": interleaved}))
    assert_same_bits(*results)


@pytest.mark.parametrize("name", OPS)
def test_a_captured_graph_replays_on_new_values(name):
    function = getattr(fusenorm, name)
    dtype = torch.bfloat16 if name == "moe_experts" else torch.float32  # for the grouped products
    call, new = (sample_call(name, "cuda", dtype, (300,), gradients=True) for _ in range(2))

    def step(call):
        outputs = pytree.tree_leaves(function(**call))
        if not outputs[0].requires_grad:
            return outputs
        live = floats_of(outputs)
        return outputs, torch.autograd.grad(live, trainable(call), live)

    step(new)  # cuBLAS cannot start during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(call)
    with torch.no_grad():
        pytree.tree_map(lambda old, new: torch.is_tensor(old) and old.copy_(new), call, new)
    graph.replay()
    assert_same_bits(captured, step(new))


@pytest.mark.parametrize("name", OPS)
def test_reduce_overhead(name):
    torch.compiler.reset()
    function = getattr(fusenorm, name)
    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        call = sample_call(name, "cuda", torch.bfloat16, gradients=True)
        assert_same_bits(
            outputs_and_gradients(compiled, call), outputs_and_gradients(function, call)
        )
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_threads_on_their_own_streams_wait_for_their_own_inputs():
    calls = [sample_call("rms_norm", "cuda", rows=(500,), gradients=True) for _ in range(4)]
    expected = [outputs_and_gradients(fusenorm.rms_norm, call) for call in calls]
    torch.cuda.synchronize()

    def work(call):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            late = {key: t.detach().clone().requires_grad_() for key, t in call.items()}
            return [t.cpu() for t in outputs_and_gradients(fusenorm.rms_norm, late)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(work, calls)), expected)


def test_a_kernel_that_starts_early_sees_what_the_one_before_wrote():
    def chain(x, weight):
        for _ in range(100):
            weight = fusenorm.rms_norm(x[0], weight)
            x = fusenorm.layer_norm(x, weight, weight)
        return x

    x, weight = sample_call("rms_norm", "cuda", torch.bfloat16, (4,), 4096).values()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(x, weight)
    graph.replay()
    assert_same_bits(got, chain(x.cpu(), weight.cpu()))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is one GPU at most")
def test_a_gpu_that_is_not_the_current_one():
    x = torch.randn(4, 64)
    assert_same_bits(fusenorm.rms_norm(x.to("cuda:1")), fusenorm.rms_norm(x))
    assert torch.cuda.current_device() == 0


def test_a_launch_leaves_a_new_thread_without_a_context():
    """Selecting the thread's earlier device again would create one there."""
    driver, x = ctypes.CDLL("libcuda.so.1"), torch.randn(4, 64, device="cuda")
    y = fusenorm.rms_norm(x, out=torch.empty_like(x)).zero_()

    def launch():
        context = ctypes.c_void_p()
        fusenorm.rms_norm(x, out=y)
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() is None
    assert_same_bits(y, fusenorm.rms_norm(x.cpu()))


def test_pinned_memory_is_the_cpu_s():
    x, weight = sample_call("rms_norm", "cpu").values()
    assert_same_bits(fusenorm.rms_norm(x.pin_memory(), weight), fusenorm.rms_norm(x, weight))


def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("this needs 30 GiB of GPU memory")
    x = torch.randn(175_000, 12288, device="cuda", dtype=torch.float16)

    def results(x):
        x = x.detach().requires_grad_()
        y, gated = fusenorm.rms_norm(x), fusenorm.silu_and_mul(x)
        quantized = fusenorm.quantize(y.detach())
        (dx,) = torch.autograd.grad(y, x, x.detach())
        return [t[-2:].cpu() for t in (y, gated, dx, quantized.data, quantized.scale)]

    expected = results(x[-2:].clone())
    assert_same_bits(results(x), expected)
    assert_same_bits([t[-1] for t in results(x[::174_999])], [t[-1] for t in expected])
    del x
    torch.cuda.empty_cache()


def test_an_integer_product_reads_our_int8_untouched():
    x, weight = sample_call("rms_norm", "cuda", torch.bfloat16, (256,), 1024).values()
    matrix, spec = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16), fusenorm.Int8()
    a, b = fusenorm.rms_norm(x, weight, quant=spec), fusenorm.quantize(matrix, spec)
    got = torch._int_mm(a.data, b.data.t()) * a.scale * b.scale.t()
    expected = fusenorm.rms_norm(x, weight).float() @ matrix.float().t()
    assert (got - expected).norm() / expected.norm() < 0.03


@pytest.mark.parametrize("spec", [Fp8(layout="column"), Fp8(None)])
def test_scaled_mm_reads_our_output_untouched(spec):
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("these scale layouts are Hopper's")
    x, weight = sample_call("rms_norm", "cuda", torch.bfloat16, (256,), 1024).values()
    matrix = torch.randn(512, 1024, device="cuda", dtype=torch.bfloat16)
    a, b = fusenorm.rms_norm(x, weight, quant=spec), fusenorm.quantize(matrix, spec)
    got = torch._scaled_mm(a.data, b.data.t(), a.scale, b.scale.t(), out_dtype=torch.bfloat16)
    expected = (fusenorm.rms_norm(x, weight) @ matrix.t()).float()
    error = (got - expected).norm() / expected.norm()
    print(f"relative error with {spec.layout} scales: {error:.4f}")
    assert error < 0.05
