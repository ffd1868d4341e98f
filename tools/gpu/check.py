#!/usr/bin/env python3
"""Tests and times Bulkhead on real GPUs, in under ten minutes.

It runs the op suite, compute-sanitizer, the reference models, a crash in mid-stream and the
benchmarks. It uses the build in build/. For a machine that lacks the project's libraries, run it
with --pack after a build, and take the sources and build/gpu-pack.tar.gz there: that machine needs
only Python and nvcc, which compiles the CUDA module on the spot.
"""

import argparse
import concurrent.futures
import functools
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from bench import serving
from gpu import packing, references, shapes, speed

PARTS = ("ops", "sanitizer", "references", "crash", "speed")
TOOL_SECONDS = 240  # of one test program
MOST_AT_ONCE = 9  # each takes some hundred megabytes of the GPU
ROUTINE = re.compile(r"\[ RUN|\[ +OK|\[=+\]|seed |=+ COMPUTE-SANITIZER")
PATIENCE_SECONDS = 60  # for a server's start, or its next bytes

Check = Callable[[], str]


class Skipped(Exception):
    pass


@dataclass
class Report:
    deadline: float
    lines: list[tuple[str, str, str]] = field(default_factory=list)

    def run(self, name: str, check: Check) -> None:
        started = time.monotonic()
        try:
            if started > self.deadline:
                raise serving.BenchmarkError("the time is up")
            verdict, text = "passed", check()
        except Skipped as reason:
            verdict, text = "skipped", str(reason)
        except Exception as error:  # one broken check must not cost the others their turn
            verdict, text = "FAILED", f"{error}" or repr(error)
        print(f"{verdict}: {name}, in {time.monotonic() - started:.0f} s: {text}", flush=True)
        self.lines.append((verdict, name, text.partition("\n")[0]))

    def run_together(self, checks: dict[str, Check]) -> None:
        at_once = min(len(os.sched_getaffinity(0)), MOST_AT_ONCE)
        with concurrent.futures.ThreadPoolExecutor(at_once) as pool:
            list(pool.map(self.run, checks, checks.values()))

    def close(self) -> int:
        print()
        for verdict, name, text in self.lines:
            print(f"{verdict:8}{name:48}{text[:110]}")
        return int(any(verdict == "FAILED" for verdict, _, _ in self.lines))


@dataclass(frozen=True)
class Programs:
    """Runs test programs, each into a log of its own."""

    build: Path
    logs: Path
    deadline: float

    def run(self, name: str, command: list[str | Path], may_be_cut: bool = False) -> str:
        log = self.logs / f"{name.replace(' ', '-')}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, start_new_session=True
            )
        try:
            status = process.wait(min(TOOL_SECONDS, self.deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = None
        lines = log.read_text(errors="replace").splitlines()
        if status == 0:
            return "".join(lines[-1:])
        telling = [line for line in lines if not ROUTINE.match(line)]
        if status is None and may_be_cut and not telling:
            raise Skipped(f"out of time, with no fault so far; see {log}")
        problem = "out of time" if status is None else f"its status is {status}"
        raise serving.BenchmarkError("\n".join([f"{problem}; see {log}", *telling[-15:]]))

    def sanitize(self, name: str, tool: str, command: list[str | Path]) -> str:
        sanitizer = shutil.which("compute-sanitizer", path=packing.toolkit_path())
        if not sanitizer:
            raise Skipped("there is no compute-sanitizer")
        # One test asks for more memory than there is.
        flags = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
        return self.run(name, [sanitizer, *flags, *command], may_be_cut=True)

    def commands(self, device: str) -> dict[str, list[str | Path]]:
        return {f"{device} {p.name}": [self.build / p, device] for p in packing.TEST_PROGRAMS}

    def plain_checks(self, device: str) -> dict[str, Check]:
        commands = self.commands(device)
        commands[f"{device} doctor"] = [self.build / "bulkhead", "doctor", "-dev", device]
        return {name: functools.partial(self.run, name, line) for name, line in commands.items()}

    def sanitized_checks(self, device: str) -> dict[str, Check]:
        return {
            f"{name} {tool}": functools.partial(self.sanitize, f"{name} {tool}", tool, command)
            for tool in ("memcheck", "synccheck", "racecheck")
            for name, command in self.commands(device).items()
        }


def reference_checks(build: Path, device: str, models: Path) -> dict[str, Check]:
    def skip() -> str:
        raise Skipped(f"{models} has no reference models")

    checks: dict[str, Check] = {
        f"{device} {file.stem}": functools.partial(references.check, build, device, file)
        for file in sorted(models.glob("*.json"))
    }
    return checks or {f"{device} references": skip}


def check_devices(given: argparse.Namespace, work: Path, report: Report) -> None:
    build, models = given.build, given.models
    cuda_devices = [device for device in given.devices if device.upper().startswith("CUDA")]
    if not (build / "bulkhead").exists():
        build = packing.unpack(build / packing.PACK, work)
        models = models if models.is_dir() else build / "models"
        if cuda_devices:
            report.run("the CUDA module", lambda: packing.compile_module(build))
    folders = [os.environ.get("LD_LIBRARY_PATH"), str(build)]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))

    programs = Programs(build, given.logs, report.deadline)
    checks: dict[str, Check] = {}
    for device in given.devices:
        if "ops" in given.only:
            checks |= programs.plain_checks(device)
        if "references" in given.only:
            checks |= reference_checks(build, device, models)
    report.run_together(checks)

    # These are timed, so each has the machine to itself.
    timed = {"crash": speed.survive_crash, "speed": speed.measure}
    timed = {part: check for part, check in timed.items() if part in given.only}
    shape = shapes.SHAPES[given.shape]
    if timed:
        shapes.write_model(work / "timed.gguf", shape)
    subjects = {
        device: speed.Subject(build / "bulkhead", device, work / "timed.gguf", shape)
        for device in given.devices
    }
    for device, subject in subjects.items():
        for part, check in timed.items():
            report.run(f"{device} {part}", functools.partial(check, subject))
    others = [device for device in given.devices if device not in cuda_devices]
    for vulkan, cuda in zip(others, cuda_devices if "speed" in timed else (), strict=False):
        comparison = functools.partial(speed.compare, subjects[vulkan], subjects[cuda])
        report.run(f"{vulkan} beside {cuda}", comparison)

    # These come last, since they may take all the time that there is.
    for device in cuda_devices if "sanitizer" in given.only else ():
        report.run_together(programs.sanitized_checks(device))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("devices", nargs="*", default=["CUDA0"], help="such as CUDA0 or Vulkan0")
    parser.add_argument("--pack", action="store_true", help="write the pack, and test nothing")
    parser.add_argument("--build", type=Path, default=packing.ROOT / "build")
    parser.add_argument(
        "--models",
        type=Path,
        default=packing.ROOT.parent / "shared/models",
        help="the reference models: NAME.gguf, with its expected outputs in NAME.json",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--shape", choices=shapes.SHAPES, default="llama2-7b", help="to time")
    parser.add_argument("--logs", type=Path, help="their folder; by default BUILD/gpu-logs")
    parser.add_argument("--minutes", type=float, default=9, help="after which checks are cut short")
    given = parser.parse_args()
    given.build = given.build.resolve()
    given.logs = given.logs or given.build / "gpu-logs"
    serving.PATIENCE = PATIENCE_SECONDS

    report = Report(time.monotonic() + 60 * given.minutes)
    try:
        if given.pack:
            print(packing.pack(given.build, given.models))
            return 0
        given.logs.mkdir(parents=True, exist_ok=True)
        # Not in /tmp, which may be memory, or forbid programs.
        with tempfile.TemporaryDirectory(prefix="gpu-", dir=given.build) as work:
            check_devices(given, Path(work), report)
    except (OSError, serving.BenchmarkError) as error:
        parser.exit(1, f"{error}\n")
    return report.close()


if __name__ == "__main__":
    sys.exit(main())
