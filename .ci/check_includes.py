"""Checks that includes run one way between the folders. Usage: check_includes.py FILE...

A folder may include itself, the folders in its row, and whatever those may include.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# A file belongs to the longest of these that its path starts with.
MAY_USE: dict[str, tuple[str, ...]] = {
    "base": (),
    "ipc": ("base",),
    "broker": ("ipc",),
    "worker": ("ipc", "engine"),
    "probe": ("worker",),
    "engine": (
        "engine/chat",
        "engine/sample",
        "engine/image",
        "engine/models",
        "engine/cpu",
        "engine/gpu",
    ),
    "engine/format": ("base",),
    "engine/text": ("engine/format",),
    "engine/chat": ("engine/text",),
    "engine/sample": ("engine/text",),
    "engine/image": ("engine/format",),
    "engine/plan": ("engine/format",),
    "engine/models": ("engine/plan",),
    "engine/cpu": ("engine/plan",),
    "engine/gpu": ("engine/plan",),
    "engine/cuda": ("engine/plan",),
    "engine/vulkan": ("engine/plan",),
    "tools": ("ipc", "engine", "tools/gateway"),
    "tools/gateway": ("ipc",),
    "examples": (),
    "tests": ("broker", "probe", "tools", "engine/cuda", "engine/vulkan"),
}

INCLUDE = re.compile(r'\s*#\s*include\s*(["<])([^">]+)')


def folder_of(path: str) -> str | None:
    return next((str(p) for p in PurePosixPath(path).parents if str(p) in MAY_USE), None)


def reachable(folder: str) -> set[str]:
    return {folder}.union(*map(reachable, MAY_USE[folder]))


def problems(path: str, text: str) -> Iterator[str]:
    own = folder_of(path)
    if own is None:
        yield f"{path}: its folder has no row in {Path(__file__).name}"
        return
    allowed = reachable(own)
    for number, line in enumerate(text.splitlines(), 1):
        match = INCLUDE.match(line)
        if not match:
            continue
        quote, header = match.groups()
        other = folder_of(header)
        if ".." in PurePosixPath(header).parts or (other is None and quote == '"'):
            yield f"{path}:{number}: name {header} by its path from the repository's root"
        elif other is not None and other not in allowed:
            yield f"{path}:{number}: {own}/ may not include {header}"


def main() -> int:
    found = [problem for path in sys.argv[1:] for problem in problems(path, Path(path).read_text())]
    for problem in found:
        print(problem)
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
