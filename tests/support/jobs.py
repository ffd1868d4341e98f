"""Runs requests with no worker and no forward pass, on logits that a script decides."""

import json
import struct
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgpack

from support.models import TOKENS
from support.native import Map, NativeError
from support.server import BUILD

Script = Sequence[int | None]  # the token to favour at each step; None gives a NaN logit

# ChatML with reasoning, and with calls in the Hermes form.
TOOL_TEMPLATE = """\
{%- if tools %}<|im_start|>system
<tools>{% for tool in tools %}{{ tool | tojson }}{% endfor %}</tools>
Call with <tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "days": {"enum": [1, 7]}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOLS = json.dumps(
    [{"type": "function", "function": {"name": n, "parameters": PLACE}} for n in ("rain", "sun")]
)


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


@dataclass
class Step:
    events: list[Map]
    record: bytes
    choice: Map  # the first choice as the scheduler sees it afterwards


@dataclass
class Run:
    steps: list[Step]
    hidden_rows: int = 0  # of logits, which had only their best

    @property
    def events(self) -> list[Map]:
        return [event for step in self.steps for event in step.events]

    @property
    def prompt(self) -> list[int]:
        return list(self.steps[0].choice["tokens"])

    def of_type(self, kind: str) -> list[Map]:
        return [event for event in self.events if event["type"] == kind]

    def joined(self, kind: str = "text") -> str:
        return "".join(event["text"] for event in self.of_type(kind))

    @property
    def finish(self) -> Map:
        (event,) = self.of_type("finish")
        return event


class Jobs:
    """The probe, for the length of a `with`. It must exit cleanly, which shows leaks under ASan."""

    def __init__(self, model: Path) -> None:
        self.model = model
        self.process = subprocess.Popen(
            [BUILD / "tests/unit/request/job_probe"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def __enter__(self) -> "Jobs":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.communicate()
        assert self.process.returncode == 0

    def run(self, body: Any, *scripts: Script, **options: Any) -> Run:
        """Options: model, context, settings, record, width, hide, chunk, cached, recomputed."""
        case = {"model": self.model, "context": 4096, "settings": {}, "chunk": 1 << 20}
        case |= {"width": len(TOKENS), "body": msgpack.packb(body), **options}
        case |= {"model": str(case["model"]), "scripts": [list(script) for script in scripts]}
        packed = msgpack.packb(case)
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(struct.pack("=I", len(packed)) + packed)
        self.process.stdin.flush()
        (size,) = struct.unpack("=I", self.process.stdout.read(4))
        result = msgpack.unpackb(self.process.stdout.read(size))
        if error := result.get("error"):
            details = _bytes(error["details"])
            raise NativeError(error, msgpack.unpackb(details) if details else None)
        return Run(
            [
                Step(
                    msgpack.unpackb(_bytes(step["body"]))["events"] if step["body"] else [],
                    _bytes(step["record"]),
                    step.get("choice", {}),
                )
                for step in result["steps"]
            ],
            result["hidden_rows"],
        )

    def result(self, body: Map, **options: Any) -> Map:
        (event,) = self.run(body, **options).events
        return event

    def tokenize(self, text: str, **options: Any) -> list[int]:
        packed = self.result({"op": "tokenize", "text": text}, **options)["tokens"]
        return [token for (token,) in struct.iter_unpack("<i", packed)]

    def detokenize(self, tokens: Sequence[int], **options: Any) -> str:
        return str(self.result({"op": "detokenize", "tokens": tokens}, **options)["text"])

    def run_and_resume(self, body: Map, *scripts: Script, **options: Any) -> Run:
        """Also resumes after each step, and checks that each choice goes on exactly as it did."""
        whole = self.run(body, *scripts, **options)
        for cut in range(1, len(whole.steps)):
            before, after = Run(whole.steps[:cut]), Run(whole.steps[cut:])
            sampled = [e["choice"] for e in before.of_type("token") if not e.get("in_prompt")]
            rest = [script[sampled.count(index) :] for index, script in enumerate(scripts)]
            record = b"".join(step.record for step in before.steps)
            resumed = self.run(body, *rest, **options | {"record": record})
            assert _by_choice(resumed) == _by_choice(after), f"resumed after step {cut}"
        return whole


def _by_choice(run: Run) -> list[Map]:
    """Less the times, which a resume does lengthen."""

    def timeless(event: Map) -> Map:
        kept = {key: value for key, value in event.items() if not key.endswith("ms")}
        return kept | ({"timings": timeless(event["timings"])} if "timings" in event else {})

    return sorted(map(timeless, run.events), key=lambda event: event.get("choice", -1))
