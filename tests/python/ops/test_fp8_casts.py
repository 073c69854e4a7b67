"""The casts of FP8 products with row scales, against their definition in plain PyTorch."""

import pytest
import torch

from fusenorm._ops.activation.functions import GATED, gated_backward
from fusenorm._ops.products.fp8_casts import (
    fp8_columns,
    fp8_rows,
    fp8_rows_and_columns,
    gated_backward_and_fp8_columns,
)
from row_scaled import by_columns, by_rows, padded
from support import assert_same_bits

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def matrix(device, rows, width, dtype):
    """NaN lies around it, where a read past its end would find it."""
    x = torch.full((rows + 1, width + 8), torch.nan, dtype=dtype, device=device)[:rows, :width]
    sizes = [(2 * torch.randn(shape, device=device)).exp2() for shape in ((rows, 1), (1, width))]
    return x.copy_((torch.randn(x.shape, device=device) * sizes[0] * sizes[1]).clamp(-6e4, 6e4))


def check(x):
    data, scale, column_scale = fp8_rows(x, True, True)
    assert_same_bits((data, scale), by_rows(padded(x)))
    assert_same_bits((fp8_columns(x, column_scale), column_scale), by_columns(padded(x)))
    assert_same_bits(fp8_rows_and_columns(x), (*by_rows(padded(x)), *by_columns(padded(x))))


def check_backward(gate, kind=0):
    """Against the separate kernels."""
    up, dy = (torch.rand_like(gate) - 0.5 for _ in range(2))
    *expected, y = gated_backward(dy, gate, up, kind, None, True)
    scale = fp8_rows(y, False, True)[2]
    dx, dup, transposed, largest, scales = gated_backward_and_fp8_columns(gate, up, dy, kind, scale)
    assert_same_bits((dx, dup, transposed), (*expected, fp8_columns(y, scale)))
    for gradient, *known in zip(expected, largest, scales, strict=True):
        got = *fp8_rows_and_columns(gradient, *known)[:3], known[1]
        assert_same_bits(got, fp8_rows_and_columns(gradient))


def check_gated(gate, kind=0):
    up = torch.rand(gate.shape, dtype=gate.dtype, device=gate.device) - 0.5
    expected = fp8_rows(GATED[kind](gate, up), True, True)
    assert_same_bits(fp8_rows(gate, True, True, up, kind), expected)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("shape", [(1, 16), (17, 48), (150, 272)])
def test_both_casts_have_the_definition_s_bits(steered, shape, dtype):
    check(matrix(steered, *shape, dtype))


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [(3, 4112, BF16), (2, 4112, F32), (2, 16400, F32), (4300, 16, BF16)],
    ids=["two vectors", "four vectors", "two blocks a row", "several batches a block"],
)
def test_each_way_to_walk_the_rows(gpu, rows, width, dtype):
    check(x := matrix(gpu.device, rows, width, dtype))
    check_gated(x)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("shape", [(8191, 1024), (4096, 4096), (2049, 12288), (700, 36864)])
def test_at_a_model_s_sizes(shape, dtype):
    check(x := matrix("cuda", *shape, dtype))
    check_gated(x)
    check_backward(x)


@pytest.mark.parametrize(("kind", "dtype"), list(zip(GATED, [F32, F16, BF16], strict=True)))
def test_a_gated_activation_in_the_cast_has_the_bits_of_its_own_kernel(steered, kind, dtype):
    check_gated(matrix(steered, 19, 48, dtype), kind)


@pytest.mark.parametrize(
    ("kind", "dtype", "shape"),
    [(0, BF16, (150, 272)), (1, F16, (1, 48)), (2, F32, (17, 2064))],
    ids=["four tiles", "one row", "seventeen tiles a row"],
)
def test_so_has_its_backward_pass_with_the_scales_that_it_finds(steered, kind, dtype, shape):
    check_backward(matrix(steered, *shape, dtype), kind)


def test_a_gradient_that_is_not_finite_spoils_its_row_and_its_column_alone(steered):
    gate, up, dy = torch.randn(3, 16, 32, dtype=BF16, device=steered)
    dy[3, 5] = torch.inf
    scale = fp8_rows(gate, True, True, up)[2]
    dx, _, _, largest, scales = gated_backward_and_fp8_columns(gate, up, dy, 0, scale)
    row_scale = fp8_rows_and_columns(dx, largest[0], scales[0])[1]
    assert [t.isnan().nonzero()[:, 0].tolist() for t in (row_scale, *scales)] == [[3], [5], [5]]


def test_zeros_and_values_at_the_edge_of_a_scale(steered):
    x = torch.zeros(6, 16, device=steered)
    edge = torch.tensor(448.0)
    for row, value in enumerate([edge, edge.nextafter(edge * 2), -3e38, 1e-37, 1e-20]):
        x[row, row] = value
    check(x)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_float32_may_be_rounded_first(steered, dtype):
    x = matrix(steered, 19, 48, F32)
    assert_same_bits(fp8_rows(x, True, True, rounding=dtype), fp8_rows(x.to(dtype), True, True))


def test_each_result_can_be_left_out(steered):
    x = matrix(steered, 5, 32, BF16)
    both, rows, columns = (
        fp8_rows(x, *flags) for flags in ((True, True), (True, False), (False, True))
    )
    assert (rows[2], columns[0], columns[1]) == (None, None, None)
    assert_same_bits((*rows[:2], columns[2]), both)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_row_and_its_column_alone(steered, dtype, value):
    x = matrix(steered, 16, 32, dtype)
    x[3, 5] = value
    data, scale, column_scale = fp8_rows(x, True, True)
    for codes, scales, place in (data, scale, 3), (fp8_columns(x, column_scale), column_scale, 5):
        spoilt = (torch.arange(len(codes), device=steered) == place)[:, None]
        assert torch.equal(scales.isnan(), spoilt)
        assert torch.equal(codes.float().isnan(), spoilt.expand_as(codes))


def test_bad_arguments_are_named(device):
    x = torch.zeros(4, 40, device=device)
    for bad in (x, x[:0, :32], x[0, :32]):
        with pytest.raises(ValueError, match="x: expected a matrix that is not empty"):
            fp8_rows(bad, True, True)
    with pytest.raises(ValueError, match=r"x: .*16"):
        fp8_rows(x[:, 1:33], True, True)
    with pytest.raises(ValueError, match="up: expected"):
        fp8_rows(x[:, :32], True, True, x[:2, :32])
    with pytest.raises(ValueError, match="scale: expected"):
        fp8_columns(x[:, :32], torch.ones(16, 1, device=device))
    with pytest.raises(TypeError, match="known_scale: expected"):
        fp8_rows_and_columns(x[:, :32], torch.ones(16, 1, device=device))
    with pytest.raises(ValueError, match="dy: expected"):
        gated_backward_and_fp8_columns(x[:, :32], x[:, :32], x, 0, torch.ones(32, 1, device=device))
