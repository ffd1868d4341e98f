"""The options of each call, and the native requests that they make. Names are the protocol's."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NotRequired, TypedDict

import msgpack

Map = dict[str, Any]

Prompt = str | Sequence[int]
"""Text, or token ids."""


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class ImagePart(TypedDict):
    type: Literal["image"]
    data: bytes
    """Of a JPEG, PNG or WebP file."""


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | Sequence[TextPart | ImagePart] | None]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[Sequence[Mapping[str, Any]]]
    tool_call_id: NotRequired[str]


Conversation = str | Sequence[Message | Mapping[str, Any]]
"""One message of the user's, or all the messages."""


class Routing(TypedDict, total=False):
    model: str | None
    name: str
    client: str
    priority: int
    deadline_ms: int
    extra: Mapping[str, Any]
    """Further fields of the request, sent as they are: for a server that is newer than we."""


class _Generation(Routing, total=False):
    n: int
    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    json_schema: str | Mapping[str, Any]
    grammar: str
    context_shift: bool
    prefer_no_shift: bool
    keep: int
    cache_prompt: bool
    seed: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    min_keep: int
    typical_p: float
    top_n_sigma: float
    dynatemp_range: float
    dynatemp_exponent: float
    xtc_probability: float
    xtc_threshold: float
    repeat_penalty: float
    repeat_last_n: int
    presence_penalty: float
    frequency_penalty: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_penalty_last_n: int
    dry_sequence_breakers: Sequence[str]
    mirostat: int
    mirostat_tau: float
    mirostat_eta: float
    samplers: Sequence[str]
    logit_bias: Mapping[int, float] | Mapping[str, float] | Sequence[tuple[int | str, float]]
    logprobs: int
    post_sampling_probs: bool
    echo: bool
    return_progress: bool
    return_prompt: bool
    timings_per_token: bool
    draft_lookup: bool
    draft_adaptive: bool
    draft_max: int
    draft_min: int
    draft_p_min: float


class CompletionOptions(_Generation, total=False):
    pass


class ChatOptions(_Generation, total=False):
    tools: str | Sequence[Mapping[str, Any]]
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str
    parallel_tool_calls: bool
    template_variables: str | Mapping[str, Any]
    add_generation_prompt: bool
    prefill: bool
    reasoning_format: Literal["auto", "deepseek", "deepseek-legacy", "none"]
    reasoning_budget: int


class RerankOptions(Routing, total=False):
    truncate: bool
    cache_prompt: bool


class EmbedOptions(RerankOptions, total=False):
    dimensions: int
    normalize: int


_ENVELOPE_KEYS = Routing.__optional_keys__ - {"extra"}
_JSON_TEXTS = ("tools", "json_schema", "template_variables")
_MOST_HASHES = 256
_HASHED_CHARACTERS = 512  # of a raw prompt, for each hash


@dataclass
class Request:
    envelope: Map
    body: Map | None = None

    def whole(self) -> "Request":
        """Says that nobody waits for single events, which spares the server messages."""
        return Request({**self.envelope, "whole": True}, self.body)


def _prefix_of(body: Map) -> bytes:
    """Chained hashes, which bring a request to the worker that has its start in the cache."""
    parts = list(body.get("messages") or [])[:_MOST_HASHES]
    if prompts := body.get("prompts"):
        size = _HASHED_CHARACTERS
        count = min(len(prompts[0]) // size, _MOST_HASHES)
        parts = [prompts[0][at * size : (at + 1) * size] for at in range(count)]
    chain = hashlib.blake2b(msgpack.packb(body.get("tools")), digest_size=8)
    hashes = []
    for part in parts:
        chain.update(msgpack.packb(part))
        hashes.append(chain.digest())
    return b"".join(hashes)


def make(fields: Mapping[str, Any], options: Mapping[str, Any], allowed: Any = Routing) -> Request:
    # The server ignores what it does not know, so a misspelt name would go unnoticed.
    if unknown := sorted(options.keys() - allowed.__optional_keys__):
        raise TypeError(f"unknown option {unknown[0]}; pass a newer server's fields in `extra`")
    envelope = {key: value for key, value in options.items() if key in _ENVELOPE_KEYS}
    body = {key: value for key, value in options.items() if key not in Routing.__optional_keys__}
    body |= {**fields, **(options.get("extra") or {})}
    for key in _JSON_TEXTS:
        if not isinstance(body.get(key), str | None):
            body[key] = json.dumps(body[key], ensure_ascii=False)
    if isinstance(body.get("stop"), str):
        body["stop"] = [body["stop"]]
    if isinstance(body.get("logit_bias"), Mapping):
        body["logit_bias"] = list(body["logit_bias"].items())
    return Request({"type": "request", "prefix": _prefix_of(body), **envelope}, body)


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Any]:
    """One prompt or several, as several."""
    if isinstance(prompts, str):
        return [prompts]
    items = list(prompts)
    return [items] if items and isinstance(items[0], int) else items


def chat(messages: Conversation, options: ChatOptions) -> Request:
    listed = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return make({"op": "generate", "messages": list(listed)}, options, ChatOptions)


def complete(prompts: Prompt | Sequence[Prompt], options: CompletionOptions) -> Request:
    return make({"op": "generate", "prompts": _listed(prompts)}, options, CompletionOptions)


def embed(inputs: Prompt | Sequence[Prompt], options: EmbedOptions) -> Request:
    return make({"op": "embed", "inputs": _listed(inputs)}, options, EmbedOptions)


def rerank(query: str, documents: Sequence[str], options: RerankOptions) -> Request:
    fields = {"op": "rerank", "query": query, "documents": _listed(documents)}
    return make(fields, options, RerankOptions)


def tokenize(text: str, add_special: bool, parse_special: bool, options: Routing) -> Request:
    flags = {"add_special": add_special, "parse_special": parse_special}
    return make({"op": "tokenize", "text": text, **flags}, options)


def detokenize(tokens: Sequence[int], options: Routing) -> Request:
    return make({"op": "detokenize", "tokens": list(tokens)}, options)


def status() -> Request:
    return Request({"type": "status"})
