"""Run by test_distributed.py under torchrun: each rank holds half the experts."""

import copy
import tempfile

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh

import fusenorm
import small_models
from support import assert_near, outputs_and_gradients, sample_call
from two_processes import train_both, whole

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def halves_add_up_to_the_block(mesh):
    call = sample_call("moe_experts", "cpu", rows=(30,), gradients=True)
    call["expert_ids"] = torch.randint(4, (30, 2))
    call |= {
        key: torch.cat([call[key], -call[key][:1]]).detach().requires_grad_()
        for key in ("gate_up", "down")
    }
    *expected, dgate_up, ddown = outputs_and_gradients(fusenorm.moe_experts, call)

    first = 2 * dist.get_rank()
    own = {key: call[key][first : first + 2] for key in ("gate_up", "down")}
    own["expert_ids"] = call["expert_ids"] - first
    *shared, own_dgate_up, own_ddown = outputs_and_gradients(fusenorm.moe_experts, call | own)
    shared = [tensor.detach() for tensor in shared]
    for tensor in shared:
        dist.all_reduce(tensor)
    torch.testing.assert_close(shared, expected)
    torch.testing.assert_close(own_dgate_up, dgate_up[first : first + 2])
    torch.testing.assert_close(own_ddown, ddown[first : first + 2])


def transformers_expert_parallelism(mesh):
    single, ids = small_models.build("qwen3_moe", "cpu", **EXPERTS), small_models.tokens("cpu")
    with tempfile.TemporaryDirectory() as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        single.save_pretrained(shared[0])
        dist.barrier()
        settings = transformers.distributed.DistributedConfig(
            tp_size=2, enable_expert_parallel=True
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
    single = small_models.build("qwen3_moe", "cpu", **EXPERTS)
    sharded = copy.deepcopy(single)
    fusenorm.patch(sharded)
    layers, batch = sharded.model.layers, lambda: torch.randint(97, (4, 5))
    ran = train_both(mesh, single, sharded, layers, batch, lambda model, ids: model(ids).logits)
    assert ran >= small_models.ROUTED


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for check in (halves_add_up_to_the_block, transformers_expert_parallelism, patched_under_fsdp2):
        torch.manual_seed(0)
        check(mesh)
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed: {check.__name__}", flush=True)
    dist.destroy_process_group()
