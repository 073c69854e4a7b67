"""`patch(model, fp8=True)`, against the recipe in plain PyTorch."""

import contextlib
import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusenorm
from fusenorm._linear import few
from fusenorm._ops.activation.functions import GATED
from fusenorm._ops.products.fp8_by_rows import require_fp8
from padded import batch
from replaying import checkpointed, step, warmed
from row_scaled import with_row_scales
from small_models import Casts, adapted, build, counts, errors, results, tokens
from support import assert_near, assert_same_bits

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
PARTS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def in_fp8(model, **options):
    fusenorm.patch(patched := copy.deepcopy(model), fp8=True, **options)
    return patched


def chosen(model):
    return [name for name, text in fusenorm.report(model).patched.items() if "fp8_linear" in text]


def last_names(model):
    return [name.rpartition(".")[2] for name in chosen(model)]


def passes(layer, x, dy):
    layer.zero_grad()
    y = layer(x := x.detach().requires_grad_())
    y.backward(dy)
    return {"y": y.detach(), "x": x.grad} | {n: p.grad for n, p in layer.named_parameters()}


def case(device, rows=17, dtype=F32, bias=False, width=64, features=48):
    layer = nn.Linear(width, features, bias, device, dtype)
    return layer, *(torch.randn(rows, n, device=device, dtype=dtype) for n in (width, features))


def rounding(device, dtype=F32):
    """FP8 itself is 4e-2 from the exact product. A GPU's sums are narrower than float32."""
    return 4e-3 if dtype == BF16 or device == "cuda" else 1e-6 if dtype == F32 else 1e-3


def assert_as_accurate(patched, stock, ids, around=lambda model: model):
    """As a model whose layers follow the recipe, and clearly not in a wider format."""
    exact = {key: value.double() for key, value in results(stock, ids).items()}
    ours = errors(patched, ids, exact, around)
    recipe = errors(with_row_scales(stock, chosen(patched)), ids, exact)
    for got, expected in zip(ours, recipe, strict=True):
        assert 0.7 * expected < got < 1.3 * expected


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("rows", "bias"), [(1, True), (17, False), (160, True)])
def test_a_layer_s_three_products_follow_the_recipe(device, rows, bias, dtype):
    layer, x, dy = case(device, rows, dtype, bias)
    x[1::4], dy[2::4], layer.weight.data[5] = 0, 0, 0
    got = passes(in_fp8(layer), x, dy)
    assert {value.dtype for value in got.values()} == {dtype}
    assert_near(got, passes(with_row_scales(layer, [""]), x, dy), rounding(device, dtype))


@pytest.mark.parametrize("outliers", [False, True])
def test_it_is_as_accurate_as_torchao_by_rows(device, outliers):
    sizes = (4096, 4096, 12288) if device == "cuda" else (128, 128, 64)
    layer, x, dy = case(device, sizes[0], BF16, False, *sizes[1:])
    for tensor in (x, dy) if outliers else ():
        tensor[3] *= 100
        tensor[:, 5] *= 100
    exact = passes(copy.deepcopy(layer).double(), x.double(), dy.double())
    peers = [with_row_scales(layer, [""])]
    with contextlib.suppress(ImportError):
        from torchao import float8

        recipe = float8.Float8LinearConfig.from_recipe_name("rowwise")
        vars(recipe)["emulate"] = device != "cuda"
        peers.append(float8.convert_to_float8_training(copy.deepcopy(layer), config=recipe))
    ours = passes(in_fp8(layer), x, dy)
    for theirs in (passes(peer, x, dy) for peer in peers):
        for key, wanted in exact.items():
            assert (ours[key] - wanted).norm() <= 1.05 * (theirs[key] - wanted).norm(), key


def test_under_autocast_float32_weights_get_float32_gradients(device):
    layer, x, dy = case(device, bias=True)
    x, dy = x.bfloat16(), dy.bfloat16()
    layer.weight.data = layer.weight.data.bfloat16().float()
    patched = in_fp8(layer)
    unseen = patched.weight.data * (1 + 1e-3 * torch.randn_like(layer.weight).sign())
    with torch.autocast(device, BF16):  # which rounds that change away
        assert_same_bits(torch.func.functional_call(patched, {"weight": unseen}, x), patched(x))
    patched.forward = torch.autocast(device, BF16)(patched.forward)
    got = passes(patched, x.float(), dy)
    assert [value.dtype for value in got.values()] == [BF16, F32, F32, F32]
    assert_near(got, passes(with_row_scales(layer, [""]), x.float(), dy.float()), 4e-3)


def test_any_layout_an_empty_batch_and_a_result_that_is_overwritten(device):
    layer, x, dy = case(device, 18)
    patched = in_fp8(layer)
    expected = passes(patched, x, dy)
    odd = torch.empty(18, 65, device=device)[:, 1:].copy_(x)
    for given in (odd, x.T.contiguous().T):
        assert_same_bits(passes(patched, given, dy.T.contiguous().T), expected)
    assert_same_bits(patched(x.view(2, 3, 3, 64)).relu_().view(18, 48), expected["y"].relu())
    assert_same_bits(patched(x[4]), expected["y"][4])
    assert not passes(patched, x[:0], dy[:0])["weight"].any()


@pytest.mark.parametrize("way", ["data", "optimizer"])
def test_no_copy_of_a_weight_goes_stale(device, way):
    layer, x, dy = case(device)
    patched = in_fp8(layer)
    before = passes(patched, x, dy)
    if way == "data":
        patched.weight.data.mul_(-300)
    else:
        fusenorm.optim.AdamW(patched.parameters(), lr=3.0).step()
    layer.load_state_dict(patched.state_dict())
    got = passes(patched, x, dy)
    assert_same_bits(got, passes(in_fp8(layer), x, dy))
    assert not torch.allclose(got["y"], before["y"])


def test_a_small_update_of_pretrained_weights_stays_small(device):
    """Scaled by a power of two, one bfloat16 number in 16 is a tie, which any update decides."""
    patched, x = in_fp8(nn.Linear(512, 512, False, device)), torch.eye(512, device=device)
    patched.weight.data = (0.1 * torch.randn_like(x)).bfloat16().float()
    before, update = patched(x), 5e-5 * torch.randn_like(x).sign()
    patched.weight.data += update
    assert 0.5 < ((patched(x) - before).T / update).mean() < 2


def test_backward_keeps_the_input_in_fp8(device):
    layer, x, _ = case(device, 32, BF16)
    patched, kept = in_fp8(layer), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        patched(x)
    assert [(t.dtype, t.numel()) for t in kept] == [(F32, 64), (torch.float8_e4m3fn, x.numel())]


def test_a_gated_activation_is_written_only_in_fp8(device, monkeypatch):
    patched = in_fp8(build("llama", device))
    monkeypatch.setitem(GATED, 0, spy := mock.Mock(wraps=GATED[0], __name__="silu_and_mul"))
    assert counts(patched, tokens(device))["silu_and_mul"] == 2
    spy.assert_not_called()


def test_a_model_keeps_no_more_for_backward_than_in_16_bits(device):
    def kept(fp8):
        fusenorm.patch(model, fp8=fp8)
        found = {}

        def note(tensor):
            found[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            model(tokens(device, 64), use_cache=False)
        return sum(storage.nbytes() for storage in found.values())

    model = build("llama", device).bfloat16()
    scales = 4 * sum(m.in_features for m in model.modules() if isinstance(m, nn.Linear))
    assert kept(True) <= kept(False) + 2 * scales


@pytest.mark.parametrize("architecture", ["qwen3", "gpt_neox"])
def test_a_model_trains_as_the_recipe_does(device, architecture):
    stock, ids = build(architecture, device), tokens(device, 24)
    patched = in_fp8(stock)
    assert not fusenorm.report(patched).skipped
    assert counts(patched, ids)["fp8_linear"] == len(chosen(patched)) >= 8
    assert_as_accurate(patched, stock, ids)
    assert_same_bits(patched.state_dict(), stock.state_dict())


@pytest.mark.parametrize("way", ["checkpoints", "reentrant", "hooks", "a mode"])
def test_how_a_layer_is_run_changes_no_result(device, way):
    stock, ids = build("qwen3", device, attn_implementation="eager").train(), tokens(device)
    expected = results(in_fp8(stock, skip=["residual"]), ids)
    patched = in_fp8(stock, skip=["residual"])
    if way == "hooks":
        for name in chosen(patched):
            patched.get_submodule(name).register_forward_hook(lambda *_: None)
    elif way != "a mode":
        checkpointed(patched, way == "reentrant")
    with Casts() if way == "a mode" else contextlib.nullcontext():
        assert_near(results(patched, ids), expected, 1e-5)


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("lora", [False, True])
def test_a_replay_without_padding_has_the_eager_bits_and_the_latest_weights(device, lora):
    stock = checkpointed(build("qwen3", device))
    stock = adapted(stock) if lora else stock
    patched = warmed(stock, batch(device), fp8=True)
    for weight in (*patched.parameters(), *stock.parameters()):
        weight.data.mul_(1.25)
    expected, _ = step(in_fp8(stock, keep_logits=False), batch(device))
    with fusenorm.trace() as calls:
        got, replays = step(patched, batch(device))
    names = [call.op for call in calls]
    assert (replays, names.count("fp8_linear"), names.count("varlen_attention")) == (2, 14, 2)
    assert_near(got, expected, 1e-5)


@pytest.mark.parametrize(
    ("settings", "skip"),
    [({}, []), ({"target_modules": ["q_proj", "down_proj"]}, []), ({}, ["lora"])],
)
def test_adapters_on_a_frozen_base_train_after_inference_mode(device, settings, skip):
    stock, ids = adapted(build("qwen3", device), **settings), tokens(device, 24)
    patched = in_fp8(stock, skip=skip)
    with torch.inference_mode():
        assert counts(patched, ids)["fp8_linear"] == 14
    assert not any("lora_" in name for name in chosen(patched))
    assert_as_accurate(patched, stock, ids)
    first = [p.grad for name, p in patched.named_parameters() if "0.self_attn.q_proj.lora" in name]
    assert [bool(gradient.any()) for gradient in first] == [True, True]


def test_fsdp2_gathers_the_weights_for_it(device, tmp_path):
    stock, ids = build("qwen3", device), tokens(device, 24)
    patched, backend = in_fp8(stock), "nccl" if device == "cuda" else "gloo"
    expected = results(in_fp8(stock, skip=["residual"]), ids)
    torch.distributed.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = torch.distributed.device_mesh.init_device_mesh(device, (1,))
        for part in (*patched.model.layers, patched):
            fully_shard(part, mesh=mesh)
        assert not fusenorm.patch(patched, fp8=True, skip=["residual"]).skipped
        with fusenorm.trace() as calls:
            got = results(patched, ids)
        got = {key: getattr(value, "to_local", value.clone)() for key, value in got.items()}
    finally:
        torch.distributed.destroy_process_group()
    assert [call.op for call in calls].count("fp8_linear") == 14
    assert_near(got, expected, 1e-5)


def test_skip_keeps_layers_fused_but_in_16_bits(device):
    stock, ids = build("qwen3", device), tokens(device, 24)
    patched = in_fp8(stock, skip=["fp8:*.layers.0", "fp8:*.k_proj"])
    assert last_names(patched) == [name for name in PARTS if name != "k_proj"]
    found = counts(patched, ids)
    assert (found["fp8_linear"], found["silu_and_mul"]) == (6, 2)
    assert_as_accurate(patched, stock, ids)


def test_heads_and_routers_stay_as_they_are():
    model = build("qwen3_next", "meta")
    report = fusenorm.patch(model, fp8=True)
    names = set(last_names(model))
    assert names >= {*PARTS, "experts"}
    assert not names & {"lm_head", "gate", "shared_expert_gate"}
    assert "moe_experts" in report.patched["model.layers.0.mlp.experts"]
    assert "not multiples of 16" in report.skipped["model.layers.0.linear_attn.in_proj_ba"]
    assert not any(name.endswith("gate") for name in report.skipped)


def test_the_last_block_of_a_deep_model_stays_in_16_bits():
    fusenorm.patch(model := build("llama", "meta", num_hidden_layers=16), fp8=True)
    assert {name.split(".")[2] for name in chosen(model)} == set(map(str, range(15)))


def test_a_layer_that_cannot_run_in_fp8_is_in_the_report_and_right(device):
    stock, ids = build("llama", device, intermediate_size=40), tokens(device, 24)
    patched = in_fp8(stock)
    left = fusenorm.report(patched).skipped
    assert "[40, 64] are not multiples of 16" in left["model.layers.1.mlp.up_proj"]
    assert len(left) == 6
    assert_as_accurate(patched, stock, ids)
    left = fusenorm.patch(build("gpt2", "meta"), fp8=True).skipped
    assert "not that of torch.nn.Linear" in left["transformer.h.0.mlp.c_fc"]


def test_in_a_trainer_it_covers_the_model_and_its_reference_alone(tmp_path):
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = transformers.Trainer(build("llama", "cpu"), arguments)
    trainer.ref_model, trainer.teacher_model = (copy.deepcopy(trainer.model) for _ in range(2))
    fusenorm.patch(trainer, fp8=True)
    assert {name.partition(".")[0] for name in chosen(trainer)} == {"model", "ref_model"}


def test_the_choice_survives_copies_and_ends_with_the_next_patch(device):
    layer, x, dy = case(device)
    patched = in_fp8(layer)
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert_same_bits(passes(other, x, dy), passes(patched, x, dy))
    for undo in (fusenorm.patch, fusenorm.unpatch):
        undo(patched := in_fp8(layer))
        assert_same_bits(passes(patched, x, dy), passes(layer, x, dy))
    assert vars(patched).keys() == vars(layer).keys()


def test_a_decoding_step_stays_in_16_bits(device):
    layer, x, _ = case(device, 2, BF16)
    with torch.no_grad(), few.switched_on():
        assert_near({"y": in_fp8(layer)(x)}, {"y": layer(x)}, 4e-3)


@pytest.mark.parametrize("way", ["compile", "export"])
def test_a_traced_program_runs_in_16_bits_and_says_so(device, way):
    stock, ids = build("llama", device, num_hidden_layers=1), tokens(device)
    patched, options = in_fp8(stock), {"use_cache": False}
    with pytest.warns(RuntimeWarning, match="does not run in FP8, since it is compiled"):
        got = (
            torch.compile(patched, backend="eager", fullgraph=True)
            if way == "compile"
            else torch.export.export(patched, (ids,), options).module()
        )(ids, **options)
    assert_near({"y": got.logits}, {"y": stock(ids).logits}, 1e-4)
    assert "in 16 bits if it is compiled" in str(fusenorm.report(patched))


def test_mistakes_are_named(device, monkeypatch):
    layer, x, _ = case(device)
    with pytest.raises(TypeError, match="fp8: expected"):
        fusenorm.patch(layer, fp8="yes")
    with pytest.raises(ValueError, match=r"skip: .*got 'fp8:nothing'"):
        fusenorm.patch(layer, fp8=True, skip=["fp8:nothing"])
    with pytest.raises(ValueError, match="fp8: expected the fusion 'linear'"):
        fusenorm.patch(layer, fp8=True, skip=["linear"])
    with pytest.raises(ValueError, match="fp8: expected a model with linear layers"):
        fusenorm.patch(nn.LayerNorm(8), fp8=True)
    with pytest.raises(RuntimeError, match="has no second derivatives"):
        torch.autograd.grad(in_fp8(layer)(x.requires_grad_()).sum(), x, create_graph=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(ValueError, match=r"compute capability 8\.9 or later.*got A100 \(8\.0\)"):
        require_fp8(torch.device("cuda", 0))
