"""An encoder-decoder's `generate` from a graph, against the stock model's."""

import copy

import pytest
import torch
import transformers

import fusenorm
from generating import TOKENS, Recorder, assert_same_steps, assert_steps_near, generated, reasons
from support import assert_near

pytestmark = pytest.mark.usefixtures("graphs")
STEPS = TOKENS - 1  # the first token is computed with the cache for cross-attention
REPLAYED = STEPS - 2  # in a first call
CACHE = (
    "cache"
    if "cache" in transformers.modeling_outputs.Seq2SeqLMOutput.__dataclass_fields__
    else "past_key_values"
)
_IDS = {"vocab_size": 97, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 0}
_BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "init_std": 0.2}
_BART |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
_BART |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "bos_token_id": 0}
_T5 = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}
_T5 |= {"relative_attention_num_buckets": 4, "relative_attention_max_distance": 4}
_WHISPER = _BART | {"num_mel_bins": 8, "max_source_positions": 10, "begin_suppress_tokens": None}


def pair(kind, device, dtype=torch.float32, **settings):
    sizes = _T5 if "t5" in kind else _WHISPER if kind == "whisper" else _BART
    config = transformers.AutoConfig.for_model(kind, **_IDS | sizes | settings)
    task = "SpeechSeq2Seq" if kind == "whisper" else "Seq2SeqLM"
    torch.manual_seed(0)
    stock = getattr(transformers, f"AutoModelFor{task}").from_config(config)
    stock.generation_config.forced_eos_token_id = None
    for name, weight in stock.named_parameters():
        if "relative_attention_bias" in name:
            torch.nn.init.normal_(weight)
    fusenorm.patch(patched := copy.deepcopy(stock.to(device, dtype).eval()))
    return stock, patched


def request(model, lengths=(5, 2, 9), left=False):
    generator = torch.Generator().manual_seed(sum(lengths))
    if model.config.model_type == "whisper":
        features = torch.randn(len(lengths), 8, 20, generator=generator)
        mask = torch.ones(len(lengths), 20, dtype=torch.long, device=model.device)
        return {"input_features": features.to(model.device, model.dtype), "attention_mask": mask}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    ids = torch.randint(3, 97, mask.shape, generator=generator)
    mask = mask.flip(1) if left else mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def same_steps(stock, patched, given, tolerance=1e-4, **options):
    """Whisper gives its sequences without their first token, unless it returns more."""
    options |= {"return_dict_in_generate": stock.config.model_type == "whisper"}
    return assert_same_steps(stock, patched, given, tolerance, **options)


@pytest.mark.parametrize(
    ("kind", "dtype", "attention"),
    [
        ("whisper", torch.float32, "sdpa"),
        ("whisper", torch.float16, "eager"),
        ("marian", torch.float32, "eager"),
        ("mbart", torch.bfloat16, "sdpa"),
        ("m2m_100", torch.float32, "sdpa"),
        ("t5", torch.float32, "sdpa"),
        ("mt5", torch.float16, "eager"),
    ],
)
def test_one_graph_serves_all_requests_of_a_batch_size(kind, dtype, attention, device):
    stock, patched = pair(kind, device, dtype, attn_implementation=attention)
    tolerance = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}[dtype]
    counts = same_steps(stock, patched, request(stock), tolerance)
    assert (counts["replay"], counts["decode_attention"]) == (REPLAYED, 4 * STEPS), reasons(patched)
    other = request(stock, (21, 4, 1), left=kind == "m2m_100")
    assert same_steps(stock, patched, other, tolerance)["replay"] == STEPS


@pytest.mark.parametrize("kind", ["whisper", "bart", "t5"])
def test_beams_and_samples_give_the_stock_tokens_scores_and_cache(kind, device):
    stock, patched = pair(kind, device)
    given = request(stock, (6, 3)) | {"return_dict_in_generate": True}
    for options in ({"num_beams": 2}, {"do_sample": True, "num_return_sequences": 2}):
        options |= {"temperature": 0.9} if "do_sample" in options else {}
        results = []
        for model in (stock, patched):
            result, counts = generated(model, given, logits_processor=[s := Recorder()], **options)
            results.append((result, s.logits))
        (expected, wanted), (got, logits) = results
        assert torch.equal(got.sequences, expected.sequences)
        assert_steps_near(logits, wanted)
        assert counts["replay"] >= REPLAYED, reasons(patched)
        assert vars(got[CACHE]).keys() == vars(expected[CACHE]).keys()
        assert_near(_tensors(got[CACHE]), _tensors(expected[CACHE]), 1e-4)


def _tensors(cache):
    parts = cache.self_attention_cache, cache.cross_attention_cache
    layers = [layer for part in parts for layer in part.layers if layer.keys is not None]
    return dict(enumerate(t for layer in layers for t in (layer.keys, layer.values)))


@pytest.mark.parametrize("alike", [True, False])
def test_beams_leave_the_cache_where_it_is_and_reorder_what_differs(alike, device, monkeypatch):
    stock, patched = pair("bart", device)
    given = request(stock, (6, 3))
    if not alike:
        for model in (stock, patched):
            model._expand_inputs_for_generation = _with_noise(model._expand_inputs_for_generation)
    options = {"num_beams": 3, "tokens": 70 if alike else TOKENS, "forced_bos_token_id": 5}
    expected, _ = generated(stock, given, logits_processor=[wanted := Recorder()], **options)
    layer, calls = transformers.cache_utils.DynamicLayer, []
    reorder = layer.reorder_cache
    monkeypatch.setattr(layer, "reorder_cache", lambda *args: calls.append(reorder(*args)))
    got, _ = generated(patched, given, logits_processor=[seen := Recorder()], **options)
    assert torch.equal(got, expected)
    assert_steps_near(seen.logits, wanted.logits)
    assert len(calls) == 4 + (0 if alike else 2 * STEPS)


def _with_noise(expand):
    def noisy(*args, **kwargs):
        ids, given = expand(*args, **kwargs)
        states = given["encoder_outputs"].last_hidden_state
        states += torch.randn_like(states)
        return ids, given

    return noisy


def test_a_loop_of_ones_own_that_changes_the_masks_and_the_rows(device):
    @torch.no_grad()
    def run(model):
        given, cache, found = request(model), None, []
        mask, states = given["attention_mask"], model.get_encoder()(**given)[0]
        ids, own = torch.full((3, 2), 7, device=device), torch.tensor([[0, 1], [1, 1], [1, 1]])
        for step in range(9):
            masks = {"attention_mask": mask, "decoder_attention_mask": own.to(device)}
            out = model(decoder_input_ids=ids, encoder_outputs=(states,), **masks, **{CACHE: cache})
            assert out.encoder_last_hidden_state is states
            found.append(out.logits)
            cache, ids, own = out[CACHE], ids[:, :1] + 1, torch.cat([own, own[:, -1:]], 1)
            if step == 4:
                mask[2, 4:] = 0
            if step == 5:
                cache.reorder_cache(torch.tensor([1, 1, 2], device=device))
            if step == 7:
                mask[2, 1] = 0
        return found

    stock, patched = pair("t5", device)
    with fusenorm.trace() as calls:
        assert_steps_near(run(patched), run(stock))
    assert sum(call.op == "decode_attention" for call in calls) == 4 * 7
    assert "padding between them" in reasons(patched)


def test_m2m100_runs_as_written_once_its_table_of_positions_must_grow(device):
    stock, patched = pair("m2m_100", device, max_position_embeddings=6)
    assert same_steps(stock, patched, request(stock, (3, 2)), tokens=10)["replay"] == 3
    assert "table of positions" in reasons(patched)
