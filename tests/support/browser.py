"""Drives headless Chromium through its DevTools protocol, over a pair of pipes."""

import base64
import contextlib
import itertools
import json
import os
import select
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from support.native import Map
from support.server import PATIENCE, wait_for

FLAGS = [
    "--headless",
    "--remote-debugging-pipe",
    "--no-sandbox",  # it cannot be had as root, and only our own page is opened
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--no-first-run",
    # The browser reaches nothing but loopback, on its own account or a page's.
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # It would otherwise tell pages that there is no mouse.
    "--blink-settings=primaryHoverType=2,primaryPointerType=4",
]
KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}
SHIFT = 8


class Browser:
    def __init__(self, program: str, profile: Path) -> None:
        self.process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", program, *FLAGS]
            + [f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"HOME": str(profile)},
            bufsize=0,
            start_new_session=True,
        )
        self.events: list[Map] = []
        self._ids = itertools.count(1)
        self._unread = b""

    def close(self) -> None:
        """It ends once its pipe is closed."""
        try:
            self.process.communicate(timeout=PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _receive(self) -> Map:
        assert self.process.stdout
        while b"\0" not in self._unread:
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], "Chromium is silent"
            piece = self.process.stdout.read(1 << 20)
            assert piece, "Chromium has ended"
            self._unread += piece
        message, _, self._unread = self._unread.partition(b"\0")
        return dict(json.loads(message))

    def call(self, method: str, session: str | None = None, **parameters: Any) -> Map:
        assert self.process.stdin
        message: Map = {"id": next(self._ids), "method": method, "params": parameters}
        if session:
            message["sessionId"] = session
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (answer := self._receive()).get("id") != message["id"]:
            if answer.get("method") == "Page.javascriptDialogOpening":
                accept = {"method": "Page.handleJavaScriptDialog", "params": {"accept": True}}
                accept |= {"id": next(self._ids), "sessionId": answer["sessionId"]}
                self.process.stdin.write(json.dumps(accept).encode() + b"\0")
            if "method" in answer:
                self.events.append(answer)
        assert "error" not in answer, answer
        return dict(answer["result"])


class Tab:
    """With storage of its own. `meanwhile` is called while it waits."""

    def __init__(self, browser: Browser) -> None:
        self.meanwhile: Callable[[], object] = lambda: None
        self._browser = browser
        self._context = browser.call("Target.createBrowserContext")
        target = browser.call("Target.createTarget", url="about:blank", **self._context)
        self._session = browser.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        for domain in ("Page", "Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.resize(1100, 720)

    def close(self) -> None:
        self._browser.call("Target.disposeBrowserContext", None, **self._context)

    def call(self, method: str, **parameters: Any) -> Map:
        return self._browser.call(method, self._session, **parameters)

    def events(self, method: str) -> list[Map]:
        self.evaluate("0")  # takes in what has come
        ours = [event for event in self._browser.events if event.get("sessionId") == self._session]
        return [event["params"] for event in ours if event["method"] == method]

    def complaints(self) -> list[Map]:
        """Uncaught exceptions, and all that the browser has logged but for failed requests."""
        logged = [event["entry"] for event in self.events("Log.entryAdded")]
        return self.events("Runtime.exceptionThrown") + [
            entry for entry in logged if entry["source"] != "network" and entry["level"] == "error"
        ]

    def requested(self) -> list[str]:
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def evaluate(self, expression: str) -> Any:
        answer = self.call(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer["result"]
        return answer["result"].get("value")

    def wait(self, condition: Callable[[], Any], what: str = "the page") -> Any:
        return wait_for(lambda: (self.meanwhile(), condition())[1], what)

    def open(self, url: str | None = None) -> None:
        """Without an address, reloads."""
        loads = len(self.events("Page.loadEventFired"))
        self.call("Page.navigate", url=url) if url else self.call("Page.reload")
        self.wait(lambda: len(self.events("Page.loadEventFired")) > loads)

    def each(self, selector: str, expression: str) -> list[Any]:
        """The expression's value for each `node` that matches and is shown."""
        nodes = f"[...document.querySelectorAll({json.dumps(selector)})]"
        shown = f"{nodes}.filter((node) => node.checkVisibility())"
        return list(self.evaluate(f"{shown}.map((node) => {expression})"))

    def texts(self, selector: str) -> list[str]:
        return self.each(selector, "node.innerText")

    def see(self, selector: str, text: str = "") -> str:
        """Waits until the last match that is shown holds the text, and returns its whole text."""
        found = self.wait(
            lambda: [last for last in self.texts(selector)[-1:] if text in last],
            f"{text!r} in {selector}",
        )
        return str(found[0])

    def click(self, selector: str) -> None:
        """With the mouse, on the last match that is shown."""
        place = "(node.scrollIntoView({block: 'nearest'}), node.getBoundingClientRect().toJSON())"
        box = self.wait(lambda: self.each(selector, place), selector)[-1]
        point = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **point)

    def type(self, text: str) -> None:
        self.call("Input.insertText", text=text)

    def press(self, key: str, modifiers: int = 0) -> None:
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def choose_files(self, selector: str, *paths: Path) -> None:
        root = self.call("DOM.getDocument")["root"]["nodeId"]
        node = self.call("DOM.querySelector", nodeId=root, selector=selector)
        self.call("DOM.setFileInputFiles", files=list(map(str, paths)), **node)

    def resize(self, width: int, height: int) -> None:
        sizes = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **sizes)

    def prefer(self, scheme: str) -> None:
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])

    def screenshot(self) -> bytes:
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
