"""`bulkhead doctor`: what it passes, and that it names what fails and goes on."""

import json
import resource

import pytest

from support.gpu import Mock, stand_in
from support.models import make_gguf
from support.server import bulkhead
from support.vulkan import lavapipe

# From enum bh_op_kind.
NORM, CONV = 5, 12

pytestmark = pytest.mark.usefixtures("build_dir")


def doctor(*flags, **options):
    ended = bulkhead("doctor", "--json", *flags, **options)
    report = json.loads(ended.stdout)
    assert ended.returncode == int(not report["passed"]), ended.stderr
    return report


@pytest.mark.slow
def test_a_sound_installation_passes(tmp_path, tiny_model):
    env = Mock(tmp_path, [], ["1 64 software"]).env
    ended = bulkhead("doctor", "-m", tiny_model, "--hang-timeout", 120, env=env)
    assert ended.returncode == 0 and ended.stdout.endswith("All checks passed.\n")
    for words in ("CPU features", "cgroup", "shared memory", "only with -dev Vulkan0"):
        assert words in ended.stdout
    assert "F16: supported, and fits with the flags given" in ended.stdout


@pytest.mark.slow
def test_the_cuda_back_end_passes_every_check():
    (check,) = doctor("-dev", "CUDA1", "--hang-timeout", 120, env=stand_in())["checks"]
    assert check["failures"] == [] and check["good"] == check["checks"] > 100


def test_a_wrong_shader_is_named():
    flags = ("doctor", "-dev", "Vulkan0", "--hang-timeout", 120, "--only", "conv")
    with lavapipe() as env:
        assert bulkhead(*flags, env=env).returncode == 0
    with lavapipe("wrong") as env:
        ended = bulkhead(*flags, env=env)
    assert ended.returncode == 1
    assert "FAILED: conv [shaders: conv]: wrong result: " in ended.stdout


def test_an_op_that_does_not_exist_passes_nothing():
    assert not doctor("-dev", "CPU", "--only", "mutmal")["passed"]


@pytest.mark.slow
def test_a_crash_and_a_hang_are_named_and_the_checks_go_on(tmp_path):
    mock = Mock(tmp_path, ["1 256"]).fail(f"cuda.crash-{NORM}").fail(f"cuda.hang-{CONV}")
    (check,) = doctor("-dev", "CUDA0", "--hang-timeout", 3, env=mock.env)["checks"]
    failures = {(each["op"], each["type"]): each for each in check["failures"]}
    assert failures["norm", None]["kernels"] == f"mock_{NORM}"
    assert failures["norm", None]["message"] == (
        'crashed with SIGSEGV, after printing "mock: page fault"'
    )
    assert failures["conv", None]["message"] == "hung for 3 s"
    # The mock computes nothing, so no check may pass.
    assert (check["good"], check["not_run"]) == (0, 0)
    for key in [("matmul", "Q4_K"), ("experts", "IQ1_M"), ("the built-in model", None)]:
        assert failures[key]["message"].startswith("wrong result: ")


@pytest.mark.parametrize(
    "fault, device, words",
    [
        ("open", "CUDA0", "FAILED: opening or closing the device: CUDA0: the mock does not open"),
        ("", "CUDA1", "FAILED: the device CUDA1 does not exist"),
        ("list-crash", "auto", "FAILED: asked for its devices, the CUDA driver crashed"),
    ],
)
def test_a_device_that_cannot_be_had_fails(tmp_path, fault, device, words):
    ended = bulkhead(
        "doctor",
        "-dev",
        device,
        "--only",
        "join",
        env=Mock(tmp_path, ["1 8"]).fail(f"cuda.{fault}").env,
    )
    assert ended.returncode == 1 and words in ended.stdout


def test_a_limit_that_breaks_shared_memory_is_found():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    report = doctor("-dev", "CUDA15", preexec_fn=limit)
    (failed,) = [fact for fact in report["system"] if not fact["passed"]]
    assert failed["name"] == "shared memory" and "ulimit -f" in failed["text"]


def test_models_are_judged_and_flags_found_for_them(tmp_path):
    make_gguf(tmp_path / "large.gguf", width=256, layers=8, feed_forward=1024, context=512)
    make_gguf(tmp_path / "odd.gguf", metadata={"general.architecture": "rwkv7"})
    sections = {
        "fits": "model = large.gguf",
        "layers": "model = large.gguf\nngl = 99",
        "context": "model = large.gguf\nngl = 3\nc = 100000",
        "odd": "model = odd.gguf",
        "absent": "model = absent.gguf",
    }
    (tmp_path / "p.ini").write_text("".join(f"[{k}]\n{v}\n" for k, v in sections.items()))
    mock = Mock(tmp_path, ["1 14"])
    flags = ["--models-preset", "p.ini", "-ub", 16, "-dev", "CUDA0", "--only", "join"]
    models = {
        model["name"]: model for model in doctor(*flags, env=mock.env, cwd=tmp_path)["models"]
    }
    assert [name for name, model in models.items() if model["passed"]] == ["fits"]
    assert "CUDA0: " in models["fits"]["placement"] and "CPU: " in models["fits"]["placement"]
    assert "CUDA0 has" in models["layers"]["error"]
    assert (models["layers"]["flags"], models["context"]["flags"]) == ("-ngl auto --fit on", "-c 0")
    assert "rwkv7" in models["odd"]["error"] and "flags" not in models["odd"]
    assert "does not exist" in models["absent"]["error"]
