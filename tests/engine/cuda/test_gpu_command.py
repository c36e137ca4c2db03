"""`python -m benchmarks.gpu`, which has to work the first time that it meets a GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import checks
from benchmarks.gpu.__main__ import failed_jobs, speed_job
from benchmarks.gpu.jobs import Job, run_wave, waves
from benchmarks.gpu.journal import Journal
from benchmarks.gpu.shapes import FAMILIES, LLAMA_8B
from benchmarks.gpu.sizes import FULL, TINY
from benchmarks.gpu.summary import print_summary

pytestmark = pytest.mark.triton

_ABSENT = [
    "gguf",
    "grpc",
    "llguidance",
    "psutil",
    "google.protobuf",
    "pytest",
    "scipy",
    "paceline_engine._native",
]


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path, time.monotonic(), "test")


def test_the_rehearsal_needs_only_torch_triton_and_transformers(tmp_path):
    # Every process imports this at its start.
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({_ABSENT}))\n")
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--models", "qwen", "--jobs", "1"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "6 checks passed; none failed" in done.stdout
    assert "Its times mean nothing" in done.stdout
    assert done.stdout.count("(meaningless)") == 3
    assert not [word for word in ("FAILED", "not measured", "| - |") if word in done.stdout], done.stdout


def test_parity_fails_if_two_rows_of_a_tree_are_swapped():
    shape, steps = LLAMA_8B.tiny(), list(checks.steps_of(TINY, 100))
    prefixes = [prefix for step in steps for prefix in step.prefixes]
    logits = checks._logits_of_transformers(shape, prefixes, torch.device("cpu"), torch.bfloat16)
    assert "median error" in checks.check_parity(shape, steps, logits)
    logits[[8, 9]] = logits[[9, 8]]
    with pytest.raises(checks.CheckFailed, match="in a tree"):
        checks.check_parity(shape, steps, logits)


def test_a_job_that_overruns_is_killed_and_fails_the_run(journal):
    run_wave([Job("slow", "machine")], journal, FULL, seconds=0.1)  # less than importing torch takes
    assert "did not fit" in journal.entries("dropped")[0]["text"]
    assert failed_jobs(journal) == ["slow"]


def test_a_failing_section_is_reported_and_the_next_one_runs(journal):
    for name, divisor in ("first", 0), ("second", 1):
        with journal.section(name):
            journal.write("passed", str(1 / divisor))
    assert journal.entries("failed")[0]["text"].startswith("first: ZeroDivisionError")
    assert len(journal.entries("passed")) == 1
    assert failed_jobs(journal) == ["test"]


def test_a_model_that_does_not_fit_is_skipped_with_the_reason(journal):
    jobs = [speed_job(family, FULL) for family in FAMILIES.values()]
    assert waves(jobs, journal, memory=30e9, at_once=3) == [jobs[:1], jobs[1:2]]
    assert "the device has 30 free" in journal.entries("dropped")[0]["text"]
    assert not failed_jobs(journal)


def test_the_summary_says_which_targets_are_met(journal, capsys):
    target, draft = FAMILIES["llama"]
    bandwidth = target.step_bytes(1024) / 0.008
    for shape, one in (target, 0.010), (draft, 0.002):
        times = {"one": [one], "tree": [1.2 * one], "prefill": [1.0]}
        journal.write("measured", "", of=("steps", shape.name, 1024), bandwidth=bandwidth, **times)
    journal.write("measured", "", of=("round", target.name, 1024), whole=[0.020], inside=0.016)
    print_summary(journal, FULL, [FAMILIES["llama"]])
    verdicts = [line.strip("| ").split(" | ")[-2:] for line in capsys.readouterr().out.splitlines()[-4:]]
    expected = "80.0%: met", "1.200: NOT MET", "20.0%: met", "20.0%: NOT MET"
    assert verdicts == [[each, "not measured"] for each in expected]
