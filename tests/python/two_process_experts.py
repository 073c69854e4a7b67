"""Run by test_distributed.py under torchrun: each rank holds its share of the experts."""

import copy
import tempfile

import torch
import torch.distributed as dist
import transformers

import fusenorm
import ranks
import small_models
from ranks import DEVICE, whole
from support import assert_near, outputs_and_gradients, sample_call
from two_processes import train_both

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def halves_add_up_to_the_block(mesh):
    call = sample_call("moe_experts", DEVICE, rows=(30,), gradients=True)
    call["expert_ids"] = torch.randint(4, (30, 2))
    call |= {
        key: torch.cat([call[key], -call[key][:1]]).detach().requires_grad_()
        for key in ("gate_up", "down")
    }
    *expected, dgate_up, ddown = outputs_and_gradients(fusenorm.moe_experts, call)

    own = {key: ranks.own(call[key]) for key in ("gate_up", "down")}
    own["expert_ids"] = call["expert_ids"] - len(own["down"]) * dist.get_rank()
    *shared, own_dgate_up, own_ddown = outputs_and_gradients(fusenorm.moe_experts, call | own)
    shared = [tensor.detach() for tensor in shared]
    for tensor in shared:
        dist.all_reduce(tensor)
    torch.testing.assert_close(shared, expected)
    torch.testing.assert_close(own_dgate_up, ranks.own(dgate_up))
    torch.testing.assert_close(own_ddown, ranks.own(ddown))


def transformers_expert_parallelism(mesh):
    single, ids = small_models.build("qwen3_moe", DEVICE, **EXPERTS), small_models.tokens(DEVICE)
    with tempfile.TemporaryDirectory() as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        single.save_pretrained(shared[0])
        dist.barrier()
        settings = transformers.distributed.DistributedConfig(
            tp_size=mesh.size(), enable_expert_parallel=True
        )
        load = transformers.AutoModelForCausalLM.from_pretrained
        parallel = load(shared[0], distributed_config=settings)
        dist.barrier()
    expected = small_models.results(parallel, ids)
    torch.testing.assert_close(expected["logits"], single(ids).logits, rtol=1e-4, atol=1e-4)
    fusenorm.patch(parallel)
    assert small_models.counts(parallel, ids)["moe_combine"] == 2
    assert_near(whole(small_models.results(parallel, ids)), whole(expected), 1e-4)


def patched_under_fsdp2(mesh):
    single = small_models.build("qwen3_moe", DEVICE, **EXPERTS)
    sharded = copy.deepcopy(single)
    fusenorm.patch(sharded)
    layers, batch = sharded.model.layers, lambda: torch.randint(97, (4, 5))
    ran = train_both(mesh, single, sharded, layers, batch, lambda model, ids: model(ids).logits)
    assert ran >= small_models.ROUTED


if __name__ == "__main__":
    ranks.run(halves_add_up_to_the_block, transformers_expert_parallelism, patched_under_fsdp2)
