"""Follows the README's first screen as a new user would. Its commands are run as they are written,
but with a smaller model and a free port."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest

from support.server import BUILD, PATIENCE, ROOT, environment, wait_for

pytestmark = pytest.mark.slow

SCREEN = (ROOT / "README.md").read_text().partition("\n## ")[0]


def written(start):
    """The first command on the screen that starts so, in a block or within a sentence."""
    blocks = "".join(re.findall(r"```sh\n(.*?)```", SCREEN, re.S)).replace("\\\n", "")
    commands = blocks.splitlines() + re.findall(r"`([^`\n]+)`", SCREEN)
    return next(line for line in commands if line.startswith(start)).partition(" #")[0].strip()


def story_in(lines):
    chunks = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def test_a_new_user_gets_an_answer_and_a_stream_that_survives(real_model, tmp_path_factory):
    if BUILD != ROOT / "build":
        pytest.skip("the README's commands use build/")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    runtime = tmp_path_factory.mktemp("run")
    env = environment({"LLAMA_ARG_PORT": port, "XDG_RUNTIME_DIR": str(runtime), "no_proxy": "*"})

    def begin(command):
        command = re.sub(r"-hf \S+", f"-m {real_model}", command).replace("8080", port)
        return subprocess.Popen(
            ["bash", "-c", f"exec {command}"], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True
        )

    def output(command):
        return begin(command).communicate(timeout=PATIENCE)[0]

    answer = output(f"{written('tools/setup/start')} {real_model} 'The capital of France is?'")
    assert "Paris" in answer

    # With a seed, the story can be told again.
    with begin(written("build/bulkhead serve") + " --seed 1 -n 100 --ignore-eos") as server:
        try:
            status = written("build/bulkhead status")
            wait_for(lambda: " ready " in output(status) or server.poll() is not None)
            with begin(written("curl")) as curl:
                lines = [curl.stdout.readline() for _ in range(10)]
                worker = re.search(r"^(\d+) .* ready ", output(status), re.M)
                os.kill(int(worker[1]), signal.SIGKILL)
                lines += curl.stdout.readlines()
            assert len(story_in(lines)) > 100 and lines[-2] == "data: [DONE]\n"
            assert story_in(lines) == story_in(output(written("curl")).splitlines())
            assert "SIGKILL" in output(status)
            (model,) = json.loads(output(status + " --json"))["models"]
            assert model["metrics"]["resumed"] == 1, "the story had ended before the kill"
        finally:
            server.terminate()
