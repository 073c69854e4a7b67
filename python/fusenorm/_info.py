"""What `fusenorm info` shows, and what a benchmark records about its machine."""

import platform
from pathlib import Path

import torch

import fusenorm
from fusenorm import _C
from fusenorm._dispatch.backends import gpu_has_kernels, why_gpu_lacks_kernels


def facts() -> dict[str, str]:
    backends = fusenorm.ops.rms_norm.backends
    return {
        "fusenorm": fusenorm.__version__,
        "PyTorch": str(torch.__version__),
        "Python": platform.python_version(),
        "back ends": ", ".join(
            name if backend.available else f"{name} (not available)"
            for name, backend in backends.items()
        ),
        "GPU architectures": _C.cuda_architectures() or "none: built without nvcc",
        "GPUs": "; ".join(map(_gpu, range(torch.cuda.device_count()))) or "none",
        "CPU": _processor(),
        "CPU instruction set": _C.cpu_instruction_set(),
        "CPU threads": str(torch.get_num_threads()),
    }


def _gpu(index: int) -> str:
    major, minor = torch.cuda.get_device_capability(index)
    note = "" if gpu_has_kernels(index) else f", no kernels. {why_gpu_lacks_kernels(index)}"
    return f"{torch.cuda.get_device_name(index)} (sm_{major}{minor}{note})"


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    for line in listing.read_text().splitlines() if listing.exists() else []:
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()
