"""Writes a Llama with random Q4_0 weights, for timing.

Unlike tools/bench/make_model.py, it needs no Python package and no llama-quantize, which a borrowed
machine may lack, and it takes seconds.
"""

import functools
import itertools
import math
import random
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# Numbers of the GGUF format.
F32, Q4_0 = 0, 2
UINT32, FLOAT32, STRING, ARRAY = 4, 6, 8, 9
ALIGNMENT = 32
BLOCK, BLOCK_BYTES = 32, 18

CODE_SPREAD = 4.64  # of sixteen equally likely codes, less 8
POOL_BLOCKS = 1 << 16
END = 256  # the token after the bytes


@dataclass(frozen=True)
class Shape:
    layers: int
    width: int
    feed_forward: int
    heads: int
    vocabulary: int
    # What is timed.
    prompt: int
    reply: int
    streams: int


SHAPES = {
    "llama2-7b": Shape(32, 4096, 11008, 32, 32000, prompt=512, reply=128, streams=64),
    # For a slow device, such as a software one.
    "tiny": Shape(1, 64, 96, 1, 400, prompt=40, reply=8, streams=3),
}


@dataclass(frozen=True)
class Tensor:
    name: str
    columns: int
    rows: int = 0  # 0 for a norm's weights
    gain: float = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns // BLOCK * BLOCK_BYTES if self.rows else 4 * self.columns


def list_tensors(shape: Shape) -> Iterator[Tensor]:
    width, hidden = shape.width, shape.feed_forward
    yield Tensor("token_embd", width, shape.vocabulary, math.sqrt(width))
    for layer in range(shape.layers):
        for name in ("attn_norm", "ffn_norm"):
            yield Tensor(f"blk.{layer}.{name}", width)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            yield Tensor(f"blk.{layer}.{name}", width, width)
        for name in ("ffn_gate", "ffn_up"):
            yield Tensor(f"blk.{layer}.{name}", width, hidden)
        yield Tensor(f"blk.{layer}.ffn_down", hidden, width)
    yield Tensor("output_norm", width)
    yield Tensor("output", width, shape.vocabulary, 2)


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value.encode())) + value.encode()


def typed(value: int | float | str | list[str]) -> bytes:
    if isinstance(value, list):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(text, value))
    if isinstance(value, str):
        return struct.pack("<I", STRING) + text(value)
    if isinstance(value, int):
        return struct.pack("<II", UINT32, value)
    return struct.pack("<If", FLOAT32, value)


def header(shape: Shape, tensors: list[Tensor]) -> bytes:
    # Byte-level BPE gives each byte that does not print a letter from 256 on.
    printing = {*range(33, 127), *range(161, 173), *range(174, 256)}
    others = itertools.count(256)
    tokens = [chr(byte if byte in printing else next(others)) for byte in range(256)]
    tokens += ["<|endoftext|>", *(f"w{n}" for n in range(shape.vocabulary - END - 1))]
    settings: dict[str, int | float | str | list[str]] = {
        "general.architecture": "llama",
        "llama.block_count": shape.layers,
        "llama.context_length": 4096,
        "llama.embedding_length": shape.width,
        "llama.feed_forward_length": shape.feed_forward,
        "llama.attention.head_count": shape.heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": ["w 0"],
        "tokenizer.ggml.bos_token_id": END,
        "tokenizer.ggml.eos_token_id": END,
    }
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(tensors), len(settings))]
    parts += [text(key) + typed(value) for key, value in settings.items()]
    offset = 0
    for tensor in tensors:
        sizes = [tensor.columns, tensor.rows] if tensor.rows else [tensor.columns]
        kind = Q4_0 if tensor.rows else F32
        parts.append(text(f"{tensor.name}.weight"))
        parts.append(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, kind, offset))
        offset += tensor.size + -tensor.size % ALIGNMENT
    return b"".join(parts)


def write_model(path: Path, shape: Shape) -> None:
    chance = random.Random(0)

    @functools.cache
    def pool(spread: float) -> memoryview:
        scales = [struct.pack("<e", sign * spread / CODE_SPREAD) for sign in (1, -1)]
        blocks = (scales[number % 2] + chance.randbytes(16) for number in range(POOL_BLOCKS))
        return memoryview(b"".join(blocks))

    def draw(tensor: Tensor) -> bytes:
        """Each row is a stretch of one pool of blocks."""
        if not tensor.rows:
            return struct.pack("<f", 1) * tensor.columns
        blocks, length = pool(tensor.gain / math.sqrt(tensor.columns)), tensor.size // tensor.rows
        starts = chance.sample(range(0, len(blocks) - length, BLOCK_BYTES), tensor.rows)
        return b"".join(blocks[start : start + length] for start in starts)

    tensors = list(list_tensors(shape))
    with path.open("wb") as file:
        for part in itertools.chain([header(shape, tensors)], map(draw, tensors)):
            file.write(part)
            file.write(bytes(-len(part) % ALIGNMENT))
