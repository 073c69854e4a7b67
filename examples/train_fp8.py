"""Train one small language model in bfloat16 and in FP8, and plot both loss curves."""

import argparse
import copy
import math
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import cross_entropy
from tqdm import tqdm

import fusenorm
from fusenorm.compat.transformer_engine import RotaryPositionEmbedding

HEAD = 64


class ByteModel(torch.nn.Module):
    """The embedding and the output layer stay out of FP8, as in DeepSeek-V3."""

    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(256, width)
        self.rotary = RotaryPositionEmbedding(HEAD)
        self.layers = torch.nn.ModuleList(
            fusenorm.nn.TransformerLayer(
                width,
                3 * width,
                width // HEAD,
                hidden_dropout=0.0,
                attention_dropout=0.0,
                attn_input_format="bshd",
                bias=False,
                activation="swiglu",
                normalization="RMSNorm",
                qk_norm_type="RMSNorm",
                qk_norm_before_rope=True,
            )
            for _ in range(depth)
        )
        self.norm = fusenorm.nn.RMSNorm(width)
        self.output = torch.nn.Linear(width, 256, bias=False)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        x, angles = self.embedding(windows[:, :-1]), self.rotary(windows.shape[1])
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
        return cross_entropy(
            self.output(self.norm(x)).flatten(0, 1).float(), windows[:, 1:].flatten()
        )


def train(model: ByteModel, batches: Tensor, name: str) -> list[float]:
    steps = len(batches)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-4, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(10 * (step + 1) / steps, 0.5 + 0.5 * math.cos(math.pi * step / steps)),
    )
    losses = []
    for windows in (progress := tqdm(batches, name, unit="step", disable=None)):
        with (
            torch.autocast(windows.device.type, torch.bfloat16),
            fusenorm.fp8_autocast(name == "FP8"),
        ):
            loss = model(windows.long())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("losses.png"))
    arguments = parser.parse_args()
    gpu = torch.cuda.is_available()
    device, width, depth, batch, tokens = (
        ("cuda", 512, 4, 32, 256) if gpu else ("cpu", 128, 2, 8, 64)
    )
    if arguments.text and not arguments.text.is_file():
        parser.error(f"--text: there is no file {arguments.text}")
    text = arguments.text.read_bytes() if arguments.text else "\n".join(topics.values()).encode()
    if len(text) <= tokens or arguments.steps < 1 or not arguments.plot.parent.is_dir():
        parser.error(
            f"it needs over {tokens} bytes of text, a step, and the plot's folder to exist"
        )

    torch.manual_seed(0)
    starts = torch.randint(len(text) - tokens, (arguments.steps, batch, 1))
    batches = torch.frombuffer(bytearray(text), dtype=torch.uint8)[
        starts + torch.arange(tokens + 1)
    ].to(device)
    model = ByteModel(width, depth).to(device)
    curves = {name: train(copy.deepcopy(model), batches, name) for name in ("bfloat16", "FP8")}

    plain, fp8 = (statistics.mean(losses[-20:]) for losses in curves.values())
    print(
        f"Mean loss of the last 20 steps: "
        f"bfloat16 {plain:.4f}, FP8 {fp8:.4f} ({fp8 / plain - 1:+.2%})"
    )
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(losses, label=name, linewidth=1)
    axes.set(xlabel="step", ylabel="loss, nats a byte")
    axes.legend()
    figure.savefig(arguments.plot)
    print(f"Wrote {arguments.plot}.")


if __name__ == "__main__":
    main()
