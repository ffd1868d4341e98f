"""Reading GGUF files: their values, their types, and all that can be wrong with them."""

import os
import shutil
import struct

import gguf
import numpy as np
import pytest

from support import source
from support.models import make_gguf

Type = gguf.GGMLQuantizationType
UNSUPPORTED = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64", "TQ1_0", "TQ2_0"}
SUPPORTED = [kind.name for kind in Type if kind <= Type.NVFP4 and kind.name not in UNSUPPORTED]


def text(value):
    return struct.pack("<Q", len(value.encode())) + value.encode()


def key(name, kind, payload):
    return text(name) + struct.pack("<I", kind) + payload


def array(name, kind, count, payload=b""):
    return key(name, 9, struct.pack("<IQ", kind, count) + payload)


def tensor(name, shape=(8,), kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def alignment(value):
    return key("general.alignment", 4, struct.pack("<I", value))


def assemble(keys=(), tensors=(), data=bytes(256), version=3, padding=32):
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    header += b"".join([*keys, *tensors])
    return header + bytes(-len(header) % padding) + data


@pytest.fixture
def write(tmp_path, build_dir):
    def write(content):
        (tmp_path / "model.gguf").write_bytes(content)
        return tmp_path / "model.gguf"

    return write


@pytest.mark.parametrize("version", [2, 3])
def test_every_kind_of_value_is_read(write, version):
    values = {
        0: ("B", 255),
        1: ("b", -128),
        2: ("H", 65535),
        3: ("h", -32768),
        4: ("I", 2**32 - 1),
        5: ("i", -(2**31)),
        6: ("f", -0.375),
        7: ("?", True),
        10: ("Q", 2**63 - 1),
        11: ("q", -(2**63)),
        12: ("d", 0.1),
    }
    keys = [key("text", 8, text("é\0")), array("texts", 8, 2, text("") + text("b"))]
    expected = {"text": "é\0", "texts": ["", "b"], "none": [], "absent": None}
    keys.append(array("none", 5, 0))
    for kind, (code, value) in values.items():
        keys.append(key(f"one.{code}", kind, struct.pack(f"<{code}", value)))
        keys.append(array(f"two.{code}", kind, 2, struct.pack(f"<2{code}", 0, value)))
        expected |= {f"one.{code}": value, f"two.{code}": [0, value]}
    model = write(assemble(keys, data=b"", version=version, padding=1))
    assert source.describe(model, *expected)["metadata"] == expected


def test_a_files_own_alignment_is_used(write):
    values = np.arange(128, dtype=np.float32)
    tensors = [tensor("b", offset=256), tensor("a", (4, 2))]
    read = source.floats(write(assemble([alignment(256)], tensors, values.tobytes(), padding=256)))
    assert list(read["a"]) == list(values[:8])
    assert list(read["b"]) == list(values[64:72])


@pytest.mark.parametrize("name", SUPPORTED)
def test_decoding_equals_the_gguf_packages(write, name):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = 2**18 // block_size
    stored = np.random.default_rng(1).integers(0, 256, (1, blocks * block_bytes), dtype=np.uint8)
    if block_bytes == 2:
        stored.view(np.uint16)[0, : 2**16] = np.arange(2**16)
    model = write(assemble([], [tensor("t", (2**18,), Type[name])], stored.tobytes()))
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(stored, Type[name]).ravel()
    assert np.isfinite(expected).mean() > 0.9
    np.testing.assert_array_equal(source.floats(model)["t"], expected)


def test_unsupported_types_are_known_with_their_sizes_too(write):
    for kind in [kind for kind in Type if kind <= Type.Q1_0]:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        # The package still has the size that Q8_1 had with scales in F32.
        size = 36 if kind == Type.Q8_1 else block_bytes
        content = assemble([], [tensor("t", (block_size,), kind)], bytes(size))
        assert source.describe(write(content))["tensors"]["t"]["type"] == kind.name
        assert "cut off" in source.refusal(write(content[:-1]))


BROKEN = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n",
    "an HTML page": b"\xef\xbb\xbf\n  <!DOCTYPE html><html>",
    "server's error message": b"Entry not found",
    "gated repository": b"Access to model a/b is restricted.",
    "old GGML format;": b"lmgg" + bytes(60),
    "(GGJT)": b"tjgg" + bytes(60),
    "PyTorch": b"PK\3\4" + bytes(60),
    "unfinished download": bytes(64),
    "a safetensors file": struct.pack("<Q", 80) + b'{"a":',
    "is not a GGUF file; give": b"something else",
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 1,": assemble(version=1),
    "version 4,": assemble(version=4),
    "cut off or damaged: its 3 bytes": b"GGU",
    "inside the header, near huge": assemble([array("huge", 8, 2**61)]),
    "inside the header, near long": assemble([key("long", 8, struct.pack("<Q", 2**64 - 1))]),
    "claims 0 keys and 1099511627776 tensors": b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0),
    "cut off: it has 320 bytes, but its tensors need 324": assemble([], [tensor("t", (65,))]),
    "the key a twice": assemble([key("a", 0, b"1"), key("b", 0, b"1"), key("a", 0, b"2")]),
    "the tensor t twice": assemble([], [tensor("t"), tensor("t", offset=32)]),
    "a and b overlap": assemble([], [tensor("a", (9,)), tensor("b", offset=32)]),
    "no valid name": assemble([key("a\0b", 0, b"1")]),
    "unknown value type 13": assemble([key("a", 13, b"1")]),
    "array of arrays": assemble([array("a", 9, 1)]),
    "general.alignment is 0": assemble([alignment(0)]),
    "general.alignment is 48": assemble([alignment(48)]),
    "general.alignment is not an integer": assemble([key("general.alignment", 8, text("8"))]),
    "alignment of 32": assemble([], [tensor("t", offset=4)]),
    "offset 18446744073709551584": assemble([], [tensor("t", offset=2**64 - 32)]),
    "unknown type 31": assemble([], [tensor("t", kind=31)]),
    "5 dimensions": assemble([], [tensor("t", (1, 1, 1, 1, 1))]),
    "Q8_0 needs a multiple of 32": assemble([], [tensor("t", (48,), Type.Q8_0)]),
    "too large for any file": assemble([], [tensor("t", (2**32, 2**32))]),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_file_is_named_for_what_it_is(write, cause):
    model = write(BROKEN[cause])
    message = source.refusal(model)
    assert cause in message
    assert str(model) in message
    assert "; " in message, "no remedy"


def test_a_count_that_fits_a_large_file_allocates_nothing(write):
    model = write(assemble([array("flipped", 0, 2**35)]))
    os.truncate(model, 2**36)
    assert "flipped brings its metadata past" in source.refusal(model)
    model.unlink()


def test_no_damage_to_a_header_gets_past_the_reader(tmp_path, build_dir):
    few_tokens = {f"tokenizer.ggml.{name}": None for name in ("token_type", "merges")}
    few_tokens["tokenizer.ggml.tokens"] = ["a", "bc"]
    model = make_gguf(tmp_path / "m.gguf", layers=1, weight_type="Q4_0", metadata=few_tokens)
    size = int(gguf.GGUFReader(model).data_offset) + 64
    cuts_accepted, cuts_refused, accepted, refused = source.damage(model, model.name, size)
    assert (cuts_accepted, cuts_refused) == (0, size)
    assert accepted > size / 4 and refused > size / 4


def test_identity_follows_time_header_and_weights(tmp_path, build_dir):
    def identity(name, time=0, **options):
        model = make_gguf(tmp_path / name, **options)
        os.utime(model, ns=(0, time))
        return source.describe(model)["identity"]

    first = identity("a.gguf")
    assert identity("b.gguf") == first
    assert identity("b.gguf", time=10**9) != first
    assert identity("b.gguf", rope_base=2.0) != first
    assert identity("b.gguf", tensors={"output.weight": np.ones((313, 128), np.float16)}) != first


@pytest.fixture
def shards(tmp_path, build_dir):
    make_gguf(tmp_path / "m.gguf", shards=3)
    return sorted(tmp_path.glob("m-*"))


def test_any_shard_opens_the_whole_model(shards, tiny_model):
    whole = source.floats(tiny_model)
    for shard in shards:
        np.testing.assert_equal(source.floats(shard), whole)
        assert source.metadata(shard, "llama.block_count") == [2]


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    assert f"shard 2 of 3 is missing: put {shards[1]}" in source.refusal(shards[0])


def test_a_cut_off_shard_is_named(shards):
    os.truncate(shards[2], shards[2].stat().st_size - 1)
    assert f"{shards[2]} is cut off" in source.refusal(shards[0])


def test_a_renamed_shard_is_not_taken_for_a_model(shards):
    assert "only shard 1 of 3" in source.refusal(shards[0].rename(shards[0].with_name("m.gguf")))


def test_a_shard_under_anothers_name_is_found(shards):
    shutil.copy(shards[1], shards[2])
    assert f"{shards[2]} holds shard 2 of 3, not shard 3 of 3" in source.refusal(shards[0])


def test_a_whole_model_among_shards_is_found(shards, tiny_model):
    shutil.copy(tiny_model, shards[1])
    assert f"{shards[1]} is named as a shard, but is a whole model" in source.refusal(shards[0])


def test_a_shard_of_another_model_is_found(shards, tmp_path):
    make_gguf(tmp_path / "other.gguf", shards=3, layers=3)
    shutil.copy(tmp_path / "other-00002-of-00003.gguf", shards[1])
    assert f"{shards[1]} is a shard of another model" in source.refusal(shards[0])


@pytest.mark.parametrize(
    "names, cause", [(["x"], "hold 15 tensors, not 21"), (["token_embd.weight"], "is in both")]
)
def test_a_shard_of_another_split_is_found(shards, names, cause):
    place = [key("split.no", 2, struct.pack("<H", 1)), key("split.count", 2, struct.pack("<H", 3))]
    shards[1].write_bytes(assemble(place, [tensor(name) for name in names]))
    assert cause in source.refusal(shards[0])


def test_published_layouts_are_read_as_the_gguf_package_reads_them(shared, build_dir):
    for name in ("deepseek2", "jamba", "qwen2vl.mmproj"):
        model = shared / "models" / f"{name}.gguf"
        expected = {t.name: t.data.ravel() for t in gguf.GGUFReader(model).tensors}
        np.testing.assert_equal(source.floats(model), expected)
