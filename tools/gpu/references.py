"""Holds a small model on a GPU to the outputs that are recorded beside it."""

import base64
import json
import math
from collections.abc import Iterator
from pathlib import Path

from bench.serving import NO_DRAFTS, BenchmarkError, Map, Served

TOLERANCE = 0.1  # of a log-probability
PICTURE_TOLERANCE = 0.15
LEAST_COSINE = 0.9995
ALTERNATIVES = 20

Steps = list[list[tuple[int, float]]]  # at each, the likeliest ids and their log-probabilities


def compare(expected: Steps, found: list[Map]) -> Iterator[float]:
    """Each step's worst error, up to the first where a near tie has gone the other way."""
    for likeliest, step in zip(expected, found, strict=True):
        top = {entry["id"]: entry["logprob"] for entry in step["top_logprobs"]}
        yield max(abs(top.get(token, -math.inf) - value) for token, value in likeliest)
        if step["id"] != likeliest[0][0]:
            return


def completion_error(server: Served, prompt: list[int], steps: Steps) -> float:
    errors: list[float] = []
    while (done := len(errors)) < len(steps):
        body: Map = {"prompt": prompt + [step[0][0] for step in steps[:done]], "temperature": 0}
        body |= {"n_predict": len(steps) - done, "n_probs": ALTERNATIVES, "ignore_eos": True}
        errors += compare(
            steps[done:], server.call("/completion", body)["completion_probabilities"]
        )
    return max(errors)


def chat_error(server: Served, chat: Map, folder: Path) -> float:
    url = (
        "data:image/png;base64," + base64.b64encode((folder / chat["image"]).read_bytes()).decode()
    )
    parts = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": chat["text"]},
    ]
    body: Map = {"messages": [{"role": "user", "content": parts}], "temperature": 0}
    body |= {"max_tokens": len(chat["steps"]), "ignore_eos": True}
    body |= {"logprobs": True, "top_logprobs": ALTERNATIVES}
    (choice,) = server.call("/v1/chat/completions", body)["choices"]
    return max(compare(chat["steps"], choice["logprobs"]["content"]))


def cosine(server: Served, case: Map) -> float:
    (entry,) = server.call("/v1/embeddings", {"input": case["text"]})["data"]
    found, expected = entry["embedding"], case["vector"]
    dot = math.fsum(a * b for a, b in zip(found, expected, strict=True))
    return dot / math.hypot(*found) / math.hypot(*expected)


def check(build: Path, device: str, file: Path) -> str:
    cases = json.loads(file.read_text())
    flags: list[object] = ["-m", file.with_suffix(".gguf"), "-dev", device, "-ngl", 999, "-t", 1]
    # Many of these run at once, so each keeps to a small cache.
    flags += ["--embeddings"] if "embeddings" in cases else ["-np", 1, "-c", 1024, *NO_DRAFTS]
    flags += ["--cache-ram", 64]
    if "chats" in cases:
        flags += ["--mmproj", file.with_suffix(".mmproj.gguf")]
    with Served(build / "bulkhead", "serve", *flags) as server:
        completions = cases.get("completions", ())
        errors = [completion_error(server, case["prompt"], case["steps"]) for case in completions]
        pictures = [chat_error(server, chat, file.parent) for chat in cases.get("chats", ())]
        cosines = [cosine(server, case) for case in cases.get("embeddings", ())]
        restarts = server.worker()["restarts"]

    findings = [f"off by {max(errors):.3f}"] if errors else []
    findings += [f"with pictures by {max(pictures):.3f}"] if pictures else []
    findings += [f"a cosine of {min(cosines):.5f}"] if cosines else []
    findings += [f"{restarts} restarts"] if restarts else []
    verdicts = [error <= TOLERANCE for error in errors]
    verdicts += [error <= PICTURE_TOLERANCE for error in pictures]
    verdicts += [value >= LEAST_COSINE for value in cosines]
    if restarts or not verdicts or not all(verdicts):
        raise BenchmarkError(", ".join(findings) or f"{file} has no cases")
    return ", ".join(findings)
