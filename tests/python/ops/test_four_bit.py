"""`dequantize_4bit`, against a walk over the elements and against bitsandbytes."""

import numpy as np
import pytest
import torch

import fusenorm
from fusenorm._dispatch.op import OPS
from fusenorm._ops.products.four_bit import BLOCKS, KINDS, FourBit
from fusenorm._patch.fusions.four_bit import weight_of
from support import DTYPES, assert_same_bits

# The float32 bits of each code's value.
VALUES = {
    "nf4": "bf800000 bf3239b1 bf066b30 beca32a0 be91a24d be3d353f bdba7871 00000000"
    " 3da2faff 3e24cae3 3e7c04dd 3ead033a 3ee1a4b8 3f1007ab 3f3913b3 3f800000",
    "fp4": "00000000 3baaaaab 3f2aaaab 3f800000 3eaaaaab 3f000000 3e2aaaab 3e800000"
    " 80000000 bbaaaaab bf2aaaab bf800000 beaaaaab bf000000 be2aaaab be800000",
}
each_kind = pytest.mark.parametrize("kind", KINDS)
each_nesting = pytest.mark.parametrize("nested", [False, True], ids=["plain", "nested"])


def random_weight(device, rows, width, kind="nf4", nested=False, block=64, dtype=torch.float32):
    def codes(count):
        return torch.randint(256, (count,), dtype=torch.uint8, device=device)

    def floats(*shape):
        return torch.randn(shape, device=device)

    count = rows * width
    blocks, layout = -(-count // block), (rows, width, KINDS.index(kind), block, 256, dtype)
    if not nested:
        return FourBit(codes(-(-count // 2)), floats(blocks), None, None, None, *layout)
    scales = floats(-(-blocks // 256)), codes(blocks), floats(256), floats()
    return FourBit(codes(-(-count // 2)), *scales, *layout)


def by_elements(weight):
    data, scales, codes, table, offset = (t if t is None else t.cpu().numpy() for t in weight[:5])
    values = np.array([int(word, 16) for word in VALUES[KINDS[weight.kind]].split()], np.uint32)
    at = np.arange(weight.rows * weight.width)
    block = at // weight.block
    scale = scales[block] if codes is None else table[codes[block]] * scales[block // 256] + offset
    code = np.where(at % 2, data[at // 2] % 16, data[at // 2] // 16)
    return torch.from_numpy(values.view(np.float32)[code] * scale).view(weight.rows, -1)


@pytest.fixture
def on_target(target):
    with OPS["dequantize_4bit"].priority([target.backend or target.device]):
        yield target


@each_kind
@each_nesting
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (7, 9), (131, 257), (64, 384)])
def test_each_element_is_its_value_times_its_scale(on_target, kind, nested, dtype, rows, width):
    for block in (32, 64, 4096):
        weight = random_weight(on_target.device, rows, width, kind, nested, block)
        with fusenorm.trace() as calls:
            assert_same_bits(weight.for_output(dtype), by_elements(weight).to(dtype))
        assert [call.backend for call in calls] == [on_target.backend or on_target.device]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("original", DTYPES)
def test_for_a_gradient_it_is_first_rounded_to_its_own_dtype(on_target, original, dtype):
    weight = random_weight(on_target.device, 33, 129, dtype=original)
    weight.scales[:4] = torch.tensor([1e5, 1e-7, torch.inf, torch.nan])
    with np.errstate(invalid="ignore"):
        assert_same_bits(weight.for_gradient(dtype), by_elements(weight).to(original).to(dtype))


def test_tensors_at_any_address_and_stride(on_target):
    weight = random_weight(on_target.device, 40, 300, nested=True)
    shifted = torch.cat([weight.data[:1], weight.data])[1:]
    spread = torch.stack([weight.scale_codes] * 2, 1)[:, 0]
    moved = weight._replace(data=shifted, scale_codes=spread)
    assert_same_bits(moved.for_output(torch.bfloat16), by_elements(weight).bfloat16())


@each_kind
@each_nesting
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_bits_are_those_of_bitsandbytes(on_target, kind, nested, dtype):
    bnb = pytest.importorskip("bitsandbytes")
    device = on_target.device
    # For the largest blocks, bitsandbytes compiles a formula on the CPU.
    for block in BLOCKS if device == "cuda" else BLOCKS[:6]:
        matrix = torch.randn(48, 1024, device=device, dtype=dtype)
        for storage in (torch.uint8, torch.bfloat16)[: 1 + (block == 64)]:
            options = {"compress_statistics": nested, "quant_type": kind, "quant_storage": storage}
            data, state = bnb.functional.quantize_4bit(matrix, blocksize=block, **options)
            got = weight_of(bnb.nn.Params4bit(data, quant_state=state)).for_output(dtype)
            # On some processors, its own conversion to float16 is off by one in a few elements.
            state.dtype = torch.float32 if (device, dtype) == ("cpu", torch.float16) else dtype
            expected = bnb.functional.dequantize_4bit(data, state).to(dtype)
            # On the CPU, the sign of FP4's second zero depends on the instruction set.
            signless = kind == "fp4" and device == "cpu"
            assert_same_bits(*((y + 0.0 if signless else y) for y in (got, expected)))


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"rows": 9}, ValueError, "data"),
        ({"block": 48}, ValueError, "block"),
        ({"block": 32}, ValueError, "scale_codes"),
        ({"kind": 2}, ValueError, "kind"),
        ({"scale_table": None}, TypeError, "scale_table"),
        ({"dtype": torch.int8}, TypeError, "rounding"),
    ],
)
def test_a_bad_argument_is_named(device, change, error, name):
    weight = random_weight(device, 8, 64, nested=True)
    weight.for_gradient(torch.float32)
    with pytest.raises(error, match=f"^{name}: expected"):
        weight._replace(**change).for_gradient(torch.float32)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_replayed_graph_reads_the_current_weight():
    weight, graph = random_weight("cuda", 96, 512, nested=True), torch.cuda.CUDAGraph()
    weight.for_output(torch.bfloat16)
    with torch.cuda.graph(graph):
        y = weight.for_output(torch.bfloat16)
    weight.data.random_(256)
    weight.scale_offset.add_(1)
    graph.replay()
    assert_same_bits(y, by_elements(weight).bfloat16())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_more_than_2_to_the_31_elements():
    weight = random_weight("cuda", 2**15 + 1, 2**16)
    last = weight._replace(data=weight.data[-(2**15) :], scales=weight.scales[-(2**10) :], rows=1)
    assert_same_bits(weight.for_output(torch.bfloat16)[-1:], by_elements(last).bfloat16())
