"""Where a patched model's gradients reuse memory, and what it keeps for backward."""

import copy

import pytest
import torch

import fusenorm
import small_models
from fusenorm._bench.timing import peak_bytes
from support import assert_near, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:Part of a")
EITHER = pytest.mark.parametrize("keeps", [True, False])
HOLDERS = {
    "the tensor": lambda logits: logits,
    "a view": lambda logits: logits[:, -1],
    "a detached tensor": torch.Tensor.detach,
    "its data": lambda logits: logits.data,
    "a DLPack copy": lambda logits: torch.from_dlpack(logits.detach()),
}


def pair_of(stock, keeps):
    patched = copy.deepcopy(stock)
    fusenorm.patch(patched, keep_logits=keeps)
    return stock, patched


def logits_gradient(model, ids, hold=lambda _: None, **options):
    """Also whether it lies where the logits did, and what `hold` made of them."""
    output, found = model(ids, labels=ids), []
    loss, address, held = output.loss, torch._C._data_address(output.logits), hold(output.logits)
    output.logits.register_hook(lambda g: found.append((g.clone(), g.data_ptr() == address)))
    del output
    loss.backward(**options)
    return *found[0], held


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_gradient_takes_the_logits_place_only_if_nobody_has_them(device, holder):
    model = pair_of(small_models.build("qwen3", device), True)[1]
    ids, hold = small_models.tokens(device), HOLDERS[holder]
    expected, in_place, _ = logits_gradient(model, ids)
    assert in_place
    got, in_place, held = logits_gradient(model, ids, hold)
    assert not in_place
    assert_same_bits((got, held.detach()), (expected, hold(model(ids).logits).detach()))


def test_logits_that_may_be_read_again_are_not_overwritten(device):
    model, ids = pair_of(small_models.build("qwen3", device), True)[1], small_models.tokens(device)
    assert not logits_gradient(model, ids, retain_graph=True)[1]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        assert not logits_gradient(model, ids)[1]


@pytest.mark.parametrize(("held", "copies"), [(False, 2), (True, 3)])
def test_a_soft_cap_adds_one_tensor_of_the_logits_size(device, held, copies):
    model = small_models.build("gemma2", device, vocab_size=8192, final_logit_softcapping=1.5)
    model.get_output_embeddings().requires_grad_(False)
    fusenorm.patch(model, graphs=False)
    ids = small_models.tokens(device, 32)

    def step():
        output = model(ids, labels=ids)
        output = output if held else [output.loss]
        output[0].backward()

    step()  # so that the gradients exist
    logits, evaluate = 64 * 8192 * 4, torch.no_grad()(lambda: model(ids))
    assert peak_bytes(step, torch.device(device)) // logits == copies
    assert peak_bytes(evaluate, torch.device(device)) // logits == 1


@pytest.mark.parametrize("options", [{}, {"final_logit_softcapping": 1.5}], ids=["plain", "capped"])
def test_a_second_loss_on_the_logits_and_a_second_derivative(device, options):
    def derivatives(model):
        ids, weight = small_models.tokens(device), model.lm_head.weight
        output = model(ids, labels=ids)
        loss = output.loss + output.logits.square().mean()
        del output
        plain = torch.autograd.grad(loss, weight)[0]
        first = torch.autograd.grad(model(ids, labels=ids).loss, weight, create_graph=True)[0]
        return {1: plain, 2: torch.autograd.grad(first.square().sum(), weight)[0]}

    expected, got = map(
        derivatives,
        pair_of(small_models.build("gemma2" if options else "qwen3", device, **options), True),
    )
    assert_near(got, expected, 1e-4)


def test_a_soft_cap_overwrites_nothing_that_may_be_read_again(device):
    def results(model):
        ids, seen = small_models.tokens(device), []
        loss = model(ids, labels=ids).loss
        loss.backward(retain_graph=True)
        loss.backward()
        with model.lm_head.register_forward_hook(lambda _, __, z: seen.append(z)):
            model(ids, labels=ids).loss.backward()
        return {"gradient": model.lm_head.weight.grad, "before the cap": seen[0]}

    stock = small_models.build("gemma2", device, final_logit_softcapping=1.5)
    expected, got = map(results, pair_of(stock, True))
    assert_near(got, expected, 1e-4)


def embedding_gradient(model, loss_of, ids, **options):
    """And whether the embedding's own step gave all of it."""
    given = []

    def watch(module, arguments):
        arguments[0].grad_fn.register_hook(lambda found, _: given.append(found[0].clone()))

    with model.model.rotary_emb.register_forward_pre_hook(watch):
        loss = loss_of(model, ids)
    gradient = torch.autograd.grad(loss, model.lm_head.weight, **options)[0]
    return gradient, torch.equal(given[-1], gradient)


@EITHER
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, "autocast"])
def test_a_tied_embedding_adds_its_rows_to_the_head_s_gradient(device, keeps, dtype):
    stock = small_models.build("llama", device, tie_word_embeddings=True)
    patched = pair_of(stock if dtype == "autocast" else stock.to(dtype), keeps)[1]
    ids = small_models.tokens(device, 20) % 7  # repeated, and with padding

    @torch.autocast(device, torch.bfloat16, enabled=dtype == "autocast")
    def loss_of(model, ids):
        return model(ids, labels=ids).loss

    got, at_once = embedding_gradient(patched, loss_of, ids)
    with patched.model.embed_tokens.register_forward_hook(lambda *_: None):
        expected, also = embedding_gradient(patched, loss_of, ids)
    assert (at_once, also) == (True, False)
    assert_same_bits(got, expected)


@EITHER
@pytest.mark.parametrize("case", ["together", "in turn", "twice", "cut off"])
def test_a_tied_head_s_gradient_is_never_lost(device, keeps, case):
    def gradient(model):
        ids = small_models.tokens(device)
        if case == "cut off":  # the lookup lives, but this backward pass never reaches it
            embedded = model(ids, output_hidden_states=True).hidden_states[0]
            model(inputs_embeds=embedded.detach(), labels=ids).loss.backward()
            return model.lm_head.weight.grad
        first, second = (model(part, labels=part).loss for part in (ids, ids.flip(1)))
        losses = {"together": [first + 2 * second], "in turn": [first, second]}
        for loss in losses.get(case, [second, 3 * second]):
            loss.backward(retain_graph=True)
        return model.lm_head.weight.grad

    stock = small_models.build("llama", device, tie_word_embeddings=True)
    expected, got = map(gradient, pair_of(stock, keeps)[:2])
    assert_near({0: got}, {0: expected}, 1e-4)


@pytest.mark.parametrize("case", ["no head", "unused head", "hooked head", "second derivative"])
def test_a_tied_embedding_s_gradient_is_right_by_itself(device, case):
    stock = small_models.build("llama", device, tie_word_embeddings=True)

    def loss_of(model, ids):
        if case == "no head":
            return model.model(ids).last_hidden_state.sum()
        if case == "hooked head":
            model.lm_head.register_forward_hook(lambda _, x, y: y.detach() * x[0][..., :1])
        output = model(ids, labels=ids, output_hidden_states=True)
        return output.hidden_states[-1].sum() if case == "unused head" else output.loss

    ids, graph = small_models.tokens(device), case == "second derivative"
    expected, got = (
        embedding_gradient(model, loss_of, ids, create_graph=graph)
        for model in pair_of(stock, True)[:2]
    )
    assert_near({0: got[0]}, {0: expected[0]}, 1e-4)
