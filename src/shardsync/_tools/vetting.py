"""Deciding whether an optimiser may be stepped a few parameters at a time.

[Note: stepping in parts]
`step_in_backward` calls `step()` once for each bucket, with the groups narrowed to that bucket.
Buckets can differ from rank to rank. So the result equals one whole step only if the optimiser
treats each parameter by itself, and never communicates. That is known of most of torch's own. Any
other optimiser is tried on small stand-ins for the parameters. One that does not pass is still
served: it is stepped once, when backward ends.
"""

import collections
import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn, optim
from torch.distributed.tensor import DTensor

from .._torch.optimizers import NoCommunication, without_global_step_hooks
from .._torch.tensors import local_of
from .contents import Contents, copy_to_cpu, differs, same
from .snapshot import Generators

# These update each element by itself. A subclass may do anything, so it is not covered.
ELEMENTWISE = (
    optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD, optim.NAdam,
    optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam,
)  # fmt: skip
# These update each parameter by itself, but need all of it, so they communicate if it is sharded.
PER_TENSOR = (optim.Adafactor, optim.Muon)

_EACH_KIND = 3  # stand-ins for the parameters of one group that have one dtype, rank and placement
_LONGEST = 8  # elements along a dimension of a stand-in
_GRADIENT_SCALES = (1.0, 100.0, 0.01)  # one step each; the large one sets off any clipping

Build = Callable[..., optim.Optimizer]


def why_not_in_parts(
    optimizer: optim.Optimizer, build: Build, params: Sequence[Any], options: Mapping[str, Any]
) -> str:
    """Why `optimizer` must see all gradients at once, or an empty string if it need not.

    This rank decides alone: nothing is communicated, and the real optimiser is not stepped.

    Args:
        optimizer: The result of `build(params, **options)`.
        build: Its class, or the function that made it. A trial calls it twice more.
        params: Parameters, named parameters or groups, as an optimiser takes them.
        options: The other arguments of `build`.
    """
    own = [p for group in optimizer.param_groups for p in group["params"]]
    sharded = any(isinstance(parameter, DTensor) for parameter in own)
    if type(optimizer) in ELEMENTWISE or (type(optimizer) in PER_TENSOR and not sharded):
        return ""
    outside = _OutsideState(type(optimizer), build, params, options)
    if outside.contents.found_model:
        return "it refers to a model directly, so it could not be tried on stand-ins"
    generators, silence = (
        Generators(own[0].device if own else torch.device("cpu")),
        NoCommunication(),
    )
    try:
        with contextlib.ExitStack() as stack:
            stack.callback(generators.rewind)
            stack.callback(outside.restore)
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            stack.enter_context(without_global_step_hooks())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(silence)
            reason = _try(build, params, options, generators)
    except Exception as error:  # whatever went wrong, stepping at once is still right
        reason = f"its trial on small stand-ins raised {type(error).__name__}: {error}"
    return "it communicates" if silence.attempted else reason


@contextlib.contextmanager
def narrowed(optimizer: optim.Optimizer, kept: Mapping[int, list[nn.Parameter]]) -> Iterator[None]:
    """In this block `optimizer` has only the groups numbered in `kept`, with those parameters."""
    groups = optimizer.param_groups
    everything = {number: groups[number]["params"] for number in kept}
    try:
        optimizer.param_groups = [groups[number] for number in sorted(kept)]
        for number, params in kept.items():
            groups[number]["params"] = params
        yield
    finally:
        optimizer.param_groups = groups
        for number, params in everything.items():
            groups[number]["params"] = params


def _try(
    build: Build, params: Sequence[Any], options: Mapping[str, Any], generators: Generators
) -> str:
    """Step one set of stand-ins at once and another in parts, and say how they differ."""
    results = []
    for in_parts in (False, True):
        generators.rewind()
        trial = _Trial(build, params, options)
        if not trial.uses_only_stand_ins():
            return "it does not take its parameters from its first argument"
        outside = _OutsideState(type(trial.optimizer), build, params, options)
        moved = trial.run(in_parts)
        if outside.restore():
            return "its step changes variables outside the optimiser"
        if not moved:
            return "its trial on small stand-ins moved no weight"
        results.append(trial.describe())
    if not same(*results):
        return "stepping a few parameters at a time changes its result or its state"
    return ""


class _Trial:
    """A second optimiser, made as the real one was, on small stand-ins for its parameters."""

    def __init__(self, build: Build, params: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._random = torch.Generator().manual_seed(0)
        self._stand_ins: dict[int, nn.Parameter] = {}  # by their own `id`, in order
        self.optimizer = build(self._replace_all(params), **options)

    def uses_only_stand_ins(self) -> bool:
        groups = self.optimizer.param_groups
        return all(id(p) in self._stand_ins for group in groups for p in group["params"])

    def run(self, in_parts: bool) -> bool:
        """Take a few steps, and return whether any weight has moved."""
        members = [
            (number, parameter)
            for number, group in enumerate(self.optimizer.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad
        ]
        before = [(parameter, copy_to_cpu(parameter)) for _, parameter in members]
        for scale in _GRADIENT_SCALES:
            for _, parameter in members:
                parameter.grad = self._random_like(parameter, local_of(parameter).shape, scale)
            if not in_parts:
                with torch.no_grad():
                    self.optimizer.step()
            for number, parameter in reversed(members):  # the order of a backward
                if in_parts:
                    with torch.no_grad(), narrowed(self.optimizer, {number: [parameter]}):
                        self.optimizer.step()
                parameter.grad = None
        return any(differs(*pair) for pair in before)

    def describe(self) -> object:
        """The weights and all of the optimiser's state, in a form that two trials can compare.

        The state is included because a count of steps may not reach the weights until much later.
        """
        numbers = {key: number for number, key in enumerate(self._stand_ins)}
        opened: set[int] = set()

        def plain(value: Any) -> object:
            if id(value) in numbers:
                return "parameter", numbers[id(value)]
            if type(value) is int and value in numbers:
                return "id of parameter", numbers[value]
            if isinstance(value, dict):
                return {plain(key): plain(each) for key, each in value.items()}
            if isinstance(value, list | tuple | collections.deque):
                return tuple(map(plain, value))
            if isinstance(value, set | frozenset):
                return frozenset(map(plain, value))
            if isinstance(value, torch.Generator):
                return value.get_state()
            if isinstance(value, torch.Tensor):
                return value
            if not hasattr(value, "__dict__") and type(value).__eq__ is not object.__eq__:
                return value  # a number, a string, an array or the like
            if id(value) in opened or inspect.isroutine(value) or inspect.ismodule(value):
                return type(value)
            opened.add(id(value))
            return plain(getattr(value, "__dict__", None))

        return list(self._stand_ins.values()), plain(self.optimizer)

    def _replace_all(self, params: Sequence[Any]) -> list[Any]:
        """`params` in the same form, with small stand-ins for a few parameters of each kind."""
        found: list[Any] = []
        kinds: collections.Counter[object] = collections.Counter()
        for entry in params:
            if isinstance(entry, dict):
                options = {key: value for key, value in entry.items() if key != "param_names"}
                found.append({**options, "params": self._replace_all(entry["params"])})
                continue
            *name, real = entry if isinstance(entry, tuple) else (entry,)
            placed = (real.device_mesh, real.placements) if isinstance(real, DTensor) else None
            kinds[kind := (real.dtype, real.ndim, real.requires_grad, placed)] += 1
            if kinds[kind] <= _EACH_KIND:
                shape = [min(size, _LONGEST) for size in real.shape]
                stand_in = nn.Parameter(self._random_like(real, shape, 0.01), real.requires_grad)
                self._stand_ins[id(stand_in)] = stand_in
                found.append((*name, stand_in) if name else stand_in)
        return found

    def _random_like(self, model: torch.Tensor, shape: Sequence[int], scale: float) -> torch.Tensor:
        """A tensor with the dtype, device and placements of `model`, and the local `shape`."""
        values = torch.randn(shape, generator=self._random, device="cpu") * scale
        values = values.to(local_of(model).device, model.dtype)
        if isinstance(model, DTensor):
            return DTensor.from_local(values, model.device_mesh, model.placements)
        return values


class _OutsideState:
    """What an optimiser's code can change apart from the optimiser, and so a trial must put back.

    That is its arguments, its classes' attributes, and the enclosing and global variables that its
    methods and the function that builds it name.
    """

    def __init__(
        self, kind: type, build: Build, params: Sequence[Any], options: Mapping[str, Any]
    ) -> None:
        settings = [options, *(group for group in params if isinstance(group, dict))]
        roots = [value for each in settings for key, value in each.items() if key != "params"]
        while isinstance(build, functools.partial):
            roots += [*build.args, *build.keywords.values()]
            build = build.func
        classes = [each for each in kind.__mro__[:-1] if not each.__module__.startswith("torch.")]
        members = [(owner, name) for owner in classes for name in vars(owner)]
        functions = [build, *(vars(owner)[name] for owner, name in members)]
        functions = [inspect.unwrap(getattr(each, "__func__", each)) for each in functions]
        # Each variable as the object that has it, the attribute's name and its present value.
        self._variables: list[tuple[Any, str, object]] = [
            (owner, name, vars(owner)[name]) for owner, name in members if not name.startswith("__")
        ]
        self._globals: list[tuple[dict[str, Any], str, object]] = []
        for function in filter(inspect.isfunction, functions):
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):  # the variable has no value yet
                    self._variables.append((cell, "cell_contents", cell.cell_contents))
            known = function.__globals__
            names = [name for name in function.__code__.co_names if name in known]
            self._globals += [(known, name, known[name]) for name in names]
        roots += [value for _, _, value in (*self._variables, *self._globals)]
        self.contents = Contents(roots)

    def restore(self) -> bool:
        """Put everything back, and return whether anything had changed."""
        changed = self.contents.restore()
        for owner, name, value in self._variables:
            now = vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)
            if now is not value:
                setattr(owner, name, value)
                changed = True
        for known, name, value in self._globals:
            if known.get(name) is not value:
                known[name], changed = value, True
        return changed
