"""The files of tools/deploy: HAProxy for real, and of the manifests what can be run here."""

import contextlib
import http.client
import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from support.gateway import stream_data
from support.server import PATIENCE, ROOT, Server, wait_for
from support.supervision import configuration

DEPLOY = ROOT / "tools/deploy"
SESSIONS = [f"session-{number}" for number in range(24)]


@contextlib.contextmanager
def haproxy(one, two):
    """The shipped configuration as it is, in front of two servers. Yields its port."""
    program = shutil.which("haproxy") or shutil.which("/usr/sbin/haproxy")
    if not program:
        pytest.skip("haproxy is not installed")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        env = {
            "BULKHEAD_BIND": f"fd@{listener.fileno()}",
            "BULKHEAD_ONE": f"127.0.0.1:{one.port}",
            "BULKHEAD_TWO": f"127.0.0.1:{two.port}",
        }
        command = [program, "-db", "-n", "200", "-f", DEPLOY / "haproxy.cfg"]
        with subprocess.Popen(command, env=env, pass_fds=[listener.fileno()]) as process:
            try:
                yield listener.getsockname()[1]
            finally:
                process.kill()


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE))


def ask(connection, headers, tokens, padding=0):
    """Returns the name of the server that answered, and a reply that is known to be whole."""
    body = {"prompt": [5] * 40, "max_tokens": tokens, "ignore_eos": True, "seed": 1, "stream": True}
    connection.request("POST", "/v1/completions", json.dumps(body) + " " * padding, headers)
    response = connection.getresponse()
    text = response.read().decode()
    assert response.status == 200 and text.endswith("data: [DONE]\n\n"), text
    chunks = stream_data(text)
    assert chunks[-1]["timings"]["predicted_n"] == tokens
    return chunks[0]["model"], "".join(chunk["choices"][0]["text"] for chunk in chunks)


def in_session(name):
    return {"X-Session-ID": name}


@pytest.mark.slow
def test_sessions_stay_put_and_a_drain_under_load_loses_nothing(build_dir, tiny_model):
    flags = ["-m", tiny_model, "-t", 1, "--drain-timeout", 100]
    with (
        Server(*flags, "-a", "one", "--drain-delay", 3) as one,
        Server(*flags, "-a", "two") as two,
        haproxy(one, two) as port,
        connect(port) as connection,
    ):
        homes = {name: ask(connection, in_session(name), 1)[0] for name in SESSIONS}
        assert set(homes.values()) == {"one", "two"}
        assert homes == {name: ask(connection, in_session(name), 1)[0] for name in SESSIONS}
        keys = [{"Authorization": f"Bearer {name}"} for name in SESSIONS]
        by_key = [ask(connection, key, 1)[0] for key in keys]
        assert by_key == [ask(connection, key, 1)[0] for key in keys] and len(set(by_key)) == 2

        expected = ask(connection, {}, 40)[1]
        answered = {name: [] for name in SESSIONS}
        is_over = threading.Event()

        def converse(name):
            with connect(port) as own:
                while not is_over.is_set():
                    # Larger than HAProxy's buffer, so that no retry could save it.
                    server, text = ask(own, in_session(name), 40, padding=50_000)
                    assert text == expected
                    answered[name].append(server)

        def await_a_new_reply_for_each():
            before = {name: len(servers) for name, servers in answered.items()}
            wait_for(
                lambda: (
                    any(client.done() for client in clients)
                    or all(len(answered[name]) > before[name] + 1 for name in SESSIONS)
                )
            )

        with ThreadPoolExecutor(len(SESSIONS)) as threads:
            clients = [threads.submit(converse, name) for name in SESSIONS]
            try:
                await_a_new_reply_for_each()
                one.process.terminate()
                assert one.process.wait(PATIENCE) == 0
                await_a_new_reply_for_each()
            finally:
                is_over.set()
        for client in clients:
            client.result()
    for name, servers in answered.items():
        assert servers == sorted(servers) and (servers[0], servers[-1]) == (homes[name], "two")


def test_a_server_that_is_leaving_serves_but_is_not_healthy(build_dir, tiny_model):
    with Server("-m", tiny_model, "--drain-delay", 1000) as server:
        server.process.terminate()
        wait_for(lambda: server.get("/health").status == 503)
        assert server.post("/completion", {"prompt": "a", "n_predict": 2}).status == 200
        assert server.stop() == 0  # the second signal


def test_the_pods_arguments_and_probes_suit_the_server(build_dir, tiny_model):
    deployment, service, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    template = deployment["spec"]["template"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()
    (container,) = template["spec"]["containers"]
    command, repository, *flags = container["args"]
    assert (command, repository.partition("=")[0]) == ("serve", "--hf-repo")
    user = re.search(r"^USER (\d+)", (DEPLOY / "Dockerfile").read_text(), re.M)
    assert int(user[1]) == template["spec"]["securityContext"]["fsGroup"]

    with Server("-m", tiny_model, *flags, "--api-key", "k", "--drain-delay", 0) as server:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            assert server.get(container[probe]["httpGet"]["path"]).status == 200
        broker = configuration(server, *flags)["broker"]
    grace = template["spec"]["terminationGracePeriodSeconds"]
    assert grace > broker["drain_delay"] + broker["drain_timeout"]
