"""`generate` from a graph, against the stock model's."""

import copy
import gc
import pickle
import re
import threading
import weakref

import pytest
import torch
import transformers

import fusenorm
import training
from fusenorm._patch.fusions.decoding import steps
from generating import (
    TOKENS,
    assert_same_steps,
    assert_steps_near,
    generated,
    pair,
    prompts,
    reasons,
)
from small_models import SIZES, adapted, build

pytestmark = pytest.mark.usefixtures("graphs")
STEPS = TOKENS - 1  # the first token is the prompt's
REPLAYED = STEPS - 2  # in a first call
CACHE = (
    "cache"
    if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__dataclass_fields__
    else "past_key_values"
)
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "architecture", ["llama", "mistral", "qwen3", "gemma2", "gemma3_text", "gpt2", "gpt_neox"]
)
def test_each_steps_logits_are_the_stock_models(architecture, device):
    stock, patched = pair(architecture, device)
    counts = assert_same_steps(stock, patched, prompts(device))
    assert (counts["replay"], counts["decode_attention"]) == (REPLAYED, 2 * STEPS), reasons(patched)
    assert assert_same_steps(stock, patched, prompts(device, (3, 11, 1), 1))["replay"] == STEPS
    assert assert_same_steps(stock, patched, prompts(device, (6, 4)))["replay"] == REPLAYED


@pytest.mark.parametrize("architecture", ["gpt_oss", "qwen3_moe"])
def test_experts_are_replayed_where_the_host_need_not_count_their_rows(architecture, device):
    stock, patched = (model.bfloat16() for model in pair(architecture, device, sliding_window=4))
    counts = assert_same_steps(stock, patched, prompts(device), 5e-2)
    assert counts["replay"] == REPLAYED * (device == "cuda"), reasons(patched)
    assert ("reads a value from the device" in reasons(patched)) == (device == "cpu")


def test_a_model_for_images_that_makes_its_text_models_masks(device):
    text = SIZES | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"num_hidden_layers": 1}, image_token_index=2
    )
    stock = transformers.Gemma3ForConditionalGeneration(config).to(device).eval()
    fusenorm.patch(patched := copy.deepcopy(stock))
    assert assert_same_steps(stock, patched, prompts(device))["replay"] == REPLAYED, reasons(
        patched
    )


def test_sinks(device):
    stock = build("gpt_oss", device, sliding_window=4, attn_implementation="eager")
    for layer in stock.model.layers:
        layer.mlp = _Dense()
    fusenorm.patch(patched := copy.deepcopy(stock))
    assert assert_same_steps(stock, patched, prompts(device))["replay"] == REPLAYED


class _Dense(torch.nn.Module):
    def forward(self, x):
        return x, None


@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])
def test_the_cache_grows_with_use_under_one_graph(architecture, device):
    stock, patched = pair(architecture, device, num_hidden_layers=1)
    assert assert_same_steps(stock, patched, prompts(device), tokens=70)["replay"] == 67
    given = prompts(device) | {"max_new_tokens": 10**6, "return_dict_in_generate": True}
    stop = transformers.MaxLengthCriteria(12)
    kept = patched.generate(**given, stopping_criteria=[stop], eos_token_id=None)[CACHE]
    keys = kept.layers[0].keys
    assert keys.untyped_storage().nbytes() < 100 * keys[:, :, 0].nbytes


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_k": 20, "top_p": 0.9, "temperature": 0.8},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"num_beams": 3},
        {"prefill_chunk_size": 4},
    ],
    ids=lambda options: "-".join(options),
)
def test_tokens_are_the_stock_models(options, device):
    stock, patched = pair("qwen3", device)
    expected, _ = generated(stock, prompts(device), **options)
    got, counts = generated(patched, prompts(device), **options)
    assert torch.equal(got, expected)
    assert counts["replay"] >= REPLAYED, reasons(patched)


def test_beams_reorder_a_window_in_place_until_the_search_has_returned_the_cache(device):
    @torch.no_grad()
    def run(model):
        options = {"num_beams": 2, "return_dict_in_generate": True, "output_logits": True}
        result, _ = generated(model, prompts(device, (5, 5)), 9, **options)
        logits, cache = [*result.logits], result[CACHE]
        for _ in range(2):
            logits.append(model(result.sequences.new_ones(4, 1), **{CACHE: cache}).logits)
            cache.reorder_cache(torch.tensor([3, 0, 1, 2], device=device))
        return [*logits, *(layer.keys for layer in cache.layers)]

    stock, patched = pair("gemma2", device, sliding_window=4)
    with fusenorm.trace() as calls:
        assert_steps_near(run(patched), run(stock))
    assert sum(call.op == "decode_attention" for call in calls) == 2 * 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_join_their_matmuls_and_repeat_their_bits(dtype, device):
    stock, patched = (model.to(dtype) for model in pair("qwen2", device))
    counts = assert_same_steps(stock, patched, prompts(device), 5e-2)
    assert counts["few_rows"] == STEPS * (2 * 4 + 1)
    assert counts["varlen_attention"] == 2
    fusenorm.patch(patched)
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": True}
    first, later = (generated(patched, prompts(device), **options) for _ in range(2))
    assert (first[1]["replay"], later[1]["replay"]) == (REPLAYED, STEPS)
    assert torch.equal(torch.stack(first[0].logits), torch.stack(later[0].logits))


def test_prompts_of_one_rounded_size_share_their_layers_graphs(device):
    stock, patched = (model.bfloat16() for model in pair("qwen3", device))
    for length, replays in ((9, 0), (20, 0), (5, 2), (31, 2)):
        given = prompts(device, (length,), length)
        assert assert_same_steps(stock, patched, given, 5e-2)["layer"] == replays


def test_the_libraries_loop_alone_is_checked_less_often(device, monkeypatch):
    def checks(**options):
        calls.clear()
        assert torch.equal(generated(patched, prompts(device), 20, **options)[0], expected)
        return len(calls)

    class Streamer:
        put = end = staticmethod(lambda *_: None)

    stock, patched = pair("llama", device)
    expected, calls, holds = generated(stock, prompts(device), 20)[0], [], steps.State.holds
    monkeypatch.setattr(steps.State, "holds", lambda state: calls.append(1) or holds(state))
    checks()
    assert checks() == 2
    assert checks(streamer=Streamer()) == 19
    assert checks(prefix_allowed_tokens_fn=lambda *_: list(range(97))) == 19
    assert checks(stopping_criteria=[lambda ids, _: ids[:, 0] < 0]) == 19


def test_weights_that_train_under_autocast_are_read_as_they_are_now(device):
    stock, patched = (model.train() for model in pair("qwen3", device))
    for replays in (REPLAYED, STEPS, STEPS):
        with torch.autocast(device, torch.bfloat16):
            assert assert_same_steps(stock, patched, prompts(device), 5e-2)["replay"] == replays
        for model in (stock, patched):
            model.gradient_checkpointing_enable()
            model.gradient_checkpointing_disable()
            for weight in model.parameters():
                weight.data.copy_(weight.data.flip(0))


def test_adapters_and_a_switch_between_them(device):
    stock = adapted(build("qwen3", device).bfloat16()).eval()
    fusenorm.patch(patched := copy.deepcopy(stock))
    counts = assert_same_steps(stock, patched, prompts(device), 5e-2)
    assert (counts["replay"], counts["few_rows"]) == (REPLAYED, STEPS * (2 * 8 + 1))
    with stock.disable_adapter(), patched.disable_adapter():
        assert assert_same_steps(stock, patched, prompts(device), 5e-2)["replay"] == STEPS
    assert assert_same_steps(stock, patched, prompts(device), 5e-2)["replay"] == STEPS


@pytest.mark.parametrize("architecture", ["qwen3", "mistral"])
def test_a_cache_that_is_kept_copied_and_passed_in(architecture, device):
    results = []
    for model in pair(architecture, device):
        first, counts = generated(model, given := prompts(device), return_dict_in_generate=True)
        assert not counts["varlen_attention"]  # its padded positions can be seen
        cache = first[CACHE]
        before = [(layer.keys, layer.keys.clone()) for layer in cache.layers]
        mask = torch.cat([given["attention_mask"], torch.ones_like(first.sequences[:, 9:])], 1)
        more = {"input_ids": first.sequences, "attention_mask": mask}
        copies = copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache
        tokens = [generated(model, more | {CACHE: each})[0] for each in copies]
        assert all(torch.equal(*both) for both in before)
        assert type(cache) is transformers.DynamicCache
        results.append((tokens, [(layer.keys, layer.values) for layer in cache.layers]))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert f"{REPLAYED + 3 * TOKENS} calls ran from a graph" in str(fusenorm.report(model))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_loop_of_ones_own_that_crops_selects_and_masks(mode, device):
    def run(model):
        cache, logits = transformers.DynamicCache(), []
        ids, mask = prompts(device, (4, 4, 4))["input_ids"], torch.ones(3, 4, device=device)
        for step in range(14):
            given = {CACHE: cache, "attention_mask": mask, "return_dict": step != 4}
            logits.append(model(ids, **given)[0][:, -1])
            if step == 5:
                cache.crop(-2)
                mask = mask[:, :-2]
            if step == 7:
                cache.batch_select_indices(torch.tensor([2, 0], device=device))
                mask = mask[:2]
            mask, ids = (
                torch.cat([mask, mask[:, -1:]], 1),
                torch.full_like(ids[: len(mask), :1], step),
            )
            if step in (9, 11):
                mask[0, {9: 0, 11: 3}[step]] = 0
        return logits

    stock, patched = pair("llama", device)
    with mode():
        assert_steps_near(run(patched), run(stock))
    assert "6 calls ran from a graph" in str(fusenorm.report(patched))
    assert "padding elsewhere than at the left" in reasons(patched)


def test_an_assistant_and_a_streamer(device):
    class Streamer(list):
        def put(self, tokens):
            self.extend(tokens.flatten().tolist())

        def end(self):
            pass

    results = []
    for model, helper in zip(pair("qwen3", device), pair("llama", device), strict=True):
        helper.generation_config.assistant_confidence_threshold = 0
        options = {"assistant_model": helper, "streamer": (streamer := Streamer())}
        tokens = model.generate(**prompts(device, (6,)), max_new_tokens=TOKENS, **options)
        results.append((tokens.tolist(), streamer))
    assert results[0] == results[1]
    assert "from a graph" in str(fusenorm.report(helper))


def _hook(model):
    model.model.layers[0].mlp.register_forward_hook(lambda *call: 2 * call[2])


def _replace_a_weight(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


def _move_a_weight(model):
    model.model.norm.weight.data = -model.model.norm.weight.data


def _change_a_number(model):
    model.model.layers[1].self_attn.scaling = 2.0


@pytest.mark.parametrize("change", [_hook, _replace_a_weight, _move_a_weight, _change_a_number])
def test_a_change_between_two_tokens_takes_effect(change, device):
    def run(model):
        def processor(input_ids, scores):
            if input_ids.shape[1] == 13:
                change(model)
            return scores

        options = {"output_logits": True, "return_dict_in_generate": True}
        result, counts = generated(model, prompts(device), logits_processor=[processor], **options)
        return torch.stack(result.logits), counts["replay"]

    (expected, _), (got, replays) = map(run, pair("llama", device))
    assert_steps_near(got, expected)
    assert replays >= 2


@pytest.mark.parametrize(
    ("architecture", "settings", "options", "reason"),
    [
        ("llama", {"rope_parameters": DYNAMIC, "max_position_embeddings": 11}, {}, "reads a value"),
        (
            "llama",
            {},
            {"cache_implementation": "static", "disable_compile": True},
            "StaticCache|mask",
        ),
        (
            "llama",
            {},
            {"output_hidden_states": True, "return_dict_in_generate": True},
            "each layer",
        ),
        ("deepseek_v3", {}, {}, "differ in shape|attention"),
        ("bloom", {}, {}, "mask|cache|interface"),
        ("mamba", {}, {}, "outside the mixers"),
    ],
)
def test_what_runs_as_written_says_why(architecture, settings, options, reason, device):
    stock, patched = pair(architecture, device, **settings)
    assert not assert_same_steps(stock, patched, prompts(device), **options)["replay"]
    assert re.search(reason, reasons(patched)), fusenorm.report(patched)


@pytest.mark.parametrize("use", ["mask", "length", "keys", "count"])
def test_code_of_ones_own_that_depends_on_the_length_is_not_replayed(use, device):
    stock, patched = pair("llama", device)
    for model in (stock, patched):
        model.__class__, model.use, model.calls = _Own, use, 0
    fusenorm.patch(patched)
    assert not assert_same_steps(stock, patched, prompts(device))["replay"]
    assert reasons(patched)
    assert patched.calls == stock.calls


class _Own(transformers.LlamaForCausalLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        cache, factor = kwargs[CACHE], 1
        result = super().forward(input_ids, attention_mask, position_ids, **kwargs)
        if self.use == "mask":
            factor = attention_mask.shape[1]
        elif self.use == "length":
            factor = cache.get_seq_length()
        elif self.use == "keys":
            factor = cache.layers[0].keys.shape[2]
        else:
            self.calls += 1
        result.logits = result.logits * factor
        return result


def test_prompts_run_without_their_padding_unless_it_is_at_the_end(device):
    stock, patched = pair("qwen3", device)
    with torch.autocast(device, torch.bfloat16):
        assert assert_same_steps(stock, patched, prompts(device), 5e-2)["varlen_attention"] == 2
        right = {name: tensor.flip(1) for name, tensor in prompts(device).items()}
        counts = assert_same_steps(stock, patched, right, 5e-2)
    assert counts["varlen_attention"] == counts["replay"] == 0


@pytest.mark.parametrize(
    ("options", "replays"),
    [({"graphs": False}, 0), ({"skip": ["decoding"]}, 0), ({"skip": ["padding"]}, REPLAYED)],
)
def test_switches(options, replays, device):
    stock, patched = pair("qwen3", device, options)
    counts = assert_same_steps(stock, patched, prompts(device))
    assert (counts["replay"], bool(counts["decode_attention"])) == (replays, bool(replays))


def test_threads_share_graphs_and_capture_none_beside_each_other(device):
    stock, patched = pair("qwen3", device)
    expected = [generated(stock, prompts(device, seed=seed))[0] for seed in range(2)]
    barrier, found = threading.Barrier(2, timeout=60), {}

    def in_step(input_ids, scores):
        barrier.wait()
        return scores

    def work(seed, processors):
        found[seed] = generated(patched, prompts(device, seed=seed), logits_processor=processors)

    for count, replays in ((2, 0), (1, STEPS), (2, STEPS)):
        calls = [(seed, [in_step] * (count - 1)) for seed in range(count)]
        threads = [threading.Thread(target=work, args=call) for call in calls]
        for action in (threading.Thread.start, threading.Thread.join):
            list(map(action, threads))
        for seed in range(count):
            tokens, counts = found.pop(seed)
            assert torch.equal(tokens, expected[seed])
            assert counts["replay"] == replays
    assert "another thread is generating" in reasons(patched)


def test_nothing_outlives_its_owner(device):
    _, patched = pair("qwen3", device)
    gc.collect()
    gc.disable()
    try:
        cache = generated(patched, prompts(device), return_dict_in_generate=True)[0][CACHE]
        watched = [weakref.ref(patched), weakref.ref(patched.lm_head.weight)]
        del patched
        assert [reference() for reference in watched] == [None, None]
        memory = weakref.ref(cache.layers[0].keys.untyped_storage())
        cache.batch_repeat_interleave(2)
        assert memory() is None
    finally:
        gc.enable()


def test_copies_and_unpatch(device):
    stock, patched = pair("qwen3", device)
    generated(patched, prompts(device))
    for other in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        counts = assert_same_steps(stock, other, prompts(device))
        assert counts["replay"] == REPLAYED
        assert counts["varlen_attention"] == 2 * (device == "cpu")
    fusenorm.unpatch(patched)
    assert vars(patched).keys() == vars(stock).keys()


def test_a_loaded_model_trains_and_generates_fused(device, tmp_path):
    build("qwen3", "cpu").bfloat16().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 97, (6, 8))]
    arguments = transformers.TrainingArguments(**training.settings(tmp_path, device))
    fusenorm.patch(trainer := transformers.Trainer(model, arguments, train_dataset=data))
    with fusenorm.trace() as calls:
        trainer.train()
    assert [call.op for call in calls].count("adamw") == training.STEPS
    for switch in (model.train, model.eval):
        _, counts = generated(switch(), prompts(device), do_sample=True, top_p=0.9, use_cache=True)
        assert counts["replay"] >= REPLAYED, reasons(model)
        assert (counts["decode_attention"], counts["few_rows"]) == (2 * STEPS, 9 * STEPS)
        assert (counts["varlen_attention"], counts["filter_logits"]) == (2, TOKENS)
