"""Padded and packed batches run on their real tokens, and nobody can tell but by the clock."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.masking_utils import create_causal_mask
from transformers.models.llama import modeling_llama

import fusenorm
from fusenorm._ops.attention.varlen import Reach, Sequences, varlen_attention
from padded import MASKS, batch, encoder, precision
from small_models import SIZES, adapted, build
from support import assert_near, randomised

DECODERS = {
    "llama": {},
    "qwen3": {},
    "gpt2": {},
    "gpt_neox": {},
    "deepseek_v3": {},
    "qwen3_moe": {},
    "mistral": {"sliding_window": 4},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
}
ENCODERS = ["bert", "roberta", "distilbert", "modernbert"]


def step(model, given, read=lambda output: {}):
    """The loss, the gradients and what `read` takes; and the tokens of each attention."""
    model.zero_grad()
    with fusenorm.trace() as calls, precision(given["input_ids"].device.type):
        output = model(**given)
    shown, loss = read(output), {} if output.get("loss") is None else {"loss": output.loss}
    (64 * sum([*loss.values(), *(x.float().sin().mean() for x in shown.values())])).backward()
    found = shown | loss
    found |= {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    tokens = [call.shapes[0][0] for call in calls if call.op == "varlen_attention"]
    return {name: value for name, value in found.items() if "key.bias" not in name}, tokens


def compare(stock, given, read=lambda output: {}, prepare=lambda model: None, **options):
    """Returns the tokens of each attention without padding, and the report."""
    patched = copy.deepcopy(stock)
    fusenorm.patch(patched, graphs=False, **options or {"keep_logits": False})  # which round up
    prepare(stock), prepare(patched)
    got, tokens = step(patched, given, read)
    assert_near(got, step(stock, given, read)[0], 2e-2 if given["input_ids"].is_cuda else 1e-4)
    return tokens, str(fusenorm.report(patched))


def real(given):
    return int(given["attention_mask"].sum())


@pytest.mark.parametrize("kind", [kind for kind in MASKS if kind != "none"])
@pytest.mark.parametrize("architecture", DECODERS)
def test_a_decoder_s_loss_and_gradients(device, architecture, kind):
    given = batch(device, kind)
    tokens, report = compare(build(architecture, device, **DECODERS[architecture]), given)
    # Dropping a hole would bring tokens into a window that lie outside it.
    windows = {"mistral": 2, "gemma3_text": 1}.get(architecture, 0) * (kind == "middle")
    assert tokens == [real(given)] * (2 - windows)
    assert ("a window spans a hole" in report) == bool(windows)


def test_the_proof_of_the_first_call_draws_no_random_numbers(device):
    fusenorm.patch(model := build("gpt2", device).train(), keep_logits=False)
    losses = []
    for _ in range(2):
        torch.manual_seed(0)
        losses.append((step(model, batch(device))[0]["loss"].item(), torch.rand(()).item()))
    assert losses[0] == losses[1]


def test_a_batch_without_padding_runs_as_it_is(device):
    tokens, report = compare(build("qwen3", device), batch(device, "none"))
    assert not tokens
    assert "padding" not in report


@pytest.mark.parametrize("kind", ["right", "left"])
@pytest.mark.parametrize("labelled", ["pads", "first tokens", "shifted pads"])
def test_a_label_that_needs_a_padded_position(device, kind, labelled):
    given = batch(device, kind)
    ids, mask = given["input_ids"], given["attention_mask"]
    given["labels"] = ids.masked_fill(mask == 0, -100) if labelled == "first tokens" else ids
    given |= {"shift_labels": ids} if labelled == "shifted pads" else {}
    tokens, report = compare(build("qwen3", device), given)
    assert bool(tokens) == ((kind, labelled) == ("right", "first tokens"))
    assert ("needs the result at a padded position" in report) != bool(tokens)


def test_visible_logits_are_the_stock_ones_at_the_padding_too(device):
    model, given = build("qwen3", device), batch(device)
    assert not compare(model, given, lambda out: {"logits": out.logits}, keep_logits=True)[0]
    del given["labels"]
    assert not compare(model, given, lambda out: {"logits": out.logits})[0]


@pytest.mark.parametrize("kind", ["right", "left", "an empty row"])
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", *ENCODERS])
def test_without_keep_padding_the_hidden_states_there_are_zeros(device, architecture, kind):
    decodes = architecture not in ENCODERS
    stock = build(architecture, device).base_model if decodes else encoder(architecture, device)
    given = batch(device, kind) | {"output_hidden_states": True}
    del given["labels"]
    mask, seen = given["attention_mask"][..., None].bool(), []

    def read(output):
        seen.append([output.last_hidden_state, *output.hidden_states])
        return {str(i): x.where(mask, 0) for i, x in enumerate(seen[-1])}

    assert compare(stock, given, read, keep_padding=False)[0] == [real(given)] * 2
    assert not any(x.masked_fill(mask, 0).any() for x in seen[0])


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("window", [3, 6, 50])
@pytest.mark.parametrize("architecture", ["mistral", "gpt2"])
def test_a_packed_batch_needs_no_option(device, architecture, window, rows):
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 7, 8, 9, 10], [3, 4, 5, 6, 7] * 2 + [0, 1]])
    ids = batch(device)["input_ids"][:1].expand(rows, -1)
    given = {"input_ids": ids, "position_ids": positions[:rows].to(device), "use_cache": False}
    model = build(architecture, device, sliding_window=window)

    def run(**more):
        return compare(model, given | more, lambda out: {"logits": out.logits}, keep_logits=True)[0]

    assert run() == [12 * rows] * 2
    # With either of these, the stock model sees one sequence in each row.
    assert run(attention_mask=torch.ones_like(ids)) == run(use_cache=True) == []


@pytest.mark.parametrize("start", [0, 5])
def test_the_caller_s_positions_stay_with_their_tokens(device, start):
    given = batch(device, "left")
    given["position_ids"] = given["attention_mask"].cumsum(1) % 5 + start
    assert compare(build("qwen3", device), given)[0] == [real(given)] * 2


def test_positions_with_three_axes(device):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2VLTextConfig(**SIZES, rope_parameters=rope)
    model, given = randomised(transformers.Qwen2VLTextModel(config)).to(device), batch(device)
    given["position_ids"] = torch.randint(20, (3, *given.pop("labels").shape), device=device)
    mask = given["attention_mask"][..., None]
    tokens, _ = compare(
        model, given, lambda out: {"y": out.last_hidden_state * mask}, keep_padding=False
    )
    assert tokens == [real(given)] * 2


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_and_lora(device, architecture, reentrant, lora):
    model = build(
        architecture, device, **dict.fromkeys(["attn_pdrop", "resid_pdrop", "embd_pdrop"], 0)
    )
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    given = batch(device)
    assert compare(adapted(model) if lora else model, given)[0] == [real(given)] * 2


def test_two_batches_share_one_backward_pass_under_checkpointing(device):
    stock = build("qwen3", device).train()
    stock.gradient_checkpointing_enable()
    fusenorm.patch(patched := copy.deepcopy(stock), keep_logits=False)
    for model in (stock, patched):
        with precision(device):
            (64 * sum(model(**batch(device, kind)).loss for kind in ("left", "right"))).backward()
    got, expected = ({n: p.grad for n, p in m.named_parameters()} for m in (patched, stock))
    assert_near(got, expected, 2e-2 if device == "cuda" else 1e-4)


def test_the_cache_that_a_call_returns_serves_the_next_token(device):
    stock, given, found = build("mistral", device), batch(device, "left"), []
    fusenorm.patch(patched := copy.deepcopy(stock), keep_logits=False)
    mask = nn.functional.pad(given["attention_mask"], (0, 1), value=1)
    for model in (patched, stock):
        with precision(device):
            cache = model(**given).past_key_values
            found.append(
                {"y": model(given["input_ids"][:, -1:], mask, past_key_values=cache).logits}
            )
    assert "1 calls ran without padding" in str(fusenorm.report(patched))
    assert_near(*found, 2e-2 if device == "cuda" else 1e-4)


def test_a_cache_that_generate_returns_keeps_its_padding(device):
    stock, given = build("qwen3", device), batch(device, "left")
    del given["labels"]
    fusenorm.patch(patched := copy.deepcopy(stock), keep_padding=False)
    given |= {"max_new_tokens": 3, "return_dict_in_generate": True}
    assert torch.equal(*(model.generate(**given).sequences for model in (patched, stock)))
    assert "padding" not in str(fusenorm.report(patched))


@pytest.mark.parametrize("record", ["hidden_states", "router_logits"])
def test_records_that_the_caller_gets_show_the_padding(device, record):
    given = batch(device) | {f"output_{record}": True}
    tokens, report = compare(build("qwen3_moe", device), given, lambda out: {"0": out[record][0]})
    assert not tokens
    assert "show the padding" in report


@pytest.mark.parametrize(
    "name", ["model.layers.1", "model.layers.0.mlp.up_proj", "model.norm", "model"]
)
def test_a_hook_sees_what_it_saw(device, name):
    seen = []

    def prepare(model):
        model.get_submodule(name).register_forward_hook(
            lambda _, __, y: seen.append({"y": y if isinstance(y, torch.Tensor) else y[0]})
        )

    tokens, report = compare(build("qwen3", device), batch(device), prepare=prepare)
    assert not tokens
    assert "hook" in report.partition("without padding")[2]
    assert_near(*seen, 2e-2)


def test_a_hook_on_the_embedding_is_no_obstacle(device):
    def prepare(model):
        model.model.embed_tokens.register_forward_hook(lambda _, __, y: y + y.mean(1, keepdim=True))

    assert compare(build("qwen3", device), batch(device), prepare=prepare)[0]


class Then(modeling_llama.LlamaMLP):
    def forward(self, x):
        return self.habit(self, super().forward(x))


def stores(module, x):
    module.last = x
    return x


PLACES = torch.randn(64, 1)
HABITS = {
    "a shift": (lambda _, x: x + x.roll(1, 1), "aten.roll"),
    "a mean": (lambda _, x: x - x.mean(1, keepdim=True), "aten.mean"),
    "a running sum": (lambda _, x: x.cumsum(-2), "aten.cumsum"),
    "a maximum of all": (lambda _, x: x / x.abs().max(), "aten.max"),
    "a pooling": (lambda _, x: nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT, "mixes"),
    "a product over tokens": (lambda _, x: x @ (x.mT @ x) / 99, "mixes"),
    "a reshape across tokens": (lambda _, x: x.view(len(x), 64, -1).mT, "aten.view"),
    "a table of places": (lambda _, x: x + PLACES[: x.shape[1]].to(x), "each place"),
    "a branch on the length": (lambda _, x: x if x.shape[1] > 12 else -x, "number of tokens"),
    "a scale by the length": (lambda _, x: x / x.shape[1], "number of tokens"),
    "a stored result": (stores, "assigns `last`"),
    "nothing but tokens": (lambda _, x: x.softmax(-1) * x.flip(2).tanh(), ""),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_layer_that_is_changed_after_a_first_call_is_proved_anew(device, habit):
    function, reason = HABITS[habit]

    def prepare(model):
        step(model, batch(device))
        model.model.layers[1].mlp.__class__ = Then
        model.model.layers[1].mlp.habit = function
        vars(model.model.layers[1].mlp).pop("forward", None)

    tokens, report = compare(build("llama", device), batch(device), prepare=prepare)
    assert bool(tokens) == (not reason)
    assert reason in report.partition("without padding")[2]


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("gemma2", {}, "'eager'"),  # with a soft cap
        ("gpt_oss", {}, "'eager'"),  # with sinks
        ("bloom", {}, "AttentionInterface"),  # with ALiBi
        ("qwen3_next", {}, "use_cache=False"),
    ],
)
def test_a_model_that_does_not_qualify_runs_padded_and_says_why(
    device, architecture, settings, reason
):
    tokens, report = compare(build(architecture, device, **settings), batch(device))
    assert not tokens
    assert reason in report.partition("without padding")[2]


def test_a_mask_of_four_dimensions_stays(device):
    given = batch(device)
    given["attention_mask"] = torch.ones(3, 1, 12, 12, dtype=torch.bool, device=device).triu(-2)
    assert not compare(build("qwen3", device), given, keep_padding=False)[0]


class Scales(modeling_llama.LlamaDecoderLayer):
    def forward(self, hidden_states, factors=None, **others):
        y = super().forward(hidden_states, **others)
        return y if factors is None else y * factors


class Alternates(modeling_llama.LlamaModel):
    def forward(self, input_ids, attention_mask):
        x = self.embed_tokens(input_ids)
        places = torch.arange(x.shape[1], device=x.device)[None]
        mask = create_causal_mask(
            config=self.config, inputs_embeds=x, attention_mask=attention_mask, past_key_values=None
        )
        tables = self.rotary_emb(x, places)
        for layer, factors in zip(self.layers, [None, places[..., None] / 9], strict=True):
            x = layer(x, factors=factors, attention_mask=mask, position_embeddings=tables)
        return {"y": self.norm(x)}


def test_a_later_layer_that_gets_a_tensor_of_its_own_runs_padded(device):
    model, given = build("llama", device).model, batch(device, "left")
    model.__class__ = Alternates
    for layer in model.layers:
        layer.__class__ = Scales
    del given["labels"]
    mask = given["attention_mask"][..., None]
    tokens, report = compare(model, given, lambda out: {"y": out["y"] * mask}, keep_padding=False)
    assert tokens == [real(given)]
    assert "another tensor" in report


class Pools(nn.Linear):
    def forward(self, x):
        return super().forward(x + x.mean(1, keepdim=True))


def test_a_head_of_the_user_s_own_gets_the_padded_positions(device):
    model = build("qwen3", device)
    model.lm_head.__class__ = Pools
    tokens, report = compare(model, batch(device))
    assert not tokens
    assert "Pools might read" in report


def test_the_settings_are_checked_skipped_and_copied(device):
    model, given = build("qwen3", device), batch(device)
    for skip in (["padding"], ["*.0.mlp"]):
        assert not compare(model, given, keep_padding=False, skip=skip)[0]
    fusenorm.patch(model, keep_padding=False, graphs=False)
    assert step(pickle.loads(pickle.dumps(model)), given)[1] == [real(given)] * 2
    with pytest.raises(TypeError, match="keep_padding: expected a bool"):
        fusenorm.patch(model, keep_padding=0)
    assert "keep_padding" in fusenorm.patch(build("bloom", device), keep_padding=False).skipped


def test_a_compiled_model_runs_padded(device):
    stock, given = build("qwen3", device), batch(device)
    fusenorm.patch(patched := copy.deepcopy(stock), keep_logits=False, keep_padding=False)
    loss = torch.compile(patched, backend="eager", fullgraph=True)(**given).loss
    torch.testing.assert_close(loss, stock(**given).loss, rtol=1e-4, atol=1e-4)


def test_the_matmuls_fall_with_the_padding_and_the_head_s_with_the_labels(device):
    model, given = build("qwen3", device), batch(device)
    given["labels"][:, :6] = -100
    fusenorm.patch(model, keep_logits=False, graphs=False)
    with fusenorm.trace() as calls, precision(device):
        model(**given)
    rows = {call.op: call.shapes[0][-2] for call in calls}
    assert (rows["silu_and_mul"], rows["linear_cross_entropy"]) == (21, 7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_are_as_accurate_as_the_stock_model_s(device, dtype):
    model, given = build("qwen3", device).to(dtype), batch(device)
    fusenorm.patch(patched := copy.deepcopy(model), keep_logits=False)

    def gradients(model):
        (64 * model(**given).loss).backward()
        return torch.cat([p.grad.double().flatten() for p in model.parameters()])

    exact = gradients(copy.deepcopy(model).double())
    assert (gradients(patched) - exact).norm() <= 1.25 * (gradients(model) - exact).norm()
    assert "1 calls ran without padding" in str(fusenorm.report(patched))


def test_float32_attention_stays_padded_on_a_gpu(device):
    fusenorm.patch(model := build("qwen3", device), keep_logits=False)
    model(**batch(device))
    assert ("16 bits on an NVIDIA GPU" in str(fusenorm.report(model))) == (device == "cuda")


def test_attention_s_dropout_has_the_model_s_rate(device):
    fusenorm.patch(model := build("qwen3", device, attention_dropout=0.25), keep_padding=False)
    with precision(device):
        for training in (True, False):
            losses = {model.train(training)(**batch(device)).loss.item() for _ in range(3)}
            assert len(losses) == (3 if training else 1)
    # A lone token's one weight is either dropped or scaled up.
    ones = torch.ones(400, 4, 8, dtype=torch.bfloat16, device=device)
    singles = Sequences(torch.arange(401, dtype=torch.int32, device=device), 1)
    y = varlen_attention(ones, ones, ones, singles, Reach(None, 0), None, 0.25)
    assert y.eq(0).float().mean().item() == pytest.approx(0.25, abs=0.04)


@pytest.mark.parametrize("widths", [(64, 64), (24, 16), (20, 20), (256, 256)], ids=str)
@pytest.mark.parametrize("reach", [(None, 0), (None, None), (5, 0), (70, 0), (3, 3)], ids=str)
@pytest.mark.parametrize("lengths", [[1, 130, 2, 63, 65], [1, 1, 1]], ids=str)
def test_attention_against_one_dense_mask_in_float64(device, widths, reach, lengths):
    total, numbers = (
        sum(lengths),
        torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)),
    )
    shapes = (4, widths[0]), (2, widths[0]), (2, widths[1])
    heads = [
        torch.randn(total, *shape).to(device, torch.float16).requires_grad_() for shape in shapes
    ]
    starts = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    got = varlen_attention(*heads, Sequences(starts, max(lengths)), Reach(*reach), 0.2, 0.0)

    ahead = torch.arange(total) - torch.arange(total)[:, None]
    before, after = (total if n is None else n for n in reach)
    sees = (numbers == numbers[:, None]) & (-before <= ahead) & (ahead <= after)
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], 1) for x in heads)
    scores = (0.2 * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(~sees.to(device), -torch.inf)
    expected, seed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), torch.randn_like(got)
    both = [(y.double(), *torch.autograd.grad(y, heads, seed.to(y))) for y in (got, expected)]
    torch.testing.assert_close(*both, rtol=2e-2, atol=2e-2)
