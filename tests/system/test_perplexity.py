"""`bulkhead perplexity` against the same method over a plain reference."""

import re
import subprocess

import numpy as np
import pytest

from support.models import BOS, Reference, make_gguf

# Control tokens count as text here, as they do for llama-perplexity.
TEXT = "one two three <|im_end|> hello world, and the user is in it\\n é " * 8 + "that is it"


def run(build_dir, command, model, *flags):
    line = [build_dir / "bulkhead", command, "-m", model, *map(str, flags)]
    return subprocess.run(line, capture_output=True, text=True)


def losses(build_dir, model, size, add_bos):
    """For each chunk, the negative log-probabilities of the tokens after its middle."""
    flags = ("-p", TEXT, "--ids", "--no-escape", "--no-parse-special")
    tokens = [int(t) for t in re.findall(r"\d+", run(build_dir, "tokenize", model, *flags).stdout)]
    reference = Reference(model)
    for start in range(0, len(tokens) - size + 1, size):
        chunk = [BOS if add_bos else tokens[start], *tokens[start + 1 : start + size]]
        rows = reference.log_probabilities(chunk)
        yield [-rows[at - 1][chunk[at]] for at in range(size // 2 + 1, size)]


@pytest.mark.parametrize("add_bos, size", [(False, 64), (True, 41)])
def test_the_figures_are_those_of_the_reference(build_dir, tmp_path, add_bos, size):
    metadata = {"tokenizer.ggml.add_bos_token": add_bos}
    model = make_gguf(tmp_path / "m.gguf", weight_type="F32", metadata=metadata, context=size)
    (tmp_path / "text").write_text(TEXT + "\n")
    done = run(build_dir, "perplexity", model, "-f", tmp_path / "text", "-c", size, "-t", 1)
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()

    chunks = np.array(list(losses(build_dir, model, size, add_bos)))
    assert len(chunks) >= 3
    so_far = [np.exp(chunks[: count + 1].mean()) for count in range(len(chunks))]
    printed = [float(value) for value in re.findall(r"\[\d+\]([\d.]+),", done.stdout)]
    assert printed == pytest.approx(so_far, rel=1e-3)
    final = re.search(r"^Final estimate: PPL = (\S+) \+/- (\S+)$", done.stdout, re.MULTILINE)
    error = so_far[-1] * chunks.std(ddof=1) / chunks.size**0.5
    assert [float(value) for value in final.groups()] == pytest.approx(
        [so_far[-1], error], rel=1e-3
    )


def test_chunks_can_be_limited_and_listed(build_dir, tiny_model):
    flags = ("-p", TEXT, "-c", 32, "--chunks", 2, "--ppl-output-type", 1, "-t", 1)
    done = run(build_dir, "perplexity", tiny_model, *flags)
    rows = np.array([line.split() for line in done.stdout.split("\n\n")[0].splitlines()], float)
    assert list(rows[:, 0]) == [0, 32]
    assert rows[:, 1] == pytest.approx(np.exp(rows[:, 2]), rel=1e-4)


@pytest.mark.parametrize(
    "flags, complaint",
    [
        ((), "either -f PATH or -p TEXT"),
        (("-f", "missing.txt"), "cannot open missing.txt"),
        (("-p", "x", "--chunks", 0), "give 1 or more"),
        (("-p", "abc"), "has 3 tokens, and a chunk needs 512"),
    ],
)
def test_what_cannot_be_scored_says_why(build_dir, tiny_model, flags, complaint):
    done = run(build_dir, "perplexity", tiny_model, "-t", 1, *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert complaint in done.stderr
