"""Drafts change how many steps a reply takes, and nothing else."""

import json
import os
import shutil
import tempfile

import pytest

from support.families import VARIANTS
from support.gpu import Mock, stand_in
from support.models import TOKENS, Shape, gguf_metadata, make_gguf
from support.native import Native
from support.replies import Outcome, random_tokens, sampled
from support.server import Server, bulkhead
from support.supervision import replace_worker
from support.twins import Twins
from support.vision import make_picture, make_vision_model, picture_file

CONTEXT = 256
PROMPT = random_tokens(0, 45)
# A reply of three letters repeats itself often, and never for long.
LETTERS = {"logit_bias": [[ord("a"), 42], [ord("b"), 40], [ord("c"), 39]], "temperature": 2}
EAGER = {"draft_adaptive": False, "draft_p_min": 1}  # which leaves the drafting to lookup
BY_MODEL = {"draft_adaptive": False, "draft_lookup": False, "draft_max": 4}
PLAIN = {"draft_max": 0, "cache_prompt": False}
ROWS = {"type": "array", "minItems": 9, "maxItems": 9, "items": {"enum": [{"on": 1}, {"off": 2}]}}
REQUESTS = {
    "sampled": {},
    "greedy": {"temperature": 0, "logprobs": None},
    "after sampling": {"top_k": 2, "post_sampling_probs": True},
    "penalties": {"frequency_penalty": 0.02, "dry_multiplier": 0.1, "dry_base": 1.2},
    "xtc": {"xtc_probability": 0.1, "typical_p": 0.9, "dynatemp_range": 0.5},
    "mirostat": {"mirostat": 2, "mirostat_tau": 1},
    "choices": {"n": 3},
    "stop": {"grammar": 'root ::= "ab "{30} "!"', "stop": ["b " + "ab " * 20]},
    "schema": {"json_schema": json.dumps(ROWS), "ignore_eos": False, "logit_bias": []},
    "echo": {"echo": True},
    "shift": {"max_tokens": 500, "keep": 10},
    "full": {"max_tokens": -2},
    "short drafts": {"draft_min": 2, "draft_max": 3},
}


def body(**fields):
    return sampled(PROMPT, 100) | LETTERS | fields


def comparable(events):
    """Each choice's events, since drafts change how those of several interleave."""
    kept = [{k: v for k, v in e.items() if k not in ("timings", "settings")} for e in events]
    return sorted(kept, key=lambda event: event.get("choice", -1))


def metrics(server):
    return server.workers()[0]["metrics"]


@pytest.fixture(scope="module", params=["mistral", "qwen3.5-moe", "falcon-mamba"])
def server(request, build_dir, tmp_path_factory):
    """With windows, hybrid with experts, and recurrent. Each has a copy of itself for drafts."""
    folder = tmp_path_factory.mktemp("model")
    model = Twins(VARIANTS[request.param]).write_gguf(folder / "m.gguf")
    draft = shutil.copy(model, folder / "draft.gguf")
    with Server("-m", model, "-md", draft, "-c", CONTEXT, "-t", 1) as server:
        os.remove(draft)  # the broker holds it
        yield server


@pytest.fixture
def native(server):
    with Native(server.socket) as native:
        yield native


@pytest.mark.parametrize("name", REQUESTS)
def test_no_bit_of_a_reply_changes(native, name):
    request = body(**REQUESTS[name])
    plain = native.request(request | PLAIN)
    assert Outcome(plain).timings["draft_n"] == 0
    for way in EAGER, BY_MODEL:
        drafted = native.request(request | way)
        assert comparable(drafted) == comparable(plain)
        timings = Outcome(drafted).timings
        assert timings["draft_n_accepted"] <= timings["draft_n"]
        # Only a grammar keeps a model from guessing what it will say.
        assert timings["draft_n_accepted"] > 0 or (way is BY_MODEL and name == "schema")


def test_a_model_guesses_its_own_samples_also_after_a_crash(server, native):
    request = sampled(random_tokens(1, 150), 200, repeat_penalty=1.3)
    expected = Outcome(native.request(request | PLAIN))
    for crashes in False, True:
        if crashes:
            replace_worker(server)
        outcome = Outcome(native.request(request | BY_MODEL))
        assert outcome.scores == expected.scores
        assert outcome.timings["draft_n_accepted"] == outcome.timings["draft_n"] > 140


def test_the_counts_add_up_and_only_accepted_tokens_reach_the_cache(server, native):
    before = metrics(server)
    outcome = Outcome(native.request(body(seed=2) | EAGER))
    gained = {name: value - before[name] for name, value in metrics(server).items()}
    assert gained["tokens_generated"] == 100
    assert gained["draft_tokens"] == outcome.timings["draft_n"]
    assert gained["draft_tokens_accepted"] == outcome.timings["draft_n_accepted"]
    assert gained["draft_tokens"] > gained["draft_tokens_accepted"]
    assert gained["steps"] - (100 - gained["draft_tokens_accepted"]) in (0, 1)  # for a checkpoint

    next_turn = sampled(PROMPT + outcome.tokens, 4)
    cached = Outcome(native.request(next_turn))
    assert cached.timings["cache_n"] == 128
    assert cached.scores == Outcome(native.request(next_turn | PLAIN)).scores


def test_replies_that_share_steps_and_lose_their_slots_do_not_change(server, native):
    requests = [body(seed=seed, max_tokens=60) | EAGER for seed in range(18)]
    before = metrics(server)
    ids = [native.submit(request, credits=2000) for request in requests]
    # Those that are not read pause, and make way for the last two.
    together = [native.events(id) for id in reversed(ids)][::-1]
    assert metrics(server)["preemptions"] > before["preemptions"]
    for request, events in zip(requests, together, strict=True):
        assert comparable(events) == comparable(native.request(request | PLAIN))


def test_a_crash_between_drafts_costs_no_more_than_a_page(server, native):
    request = body(seed=5)
    id = native.submit(request | EAGER, credits=1)
    events, crashes = [], 0
    while not (message := native.receive(id)).last:
        events += message.events
        if len(Outcome(events).tokens) > 30 * (crashes + 1) and crashes < 2:
            drafted = metrics(server)["draft_tokens"]
            replace_worker(server)
            crashes += 1
        native.send("credit", id, credits=message.size)
    events += message.events
    timings = Outcome(events).timings
    assert crashes == 2 and timings["recomputed_n"] < 2 * 32
    assert timings["draft_n"] > drafted + metrics(server)["draft_tokens"]
    assert comparable(events) == comparable(native.request(request | PLAIN))


@pytest.fixture(scope="module")
def seeing(build_dir, tmp_path_factory):
    model, projector = make_vision_model(tmp_path_factory.mktemp("vision"))
    flags = ["--spec-type", "none", "--no-spec-adaptive", "--draft-max", 5]
    with Server("-m", model, "--mmproj", projector, "-t", 1, *flags) as server:
        yield server


def test_drafts_follow_the_positions_of_a_picture(seeing):
    picture = {"type": "image", "data": picture_file(make_picture(168, 112))}
    request = body(prompts=None, messages=[{"role": "user", "content": [picture]}])
    with Native(seeing.socket) as native:
        plain, eager = (
            Outcome(native.request(request | {"draft_lookup": w})) for w in (False, True)
        )
    assert eager.scores == plain.scores and eager.timings["draft_n_accepted"] > 0


def test_flags_and_fields_are_those_of_llama_server(seeing):
    def timings(**fields):
        request = {"prompt": "aaaa", "n_predict": 20, "logit_bias": [[TOKENS.index("a"), 100]]}
        return seeing.post("/completion", request | fields).json()["timings"]

    assert "draft_n" not in timings()
    lookup = {"speculative.type": "ngram-simple"}
    # After the first token, three steps accept five each, and the last has no room for a draft.
    assert [timings(**lookup)[key] for key in ("draft_n", "draft_n_accepted")] == [15, 15]
    assert timings(**lookup, **{"speculative.n_max": 1})["draft_n"] == 9
    assert "draft_n" not in timings(**lookup, **{"speculative.n_max": 0})
    settings = seeing.get("/props").json()["default_generation_settings"]["params"]
    assert (settings["speculative.n_max"], settings["speculative.type"]) == (5, "none")
    refused = seeing.post("/completion", {"prompt": "a", "speculative.p_min": 2})
    assert refused.status == 400 and "speculative.p_min" in refused.text


def test_a_draft_model_of_another_shape_and_a_few_tokens_less(build_dir, tmp_path):
    size = len(TOKENS) + 20
    model = make_gguf(tmp_path / "m.gguf", vocabulary=size)
    draft = make_gguf(tmp_path / "d.gguf", "qwen3", width=64, layers=1, weight_type="Q8_0")
    flags = ["-md", draft, "-cd", 100, "-ctkd", "f16", "-ngld", 99, "-np", 1, "-t", 2]
    with Server("-m", model, *flags) as server, Native(server.socket) as native:
        assert "for up to 100 tokens, on the CPU" in server.log
        request = body(prompts=[{"tokens": [size - 1] * 40}], repeat_penalty=1.1)
        plain, drafted = (Outcome(native.request(request | way)) for way in (PLAIN, BY_MODEL))
        assert drafted.scores == plain.scores
        assert 0 < drafted.timings["draft_n_accepted"] < min(drafted.timings["draft_n"], 60)
        assert Outcome(native.request(sampled(PROMPT * 3, 9) | BY_MODEL)).timings["draft_n"] == 0


def test_a_draft_model_that_cannot_serve_is_named_with_the_reason(build_dir, tiny_model, tmp_path):
    tokens = gguf_metadata("llama", Shape(), None)["tokenizer.ggml.tokens"]
    swapped = {"tokenizer.ggml.tokens": [*tokens[:9], *tokens[9:99][::-1], *tokens[99:]]}
    (tmp_path / "text.gguf").write_text("no model")
    for draft, complaint in [
        (tmp_path / "missing.gguf", "-md: "),
        (tmp_path / "text.gguf", "the draft model: "),
        (make_gguf(tmp_path / "a.gguf", vocabulary=1000), f"it has 1000 tokens, not {len(TOKENS)}"),
        (make_gguf(tmp_path / "b.gguf", metadata=swapped), "tokens differ, from token 9 on"),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--port", 0, "--socket", f"{folder}/socket", "-md", draft]
            result = bulkhead("serve", "-m", tiny_model, *flags)
        assert result.returncode != 0
        assert complaint in result.stderr and str(draft) in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("name", "device"), [("falcon-mamba", "CUDA0"), ("mistral", "CUDA1")])
def test_on_a_gpu_a_drafted_reply_has_the_scores_that_it_has_as_a_prompt(tmp_path, name, device):
    model = Twins(VARIANTS[name]).write_gguf(tmp_path / "m.gguf")
    flags = ["-md", model, "-dev", "CUDA0", "-devd", device, "-c", 64, "-np", 1, "--no-warmup"]
    with Server("-m", model, *flags, env=stand_in()) as server, Native(server.socket) as native:
        assert f"for up to 64 tokens, on {device}: " in server.log
        request = body(prompts=[{"tokens": PROMPT[:22]}], max_tokens=16, draft_max=3)
        rejected = Outcome(native.request(request | EAGER | {"prompts": ["abcabbaccaacbcba"]}))
        assert 0 < rejected.timings["draft_n_accepted"] < rejected.timings["draft_n"]
        guessed = Outcome(native.request(request | BY_MODEL | {"logprobs": None, "logit_bias": []}))
        assert guessed.timings["draft_n_accepted"] > 8
        prompt = [*b"abcabbaccaacbcba", *rejected.tokens]
        echoed = Outcome(native.request(sampled(prompt, 0, echo=True)))
    expected = [score for _, score, _ in echoed.scores[-16:]]
    assert [score for _, score, _ in rejected.scores] == pytest.approx(expected, abs=0.06)


@pytest.mark.parametrize(
    ("cards", "flags", "devices", "words"),
    [
        (["1 64", "2 64"], [], "CUDA0 CUDA1", "on CUDA0: "),
        (["1 64", "2 64"], ["-dev", "CUDA1", "-devd", "CUDA0"], "CUDA1,CUDA0", "on CUDA0: "),
        (["1 64"], ["-devd", "none"], "CUDA0", "on the CPU"),
        (["1 64"], ["-ngld", 0], "CUDA0", "on the CPU"),
        (["1 26"], [], "CUDA0", "with a part of the model on the CPU"),
    ],
)
def test_the_draft_model_gets_its_part_of_the_gpus(tmp_path, cards, flags, devices, words):
    """The model alone needs 18 MiB of a card, which leaves an eighth free."""
    model = make_gguf(tmp_path / "m.gguf", width=256, layers=8, feed_forward=1024, context=512)
    draft = make_gguf(tmp_path / "d.gguf", width=256, layers=2, feed_forward=1024, context=512)
    mock = Mock(tmp_path, cards, [])
    with Server("-m", model, "-md", draft, "-ub", 16, "-t", 1, *flags, env=mock.env) as server:
        assert " ".join(worker["device"] for worker in server.workers()) == devices
        assert words in server.log
