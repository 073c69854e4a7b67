"""Two real processes, over gloo on loopback."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def torchrun(script):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_sharded_results_match_one_process():
    assert torchrun(HERE / "two_processes.py").count("passed: ") == 9


def test_losses_over_two_ranks_match_one_process():
    assert torchrun(HERE / "two_process_losses.py").count("passed: ") == 6


def test_experts_over_two_ranks_match_one_process():
    assert torchrun(HERE / "two_process_experts.py").count("passed: ") == 3


def test_the_example_trains():
    output = torchrun(HERE.parents[1] / "examples/sequence_parallel.py")
    losses = [float(loss) for loss in re.findall(r"loss (\S+), norm on the cpu", output)]
    assert losses[-1] < losses[0] / 2
