"""Rehearses the script for real GPUs, so that it works on the day when there is one."""

import json
import os
import subprocess
import sys

import pytest

from support.gpu import stand_in
from support.server import BUILD, ROOT

pytestmark = pytest.mark.slow


def check(tmp_path, *flags):
    command = [sys.executable, ROOT / "tools/gpu/check.py", "--build", BUILD, "--logs", tmp_path]
    done = subprocess.run(
        [*command, *flags], env=os.environ | stand_in(), capture_output=True, text=True
    )
    table = done.stdout.rpartition("\n\n")[2]
    return done, {line.split()[2]: line.split()[0] for line in table.splitlines()}


def test_it_kills_a_worker_and_times_a_generated_model(tmp_path):
    done, verdicts = check(tmp_path, "--only", "crash", "speed", "--shape", "tiny")
    assert (done.returncode, verdicts) == (0, {"crash": "passed", "speed": "passed"}), done


def test_it_tells_right_references_from_wrong_ones(tmp_path, shared):
    for name, source in (("right", "qwen3"), ("wrong", "qwen3"), ("encoder", "bert")):
        cases = json.loads((shared / f"models/{source}.json").read_text())
        if "completions" in cases:
            cases["completions"] = cases["completions"][:1]
            cases["completions"][0]["steps"][-1][2][1] += 0.2 * (name == "wrong")
        (tmp_path / f"{name}.json").write_text(json.dumps(cases))
        (tmp_path / f"{name}.gguf").symlink_to(shared / f"models/{source}.gguf")
    done, verdicts = check(tmp_path, "--only", "references", "--models", tmp_path)
    assert verdicts == {"right": "passed", "wrong": "FAILED", "encoder": "passed"}, done
    assert done.returncode == 1


def test_a_device_that_is_not_there_fails_every_program(tmp_path):
    done, verdicts = check(tmp_path, "CUDA7", "--only", "ops")
    assert done.returncode == 1 and list(verdicts.values()) == ["FAILED"] * 4, done
    assert "no such device" in done.stdout
