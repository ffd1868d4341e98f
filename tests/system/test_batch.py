"""`bulkhead batch`."""

import codecs
import gzip
import json
import os
import random
import re
import resource
import signal
import subprocess
import tempfile

import pytest

from support.encoders import make_encoder
from support.models import make_gguf
from support.native import Native
from support.server import BUILD, PATIENCE, Server, bulkhead, environment, wait_for

PARTIAL = 5
X = {"temperature": 0, "logit_bias": [[ord("x"), 100]]}


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server("-m", tiny_model, "-a", "tiny", "-t", 1, "-np", 4) as server:
        yield server


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(id, url="/v1/completions", **body):
    body = body or {"prompt": f"é {id}", "max_tokens": 3, "seed": 1}
    return {"custom_id": id, "method": "POST", "url": url, "body": body}


def text_of(lines):
    return "".join(
        (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False)) + "\n" for x in lines
    )


def save(content):
    with open("in.jsonl", "wb") as file:
        file.write(content if isinstance(content, bytes) else text_of(content).encode())


def written():
    with open("out.jsonl", "rb") as file:
        return file.read()


def parse(data):
    """By their place in the input, of which each has one record."""
    records = sorted(map(json.loads, data.splitlines()), key=lambda r: r["bulkhead"]["item"])
    assert [r["bulkhead"]["item"] for r in records] == list(range(1, len(records) + 1))
    return records


def batch(server, content, *flags, status=0):
    save(content)
    result = bulkhead("batch", "in.jsonl", "-o", "out.jsonl", "--socket", server.socket, *flags)
    assert (result.returncode, result.stdout) == (status, ""), result.stderr
    return parse(written())


def start(server, *arguments, **options):
    command = [BUILD / "bulkhead", "batch", "--socket", server.socket, *map(str, arguments)]
    return subprocess.Popen(command, env=environment(), **options)


def steady(body):
    """Without what differs between two runs of one request."""
    body = {k: v for k, v in body.items() if k not in ("id", "created", "timings")}
    body.get("usage", {}).pop("prompt_tokens_details", None)
    return body


def answers(records):
    return [(r["custom_id"], r["response"] and steady(r["response"]["body"])) for r in records]


def computed(server):
    return sum(worker["metrics"]["tokens_generated"] for worker in server.workers())


def test_records_hold_the_bodies_of_the_http_routes(tmp_path):
    make_gguf(tmp_path / "chat.gguf")
    make_encoder(tmp_path / "vectors.gguf")
    talk = {"model": "chat", "seed": 2, "max_tokens": 5}
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        line("a", "/v1/chat/completions", messages=messages, n=2, logprobs=True, **talk),
        line("b", "/v1/embeddings", model="vectors", input=["one", "two"]),
        line(7, "/v1/completions", prompt="hi", echo=True, **talk),
        line("d", "/v1/chat/completions", messages=[{"role": "poet"}], **talk),
        line("e", "/v1/completions", prompt=[5] * 5000, context_shift=False, **talk),
        line("f", "/v1/completions", prompt="hi", model="absent"),
    ]
    with Server("--models-dir", tmp_path, "-t", 1) as server:
        records = batch(server, lines, status=PARTIAL)
        for given, record in zip(lines, records, strict=True):
            reply = server.post(given["url"], given["body"])
            assert (record["custom_id"], record["response"]["status_code"]) == (
                given["custom_id"],
                reply.status,
            )
            assert steady(record["response"]["body"]) == steady(reply.json())
            assert (record["error"] is None) == (reply.status == 200)
        bare = batch(server, [x["body"] | {"stream": True} for x in lines[:3]], "--overwrite")
    assert answers(bare) == [(f"item-{n + 1}", b) for n, (_, b) in enumerate(answers(records[:3]))]
    assert len({record["id"] for record in records}) == len(lines)


BAD_LINES = [
    ('{"custom_id": "cut", "body": {', "not JSON"),
    ("[1, 2]", "expected a JSON object"),
    ('{"custom_id": "a", "text": "hi"}', "`messages`, `prompt` or `input`"),
    (line("b", "/v1/models"), "url: expected a route"),
    (line("c") | {"method": "GET"}, "expected POST"),
    (line("d") | {"body": "hi"}, "body: expected an object"),
    (line({"a": 1}), "custom_id: expected a string"),
    (line("good 0"), 'an earlier line has "good 0" too'),
    (line("e", prompt="hi", top_p=7), "top_p"),
    ("[" * 100000, "nested deeper"),
    (line("f", prompt="x" * 2**20), "longer than the limit of 1.0 MiB"),
]


def test_a_bad_line_gets_an_error_with_its_number_and_the_rest_go_on(server):
    lines = [x for at, (bad, _) in enumerate(BAD_LINES) for x in (line(f"good {at}"), "", bad)]
    content = text_of(lines).encode() + '{"prompt": "é"}\n'.encode("latin-1")
    records = batch(server, content, "--max-request-size", 1, status=PARTIAL)
    assert all(record["error"] is None for record in records[:-1:2])
    for at, (record, (_, words)) in enumerate(zip(records[1::2], BAD_LINES, strict=True)):
        assert record["line"] == record["error"]["line"] == 3 * at + 3
        assert record["error"]["message"].startswith(f"line {3 * at + 3}: ")
        assert words in record["error"]["message"]
    assert "save the file as UTF-8" in records[-1]["error"]["message"]

    before = written()
    batch(server, content, "--max-request-size", 1, status=PARTIAL)
    assert written() == before


LINES = [line("a"), line('b "]}{,\\'), {"prompt": "😀\u2028", "max_tokens": 2, "seed": 1}]
PLAIN = text_of(LINES)
SAVED = {
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "joined files": b"".join(text_of([x]).encode("utf-8-sig") for x in LINES),
    "UTF-16": PLAIN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16BE": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-le"),
    "UTF-32": PLAIN.encode("utf-32"),
    "CRLF": PLAIN.replace("\n", "\r\n").encode(),
    "CR": PLAIN.replace("\n", "\r").encode(),
    "blank lines": ("\n \t\n" + PLAIN.replace("\n", " \n\n") + "\x1a").encode(),
    "no last newline": PLAIN.rstrip().encode(),
    "array": json.dumps(LINES).encode(),
    "indented array": json.dumps(LINES, indent=2, sort_keys=True).encode("utf-16"),
    "indented values": "\n".join(json.dumps(x, indent=0) for x in LINES).encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_same_records(server, form):
    expected = batch(server, LINES)
    records = batch(server, SAVED[form], "--overwrite")
    assert answers(records) == answers(expected)
    assert [r["bulkhead"] for r in records] == [r["bulkhead"] for r in expected]


def test_characters_may_straddle_reads(server):
    lines = [line(f"{'😀' * 997}{at}", prompt="a", max_tokens=1) for at in range(60)]
    records = batch(server, text_of(lines).encode("utf-16"))
    assert [r["custom_id"] for r in records] == [x["custom_id"] for x in lines]


def test_a_broken_item_of_an_array_fails_alone(server):
    good = json.dumps({"prompt": "a", "max_tokens": 1})
    items = [good, good[:-1], good, '{"prompt": "a}', good, "7", good]
    records = batch(server, ("[\n" + ",\n".join(items) + ",\n").encode(), status=PARTIAL)
    assert [r["line"] for r in records if r["error"]] == [3, 5, 7, 9]
    assert "cut off" in records[-1]["error"]["message"]


@pytest.mark.parametrize("content", [b"", b"\n\n", b"[]", codecs.BOM_UTF8])
def test_an_empty_input_is_no_error(server, content):
    assert batch(server, content) == []


@pytest.mark.parametrize("source", ["file", "pipe"])
def test_killed_at_any_moment_it_answers_each_line_once(server, source):
    lines = [line(f"n{at}") if at % 3 else line(at)["body"] for at in range(600)]
    lines[100] = lines[400] = "{"
    expected = answers(batch(server, lines, status=PARTIAL))
    size = len(written())
    os.truncate("out.jsonl", 0)

    def run():
        if source == "file":
            return start(server, "in.jsonl", "-o", "out.jsonl")
        with subprocess.Popen(["cat", "in.jsonl"], stdout=subprocess.PIPE) as feeder:
            return start(server, "-o", "out.jsonl", stdin=feeder.stdout)

    kept = b""
    for share in (0, 0.1, 0.4, 0.7):
        with run() as process:
            wait_for(lambda: len(written()) >= share * size)  # noqa: B023
            process.kill()
        assert written().startswith(kept)
        kept = written()[: written().rfind(b"\n") + 1]
    with run() as process:
        assert process.wait(PATIENCE) == PARTIAL
    assert written().startswith(kept)
    assert answers(parse(written())) == expected


def test_an_output_that_was_cut_anywhere_is_completed(server):
    expected = answers(batch(server, LINES))
    whole = written()
    first = whole.index(b"\n")
    for end, zeros in [(3, 0), (first - 1, 0), (first, 0), (first + 1, 99), (first + 30, 99)]:
        with open("out.jsonl", "wb") as file:
            file.write(whole[:end] + bytes(zeros))
        assert answers(batch(server, LINES)) == expected


def test_a_whole_record_is_kept_when_an_editor_drops_the_last_newline(server):
    first = batch(server, LINES[:1])[0]
    os.truncate("out.jsonl", len(written()) - 1)
    assert batch(server, []) == [first]
    assert batch(server, LINES)[0] == first


def test_a_full_disk_loses_nothing(server):
    lines = [line(at) for at in range(20)]
    save(lines)
    flags = ("batch", "in.jsonl", "-o", "out.jsonl", "--socket", server.socket)
    limit = (resource.RLIMIT_FSIZE, (3000, 3000))
    result = bulkhead(*flags, preexec_fn=lambda: resource.setrlimit(*limit))
    assert (result.returncode, "cannot write to out.jsonl" in result.stderr) == (1, True)
    assert len(batch(server, lines)) == 20


def test_mended_lines_replace_their_errors_and_nothing_else_is_sent(server):
    lines = [line("a"), "{", line("c", prompt="hi", top_p=7), line("a")]
    first = batch(server, lines, status=PARTIAL)[0]
    os.chmod("out.jsonl", 0o640)
    assert batch(server, lines, "--retry-errors", status=PARTIAL)[0] == first
    before = computed(server)
    mended = [line(id, prompt="hi", max_tokens=2, **X) for id in "bcde"]
    records = batch(server, [line("a"), *mended])
    assert (records[0], [r["custom_id"] for r in records]) == (first, list("abcde"))
    wait_for(lambda: computed(server) == before + 8)
    assert (os.stat("out.jsonl").st_mode & 0o777, len(os.listdir())) == (0o640, 2)


def test_records_of_version_1_are_resumed(server):
    record = (
        '{"id":"batch_req_0","custom_id":"a","line":1,"response":{},"error":null,'
        '"bulkhead":{"version":1,"item":1,"digest":1252568537}}\n'
    )
    with open("out.jsonl", "w") as file:
        file.write(record)
    batch(server, [line("a", prompt=["é", [1]], top_p=0.5, echo=False, stop=None)])
    assert written().decode() == record


@pytest.mark.parametrize(
    "existing, words",
    [
        ("my notes", "is not a record"),
        ("\0\0binary", "is not a record"),
        ('{"bulkhead": {"version": 2}}\n', "version 2"),
        ('{"custom_id": "a", "bulkhead": {"version": 1, "digest": 1}}\n', "has changed"),
    ],
)
def test_an_output_that_is_not_this_batchs_is_left_alone(server, existing, words):
    save([line("a")])
    with open("out.jsonl", "w") as file:
        file.write(existing)
    result = bulkhead("batch", "in.jsonl", "-o", "out.jsonl", "--socket", server.socket)
    assert (result.returncode, words in result.stderr, written().decode()) == (2, True, existing)


@pytest.mark.parametrize(
    "flags, status, words",
    [
        (["in.jsonl", "-o", "in.jsonl", "--overwrite"], 2, "is the input too"),
        (["absent.jsonl"], 2, "absent.jsonl"),
        (["packed"], 2, "gzip"),
        (["in.jsonl", "--url", "/health"], 2, "expected a route"),
        (["in.jsonl", "--workers", 2], 2, "cannot change a running server"),
        (["in.jsonl", "-o", "packed", "--overwrite", "--socket", "/nonexistent/s"], 3, "no server"),
    ],
)
def test_mistakes_change_no_file(server, tmp_path, flags, status, words):
    save(LINES)
    (tmp_path / "packed").write_bytes(gzip.compress(PLAIN.encode()))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    result = bulkhead("batch", "--socket", server.socket, *flags)
    assert (result.returncode, words in result.stderr) == (status, True), result.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_pipe_that_stays_open_is_answered_line_by_line(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with start(server, "--url", "/tokenize", **pipes) as process:
        for letter in "qz":
            process.stdin.write(text_of([{"content": letter}]).encode())
            record = json.loads(process.stdout.readline())
            assert record["response"]["body"] == {"tokens": [ord(letter)]}
        process.stdin.close()
        assert process.wait(PATIENCE) == 0


def test_it_gives_way_shows_progress_and_stops_on_a_signal(server):
    save([line("short"), *(line(at, prompt="a", max_tokens=10**9, **X) for at in range(49))])
    flags = ("in.jsonl", "-o", "out.jsonl")
    with start(server, *flags, "--progress", 0.01, stderr=subprocess.PIPE, text=True) as process:
        try:
            while not re.search(
                r"1/50 \(2%\), 0 failed, .* \d+:\d\d left", process.stderr.readline()
            ):
                assert process.poll() is None
            wait_for(lambda: server.workers()[0]["metrics"]["running"] == 4)
            with Native(server.socket) as native:
                assert native.generate(prompts=["b"], max_tokens=2, priority=-9)[-1]["reason"]
            second = bulkhead("batch", *flags, "--socket", server.socket)
            assert (second.returncode, "another batch" in second.stderr) == (3, True)
        finally:
            process.send_signal(signal.SIGTERM)
        assert "run it again" in process.stderr.read()
        assert process.wait(PATIENCE) == 128 + signal.SIGTERM
    wait_for(lambda: server.workers()[0]["requests"] == 0)


def test_a_full_queue_a_dead_worker_and_a_stopped_server_cost_no_line(tiny_model, server):
    lines = [line(at, prompt="a", max_tokens=20, seed=at) for at in range(300)]
    expected = answers(batch(server, lines))
    os.truncate("out.jsonl", 0)
    with Server("-m", tiny_model, "-a", "tiny", "-t", 1, "-np", 2, "--max-waiting", 3) as small:
        flags = ("-o", "out.jsonl", "--concurrency", 50)
        with start(small, *flags, stdin=subprocess.PIPE, bufsize=0) as process:
            process.stdin.write(text_of(lines).encode())
            for count, act in [
                (10, lambda: os.kill(small.workers()[0]["pid"], 9)),
                (40, small.stop),
            ]:
                wait_for(lambda: written().count(b"\n") >= count)  # noqa: B023
                act()
            assert process.wait(PATIENCE) == 3
    assert answers(batch(server, lines)) == expected


def test_one_shared_prefix_still_keeps_every_slot_busy(tiny_model):
    save([line(at, prompt=f"{'q' * 300}{at}", max_tokens=10**9, **X) for at in range(50)])
    with (
        Server("-m", tiny_model, "--workers", 2, "-np", 5) as server,
        start(server, "in.jsonl") as process,
    ):
        try:
            wait_for(lambda: [w["metrics"]["running"] for w in server.workers()] == [5, 5])
        finally:
            process.kill()


def test_its_own_pool_orders_lines_so_that_they_share_the_cache(tiny_model):
    """The cache holds about two of the twelve documents, which the file asks about in turn."""
    documents = ["".join(random.Random(n).choices("qzjkvw", k=400)) for n in range(12)]
    questions = [[{"role": "user", "content": f"{d} {q}?"}] for q in range(6) for d in documents]
    save([{"messages": messages} for messages in questions])
    pool = ("-m", tiny_model, "--workers", 2, "-np", 2, "-c", 512, "--cache-ram", 0, "-n", 1)
    with tempfile.TemporaryDirectory(prefix="bulkhead-") as folder:
        result = bulkhead("batch", "in.jsonl", *pool, env={"XDG_RUNTIME_DIR": folder})
        assert (result.returncode, os.listdir(f"{folder}/bulkhead")) == (0, []), result.stderr
    usages = [r["response"]["body"]["usage"] for r in parse(result.stdout.encode())]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert cached > 0.5 * sum(usage["prompt_tokens"] for usage in usages)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_input(server):
    def peak_kib(process):
        with open(f"/proc/{process.pid}/status") as file:
            return int(re.search(r"VmHWM:\s*(\d+)", file.read())[1])

    content = text_of([{"tokens": [5], "padding": "x" * 4000}] * 2500).encode()
    peaks = []
    with start(server, "--url", "/detokenize", "-o", "out.jsonl", stdin=subprocess.PIPE) as process:
        for round in range(1, 6):
            process.stdin.write(content)
            process.stdin.flush()
            wait_for(lambda: written().count(b"\n") == 2500 * round)  # noqa: B023
            peaks.append(peak_kib(process))
    assert peaks[-1] - peaks[0] < len(content) / 1024
