"""Train a block whose norm is sequence-parallel and whose MLP is tensor-parallel.

    torchrun --nproc-per-node 2 examples/sequence_parallel.py

Each process normalises its own tokens with the fused kernel; nothing is gathered for the norm. It
uses one GPU a process if there are enough, and else the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import fusenorm

WIDTH = 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = fusenorm.nn.RMSNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.down(fusenorm.bias_gelu(self.up(self.norm(x))))
        return x + y


def main() -> None:
    processes = int(os.environ["WORLD_SIZE"])
    gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    dist.init_process_group("nccl" if gpus else "gloo")
    mesh = init_device_mesh(device.type, (processes,))

    torch.manual_seed(0)
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    block = parallelize_module(Block().to(device), mesh, plan)
    optimizer = torch.optim.AdamW(block.parameters(), lr=1e-3)

    torch.manual_seed(1 + dist.get_rank())
    tokens = torch.randn(4, 64, WIDTH, device=device)  # this process's part of each sequence
    for step in range(21):
        with fusenorm.trace() as calls:
            loss = (block(tokens) - tokens.roll(1, -1)).square().mean() / processes
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach()
        dist.all_reduce(total)
        if step % 5 == 0 and dist.get_rank() == 0:
            print(
                f"step {step:2}: loss {total.item():.4f}, norm on the {calls[0].backend} back end"
            )
    dist.barrier()  # or gloo may still be releasing a tensor as Python exits, and abort
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
