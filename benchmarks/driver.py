"""A stand-in for the GPU's driver. Triton compiles and launches as usual, but nothing runs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from triton.backends.compiler import GPUTarget

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class Driver:
    """For `triton.runtime.driver.set_active`. `on_launch` gets a kernel's hash and arguments."""

    def __init__(self, target: str, on_launch: Callable[[str, Any], Any] = lambda *_: None) -> None:
        self.target, self.on_launch = target, on_launch
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 65536},
            load_binary=lambda name, binary, shared, device: (object(), binary, 0, 0, 1024),
            unload_module=lambda module: None,
        )

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target]

    def get_current_device(self) -> str:
        return self.target

    def get_current_stream(self, device: str) -> int:
        return 0

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        return lambda *arguments: self.on_launch(metadata.hash, arguments)
