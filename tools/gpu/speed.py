"""Times a GPU's worker through HTTP: its prompts and replies, and its pause after a crash."""

import concurrent.futures
import os
import random
import signal
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

from bench.serving import NO_DRAFTS, BenchmarkError, Map, Served, events_of, spread
from gpu.shapes import END, Shape

ROUNDS = 5  # after one to warm up
SHORT_PROMPT = 8
TOKENS_BEFORE_KILL = 20
KILLED_REPLY = 400  # long enough to be under way still when the signal arrives
LEAST_SHARE_OF_CUDA = 0.8


@dataclass(frozen=True)
class Subject:
    program: Path
    device: str
    model: Path
    shape: Shape
    reply_rates: list[float] = field(default_factory=list)  # of one stream, once measured

    def serve(self, streams: int) -> Served:
        flags = ["-m", self.model, "-dev", self.device, "-ngl", 999, "-np", streams, "-c", 1024]
        return Served(self.program, "serve", *flags, *NO_DRAFTS)

    def request(self, prompt: int, reply: int) -> Map:
        """With a new prompt each time, of which the cache knows nothing."""
        tokens = random.choices(range(END + 1, self.shape.vocabulary), k=prompt)
        return {"prompt": tokens, "n_predict": reply, "temperature": 0, "ignore_eos": True}


def rate(subject: Subject, server: Served, streams: int, prompt: int, reply: int) -> list[float]:
    """Of the reply if there is one, else of the prompt; by the client's clock."""
    rates = []
    with concurrent.futures.ThreadPoolExecutor(streams) as pool:
        for _ in range(1 + ROUNDS):
            bodies = [subject.request(prompt, max(reply, 1)) for _ in range(streams)]
            started = time.monotonic()
            replies = list(pool.map(lambda body: server.call("/completion", body), bodies))
            seconds = time.monotonic() - started
            count = "predicted_n" if reply else "prompt_n"
            rates.append(sum(each["timings"][count] for each in replies) / seconds)
    return rates[1:]


def measure(subject: Subject) -> str:
    shape = subject.shape
    with subject.serve(shape.streams) as server:
        prompts = rate(subject, server, 1, shape.prompt, 0)
        one = rate(subject, server, 1, SHORT_PROMPT, shape.reply)
        many = rate(subject, server, shape.streams, SHORT_PROMPT, shape.reply)
        if server.worker()["restarts"]:
            raise BenchmarkError(f"the worker has crashed:\n{server.log[-2000:]}")
    subject.reply_rates.extend(one)
    return (
        f"tokens/s: prompt of {shape.prompt} {spread(prompts)}; reply {spread(one)}; "
        f"{shape.streams} {spread(many)}"
    )


def compare(vulkan: Subject, cuda: Subject) -> str:
    """For one card under both its names."""
    if not vulkan.reply_rates or not cuda.reply_rates:
        raise BenchmarkError("one of the two was not timed")
    share = statistics.median(vulkan.reply_rates) / statistics.median(cuda.reply_rates)
    text = f"a reply runs at {share:.2f} of {cuda.device}'s speed"
    if share < LEAST_SHARE_OF_CUDA:
        raise BenchmarkError(f"{text}, short of {LEAST_SHARE_OF_CUDA}")
    return text


def survive_crash(subject: Subject) -> str:
    body = subject.request(subject.shape.prompt, KILLED_REPLY)
    tokens: list[int] = []
    pause, resumed_at = 0.0, 0
    with subject.serve(1) as server:
        victim = server.worker()["pid"]
        with server.open("/completion", body | {"stream": True, "return_tokens": True}) as stream:
            last = time.monotonic()
            for event in events_of(stream):
                if len(tokens) >= TOKENS_BEFORE_KILL and time.monotonic() - last > pause:
                    pause, resumed_at = time.monotonic() - last, len(tokens)
                if len(tokens) < TOKENS_BEFORE_KILL <= len(tokens) + len(event["tokens"]):
                    os.kill(victim, signal.SIGKILL)
                tokens += event["tokens"]
                last = time.monotonic()
        restarts, recomputed = server.worker()["restarts"], event["timings"]["recomputed_n"]
        if (len(tokens), restarts) != (KILLED_REPLY, 1) or not recomputed:
            raise BenchmarkError(f"{len(tokens)} tokens, {restarts} restarts, {recomputed} again")

        # The pages that came back must lead to what a fresh pass finds likely.
        fresh = {"prompt": body["prompt"] + tokens[:resumed_at], "cache_prompt": False}
        reply = server.call("/completion", body | fresh | {"n_predict": 1, "n_probs": 5})
        likely = [top["id"] for top in reply["completion_probabilities"][0]["top_logprobs"]]
    if tokens[resumed_at] not in likely:
        raise BenchmarkError(f"it resumed with token {tokens[resumed_at]}, not one of {likely}")
    if recomputed >= len(body["prompt"]) + resumed_at:
        raise BenchmarkError(f"all {recomputed} tokens were computed again")
    return f"SIGKILL to the next token: {pause:.2f} s, with {recomputed} tokens computed again"
