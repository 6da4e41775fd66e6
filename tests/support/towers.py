"""A model with two towers that run on two of `StreamCheck`'s streams, in backward too."""

import functools

import torch
from torch import nn

from shardsync._torch import autograd

from .oracle import WIDTH


class _Switch(torch.autograd.Function):
    """Does in backward what autograd does on a GPU: moves to the stream of the forward."""

    @staticmethod
    def forward(ctx, x, stream):
        ctx.stream = stream
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        torch.cpu._current_stream = ctx.stream
        return gradient, None


class _Join(torch.autograd.Function):
    """Adds the towers' outputs on the caller's stream. Backward returns to that when it ends."""

    @staticmethod
    def forward(ctx, streams, *outputs):
        ctx.streams, ctx.main = streams, torch.cpu.current_stream()
        for stream in streams:
            ctx.main.wait_stream(stream)
        return sum(output.sum() for output in outputs)

    @staticmethod
    def backward(ctx, gradient):
        def rejoin():
            torch.cpu._current_stream = ctx.main
            for stream in ctx.streams:
                ctx.main.wait_stream(stream)

        autograd.at_end_of_pass(rejoin)
        gradients = []
        for stream in ctx.streams:
            stream.wait_stream(ctx.main)
            with torch.cpu.stream(stream):
                gradients.append(torch.ones(4, WIDTH))
        return None, *gradients


class Towers(nn.Module):
    """The towers' layers take turns, so that backward goes back and forth between the streams.

    DDP makes the nodes that add to `.grad` when it wraps a model, so those run on that one stream.
    """

    def __init__(self, for_ddp=False):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.streams = [torch.cpu.Stream(), torch.cpu.Stream()]
        main = torch.cpu.current_stream()

        def move_to_main(gradient, stream):
            main.wait_stream(stream)
            gradient.record_stream(main)
            torch.cpu._current_stream = main

        for index, layer in enumerate(self.layers if for_ddp else ()):
            for parameter in layer.parameters():
                parameter.register_hook(
                    functools.partial(move_to_main, stream=self.streams[index % 2])
                )

    def forward(self, x):
        values = [x.detach().requires_grad_() for _ in self.streams]
        for stream in self.streams:
            stream.wait_stream(torch.cpu.current_stream())
        for index, layer in enumerate(self.layers):
            with torch.cpu.stream(stream := self.streams[index % 2]):
                values[index % 2] = _Switch.apply(layer(values[index % 2]), stream)
        return _Join.apply(self.streams, *values)
