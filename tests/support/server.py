"""Runs the built programs: `bulkhead serve` in the background, and other commands to their end."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.message import Message
from pathlib import Path
from typing import Any, TypeVar

from support.native import Map, Native

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("BULKHEAD_BUILD", "build")
PATIENCE = 120.0  # seconds; reached only when something is broken

# Tests that are not about GPUs count on the CPU's exact results.
MAY_HAVE_GPU = any(map(os.path.exists, ["/dev/nvidiactl", "/dev/dri", "/dev/dxg"]))

T = TypeVar("T")


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's variables, less those that would act as flags."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | ({"LLAMA_ARG_DEVICE": "none"} if MAY_HAVE_GPU else {}) | dict(extra or {})


def bulkhead(
    *arguments: object, env: Mapping[str, str] | None = None, input: str = "", **options: Any
) -> subprocess.CompletedProcess[str]:
    """Runs one command to its end, and captures its output."""
    return subprocess.run(
        [BUILD / "bulkhead", *map(str, arguments)],
        env=environment(env),
        input=input,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=PATIENCE,
        **options,
    )


def wait_for(condition: Callable[[], T | None], what: str = "a condition") -> T:
    """Returns the condition's first true value. For changes that send no event."""
    deadline = time.monotonic() + PATIENCE
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {PATIENCE} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value


@dataclass
class Reply:
    status: int
    headers: Message
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode()

    def json(self) -> Any:
        return json.loads(self.body)


class Server:
    """`bulkhead serve FLAGS` on a free port and a private socket, for the length of a `with`.

    Entering waits until the socket answers and, if `ready`, until no model or worker is loading.
    `build` names another folder of programs, such as one that holds a stand-in worker.
    """

    def __init__(
        self,
        *flags: object,
        ready: bool = True,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        build: Path = BUILD,
    ) -> None:
        # Not under pytest's tmp_path, which is too long for a socket's name.
        self._folder = tempfile.TemporaryDirectory(prefix="bulkhead-")
        self._log_path = Path(self._folder.name, "log")
        self._final_log: str | None = None
        self._ready = ready
        self._env = environment(env)
        self._cwd = cwd
        self.socket = Path(self._folder.name, "native.sock")
        self.command = [str(build / "bulkhead"), "serve", "--port", "0"]
        self.command += ["--socket", str(self.socket), "--drain-timeout", "5", *map(str, flags)]

    def __enter__(self) -> "Server":
        with self._log_path.open("ab") as log:
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._env,
                cwd=self._cwd,
                start_new_session=True,
            )
        self.pid = self.process.pid
        try:
            wait_for(lambda: self._check_running() and self.socket.exists(), "the socket")
            self.port: int = self.status()["port"]
            self.url = f"http://127.0.0.1:{self.port}"
            if self._ready:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.stop()
        finally:
            self._final_log = self.log
            self._folder.cleanup()
            print(self._final_log, end="")  # pytest shows it if the test has failed

    def stop(self) -> int:
        """Sends SIGTERM, and returns the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()
            raise

    @property
    def log(self) -> str:
        if self._final_log is not None:
            return self._final_log
        return self._log_path.read_text(errors="replace")

    def _check_running(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError(f"the server ended with {self.process.returncode}:\n{self.log}")
        return True

    def status(self) -> Map:
        """The broker's status, from the native socket."""
        with Native(self.socket, timeout=0.5) as native:
            id = native.send("status")

            def answer() -> Map | None:
                self._check_running()
                with contextlib.suppress(TimeoutError):
                    return native.output(id).body
                return None

            return wait_for(answer, "the status")

    def workers(self) -> list[Map]:
        return list(self.status()["workers"])

    def wait_ready(self) -> None:
        def settled() -> bool:
            status = self.status()
            states = {part["state"] for part in status["models"] + status["workers"]}
            return not states & {"waiting", "loading", "restarting"}

        wait_for(settled, "the workers")

    def request(
        self, method: str, path: str, body: Any = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """One HTTP exchange. A body that is not bytes is sent as JSON. No status raises."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            content_type = {} if body is None else {"Content-Type": "application/json"}
            connection.request(method, path, body, content_type | dict(headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path: str, headers: Mapping[str, str] | None = None) -> Reply:
        return self.request("GET", path, None, headers)

    def post(self, path: str, body: Any = None, headers: Mapping[str, str] | None = None) -> Reply:
        return self.request("POST", path, body, headers)
