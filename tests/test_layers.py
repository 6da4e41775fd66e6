"""The source keeps its layers, has no import circle, and torch's private names in one folder."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FRONT_ENDS = ["_fsdp", "_ddp", "_all_reduce"]
# Each may import those before it, except that no front end may import another.
LAYERS = [
    "shardsync_kernels",
    "_torch",
    "_plan",
    "_comm",
    "_reduce",
    *FRONT_ENDS,
    "_record",
    "_tools",
    "_stats",
    "_run",
    "_legacy",
    "_demo",
    "_cli",
]
TUPLE_METHODS = {"_replace", "_fields", "_asdict"}


def sources():
    found = {}
    for folder in (ROOT / "src", ROOT / "kernels"):
        for path in folder.rglob("*.py"):
            found[".".join(path.relative_to(folder).with_suffix("").parts)] = path.read_text()
    return found


def imports(module, text, known):
    """The modules among `known` that `text` imports, inside functions and for types too."""
    found = set()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names = [[alias.name] for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*module.split(".")[: -node.level or 0], *filter(None, [node.module])]
            names = [[*base, alias.name] for alias in node.names]
        else:
            continue
        for *base, last in names:
            options = [[*base, last], [*base, last, "__init__"], base, [*base, "__init__"]]
            found.update([name for name in map(".".join, options) if name in known][:1])
    return found


def layer(module):
    top, second, *_ = module.split(".")
    return top if top == "shardsync_kernels" else second


def faults(files):
    graph = {module: imports(module, text, files) for module, text in files.items()}
    found = []
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as circle:
        found.append(f"a circle: {circle.args[1]}")
    for module, text in files.items():
        for other in (
            graph[module] if (own := layer(module)) not in ("__init__", "__main__") else ()
        ):
            sideways = own != layer(other) and {own, layer(other)} <= set(FRONT_ENDS)
            if sideways or layer(other) not in LAYERS[: LAYERS.index(own) + 1]:
                found.append(f"{module} imports {other}")
        if own != "_torch":
            found += [f"{module} uses {name}" for name in private_names(text, own)]
    return found


def private_names(text, layer):
    """Those that the file does not define itself."""
    nodes = list(ast.walk(ast.parse(text)))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | TUPLE_METHODS
    used = []
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self":
                own.add(node.attr)
            used.append(node.attr)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            own.add(node.id)
        elif (
            isinstance(node, ast.ImportFrom) and not node.level and node.module.startswith("torch")
        ):
            used += [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Import):
            used += [part for alias in node.names for part in alias.name.split(".")]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            used += [each.value for each in node.args[1:2] if isinstance(each, ast.Constant)]
    private = [name for name in used if name.startswith("_") and not name.endswith("__")]
    # torch documents its foreach operations, and the kernels cannot import `_torch`.
    allowed = "_foreach_" if layer == "shardsync_kernels" else " "
    return [name for name in private if name not in own and not name.startswith(allowed)]


def test_the_source():
    files = sources()
    assert len(files) > 50 and faults(files) == []


@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("_plan.axis", "from .._comm import streams", "imports shardsync._comm.streams"),
        ("_ddp.header", "from .._fsdp.root import RootState", "imports shardsync._fsdp.root"),
        ("_all_reduce.api", "from .._ddp import header", "imports shardsync._ddp.header"),
        ("_ddp.header", "def f():\n from .rounds import Rounds", "a circle"),
        ("_ddp.header", "tensor._local_tensor", "uses _local_tensor"),
        ("_ddp.header", "getattr(tensor, '_version')", "uses _version"),
        ("_ddp.header", "from torch._C import Future", "uses _C"),
    ],
)
@pytest.mark.slow
def test_the_check_notices(module, line, fault):
    files = sources()
    files[f"shardsync.{module}"] += line
    assert any(fault in found for found in faults(files))


def imported_tests(files):
    """Each import of one test file by another. What they share belongs in `tests/support/`."""
    tests = {module for module in files if module.rpartition(".")[2].startswith("test_")}
    return [
        f"{module} imports {other}"
        for module, text in files.items()
        for other in sorted(imports(module, text, tests))
    ]


def test_no_test_file_is_imported():
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path.read_text()
        for path in (ROOT / "tests").rglob("*.py")
    }
    assert len(files) > 50 and imported_tests(files) == []


@pytest.mark.parametrize(
    "line", ["from tests.a.test_b import f", "from . import test_b", "import tests.a.test_b"]
)
def test_the_check_notices_an_imported_test_file(line):
    files = {"tests.a.test_a": line, "tests.a.test_b": ""}
    assert imported_tests(files) == ["tests.a.test_a imports tests.a.test_b"]
