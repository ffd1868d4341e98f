"""What happens to prompts and replies that outgrow the context (docs/context.md)."""

import itertools
import re

import pytest

from support.jobs import TOOL_TEMPLATE, TOOLS, Jobs
from support.native import NativeError, tokens_of

CONTEXT = 400
SYSTEM = {"role": "system", "content": "Be brief."}
HEAD = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n"
TAIL = "<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def jobs(build_dir, tiny_model):
    with Jobs(tiny_model) as jobs:
        yield jobs


def user(content):
    return {"role": "user", "content": content}


def fitted(jobs, messages, context=CONTEXT, **options):
    """The prompt's text and its tokens. The count of those dropped must be exact."""
    body = {"messages": messages, "max_tokens": 0, "return_prompt": True}
    run = jobs.run(body, context=context, **options)
    whole = jobs.result(body | {"op": "render"}, **options)["token_count"]
    assert run.finish["dropped_tokens"] == whole - len(run.prompt)
    assert run.finish["truncated"] == (whole >= context)
    return run.events[0]["prompts"][0], run.prompt


def test_a_growing_chat_loses_whole_turns_and_mostly_keeps_its_start(jobs):
    messages, starts = [SYSTEM], []
    for turn in range(60):
        messages.append(user(f"[q{turn}]"))
        text, tokens = fitted(jobs, messages, 1000)
        turns = [int(number) for number in re.findall(r"\[q(\d+)\]", text)]
        assert turns == list(range(turns[0], turn + 1))
        assert text.startswith(f"{HEAD}[q{turns[0]}]")
        assert text.endswith(TAIL)
        if turns[0]:
            assert 400 < len(tokens) <= 750
        starts.append(turns[0])
        messages.append({"role": "assistant", "content": "x" * 15})
    assert starts == sorted(starts)
    stays = [len(list(group)) for _, group in itertools.groupby(starts)]
    assert len(stays) > 3
    assert min(stays[2:-1]) >= 5


def test_an_agent_loses_calls_with_their_results_and_keeps_its_task(jobs):
    messages = [SYSTEM, user("task")]
    for step in range(30):
        call = {"id": f"c{step}", "function": {"name": f"f{step}", "arguments": "{}"}}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": f"r{step};"})
    text, _ = fitted(jobs, messages, settings={"chat_template": TOOL_TEMPLATE})
    assert text.startswith(HEAD + "task")
    calls = re.findall(r'"f(\d+)"', text)
    assert calls == re.findall(r"r(\d+);", text)
    assert len(calls) > 1
    assert calls[-1] == "29"


def test_a_message_is_cut_inside_only_if_it_alone_is_too_long(jobs):
    history = [SYSTEM, user("old" * 30), {"role": "assistant", "content": "older"}]
    assert fitted(jobs, [*history, user("x" * 350)])[0] == HEAD + "x" * 350 + TAIL

    parts = [{"type": "text", "text": text} for text in ("é" * 500, "end")]
    text, tokens = fitted(jobs, [*history, user(parts)])
    assert re.fullmatch(re.escape(HEAD) + "é+end" + re.escape(TAIL), text)
    assert CONTEXT // 3 < len(tokens) <= CONTEXT * 3 // 4


def test_a_long_system_message_stays_whole_or_is_refused(jobs):
    system = {"role": "system", "content": "s" * 340}
    text, _ = fitted(jobs, [system, user("x" * 900 + "?")])
    assert "s" * 340 in text
    assert text.endswith("xxxx?" + TAIL)
    with pytest.raises(NativeError, match="even without"):
        fitted(jobs, [system, system, user("x")])


def test_history_survives_where_messages_cost_far_more_than_their_content(jobs):
    reply = {"role": "assistant", "content": "a", "reasoning_content": "r" * 99}
    for turns in range(20, 40):
        messages = [user("q"), reply] * turns + [user("last")]
        _, tokens = fitted(jobs, messages, 2000, settings={"chat_template": TOOL_TEMPLATE})
        assert 2000 // 3 < len(tokens) <= 1500


def test_very_many_messages_are_cut(jobs):
    messages = [user("q"), {"role": "assistant", "content": "a"}] * 10000 + [user("last")]
    text, tokens = fitted(jobs, messages)
    assert text.endswith("last" + TAIL)
    assert CONTEXT // 4 < len(tokens) <= CONTEXT * 3 // 4


@pytest.mark.parametrize(
    ("size", "reply", "dropped"),
    [(99, 1, 0), (100, 0, 0), (100, 1, 25), (101, 0, 50), (125, 0, 50), (126, 0, 75)],
)
def test_a_raw_prompt_is_cut_in_quarters_after_what_it_keeps(jobs, size, reply, dropped):
    prompt = list(range(size))
    run = jobs.run({"prompts": [prompt], "max_tokens": reply, "keep": 3}, context=100)
    assert run.prompt == prompt[:3] + prompt[3 + dropped :]
    assert run.finish["dropped_tokens"] == dropped


@pytest.mark.parametrize(
    ("fields", "flag", "refused"),
    [
        ({}, None, False),
        ({}, False, True),
        ({"prefer_no_shift": True}, None, True),
        ({"prefer_no_shift": True}, True, False),
        ({"tools": TOOLS}, None, True),
        ({"tools": TOOLS}, True, False),
        ({"tools": "[]"}, None, False),
        ({"context_shift": False}, True, True),
        ({"context_shift": True, "tools": TOOLS}, False, False),
    ],
)
def test_whether_a_prompt_is_cut_or_refused(jobs, fields, flag, refused):
    body = {"messages": [user("x" * 3000)], "max_tokens": 0, **fields}
    options = {"context": 2000, "settings": {"context_shift": flag}}
    if not refused:
        assert jobs.run(body, **options).finish["truncated"]
        return
    with pytest.raises(NativeError) as caught:
        jobs.run(body, **options)
    whole = jobs.result(body | {"op": "render"})["token_count"]
    assert caught.value.code == "context"
    assert caught.value.details == {"prompt_tokens": whole, "context": 2000}


@pytest.mark.parametrize(("keep", "kept"), [(0, 25), (30, 30), (-1, 43), (999, 60)])
def test_a_reply_drops_the_older_half_after_the_system_message_and_keep(jobs, keep, kept):
    body = {"messages": [SYSTEM, user("hello")], "keep": keep, "ignore_eos": True}
    run = jobs.run(body, context=64)
    assert (len(jobs.tokenize(HEAD)), len(run.prompt)) == (25, 43)
    expected, dropped = run.prompt, 0
    for step in run.steps[1:-1]:
        unchanged = len(expected)
        if len(expected) == 64:
            half = (64 - kept) // 2
            expected, unchanged = expected[:kept] + expected[kept + half :], kept
            dropped += half
        expected += tokens_of(step.events)
        assert (step.choice["tokens"], step.choice["unchanged"]) == (expected, unchanged)
    assert dropped == run.finish["dropped_tokens"] > 0
    assert (run.finish["reason"], run.finish["generated_tokens"]) == ("length", 64)


@pytest.mark.parametrize("fields", [{"context_shift": False}, {"max_tokens": -2}])
def test_without_a_shift_a_reply_ends_with_the_context(jobs, fields):
    body = {"prompts": [[1] * 10], "ignore_eos": True, **fields}
    finish = jobs.run_and_resume(body, context=16).finish
    assert (finish["reason"], finish["generated_tokens"]) == ("length", 6)
    assert (finish["truncated"], finish["dropped_tokens"]) == (True, 0)


def test_published_templates_accept_what_a_cut_leaves(jobs, shared):
    messages = [SYSTEM]
    for turn in range(30):
        messages += [user(f"[q{turn}]" + "x" * 99), {"role": "assistant", "content": "y" * 99}]
    paths = sorted(shared.glob("templates/*.jinja"))
    assert paths
    for path in paths:
        settings = {"chat_template": path.read_text()}
        text, tokens = fitted(jobs, [*messages, user("last")], 4096, settings=settings)
        assert all(part in text for part in ("Be brief.", "[q29]", "last")), path.name
        assert "[q0]" not in text, path.name
        assert 1024 < len(tokens) <= 3072, path.name
