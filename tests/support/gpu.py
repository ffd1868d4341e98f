"""GPUs for tests that have none: the variables that make a server find them."""

import os
from pathlib import Path

import pytest

from support.native import Map
from support.server import BUILD


def _with_modules(folder: Path) -> Map:
    """A module is looked for on the loader's path before it is beside the program."""
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": path, "LLAMA_ARG_DEVICE": ""}


def stand_in(**settings: object) -> Map:
    """Two devices of the stand-in for CUDA, or a skip. `memory=64` sets STAND_IN_CUDA_MEMORY."""
    folder = BUILD / "tests/unit/cuda"
    if not (folder / "libbulkhead-cuda.so").exists():
        pytest.skip("the stand-in for CUDA is not built")
    variables = {f"STAND_IN_CUDA_{name.upper()}": str(value) for name, value in settings.items()}
    return _with_modules(folder) | variables | {"CUDA_VISIBLE_DEVICES": "0,1"}


class Mock:
    """The cards of tests/unit/probe/mock_gpu.c, which have memory but compute nothing.

    A device is "CARD MIB [KIND]". An API that is None has no driver.
    """

    def __init__(
        self, folder: Path, cuda: list[str] | None = None, vulkan: list[str] | None = None
    ) -> None:
        self.folder = folder
        for api, devices in (("cuda", cuda), ("vulkan", vulkan)):
            if devices is not None:
                (folder / api).write_text("".join(f"{device}\n" for device in devices))
        self.env = _with_modules(BUILD / "tests/unit/probe") | {"MOCK_GPUS": str(folder)}
        self.env |= {"CUDA_VISIBLE_DEVICES": "0,1,2", "VK_DRIVER_FILES": "mock"}
        # A crash of the mock's is to kill as it would without a sanitizer.
        self.env["ASAN_OPTIONS"] = os.environ.get("ASAN_OPTIONS", "") + ":handle_segv=0"

    def fail(self, fault: str) -> "Mock":
        (self.folder / fault).touch()
        return self

    def mend(self, fault: str) -> None:
        (self.folder / fault).unlink()
