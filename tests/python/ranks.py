"""What the scripts that test_distributed.py runs under torchrun share."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def whole(tree):
    return pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def own(tensor, dim=0):
    return tensor.chunk(dist.get_world_size(), dim)[dist.get_rank()]


def run(*checks):
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    for check in checks:
        torch.manual_seed(0)
        check(mesh)
        dist.barrier()
        if dist.get_rank() == 0:
            print(f"passed over {dist.get_backend()}: {check.__name__}", flush=True)
    dist.destroy_process_group()
