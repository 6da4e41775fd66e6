"""Python imports this at start-up in every process that `shardsync run` reaches.

Most such processes never train, and a script may set variables that torch's compiler reads when
it is imported. So this imports nothing of weight, and enables shardsync only once the process calls
`init_process_group`.
"""

import atexit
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
            known = set(os.environ)
            try:
                run = importlib.import_module("shardsync._cli.run")
                run.start(*(self._settings[key] for key in ("policy", "flags", "receipt")))
            except (ImportError, RuntimeError) as error:  # as in another Python than ours
                print(f"shardsync cannot reach process {os.getpid()}: {error}", file=sys.stderr)
            # Importing torch's compiler has set variables that the script may still want to set.
            for name in set(os.environ) - known:
                del os.environ[name]


def _warn_if_unused(settings: "dict[str, Any]") -> None:
    """At the exit of the run's first process, say so if no process has taken a model."""
    if os.getpid() != settings["process"]:
        return
    try:
        with open(settings["receipt"]) as receipt:
            seen = dict.fromkeys(json.loads(line) for line in receipt if line.endswith("\n"))
        os.remove(settings["receipt"])
    except FileNotFoundError:
        return
    if None in seen or os.environ.get("RANK", "0") != "0":
        return
    cause = (
        "It saw no FSDP2 or DDP model run in this process, or in any that it started. If the ranks "
        "do not inherit its environment, call shardsync.enable() in them."
    )
    if seen:
        cause = f"It did not take {'; '.join(seen)}."
    print(f"Warning: shardsync run took over nothing. {cause}", file=sys.stderr)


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
