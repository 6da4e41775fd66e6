"""Inputs for the kernels, and checks of their outputs."""

import torch

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
POISON = 0x7B  # a large finite number in every float dtype, so that a stray read shows


class Guarded:
    """Hands out tensors between poisoned regions, and checks that nothing wrote there."""

    def __init__(self, device, guard=256):
        self.device, self.guard, self.regions = device, guard, []

    def empty(self, shape, dtype, shift=0):
        start = self.guard + shift * dtype.itemsize
        end = start + torch.Size(shape).numel() * dtype.itemsize
        raw = torch.full((end + self.guard,), POISON, dtype=torch.uint8, device=self.device)
        self.regions += [raw[:start], raw[end:]]
        return raw[start:end].view(dtype).view(shape)

    def copy(self, tensor, shift=0):
        return self.empty(tensor.shape, tensor.dtype, shift).copy_(tensor)

    def check(self):
        assert all((region == POISON).all() for region in self.regions), "a guard was overwritten"


def assert_same_bits(got, want):
    """Equal bit for bit, but for the payloads of NaNs."""
    got, want = got.cpu(), want.cpu()
    assert got.dtype == want.dtype and got.shape == want.shape
    assert torch.equal(got.isnan(), want.isnan())
    got, want = (t.masked_fill(t.isnan(), 0).flatten().view(torch.uint8) for t in (got, want))
    assert torch.equal(got, want)


def values(shape, dtype, generator):
    """Magnitudes from denormal to beyond fp16's range."""
    exponent = torch.randint(-12, 6, shape, generator=generator).float()
    tiny = torch.rand(shape, generator=generator) < 0.02
    return (torch.randn(shape, generator=generator) * 10**exponent * 1e-30**tiny).to(dtype)
