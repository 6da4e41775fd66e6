"""Checks the order of streams without a GPU.

`torch.cpu`'s streams and events are replaced by recorders. They, and each operation's reads and
writes, are fed to torch's CUDA sanitizer. The caching allocator is modelled at its worst: each
allocation on a stream writes to all the memory that was allocated on that stream and since freed.
"""

import collections
import contextlib
import itertools
import weakref
from unittest import mock

import torch
from torch._guards import detect_fake_mode
from torch.cuda._sanitizer import EventHandler
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shardsync._comm import algorithms, registry, streams
from shardsync._ddp.header import Header
from shardsync._ddp.sender import Sender
from shardsync._plan import topology
from shardsync._plan.policy import select_kernels
from shardsync._torch import autograd

_ids = itertools.count(1)


def _visible_kernels(choice, device_type):
    """Compiled kernels bypass the dispatcher, where reads and writes are seen."""
    return select_kernels("torch" if choice == "auto" else choice, device_type)


class StreamCheck(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.handler, self.races = EventHandler(), []
        self.ignore_wait = lambda waiter, source: False
        self.log = []  # (name, is a collective, stream, sequence number, what compute follows)
        self.compute = None
        self.allocations = []  # (stream, bytes)
        self._storages, self._freed, self._lent = {}, collections.defaultdict(set), set()

    @contextlib.contextmanager
    def recording(self):
        check, handler = self, self.handler

        class Event:
            def __init__(self):
                self.id, self.stream = next(_ids), None
                handler._handle_event_creation(self.id)

            def record(self, stream=None):
                self.stream = stream or torch.cpu.current_stream()
                handler._handle_event_record(self.id, self.stream.id)

            def synchronize(self):
                handler._handle_event_synchronization(self.id)

            def query(self):
                self.synchronize()
                return True

        class Stream:
            def __init__(self, priority=0):
                self.id = next(_ids)
                handler._handle_stream_creation(self.id)

            def record_event(self):
                event = Event()
                event.record(self)
                return event

            def wait_event(self, event):
                if not check.ignore_wait(self, event.stream):
                    handler._handle_event_wait(event.id, self.id)

            def wait_stream(self, stream):
                self.wait_event(stream.record_event())

        def set_result(future, value):
            """As on a GPU, a future records the stream that sets it, and DDP waits for that."""
            results.append(torch.cpu.current_stream().record_event())
            torch._C.Future.set_result(future, value)

        def wait_for_results():
            while results:
                torch.cpu.current_stream().wait_event(results.pop())

        def send(sender, bucket):
            future = original_send(sender, bucket)
            if bucket.is_last() and autograd.in_backward():
                autograd.at_end_of_pass(wait_for_results)
            return future

        results, original_send = [], Sender.send

        def record_stream(tensor, stream):
            self._lent.add(self._identify(tensor))

        self.compute = Stream()
        with (
            mock.patch.multiple(
                torch.cpu, Stream=Stream, Event=Event, _current_stream=self.compute
            ),
            mock.patch.object(torch.Tensor, "record_stream", record_stream),
            mock.patch.object(torch.futures.Future, "set_result", set_result),
            mock.patch.object(Sender, "send", send),
            mock.patch.object(streams, "has_streams", lambda device: True),
            mock.patch.object(registry, "_pools", weakref.WeakKeyDictionary()),
            mock.patch.object(topology, "PEER_BY_DEFAULT", ()),
            mock.patch.object(algorithms, "select_kernels", _visible_kernels),
            self,
        ):
            yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # so that the operations inside them are seen
        kwargs, schema, stream = kwargs or {}, func._schema, torch.cpu.current_stream()
        result = func(*args, **kwargs)
        if func.is_view or func.namespace in ("profiler", "prim") or detect_fake_mode():
            return result
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        collective = "c10d" in func.namespace and "wait" not in schema.name
        reads, writes = set(), set()
        for position, argument in enumerate(schema.arguments):
            written = argument.alias_info is not None and argument.alias_info.is_write
            written |= func.namespace == "c10d" and position == 0  # their schemas do not say
            (writes if written else reads).update(self._touched(given.get(argument.name)))
        if "new_" in schema.name or "_like" in schema.name:
            reads.clear()
        if fresh := self._touched(result) - reads - writes:
            writes |= fresh | (self._freed.pop(stream.id, set()) - self._lent)
        names = collections.defaultdict(list)
        self.races += self.handler._handle_kernel_launch(
            stream.id, reads - writes, writes, set(), schema.name, names
        )
        follows = dict(self.handler.syncs.current_sync_states[self.compute.id])
        self.log.append((schema.name, collective, stream, self.handler.seq_num, follows))
        return result

    def _touched(self, value):
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        return {self._identify(t) for t in tensors if t.numel()}

    def _identify(self, tensor):
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            number = self._storages[storage._cdata] = next(_ids)
            self.handler._handle_memory_allocation(number)
            self.allocations.append((torch.cpu.current_stream(), storage.nbytes()))
            weakref.finalize(storage, self._free, storage._cdata, torch.cpu.current_stream().id)
        return self._storages[storage._cdata]

    def _free(self, key, stream):
        self._freed[stream].add(self._storages.pop(key))


@contextlib.contextmanager
def no_host_synchronisation(allow_numpy=False, but_for_header=False, allow_uploads=False):
    """Fail on whatever would make the host wait for a GPU, or upload a table to one.

    Triton's interpreter needs `allow_numpy`. `but_for_header` allows `replicate`'s one read, once
    backward has ended.
    """
    tolist, allowed = torch.Tensor.tolist, [None] * but_for_header

    def refuse(*args, **kwargs):
        raise AssertionError("this would synchronise the host")

    def read_header(tensor):
        if not allowed or torch._C._current_autograd_node() or len(tensor) != len(Header._fields):
            refuse()
        allowed.pop()
        return tolist(tensor)

    reads = dict.fromkeys(["item", "nonzero", "__bool__", "__int__", "__float__"], refuse)
    reads |= {} if allow_numpy else dict.fromkeys(["numpy", "cpu"], refuse)
    with (
        mock.patch.multiple(torch.Tensor, tolist=read_header, **reads),
        mock.patch.object(torch, "tensor", torch.tensor if allow_uploads else refuse),
    ):
        yield
