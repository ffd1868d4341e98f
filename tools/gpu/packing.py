"""Takes a build to a machine that has none of the project's libraries.

The pack has the programs, every library that they need but the C and C++ runtimes, and the
reference models. The CUDA module is compiled on arrival, for that machine's toolkit and GPUs, so a
change to a kernel needs no new pack.
"""

import concurrent.futures
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from bench.serving import BenchmarkError

ROOT = Path(__file__).resolve().parents[2]
PACK = "gpu-pack.tar.gz"
TEST_PROGRAMS = [
    Path("tests/unit/engine_ops"),
    Path("tests/unit/cuda/cuda_paths"),
    Path("tests/unit/cuda/cuda_interface"),
]
# What the CUDA module is linked with, each before those that it uses.
ARCHIVES = ["engine/plan/libplan.a", "engine/format/libformat.a", "base/libbase.a"]
RUNTIMES = re.compile(r"lib(c|m|dl|rt|pthread|resolv|stdc\+\+|gcc_s)\.so")


def toolkit_path() -> str:
    return os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin", "/opt/cuda/bin"])


def output_of(*command: object, folder: Path | None = None) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder)
    if done.returncode != 0:
        raise BenchmarkError(f"{command[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def pack(build: Path, models: Path) -> str:
    if not all((build / path).exists() for path in [*TEST_PROGRAMS, Path("bulkhead")]):
        raise BenchmarkError(f"{build} is not a whole build with its tests; run ninja there")
    programs = [*build.glob("bulkhead*"), *build.glob("libbulkhead-vulkan.so")]
    programs = [path for path in programs if path.is_file() and os.access(path, os.X_OK)]
    programs += [build / path for path in TEST_PROGRAMS]
    libraries = dict(re.findall(r"(\S+) => (/\S+)", output_of("ldd", *programs)))
    with (
        tempfile.TemporaryDirectory() as work,
        tarfile.open(build / PACK, "w:gz", compresslevel=3, dereference=True) as archive,
    ):
        for program in programs:
            output_of("strip", "--strip-debug", program, "-o", Path(work, program.name))
            archive.add(Path(work, program.name), str(program.relative_to(build)))
        for name, path in libraries.items():
            if not RUNTIMES.match(name):
                archive.add(path, name)
        # Meson's archives only name their members.
        for name in ARCHIVES:
            members = output_of("ar", "t", name, folder=build).split()
            output_of("ar", "qcs", Path(work, Path(name).name), *members, folder=build)
            archive.add(Path(work, Path(name).name), name)
        if models.is_dir():
            for file in sorted(models.iterdir()):
                archive.add(file, f"models/{file.name}")
    note = "" if models.is_dir() else f", and no reference models, since there is no {models}"
    return f"{build / PACK} has {(build / PACK).stat().st_size / 2**20:.0f} MiB{note}"


def unpack(file: Path, folder: Path) -> Path:
    if not file.exists():
        raise BenchmarkError(f"there is neither a build in {file.parent} nor {file}; see --help")
    output_of("tar", "-xf", file, "-C", folder, "--no-same-owner")
    return folder


def compile_module(build: Path) -> str:
    nvcc = shutil.which("nvcc", path=toolkit_path())
    if not nvcc:
        raise BenchmarkError("there is no nvcc; put the CUDA toolkit's bin folder in PATH")
    sources = ROOT / "engine/cuda"
    libraries, numbers = output_of("bash", sources / "toolkit.sh", nvcc, "native").splitlines()
    flags = ["-std=c++17", "-O2", f"-I{ROOT}", "-Xcompiler=-fPIC,-fvisibility=hidden", "-lineinfo"]
    flags += [f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in numbers.split()]

    def compile_file(source: Path) -> Path:
        output_of(nvcc, *flags, "-c", source, "-o", build / f"{source.stem}.o")
        return build / f"{source.stem}.o"

    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compile_file, sources.glob("*.cu")))
    linking = ["-shared", f"-L{libraries}", f"-Xlinker=-rpath={libraries},--exclude-libs=ALL"]
    archives = [build / name for name in ARCHIVES]
    output_of(nvcc, *flags, *linking, *objects, *archives, "-o", build / "libbulkhead-cuda.so")
    return f"compiled for {numbers}"
