"""What `meson install` and the Debian package give works by itself, wherever it is put."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from support.server import BUILD, ROOT, Server, environment
from support.supervision import replace_worker

pytestmark = pytest.mark.slow


def run(*command, **options):
    ended = subprocess.run(command, capture_output=True, text=True, **options)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def binaries(tree):
    files = [path for path in tree.rglob("*") if path.is_file() and not path.is_symlink()]
    return [path for path in files if path.read_bytes().startswith(b"\x7fELF")]


@pytest.fixture(scope="module")
def installed(build_dir, tmp_path_factory):
    stage = tmp_path_factory.mktemp("stage")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", stage)
    (command,) = stage.rglob("bin/bulkhead")
    return command.parents[1]


@pytest.fixture(scope="module")
def package(build_dir, tmp_path_factory):
    if not shutil.which("dpkg-shlibdeps"):
        pytest.skip("dpkg-dev is not installed")
    return run(ROOT / "tools/deploy/make-deb", tmp_path_factory.mktemp("deb"), BUILD).strip()


@pytest.fixture(scope="module")
def unpacked(package, tmp_path_factory):
    tree = tmp_path_factory.mktemp("root")
    run("dpkg-deb", "--extract", package, tree)
    return tree / "usr"


@pytest.mark.parametrize("way", ["installed", "unpacked"])
def test_it_serves_with_nothing_from_the_checkout(request, tiny_model, tmp_path, way):
    prefix = request.getfixturevalue(way)
    built = {path.name for path in BUILD.glob("*bulkhead*") if path.suffix in ("", ".so")}
    assert built <= {path.name for path in prefix.glob("libexec/bulkhead/*")}
    for path in binaries(prefix):
        dynamic = run("readelf", "--dynamic", path)
        assert str(ROOT) not in dynamic and str(BUILD) not in dynamic

    with Server("-m", tiny_model, build=prefix / "bin", cwd=tmp_path) as server:
        worker = replace_worker(server)
        assert server.post("/completion", {"prompt": "a", "n_predict": 2}).status == 200
        assert server.get("/ui/main.js").status == 200
        for pid in (server.pid, worker["pid"], server.status()["gateway"]["pid"]):
            maps = Path(f"/proc/{pid}/maps").read_text()
            assert str(prefix) in maps and f"{ROOT}/" not in maps and f"{BUILD}/" not in maps
    assert run(prefix / "bin/bulkhead", "--license") == (ROOT / "LICENSE").read_text()
    for pattern in ("man/man1/bulkhead.1*", "bash*/*/bulkhead", "zsh/*/_bulkhead", "fish/*/*.fish"):
        (path,) = (prefix / "share").glob(pattern)
        assert path.stat().st_size > 1000


def test_it_installs_over_itself_and_over_a_release_that_had_the_program_in_bin(
    build_dir, tmp_path
):
    install = ("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", tmp_path)
    run(*install, "--tags", "runtime")
    (command,) = tmp_path.rglob("bin/bulkhead")
    command.unlink()
    command.write_text("an older program")
    for _ in range(2):
        run(*install, "--tags", "runtime")
        assert run(command, "--license") == (ROOT / "LICENSE").read_text()
    assert str(command) in (BUILD / "meson-logs/install-log.txt").read_text().splitlines()


def test_the_package_depends_on_what_its_programs_link_and_on_no_gpu(package, unpacked):
    depends = set(re.findall(r"(?:^|, )([^\s,]+)", run("dpkg-deb", "--field", package, "Depends")))
    linked = set()
    for path in binaries(unpacked):
        if path.suffix != ".so":
            linked |= set(re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "--dynamic", path)))
    owners = run("dpkg-query", "--search", *(f"*/{name}" for name in linked))
    by_library = {name: set() for name in linked}
    for line in owners.splitlines():
        if (name := line.rpartition("/")[2]) in by_library:
            by_library[name].add(line.partition(":")[0])
    assert [name for name, packages in by_library.items() if not packages & depends] == []
    assert depends <= set().union(*by_library.values())
    assert not re.search("vulkan|cuda|cublas", " ".join(depends))


def test_the_unit_is_valid(installed, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    text = (installed / "lib/systemd/system/bulkhead.service").read_text()
    unit = tmp_path / "bulkhead.service"
    unit.write_text(re.sub(r"=/\S+/bin/bulkhead ", f"={installed}/bin/bulkhead ", text))
    command = ["systemd-analyze", "verify", "--man=no", unit]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0 and "bulkhead" not in ended.stderr, ended.stderr


def test_the_units_commands_start_and_reload_a_server(unpacked, tiny_model):
    text = (unpacked / "lib/systemd/system/bulkhead.service").read_text()
    start, reload = (
        shlex.split(re.search(f"^Exec{key}=/usr/bin/bulkhead (.*)", text, re.M)[1])
        for key in ("Start", "Reload")
    )
    assert start == ["serve", *reload[1:], "$BULKHEAD_FLAGS"]
    with Server("-m", tiny_model, build=unpacked / "bin") as server:
        words = [str(server.socket) if word.startswith("%t/") else word for word in reload]
        assert "restarted" in run(unpacked / "bin/bulkhead", *words, env=environment())


def test_a_program_builds_against_the_packages_library(unpacked, tmp_path):
    (description,) = unpacked.rglob("bulkhead-client.pc")
    assert "prefix=/usr\n" in description.read_text()
    query = ["pkg-config", f"--define-variable=prefix={unpacked}", "--cflags", "--libs"]
    flags = run(*query, description).split()
    run("cc", ROOT / "examples/chat.c", "-o", tmp_path / "example", *flags)
    assert "libbulkhead-client.so.1" in run("readelf", "--dynamic", tmp_path / "example")
