"""Python imports this at start-up in every process under `shardsync run`, which see.

Most such processes never train, and a script may set variables that torch's compiler reads when
it is imported. So this imports nothing of weight, and enables shardsync only once the process calls
`init_process_group`.
"""

import atexit
import contextlib
import functools
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterTorch:
    """An import hook that wraps `init_process_group` before any script can import that name."""

    def __init__(self, settings: "dict[str, Any]") -> None:
        self._settings, self._searching, self._started = settings, False, False

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader.exec_module = functools.partial(self._import, spec.loader.exec_module)  # type: ignore[method-assign]
        return spec

    def _import(self, execute: Any, torch: ModuleType) -> None:
        execute(torch)
        if not torch.distributed.is_available():
            return
        stock = torch.distributed.init_process_group

        @functools.wraps(stock)
        def init_process_group(*args: Any, **kwargs: Any) -> Any:
            self._enable()
            return stock(*args, **kwargs)

        for name, module in list(sys.modules.items()):
            names = getattr(module, "__dict__", {}) if name.startswith("torch.distributed") else {}
            if names.get("init_process_group") is stock:
                names["init_process_group"] = init_process_group

    def _enable(self) -> None:
        if not self._started:
            self._started = True
            try:
                run = importlib.import_module("shardsync._cli.run")
                run.start(self._settings["policy"], self._settings["receipt"])
            except (ImportError, RuntimeError) as error:  # as in another Python than ours
                print(f"shardsync cannot reach process {os.getpid()}: {error}", file=sys.stderr)


def _warn_if_unused(settings: "dict[str, Any]") -> None:
    if os.getpid() != settings["process"]:
        return
    with contextlib.suppress(FileNotFoundError):
        used = os.path.getsize(settings["receipt"])
        os.remove(settings["receipt"])
        if not used and os.environ.get("RANK", "0") == "0":
            print(
                "Warning: shardsync run took over nothing: no FSDP2 or DDP model that it could "
                "take ran in this process, or in any that it started. It cannot reach ranks that "
                "do not inherit its environment; call shardsync.enable() in those.",
                file=sys.stderr,
            )


def _start() -> None:
    if settings := json.loads(os.environ.get("SHARDSYNC_RUN", "{}")):
        sys.meta_path.insert(0, _AfterTorch(settings))
        atexit.register(_warn_if_unused, settings)
    # This file hides any other `sitecustomize`, which must run too.
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()
