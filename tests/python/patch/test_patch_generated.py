"""Generated models give the stock model's results, gradients, state and errors.

`make test-generated MODELS=5000 SEED=100` compares more of them. A failure prints its seed and the
model's source, and `MODELS=1 SEED=...` repeats it.
"""

import collections
import dataclasses
import os

import pytest

from generated_models import Run, around, compare, drawn, fits
from habits import FORMULAS, GRADIENTS, HABITS, PARTS, WRITES

MODELS = int(os.environ.get("FUSENORM_TEST_MODELS", "60"))
FIRST_SEED = int(os.environ.get("FUSENORM_TEST_SEED", "0"))


def test_models_that_mix_habits(device, tmp_path):
    fused, failures = collections.Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + MODELS):
        try:
            fused += compare(*drawn(seed), tmp_path / f"model_{seed}.py", device)
        except AssertionError as error:
            failures.append(seed)
            print(f"Seed {seed}:\n{error}\n")
    assert not failures, f"The models of these seeds differ: {failures}"
    assert fused
    if MODELS >= 60:
        assert fused.keys() >= {"rms_norm", "add_rms_norm", "add_layer_norm", "silu_and_mul"}


def test_models_that_change_after_their_layers_were_captured(device, tmp_path, graphs):
    replayed, failures = 0, []
    for seed in range(FIRST_SEED, FIRST_SEED + MODELS):
        source, used, run = drawn(seed)
        try:
            file, longer = tmp_path / f"model_{seed}.py", dataclasses.replace(run, steps=4)
            replayed += "replay" in compare(source, used, longer, file, device)
        except AssertionError as error:
            failures.append(seed)
            print(f"Seed {seed}:\n{error}\n")
    assert not failures, f"The models of these seeds differ: {failures}"
    assert replayed >= MODELS // 8


def test_a_norm_s_input_that_is_written_through_data_is_not_read_again(device, tmp_path):
    (habit,) = (habit for habit in WRITES if habit.name == "write through data")
    for index, part in enumerate(part for part in PARTS if part.role == "Block"):
        compare(
            around(part, [habit]), [habit], Run(), tmp_path / f"block_{index}.py", device, "Block"
        )


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_a_part_without_habits_is_fused(device, tmp_path, part):
    fused = compare(around(part, []), [], Run(), tmp_path / "plain.py", device, part.role)
    assert part.fused is None or fused[part.fused]


@pytest.mark.parametrize("habit", HABITS, ids=lambda habit: habit.name)
def test_a_habit_acts_wherever_it_stands(device, tmp_path, habit):
    failures, parts = {}, PARTS if habit in GRADIENTS + WRITES else FORMULAS
    for index, part in enumerate(part for part in parts if fits(part, habit)):
        source, file = around(part, [habit]), tmp_path / f"part_{index}.py"
        try:
            compare(source, [habit], Run(**habit.shown_by), file, device, part.role)
        except AssertionError as error:
            failures[part.name] = error
            print(f"{part.name}:\n{error}\n")
    assert not failures, f"It differs in: {', '.join(failures)}"
