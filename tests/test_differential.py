"""Seeded random sequences of what users do between and within steps, against a single process."""

import contextlib
import gc
import random
import warnings
from threading import Event, Thread
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardsync
from shardsync import ReducePolicy
from tests.support.oracle import (
    TINY,
    WIDTH,
    WITH_DDP,
    Boom,
    Experts,
    assert_grads,
    assert_near,
    data,
    in_forked_child,
    parallelise,
    shard,
    twins,
)
from tests.support.pool import mesh

STEPS = 8


class Layer(Experts):
    def forward(self, x, expert):
        return self.experts[expert](x).tanh()


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.stem, self.out = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, x, experts, fails_at=None):
        x = self.stem(x)
        for index, (layer, expert) in enumerate(zip(self.layers, experts)):
            x = layer(Boom.apply(x) if index == fails_at else x, expert)
        return self.out(x).square().mean()

    def freeze(self, names):
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name not in names)


class Run:
    """Every rank draws every rank's choices from one generator, so it can play them all alone."""

    def __init__(self, how, seed):
        self.rng, self.world, self.rank = (
            random.Random(seed),
            dist.get_world_size(),
            dist.get_rank(),
        )
        self.sharded = how == "fully_shard"
        self.ddp = how == "ddp"
        self.model, self.single = twins(Routed())
        self.wrapped = self.model  # what is called
        policy = ReducePolicy(self.rng.choice(["exchange", "native"]))
        if self.sharded:
            hsdp = self.world == 4 and self.rng.random() < 0.5
            shard(self.model, mesh(r=2, s=2) if hsdp else None, reduce=policy)
        elif self.ddp:
            self.wrapped = parallelise(how, self.model, reduce=policy, unused=True)
        else:
            shardsync.replicate(
                self.model, reduce=policy, bucket_mb=self.rng.choice([1e-6, TINY, 25])
            )
        self.names = [name for name, _ in self.single.named_parameters() if name != "stem.weight"]
        self.frozen = [set()] * self.world

    def for_each_rank(self, draw):
        """`fully_shard` needs the ranks to choose alike, and `replicate` lets them differ."""
        alike = self.sharded or self.rng.random() < 0.5
        return [draw()] * self.world if alike else [draw() for _ in range(self.world)]

    def freeze_or_thaw(self):
        if self.ddp:  # which reduces what was trainable when it wrapped the model
            return
        self.frozen = self.for_each_rank(
            lambda: set(self.rng.sample(self.names, self.rng.choice([0, 3, 12])))
        )
        self.model.freeze(self.frozen[self.rank])

    def cast(self):
        if self.sharded:  # FSDP2 fixes its dtypes at the first forward
            self.model.double().float()
        elif not self.ddp:
            self.model.to(self.rng.choice([torch.float32, torch.float64]))

    def backward(self, takes_part, fails_at=None):
        number = self.rng.randrange(1000)
        for rank in range(self.world):
            experts = [self.rng.randrange(3), self.rng.randrange(2)]  # the rest are skipped
            if takes_part[rank]:
                self.single.freeze(self.frozen[rank])
                (self.single(data(rank, number).double(), experts) / self.world).backward()
                if rank == self.rank:
                    x = data(rank, number, self.model.stem.weight.dtype)
                    loss = self.wrapped(x, experts, fails_at and fails_at[rank])
        if takes_part[self.rank]:
            loss.backward()

    def fail(self, under_no_sync):
        """Some ranks' backward raises. The others carry on to the end of the step."""
        rng, everyone = self.rng, [True] * self.world
        fails_at = self.for_each_rank(lambda: rng.choice([0, 1, None]))
        state, error = rng.getstate(), rng.choice([ArithmeticError, KeyboardInterrupt])
        with contextlib.suppress(error), mock.patch.object(Boom, "error", error):
            if under_no_sync:
                with shardsync.no_sync(self.wrapped):
                    self.backward(everyone, fails_at)
            self.backward(everyone, None if under_no_sync else fails_at)
        rng.setstate(state)  # ranks that stopped early have drawn less
        rng.random()
        shardsync.reset(self.wrapped)
        self.single.zero_grad()

    @contextlib.contextmanager
    def disturbance(self):
        """Something that one rank does by itself, around a step that must not notice."""
        kind = self.rng.choice([None, None, "fork", "interrupt", "thread"])
        lone = self.rng.randrange(self.world) == self.rank
        x, inside, done = data(dtype=self.model.stem.weight.dtype), Event(), Event()

        def call(experts):
            with contextlib.suppress(KeyboardInterrupt), torch.no_grad():
                self.model(x, experts())

        def interrupted():
            raise KeyboardInterrupt
            yield

        def paused():
            inside.set()
            done.wait()
            yield from (0, 0)

        if lone and kind == "fork":
            assert in_forked_child(gc.collect) == 0
        elif lone and kind == "interrupt" and not self.sharded:  # FSDP2's forward is collective
            call(interrupted)
        elif lone and kind == "thread" and not self.sharded:
            (actor := Thread(target=call, args=[paused])).start()
            inside.wait()
        try:
            yield
        finally:
            done.set()
            if inside.is_set():
                actor.join()

    def step(self):
        rng, everyone = self.rng, [True] * self.world
        if rng.random() < 0.25:
            self.cast()
        for _ in range(rng.choice([0, 0, 1, 2])):
            with shardsync.no_sync(self.wrapped):
                self.backward(self.for_each_rank(lambda: rng.random() < 0.7))
            if rng.random() < 0.3:
                self.freeze_or_thaw()
        if rng.random() < 0.3:
            self.fail(under_no_sync=rng.random() < 0.5)
        with self.disturbance():
            self.backward(everyone)
        assert_grads(self.model, self.single, 1e-4)
        if rng.random() < 0.4:
            norm = shardsync.clip_grad_norm_(self.wrapped, 0.05)
            assert_near(norm, nn.utils.clip_grad_norm_(self.single.parameters(), 0.05), 1e-4)
        if rng.random() < 0.75:  # or the next step adds to this one
            set_to_none = rng.random() < 0.7
            for each in (self.model, self.single):
                torch.optim.SGD(each.parameters(), lr=0.1, foreach=False).step()
                each.zero_grad(set_to_none)
        if rng.random() < 0.4:
            self.freeze_or_thaw()


@pytest.mark.parametrize("how", WITH_DDP)
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(
            seed, marks=[pytest.mark.ranks(3 if seed < 2 else 4), *[pytest.mark.slow] * (seed > 2)]
        )
        for seed in range(25)
    ],
)
def test_random_training(how, seed):
    run = Run(how, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("error", shardsync.GradientWarning)
        for _ in range(STEPS):
            run.step()
    for got, want in zip(run.model.parameters(), run.single.parameters(), strict=True):
        assert_near(got, want, 1e-4)
