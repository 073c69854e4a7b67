"""The jobs, the sizes of their models, and the contenders that run them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

Options = Mapping[str, Any]  # keyword arguments
SFT, GRPO, PLAIN = "trl:SFTTrainer", "trl:GRPOTrainer", "transformers:Trainer"


def sizes(layers: int, width: int, inner: int, heads: int, key_heads: int) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "head_dim": 128, "tie_word_embeddings": True}
_QWEN3_06B = _QWEN3 | sizes(28, 1024, 3072, 16, 8)
_QWEN3_17B = _QWEN3 | sizes(28, 2048, 6144, 16, 8)
_QWEN3_8B = _QWEN3 | sizes(36, 4096, 12288, 32, 8) | {"tie_word_embeddings": False}
_QWEN35_2B = _QWEN3 | sizes(24, 2048, 6144, 8, 2) | {"model_type": "qwen3_5_text"}
_QWEN35_2B |= {"vocab_size": 248320, "head_dim": 256, "linear_num_value_heads": 16}
_SMOLLM2_135M = sizes(30, 576, 1536, 9, 3) | {"model_type": "llama", "vocab_size": 49152}
_SMOLLM2_135M |= {"tie_word_embeddings": True}
_TINY = sizes(2, 64, 128, 2, 1) | {"vocab_size": 512, "head_dim": 32}
_TINY_HYBRID = {"full_attention_interval": 2, "linear_num_key_heads": 1}
_TINY_HYBRID |= {"linear_num_value_heads": 1}


@dataclass(frozen=True)
class Job:
    """Whatever a job does not say stays at the default of its trainer, or of `generate`."""

    config: Options
    rows: int  # in a batch
    steps: int  # in one pass over the job's batches. A step of `generate` is one token.
    trainer: str | None = SFT  # or a function of loops.py, or None for `generate`
    dtype: torch.dtype = torch.float32  # of the weights. Trainers autocast to bfloat16.
    lengths: tuple[int, int, int] = (16, 300, 1024)  # the least, the log-normal's median, the most
    options: Options = field(default_factory=dict)  # for the trainer, or for `generate`
    lora: Options | None = None
    nf4: bool = False
    patch: Options = field(default_factory=dict)  # for `fusenorm.patch`
    compared: int = 2  # passes whose losses must be stock's. The first gradient's norm always must.
    task: str = "ForCausalLM"  # what follows `AutoModel` in the name of the class that builds it

    def with_depth(self, layers: int) -> "Job":
        return replace(self, config={**self.config, "num_hidden_layers": layers})

    def tiny(self) -> "Job":
        """The same job at a size that a CPU runs in a moment."""
        least, median, most = (max(2, length // 16) for length in self.lengths)
        hybrid = _TINY_HYBRID if "linear_num_value_heads" in self.config else {}
        decoder = {"num_decoder_layers": 2} if "num_decoder_layers" in self.config else {}
        options = {
            name: value // 16 if name.endswith("_length") else value
            for name, value in self.options.items()
        }
        return replace(
            self,
            config={**self.config, **_TINY, **hybrid, **decoder},
            steps=min(self.steps, 2 if self.trainer else 8),
            lengths=(least, median, most),
            options=options,
        )


_HALF = torch.bfloat16
_ADAPTERS = {"r": 16, "lora_alpha": 16, "target_modules": "all-linear"}
_LORA = Job(
    _QWEN3_8B, 2, 3, dtype=_HALF, options={"gradient_accumulation_steps": 4}, lora=_ADAPTERS
)
_FULL = Job(_QWEN3_17B, 4, 4, PLAIN, lengths=(2048, 2048, 2048))
_GENERATE = Job(_QWEN3_17B, 1, 96, None, _HALF, lengths=(256, 256, 256))
_SAMPLING = {"do_sample": True, "top_k": 50, "top_p": 0.9}
_SAMPLED = replace(_GENERATE, rows=32, lengths=(16, 300, 256), options=_SAMPLING)

JOBS = {
    "sft": Job(_QWEN3_17B, 8, 8),
    "lora": _LORA,
    "qlora": replace(_LORA, nf4=True, lora=_ADAPTERS | {"lora_dropout": 0.05}),
    "small": Job(_SMOLLM2_135M, 8, 8),
    "packed": Job(_QWEN3_17B, 4, 4, dtype=_HALF, options={"packing": True, "max_length": 2048}),
    "full": _FULL,
    # Without a warm-up the loss of random weights soon oscillates, which magnifies FP8's errors.
    "full-fp8": replace(_FULL, patch={"fp8": True}, compared=1),
    "grpo": Job(_QWEN3_06B, 32, 1, GRPO, options={"max_completion_length": 128}),
    "hybrid": Job(_QWEN35_2B, 8, 2, dtype=_HALF, lengths=(1024, 1024, 1024)),
    "hybrid-padded": Job(_QWEN35_2B, 8, 8, dtype=_HALF),
    "generate": _GENERATE,
    "generate-32": _SAMPLED,
    "generate-256": replace(_SAMPLED, rows=256),
    "generate-8b": replace(_GENERATE, config=_QWEN3_8B),
    "generate-8000": replace(_GENERATE, lengths=(8000, 8000, 8000)),
    "generate-hybrid": replace(_GENERATE, config=_QWEN35_2B),
}


@dataclass(frozen=True)
class Contender:
    package: str  # the distribution that it needs
    module: str  # which is imported before transformers is
    warm_ups: int = 1  # passes, after which its compilations and captures are over
    needs_gpu: bool = False


STOCK, OURS = "stock", "fusenorm.patch"
PEERS = {
    STOCK: Contender("transformers", "transformers"),
    "liger": Contender("liger-kernel", "liger_kernel.transformers", needs_gpu=True),
    "compile": Contender("torch", "torch", warm_ups=2),
    "unsloth": Contender("unsloth", "unsloth", needs_gpu=True),
}
CONTENDERS = PEERS | {OURS: Contender("fusenorm", "fusenorm", warm_ups=3)}
