"""Completion in the real shells, and the man page, against what --help says."""

import os
import re
import select
import shutil
import subprocess

import pytest

from support.server import PATIENCE, bulkhead

# What is typed before Tab, and the arguments that it becomes.
COMPLETIONS = {
    "sta": "status",
    "serve --drain-de": "serve --drain-delay",
    "--log-format j": "--log-format json",
    "serve -c 5 --log-format=j": "serve -c 5 --log-format=json",
    "serve -m one": "serve -m one.gguf",
    "serve --models-dir on": "serve --models-dir only",
    "serve --port one": "serve --port one",
    "run --no-warm": "run --no-warmup",
    "status --js": "status --json",
    "status --drain-de": "status --drain-de",
    "serve --reuse-p": "serve --reuse-p",  # it is refused
    "completion z": "completion zsh",
}


def need(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


@pytest.fixture
def folder(build_dir, tmp_path):
    (tmp_path / "one.gguf").touch()
    (tmp_path / "only").mkdir()
    for shell, name in {"bash": "bash", "zsh": "_bulkhead", "fish": "fish"}.items():
        (tmp_path / name).write_text(bulkhead("completion", shell).stdout)
    return tmp_path


@pytest.mark.parametrize(
    "shell, start",
    [
        (["bash", "--norc"], "source ./bash"),
        (["zsh", "-f"], "fpath+=($PWD); autoload compinit; compinit -u -D"),
        (["zsh", "-f"], "autoload compinit; compinit -u -D; source ./_bulkhead"),
    ],
)
@pytest.mark.slow
def test_tab_completes_on_a_terminal(folder, shell, start):
    terminal, theirs = os.openpty()
    command = ["setsid", "--ctty", need(shell[0]), *shell[1:], "-i"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TERM": "xterm", "PS1": "ready>"}
    process = subprocess.Popen(
        command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=env
    )
    os.close(theirs)

    def enter(line):
        os.write(terminal, line.encode() + b"\n")
        shown = b""
        while not (found := re.search(rb"got \[([^%\]]*)\].*ready>", shown, re.S)):
            assert select.select([terminal], [], [], PATIENCE)[0], shown
            shown += os.read(terminal, 65536)
        return found[1].decode().rstrip("/")

    try:
        enter(f"PS1='ready''>'; bulkhead() {{ printf 'got [%s]\\n' \"$*\"; }}; {start}; bulkhead")
        assert {typed: enter(f"bulkhead {typed}\t") for typed in COMPLETIONS} == COMPLETIONS
    finally:
        process.kill()
        process.wait()
        os.close(terminal)


@pytest.mark.slow
def test_fish_offers_the_same(folder):
    asks = "".join(f"complete -C 'bulkhead {typed}'; echo ==;" for typed in COMPLETIONS)
    command = [need("fish"), "--no-config", "-c", f"function bulkhead; end; source fish; {asks}"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert ended.stderr == ""
    for (typed, whole), lines in zip(
        COMPLETIONS.items(), ended.stdout.split("==\n")[:-1], strict=True
    ):
        word = typed.split()[-1]
        offers = {line.split("\t")[0].rstrip("/") for line in lines.splitlines()}
        # It also offers what merely looks alike, last.
        assert {offer for offer in offers if offer.startswith(word)} | {word} == {
            word,
            whole.split()[-1],
        }


def test_other_shells_are_refused(build_dir):
    assert "bash, zsh or fish" in bulkhead("completion", "csh").stderr
    assert bulkhead("--completion-bash").stdout == bulkhead("completion", "bash").stdout


def test_the_man_page_has_every_command_flag_and_variable(build_dir):
    command = [need("groff"), "-man", "-ww", "-Tascii", "-P-cbou", "-rLL=2000n"]
    shown = subprocess.run(command, input=bulkhead("manual").stdout, capture_output=True, text=True)
    assert shown.stderr == ""
    sections = dict(re.findall(r"^BULKHEAD ([A-Z]+)\n(.*?)(?=^\S)", shown.stdout, re.M | re.S))
    commands = re.findall(r"^  (\w+) ", bulkhead("--help").stdout, re.M)
    assert list(sections) == [name.upper() for name in commands]
    for name in commands:
        heads = re.findall(r"^  -.*", bulkhead(name, "--help").stdout, re.M)
        words = set(re.split(r"[\s,()]+", " ".join(heads))) - {""}
        missing = [word for word in words if word not in sections[name.upper()]]
        assert missing == []
