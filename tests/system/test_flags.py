"""The flags and variables of `bulkhead serve`."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest

from support.configuration import refusal, resolve
from support.hub import REPOSITORY, Hub
from support.server import ROOT, bulkhead


@pytest.fixture(autouse=True)
def in_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.gguf").touch()


def model_of(line, **options):
    return resolve("-m", "m.gguf", *shlex.split(line), **options)[0]["models"][0]


def settings_of(line, **options):
    return model_of(line, **options)["settings"]


def test_defaults_are_safe_and_leave_sampling_to_the_model():
    configuration, log = resolve("-m", "m.gguf", env={"LLAMA_ARG_DEVICE": ""})
    broker = configuration["broker"]
    assert log == []
    assert (broker["host"], broker["port"]) == ("127.0.0.1", 8080)
    assert (broker["max_request_bytes"], broker["max_waiting"]) == (64 << 20, 4096)
    assert broker["max_waiting_bytes"] == 1 << 30
    assert configuration["gateway"]["cors_origins"] == []
    (model,) = configuration["models"]
    assert (model["name"], model["devices"], model["load_on_use"]) == ("m.gguf", [], False)
    assert model["settings"]["defaults"] == {}
    assert model["settings"]["context_shift"] is None


@pytest.mark.parametrize(
    "line, expected",
    [
        ("-c 1 --ctx_size=77 -np 3 -t 2", {"context": 77, "parallel": 3, "threads": 2}),
        ("-np -1 -t -1 -b 7 -ub 3", {"parallel": None, "threads": None, "batch": 7, "ubatch": 3}),
        ("-cram 3 --quantize Q8_0 -nr", {"cache_ram": 3 << 20, "quantize": True, "repack": False}),
        ("--no-context-shift --mlock=off -sp", {"context_shift": False, "spell_control": True}),
        ("-ngl 7 -ts 0/1.5 -mg 1", {"gpu_layers": 7, "tensor_split": [0, 1.5], "main_gpu": 1}),
        ("-ngl all -nkvo", {"gpu_layers": 2**31 - 1, "offload_cache": False}),
        ("-ngl 3 -ngl -1 -ncmoe 2", {"gpu_layers": None, "cpu_expert_layers": 2}),
        ("--no-warmup=false --cache-ram -1", {"warmup": True, "cache_ram": -1}),
    ],
)
def test_flags_reach_the_settings(line, expected):
    assert expected.items() <= settings_of(line).items()


def test_devices_get_one_spelling_and_patterns_keep_their_commas():
    model = model_of("-dev 'cuda1, VULKAN0,CUDA1' -ot 'a{1,2}=cuda1,(?=b)=CPU' -ot c=Vulkan0")
    assert model["devices"] == ["CUDA1", "Vulkan0"]
    overrides = [
        (rule["pattern"], rule["device"]) for rule in model["settings"]["tensor_overrides"]
    ]
    assert overrides == [("a{1,2}", "CUDA1"), ("(?=b)", "CPU"), ("c", "Vulkan0")]


def test_rope_flags():
    rope = settings_of("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 99 --yarn-beta-fast -1")
    given = {key: value for key, value in rope["rope"].items() if value is not None}
    assert given == {"scaling": "yarn", "frequency_scale": 0.25, "yarn_original_context": 99}


def test_sampling_flags_become_request_fields():
    line = r"""--temp 0 --typical .5 --mirostat-lr 0.2 -n 9 -s 4294967295 -l 5+1.5 -l 6-inf
        -r 'a\n' -r b,c --samplers 'top-k;temp' --dry-sequence-breaker none --no-cache-prompt"""
    assert settings_of(line)["defaults"] == {
        "temperature": 0,
        "typical_p": 0.5,
        "mirostat_eta": 0.2,
        "max_tokens": 9,
        "seed": -1,
        "logit_bias": [[5, 1.5], [6, False]],
        "stop": ["a\n", "b,c"],
        "samplers": ["top_k", "temperature"],
        "dry_sequence_breakers": [],
        "cache_prompt": False,
    }
    assert settings_of(r"--no-escape -r 'a\n'")["defaults"]["stop"] == ["a\\n"]


def test_repeating_a_flag_replaces_its_value():
    model = model_of("--samplers top_k --sampling-seq mt -dev none -dev CPU")
    assert model["settings"]["defaults"]["samplers"] == ["min_p", "temperature"]
    assert model["devices"] == ["CPU"]


def test_reasoning_joins_the_template_variables():
    defaults = settings_of("""--reasoning off --chat-template-kwargs '{"a": 1}'""")["defaults"]
    assert json.loads(defaults["template_variables"]) == {"a": 1, "enable_thinking": False}


def test_the_first_alias_is_the_name():
    model = model_of("-a 'one, two' --alias three")
    assert (model["name"], model["aliases"]) == ("one", ["two", "three"])


def test_variables_count_but_the_command_line_wins():
    env = {
        "LLAMA_ARG_CTX_SIZE": "5",
        "LLAMA_ARG_N_PARALLEL": "6",
        "LLAMA_ARG_NO_REPACK": "1",
        "LLAMA_ARG_CONTEXT_SHIFT": "false",
        "LLAMA_ARG_THREADS": "",
        "LLAMA_ARG_HF_REPO": "not/fetched",
        "LLAMA_ARG_CACHE_TYPE_K": "q8_0",
    }
    expected = {"context": 9, "parallel": 6, "repack": False, "context_shift": False}
    assert expected.items() <= settings_of("--offline -c 9 -ctk f16", env=env).items()
    assert "LLAMA_ARG_PORT: " in refusal("-m", "m.gguf", env={"LLAMA_ARG_PORT": "http"})
    _, log = resolve("-m", "m.gguf", env={"LLAMA_ARG_CTXSIZE": "1"})
    assert "did you mean LLAMA_ARG_CTX_SIZE?" in log[0]


def test_secrets_stay_out_of_the_origin(tmp_path):
    (tmp_path / "keys").write_text("# comment\r\n secret-c \r\n\r\nsecret-d")
    flags = shlex.split("-m m.gguf --api-key secret-a,secret-b --api-key-file keys -hft=secret-e")
    configuration, _ = resolve(*flags, env={"LLAMA_API_KEY": "secret-f", "HF_TOKEN": "secret-g"})
    assert "secret-" not in json.dumps(configuration)
    assert configuration["origin"]["arguments"] == ["-m", "m.gguf"]
    assert len(configuration["gateway"]["api_keys"]) == 4


@pytest.mark.parametrize(
    "line, words",
    [
        ("--ctx-szie 5", "did you mean --ctx-size?"),
        ("-port 5", "did you mean --port?"),
        ("--zzzzzz", "unknown flag --zzzzzz; see `bulkhead serve --help`"),
        ("other.gguf", '"other.gguf" is not a flag'),
        ("-c", "-c needs a value"),
        ("-c 4k", '-c: got "4k", but expected a whole number from 0 to'),
        ("-c 99999999999999999999", "expected a whole number"),
        ("--port 65536", "to 65535"),
        ("--port -1", "needs --socket"),
        ("--top-p 1.5", "from 0 to 1"),
        ("--temp nan", "expected a number"),
        ("--rope-scaling ntk", "one of none|linear|yarn"),
        ("-ngl --verbose", "a number of layers"),
        ("-fa=maybe", "on, off or auto"),
        ("--samplers 'top_k;magic'", 'no sampler "magic"'),
        ("-l 5", "a sign and a bias"),
        ("-j '{'", "not JSON"),
        ("--chat-template-kwargs []", "a JSON object"),
        ("--chat-template-file absent", "cannot open absent"),
        ("--api-key ''", "holds no key"),
        ("--api-key-file m.gguf", "holds no key"),
        ("--ssl-key-file k", "both --ssl-key-file and --ssl-cert-file"),
        ("-Cr 7-3", "a range of CPUs"),
        ("-a \udcff", "not UTF-8"),
        ("-dev Metal0", "-dev: the device Metal0 does not exist"),
        ("-ot a=Vulkan -ot b=CPU", "the device Vulkan does not exist"),
        ("-ot a=CPU,b", 'got "b", but expected PATTERN=DEVICE'),
        ("-ts 1,-1", "a number for each GPU"),
        ("-ts 1,nan", "a number for each GPU"),
        ("-ctk q5_1", "-ctk: the cache cannot be of type q5_1; the nearest is q8_0"),
        ("-ctv iq4_nl", "the nearest is q4_0"),
        ("-ctv bf16", "the nearest is f16"),
        ("-ctv tiny", "expected one of f16|q8_0|q4_0"),
        ("--lora a.gguf", "--lora: "),
        ("--yarn-ext-factor 0", "--yarn-ext-factor: "),
    ],
)
def test_what_cannot_be_honoured_is_named(line, words):
    assert words in refusal("-m", "m.gguf", *shlex.split(line))


def test_a_model_is_required():
    assert "no model is named" in refusal()


def test_asking_for_what_we_do_anyway_is_not_refused():
    assert resolve("-m", "m.gguf", "-ctk", "f16", "--no-webui", "--yarn-ext-factor", "1")[1] == []


def test_each_flag_without_effect_gets_one_note():
    line = "-m m.gguf -tb 1 -tb 2 -fa on --spec-replace a b --no-host -c 5 -fa"
    configuration, log = resolve(*line.split())
    assert configuration["models"][0]["settings"]["context"] == 5
    notes = dict(entry.removeprefix("bulkhead: note: ").split(": ", 1) for entry in log)
    assert len(log) == len(notes) == 4
    assert "one pool of threads" in notes["-tb"]


USERS_LINES = [
    (
        "--port 8082 -c 0 -np 2 --host 0.0.0.0 -m qwen2vl.gguf --mmproj mmproj.gguf --temp 0"
        " --gpu-layers 33 --verbose",
        None,
    ),
    (
        "--embeddings --gpu-layers 29 --model qwen2vl.gguf --alias qwen2-vl --no-mmap --no-warmup"
        " --mmproj mmproj.gguf",
        None,
    ),
    (
        "--verbosity 3 -c 2048 -np 4 -m qwen2vl.gguf --mmproj mmproj.gguf -ngl 99"
        " --visual-max-image-size 1344",
        None,
    ),
    (
        "-t 1 --ctx-size 0 --no-kv-offload --port 8999 --n-predict 2048 --gpu-layers 128"
        " -m qwen2.gguf",
        None,
    ),
    (
        r'-m jamba.gguf -b 4096 -ub 1024 -c 262144 -fa -ngl 999 -ot "blk\.(31|30)\.=CUDA0"'
        ' -ot "exps=CPU" --jinja',
        None,
    ),
    ("-m jina-bert-v2.gguf -ts 0,1 -b 8192 -ub 8192 --embeddings", None),
]


@pytest.mark.parametrize("line, obstacle", USERS_LINES)
def test_users_command_lines_stop_only_at_what_is_missing(line, obstacle, tmp_path):
    flags = shlex.split(line)
    model = next(flag for flag in flags if flag.endswith(".gguf"))
    assert f"the model {model} does not exist" in refusal(*flags)
    (tmp_path / model).touch()
    if "--mmproj" in flags:
        assert "--mmproj: cannot read mmproj.gguf" in refusal(*flags)
        (tmp_path / "mmproj.gguf").touch()
    if obstacle:
        assert obstacle in refusal(*flags)
    else:
        assert resolve(*flags)[0]["models"][0]["path"] == model


def test_hf_fetches_the_projector_unless_told_not_to(tmp_path):
    with Hub() as hub:
        names = ("x-Q4_K_M.gguf", "mmproj-x-Q8_0.gguf", "mmproj-x-f16.gguf")
        hub.files = {name: name.encode() for name in names}
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}

        def projector(*flags):
            return resolve("-hf", REPOSITORY, *flags, env=env)[0]["models"][0]["projector"]

        assert projector("--no-mmproj") is None and not list(tmp_path.rglob("mmproj*"))
        fetched = projector()
        assert fetched.endswith("/mmproj-x-f16.gguf") and projector("--offline") == fetched


def test_hfd_fetches_a_draft_model_and_gives_way_to_a_later_md(tmp_path):
    with Hub() as hub:
        hub.files = {name: name.encode() for name in ("x-Q4_K_M.gguf", "x-Q8_0.gguf")}
        env = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0"}
        (model,) = resolve("-hf", REPOSITORY, "-hfd", f"{REPOSITORY}:Q8_0", env=env)[0]["models"]
        assert model["path"].endswith("/x-Q4_K_M.gguf") and model["draft"].endswith("/x-Q8_0.gguf")
        env["LLAMA_ARG_HFD_REPO"] = "owner/missing"
        (other,) = resolve("-m", model["path"], "-md", model["path"], env=env)[0]["models"]
        assert other["draft"] == model["path"]


def test_hf_takes_a_cached_model_offline(tmp_path):
    repository = tmp_path / "hub" / "models--owner--name"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for name in ("x-Q4_K_M.gguf", "x-Q8_0.gguf"):
        (snapshot / name).write_text("GGUF")
    env = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(repository.parent)}
    for flags in (["owner/name:q8_0"], ["owner/name", "-hff", "x-Q8_0.gguf"]):
        (model,) = resolve("--offline", "-hf", *flags, env=env)[0]["models"]
        assert (model["name"], model["path"]) == (flags[0], str(snapshot / "x-Q8_0.gguf"))
    assert "owner/other" in refusal("--offline", "-hf", "owner/other", env=env)


def documented_spellings():
    rows = re.findall(r"^\| (`-.*?) \| (.*?) \|", (ROOT / "docs/flags.md").read_text(), re.M)
    return [name for row in rows for name in re.findall(r"`(-[^`]+|LLAMA\w+|HF\w+)`", "".join(row))]


def test_the_reference_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == bulkhead("serve", "--help-markdown").stdout


def test_each_spelling_belongs_to_one_flag_and_is_in_the_help():
    spellings = documented_spellings()
    assert len(spellings) > 300
    assert [name for name in spellings if spellings.count(name) > 1] == []
    assert set(spellings) <= set(re.split(r"[\s,()]+", bulkhead("serve", "--help").stdout))


def test_every_flag_of_llama_server_is_known():
    peer = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
    if not peer:
        pytest.skip("llama-server is not installed")
    text = subprocess.run([peer, "--help"], capture_output=True, text=True, check=True).stdout
    heads = re.findall(r"^((?:--?[a-zA-Z][\w.-]*,? *)+)", text, re.M)
    theirs = set(" ".join(heads).replace(",", " ").split()) | set(re.findall(r"env: (\w+)", text))
    assert len(theirs) > 100
    assert theirs - set(documented_spellings()) == {"-h", "--help", "--usage"}


def test_the_program_explains_itself():
    assert "did you mean serve?" in bulkhead("sevre").stderr
    assert re.fullmatch(r"bulkhead \d+\.\d+\.\d+\n", bulkhead("--version").stdout)
    assert bulkhead("serve", "--list-devices").stdout.startswith("CPU: ")
    for command in re.findall(r"^  (\w+) ", bulkhead("--help").stdout, re.M):
        assert bulkhead(command, "--help").stdout.startswith(f"Usage: bulkhead {command}")
