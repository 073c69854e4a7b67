import dataclasses
import json
import runpy
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState
from huggingface_hub import constants

from fusenorm._bench.jobs import clock, contest, generation, models, processes
from fusenorm._bench.jobs.others import ALL
from fusenorm._bench.jobs.table import JOBS, OURS, STOCK
from fusenorm._cli import main

CPU = torch.device("cpu")
COMMAND = ["bench", "--device", "cpu", "--jobs"]


@pytest.fixture(autouse=True)
def _leave_no_trace(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # or later tests would autocast


def result_with(loss):
    figures = {"step, ms": 2.0, "peak, GiB": 3.0, "busy, %": 50.0, "start-up, s": 1.0}
    return clock.Result(figures, [], [], {"loss at step 1": loss})


def test_the_command_runs_a_job_and_saves_its_figures(tmp_path, capsys):
    file = tmp_path / "r.json"
    options = ["--peers", "stock", "unsloth", "--depth", "1", "--json", str(file)]
    assert main([*COMMAND, "full", *options]) == 0
    record = json.loads(file.read_text())
    assert list(record["steps"]) == ["full: stock", "full: fusenorm.patch"]
    assert all(row["step, ms"] > 0 for row in record["steps"].values())
    stock, ours = record["details"].values()
    assert ours["checks"] == pytest.approx(stock["checks"], rel=0.01)
    assert "rms_norm" in ours["report"]
    output = capsys.readouterr()
    assert "| full: fusenorm.patch " in output.out
    assert "unsloth is not installed" in output.err


@pytest.mark.parametrize(
    "name", [*JOBS, "dpo", "classifier", "embedder", "own-loop", "generate-t5"]
)
def test_each_job_agrees_with_stock_when_patched(name, monkeypatch):
    job = ALL[name].tiny()
    if ":" in str(job.trainer):
        pytest.importorskip(job.trainer.partition(":")[0])
    if job.nf4:
        pytest.importorskip("bitsandbytes")
    if job.config["model_type"] == "bert":  # without padding, dropout would draw other masks
        rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        job = dataclasses.replace(job, config={**job.config, **rates}, compared=2)
    monkeypatch.setattr(clock, "_ENOUGH_PASSES", 1)
    stock, ours = (processes._measure(job, contender, CPU) for contender in (STOCK, OURS))
    assert min(stock.checks.values()) > 0
    assert ours.checks == pytest.approx(stock.checks, rel=0.01)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("sft", 1.72), ("lora", 8.19), ("small", 0.135), ("grpo", 0.596), ("hybrid", 1.88)],
)
def test_the_models_have_their_published_sizes(name, billions):
    model = models.build(JOBS[name], torch.device("meta"))
    assert model.num_parameters() == pytest.approx(1e9 * billions, rel=0.005)


def test_tokens_that_the_model_would_not_choose_are_noticed():
    job = JOBS["generate"].tiny()
    tokens = torch.tensor(models.samples(job, 4))
    assert generation.likely_share(job, tokens, torch.ones(4, 8, dtype=torch.long), 1) < 0.5


def test_a_process_that_fails_does_not_stop_the_next():
    job = JOBS["generate"].tiny()
    broken = dataclasses.replace(job, config={"model_type": "none such"})
    failure, result = processes.run([(broken, STOCK), (job, STOCK)], CPU)
    assert "none such" in str(failure)
    assert result.checks == {"share of likely tokens": 1.0}


@pytest.mark.parametrize(
    ("peer", "ours", "status", "message"),
    [
        (
            RuntimeError("no memory"),
            result_with(5.01),
            0,
            "compile failed: RuntimeError: no memory",
        ),
        (result_with(5.0), RuntimeError("no memory"), 1, "fusenorm.patch failed"),
        (result_with(5.0), result_with(6.0), 1, "its loss at step 1 is 6, and stock's is 5"),
        (result_with(float("nan")), result_with(5.0), 1, "sft: compile disagrees"),
    ],
)
def test_failures_and_disagreements(peer, ours, status, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(contest.processes, "run", lambda *_: [result_with(5.0), peer, ours])
    file = tmp_path / "r.json"
    assert main([*COMMAND, "sft", "--peers", "stock", "compile", "--json", str(file)]) == status
    assert message in capsys.readouterr().err
    assert len(json.loads(file.read_text())["details"]) == 3


def test_overlapping_kernels_count_once_and_attention_is_found_by_name():
    ms = 10**6
    spans = [
        (0, 4 * ms, "nvjet_tst_128x256"),
        (1 * ms, 3 * ms, "pytorch_flash::flash_bwd_dq_dk_dv_loop_kernel"),
        (3 * ms, 5 * ms, "cudnn_generated_fort_native_sdpa_sm90_fprop"),
        (8 * ms, 9 * ms, "triton_poi_fused__scaled_dot_product_flash_attention_0"),
        (9 * ms, 11 * ms, "nvjet_tst_128x256"),
    ]
    busy, kernels = clock.kernel_times(spans, steps=2)
    assert busy == 4
    assert kernels[0] == clock.Kernel("nvjet_tst_128x256", ms=3, launches=1)
    assert clock.attention_ms(kernels) == 2


def test_the_manual_s_table_takes_each_job_from_its_last_file(tmp_path, monkeypatch):
    jobs = runpy.run_path(str(Path(__file__).parents[3] / "scripts/performance_page.py"))["jobs"]
    monkeypatch.setitem(jobs.__globals__, "RESULTS", tmp_path)
    row = result_with(0).figures
    runs = [
        dict.fromkeys(["lora: stock", "lora: compile", "sft: compile", "small: stock"], row),
        dict.fromkeys(["sft: stock", "sft: fusenorm.patch"], row),
    ]
    for index, steps in enumerate(runs):
        (tmp_path / f"jobs-{index}.json").write_text(json.dumps({"steps": steps}))
    assert jobs().replace(" ", "").splitlines()[2:] == [
        "|sft|2.0/3.0||2.0/3.0|1.00|50.0|1.00|",
        "|lora|2.0/3.0|2.0/3.0|||||",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--jobs", "--peers", "aten"], "--peers: with --jobs, expected stock"),
        (["--jobs", "--depth", "0"], "--depth: expected at least 1"),
        (["--jobs", "--op", "rms_norm"], "--op and --plot do not go with"),
        (["--depth", "2"], "--depth goes only with --jobs"),
        (["--peers", "stock"], "stock goes only with --jobs"),
    ],
)
def test_bad_options_are_refused_at_once(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
