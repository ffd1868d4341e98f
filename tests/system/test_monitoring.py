"""What a server tells its operators: metrics, the log as JSON, and a service manager's notices."""

import contextlib
import datetime
import json
import os
import re
import signal
import socket
import tempfile
import uuid

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.native import Native
from support.server import PATIENCE, ROOT, Server, bulkhead, wait_for
from support.supervision import paused, replace_worker, rest_of, worker_when

NAME = 'a "b"\\'


def generation(count):
    return {"op": "generate", "prompts": [[5] * 70], "max_tokens": count, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(build_dir, tiny_model):
    flags = ["-m", tiny_model, "-a", NAME, "-t", 1, "-np", 1, "--spec-type", "none", "--metrics"]
    env = {"LLAMA_ARG_UNHEARD_OF": "1"}
    with Server(*flags, "--log-format", "json", "-v", "--jinja", env=env) as running:
        yield running


def scrape(server):
    """By name, less `bulkhead:`, and the value of any label but the model's."""
    values = {}
    for family in text_string_to_metric_families(server.get("/metrics").text):
        assert family.type != "unknown" and family.documentation
        for name, labels, value, *_ in family.samples:
            assert labels.pop("model", NAME) == NAME
            key = " ".join([name.removeprefix("bulkhead:"), *labels.values()])
            assert key not in values
            values[key] = value
    return values


def growth(server, before):
    return {name: value - before[name] for name, value in scrape(server).items()}


def test_each_token_is_timed_once_and_a_crash_resets_nothing(server):
    before = scrape(server)
    with Native(server.socket) as native:
        id = paused(native, generation(200))
        native.send("credit", id, credits=1000)
        wait_for(lambda: growth(server, before)["inter_token_latency_seconds_count"] > 0)
        victim = worker_when(server)["pid"]
        replace_worker(server)
        rest_of(native, id)
    grown = growth(server, before)
    assert grown["time_to_first_token_seconds_count"] == 1
    assert grown["inter_token_latency_seconds_count"] == 199
    assert grown["time_to_first_token_seconds_sum"] + grown[
        "inter_token_latency_seconds_sum"
    ] == pytest.approx(grown["request_duration_seconds_sum"])
    assert grown["requests_total completed"] == grown["requests_resumed_total"] == 1
    assert grown["worker_restarts_total"] == 1

    buckets = [n for name, n in grown.items() if name.startswith("inter_token_latency_seconds_b")]
    assert buckets == sorted(buckets) and buckets[0] < buckets[-1] == 199
    latest = server.get("/pool").json()["exits"][-1]
    assert latest["pid"] == victim and "SIGKILL" in latest["reason"]


def test_the_queue_and_each_outcome_are_counted_once(server):
    before = scrape(server)
    with Native(server.socket) as native:
        os.kill(worker_when(server)["pid"], signal.SIGSTOP)
        worker_when(server, state="stalled")
        ids = [native.submit(generation(10**6)) for _ in range(3)]
        native.status()
        now = scrape(server)
        assert (now["num_requests_waiting"], now["healthy"], now["worker_ready"]) == (3, 0, 0)
        os.kill(worker_when(server)["pid"], signal.SIGCONT)

        def when_running():
            now = scrape(server)
            return now if now["num_requests_running"] and now["kv_cache_usage_ratio"] else None

        wait_for(lambda: (when_running() or {}).get("num_requests_waiting") == 2)
        assert scrape(server)["llamacpp:requests_deferred"] <= 2
        for id in ids:
            native.cancel(id)
        native.status()
    assert server.post("/completion", {"prompt": [1 << 30]}).status == 400
    grown = growth(server, before)
    outcomes = {name: n for name, n in grown.items() if name.startswith("requests_total") and n}
    assert outcomes == {"requests_total cancelled": 3, "requests_total invalid": 1}


def test_every_metric_is_in_the_manual_and_the_reverse(server):
    served = set(re.findall(r"^# TYPE (\S+)", server.get("/metrics").text, re.M))
    manual = (ROOT / "docs/operations.md").read_text()
    assert served == set(
        re.findall(r"\b(?:bulkhead|llamacpp):[a-z_]{7,}", manual.replace("_bucket", ""))
    )


def test_every_line_of_every_process_is_json(server):
    headers = {"X-Request-ID": 'x"y'}
    body = {"prompt": 'é"\n\\' * 300, "n_predict": 2, "ignore_eos": True, "ignored": "é" * 9000}
    prompt_tokens = server.post("/completion", body, headers).json()["tokens_evaluated"]
    assert server.post("/tokenize", b"\xff\x01\n{" * 2000).status == 400
    assert server.get("/%ff%0a%22").status == 404
    victim = worker_when(server)["pid"]
    replace_worker(server)

    assert max(len(line.encode()) for line in server.log.split("\n")) in range(4000, 4096)
    lines = [json.loads(line) for line in server.log.split("\n")[:-1]]
    programs = {"bulkhead", "bulkhead-broker", "bulkhead-worker", "bulkhead-gateway"}
    assert programs <= {line["process"] for line in lines}
    assert any("UNHEARD_OF" in line["message"] and line["level"] == "warning" for line in lines)
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(lines[0]["time"])
    assert 0 <= age.total_seconds() < 3600

    (request,) = [line for line in lines if line.get("request_id") == 'x"y']
    expected = {"route": "POST /completion", "status": 200, "model": NAME, "generated_tokens": 2}
    assert request | expected | {"prompt_tokens": prompt_tokens} == request
    assert [line["pid"] for line in lines if line.get("worker_pid") == victim] == [server.pid]


def test_a_failure_to_start_has_the_form_too():
    assert json.loads(bulkhead("serve", "--log-format=json", "--bad").stderr)["level"] == "error"
    timed = bulkhead("serve", "--log-timestamps").stderr
    assert re.match(r"\d{4}-\d\d-\d\dT[\d:.]{12}Z bulkhead: error: no model", timed)


@contextlib.contextmanager
def manager(is_abstract):
    """A socket such as systemd's, and the value of NOTIFY_SOCKET for it."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as ours,
    ):
        name = f"@bulkhead-{uuid.uuid4()}" if is_abstract else f"{folder}/notify"
        ours.bind(name.replace("@", "\0"))
        ours.settimeout(PATIENCE)
        yield ours, name


def notice(ours):
    return dict(line.split("=", 1) for line in ours.recv(4096).decode().split("\n"))


def notices_until(ours, key):
    taken = [notice(ours)]
    while key not in taken[-1]:
        taken.append(notice(ours))
    return taken


@pytest.mark.parametrize("is_abstract", [False, True])
def test_a_manager_hears_of_readiness_life_and_the_end(build_dir, tiny_model, is_abstract):
    with manager(is_abstract) as (ours, name):
        env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "60000"}
        with Server("-m", tiny_model, "--drain-delay", 0.01, env=env, ready=False) as server:
            notices_until(ours, "READY")
            assert server.get("/health").status == 200
            worker = replace_worker(server)["pid"]
            with open(f"/proc/{worker}/environ", "rb") as variables:
                assert b"NOTIFY_SOCKET" not in variables.read()
            # More than the socket holds, so they go on after it was full, and while all is idle.
            assert [notice(ours) for _ in range(20)] == [{"WATCHDOG": "1"}] * 20
            with Native(server.socket) as native:
                paused(native, generation(9))
                server.process.terminate()
                stopping = notices_until(ours, "STOPPING")[-1]
            assert int(stopping["EXTEND_TIMEOUT_USEC"]) > 5e6
            assert server.process.wait(PATIENCE) == 0


def test_a_server_that_cannot_load_is_never_ready(build_dir, tmp_path):
    (tmp_path / "bad.gguf").write_text("GGUF")
    with manager(False) as (ours, name):
        env = {"NOTIFY_SOCKET": name, "WATCHDOG_USEC": "1000", "WATCHDOG_PID": str(os.getpid())}
        flags = ["-m", "bad.gguf", "--port", 0, "--socket", "s"]
        assert bulkhead("serve", *flags, env=env, cwd=tmp_path).returncode == 1
        assert "STOPPING" in notice(ours)
