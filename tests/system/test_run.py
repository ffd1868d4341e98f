"""`bulkhead run`: one prompt, and the chat on a terminal."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import pytest

from support.models import make_gguf
from support.native import Native, text_of
from support.server import BUILD, PATIENCE, Server, bulkhead, environment, wait_for

SHORT = ("--temp", 0, "-n", 8)
# These biases make every reply a run of x.
ONLY_X = ("--temp", 0, "-l", f"{ord('x')}+100")
ENDLESS = (*ONLY_X, "-n", 10**9)


@pytest.fixture(scope="module")
def server(tiny_model):
    with Server("-m", tiny_model, "-a", "tiny", "-t", 1) as server:
        yield server


@pytest.fixture
def runtime():
    """Variables that give a command a folder of sockets in which no server listens."""
    with tempfile.TemporaryDirectory(prefix="bulkhead-") as folder:
        yield {"XDG_RUNTIME_DIR": folder}


def files_in(runtime):
    return [path for path in Path(runtime["XDG_RUNTIME_DIR"]).rglob("*") if not path.is_dir()]


def generated(server):
    return server.workers()[0]["metrics"]["tokens_generated"]


def answer(server, **fields):
    with Native(server.socket) as native:
        text = text_of(native.generate(temperature=0, max_tokens=8, **fields))
    assert text
    return (text if text.endswith("\n") else text + "\n").replace("\r\n", "\n").replace("\r", "\n")


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    "words, piped",
    [(["one", "twö"], "ignored"), (["-p", "one twö"], ""), ([], "one twö"), (["one", "-"], "twö")],
)
def test_the_answer_alone_goes_to_stdout(server, words, piped):
    result = bulkhead("run", "--socket", server.socket, *SHORT, *words, input=piped)
    assert (result.returncode, result.stdout) == (0, answer(server, messages=[user("one twö")]))
    assert "cut off" in result.stderr


def test_system_message_and_raw_prompt(server):
    run = ("run", "--socket", server.socket, *SHORT)
    messages = [{"role": "system", "content": "two"}, user("one")]
    assert bulkhead(*run, "-sys", "two", "one").stdout == answer(server, messages=messages)
    assert bulkhead(*run, "--raw", "one").stdout == answer(server, prompts=["one"])


def test_the_running_server_is_used_only_for_its_own_model(server, tiny_model, tmp_path, runtime):
    other = make_gguf(tmp_path / "other.gguf", seed=5)
    cases = [([tiny_model], 3), (["tiny"], 3), ([other], 0), ([tiny_model, "-c", 99], 0)]
    for flags, on_server in cases:
        before = generated(server)
        run = ("run", "--socket", server.socket, *ONLY_X, "-n", 3, "hi", "-m", *flags)
        assert bulkhead(*run, env=runtime).stdout == "xxx\n"
        wait_for(lambda: generated(server) == before + on_server)  # noqa: B023
    assert files_in(runtime) == []


@pytest.mark.parametrize(
    "flags, words",
    [
        (["-m", "absent", "hi"], "which has tiny"),
        (["-c", 9, "hi"], "cannot change a running server"),
        (["--lora", "x", "hi"], "--lora"),
        (["-l", "99999+1", "hi"], "logit_bias"),
        ([], "the prompt is empty"),
    ],
)
def test_mistakes_are_reported(server, flags, words):
    result = bulkhead("run", "--socket", server.socket, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_the_exit_status_tells_what_went_wrong(server):
    run = ("run", "--socket", server.socket, "--no-context-shift")
    assert bulkhead(*run, input="q" * 5000).returncode == 4
    assert bulkhead("run", "--socket", "/nonexistent/s", "hi").returncode == 3
    with open("/dev/full", "w") as full:
        command = [BUILD / "bulkhead", *run, "-n", "3", "--json", "hi"]
        assert subprocess.run(command, stdout=full, env=environment()).returncode == 1


@pytest.mark.parametrize(
    "flags, route, body",
    [
        ([], "/v1/chat/completions", {"messages": [user("twö")]}),
        (["--raw"], "/v1/completions", {"prompt": "twö"}),
    ],
)
def test_json_is_the_body_of_the_http_route(server, flags, route, body):
    command = [BUILD / "bulkhead", "run", "--socket", server.socket, "--json", *map(str, SHORT)]
    printed = subprocess.check_output(
        command + flags, input="twö".encode("utf-16"), env=environment()
    )
    expected = server.post(route, body | {"temperature": 0, "max_tokens": 8}).json()
    assert printed.count(b"\n") == 1
    for key in ("object", "model", "choices", "usage"):
        assert json.loads(printed)[key] == expected[key]


def test_without_a_server_a_good_model_is_needed(tmp_path, runtime):
    assert "no model is named" in bulkhead("run", "hi", env=runtime).stderr
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><html>Not found</html>")
    result = bulkhead("run", "-m", tmp_path / "page.gguf", "hi", env=runtime)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert "page.gguf" in result.stderr
    assert files_in(runtime) == []


def descendants(pid):
    def parent(status):
        try:
            return int(status.read_text().rpartition(")")[2].split()[1])
        except OSError:
            return None

    found = [int(s.parent.name) for s in Path("/proc").glob("[0-9]*/stat") if parent(s) == pid]
    return found + [further for child in found for further in descendants(child)]


@pytest.mark.parametrize("number, status", [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_private_broker_ends_with_the_command(tiny_model, runtime, number, status):
    command = [BUILD / "bulkhead", "run", "-m", tiny_model, "-t", "1", *map(str, ENDLESS), "hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment(runtime)) as process:
        try:
            assert process.stdout.read(1) == b"x"
            started = descendants(process.pid)
        finally:
            process.send_signal(number)
        assert process.wait(PATIENCE) == status

    def has_ended(pid):
        try:
            return ") Z " in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return True

    assert len(started) == 2
    wait_for(lambda: all(map(has_ended, started)), "the broker and its worker to end")
    assert files_in(runtime) == []


class Terminal:
    """A chat on a pseudo-terminal that controls it, so that Ctrl-C sends a signal."""

    def __init__(self, *flags):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", BUILD / "bulkhead", "run", *map(str, flags)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            env=environment({"TERM": "xterm", "LC_ALL": "C"}),
        )
        os.close(slave)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        print(self.unread, file=sys.stderr)

    def expect(self, text):
        """Returns what came before the text."""
        while text.encode() not in self.unread:
            assert select.select([self.master], [], [], PATIENCE)[0], f"no {text!r}"
            self.unread += os.read(self.master, 4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode()

    def press(self, keys):
        os.write(self.master, keys.encode())

    def enter(self, keys, prompt="> "):
        self.expect(prompt)
        # Until the editor has taken over the terminal, it would interpret keys itself.
        wait_for(lambda: not termios.tcgetattr(self.master)[3] & termios.ICANON)
        self.press(keys)

    def prompt_tokens(self):
        """Of the turn that is under way, from --timings."""
        self.expect("prompt: ")
        return int(self.expect(" tokens cached, ")) + int(self.expect(" at "))


def count_tokens(server, *messages):
    with Native(server.socket) as native:
        return native.request({"op": "render", "messages": list(messages)})[0]["token_count"]


def test_a_chat_remembers_until_it_is_cleared(server):
    reply = {"role": "assistant", "content": "xx"}
    with Terminal("--socket", server.socket, *ONLY_X, "-n", 2, "--timings") as chat:
        chat.enter("héllo\n")
        assert chat.prompt_tokens() == count_tokens(server, user("héllo"))
        chat.enter('"""one\n')
        chat.enter('two"""\n', prompt=". ")
        assert chat.prompt_tokens() == count_tokens(server, user("héllo"), reply, user("one\ntwo"))
        chat.enter("/clear\n")
        chat.enter("b\n")
        assert chat.prompt_tokens() == count_tokens(server, user("b"))
        chat.enter("\x04")
        assert chat.process.wait(PATIENCE) == 0


def test_ctrl_c_cancels_the_reply_and_not_the_chat(server):
    with Terminal("--socket", server.socket, *ENDLESS) as chat:
        chat.enter("hi\n")
        chat.expect("xxx")
        chat.press("\x03")
        chat.enter("/help\n")
        chat.expect("Ctrl-D")
        wait_for(lambda: server.workers()[0]["requests"] == 0, "the request to be cancelled")
        chat.enter("/exit\n")
        assert chat.process.wait(PATIENCE) == 0


def test_reasoning_goes_to_stderr_and_is_dimmed_on_a_terminal(tiny_model, monkeypatch):
    template = (
        "{% for m in messages %}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<think>{% endif %}{# </think> #}"
    )
    monkeypatch.delenv("NO_COLOR", raising=False)
    with Server("-m", tiny_model, "-t", 1, "--chat-template", template) as server:
        flags = ("--socket", server.socket, *ONLY_X, "-n", 3, "hi")
        result = bulkhead("run", *flags)
        assert (result.stdout, result.stderr.splitlines()[0]) == ("", "xxx")
        with Terminal(*flags) as terminal:
            terminal.expect("\x1b[2mx")
