"""What the tests of trainers share: a pretrained model, real text, and short settings."""

from pydoc_data.topics import topics

import pytest
import torch
import transformers

from small_models import PRETRAINED

LAYERS, STEPS = 3, 3
TEXTS = [topics[name] for name in ("assert", "class", "exceptions", "import", "try", "with")]


@pytest.fixture(scope="module")
def tokenizer():
    try:
        return transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    except OSError as error:
        pytest.skip(f"{PRETRAINED} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def pretrained(tokenizer, tmp_path_factory):
    """A folder with the model's first layers, which is enough for a CPU to train."""
    folder = tmp_path_factory.mktemp("pretrained")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(PRETRAINED, num_hidden_layers=LAYERS, dtype=torch.float32).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def trl():
    return pytest.importorskip("trl", reason="only the newest releases include it")


def settings(folder, device):
    steps = {"max_steps": STEPS, "logging_steps": 1, "per_device_train_batch_size": 2}
    return {"output_dir": folder, "use_cpu": device == "cpu", "save_strategy": "no", **steps}
