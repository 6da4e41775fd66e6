"""What `all_reduce` makes of each kind of tensor, on each wire."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed._functional_collectives import all_reduce as functional_all_reduce
from torch.distributed.tensor import DTensor, Shard

import shardsync
from shardsync import ReducePolicy
from shardsync._demo.meters import bytes_sent
from shardsync._plan.policy import CHOICES
from tests.support.oracle import assert_equal_everywhere, assert_near, data, hosts
from tests.support.pool import mesh
from tests.support.sums import assert_sums, check, expected, floats, small_buckets

pytestmark = pytest.mark.ranks

NARROW = [wire for wire in CHOICES["wire"] if wire != "exact"]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
INTEGERS += [torch.uint16, torch.uint32, torch.uint64]
WAYS = pytest.mark.parametrize(
    "policy",
    [{}, {"transport": "group"}, {"algorithm": "native"}, {"kernels": "torch"}],
    ids=str,
)


@WAYS
@pytest.mark.ranks(3)
def test_sums_and_means_of_every_floating_dtype(policy):
    limits = {torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.float32: 1e-6, torch.float64: 1e-15}

    def make(rank):
        shapes = [(5, 3), (), (0, 4), (700,)]
        tensors = [data(rank, 0, torch.float64, s).div(3).to(d) for s in shapes for d in limits]
        tensors = [each.abs() for each in tensors]  # so that no scalar's sum cancels
        pairs = data(rank, 1, shape=(9, 2))
        return [*tensors, torch.view_as_complex(pairs), torch.view_as_complex(pairs.double())[0]]

    for op in (ReduceOp.SUM, ReduceOp.AVG):
        tensors = make(dist.get_rank())
        shardsync.all_reduce(tensors, op, reduce=ReducePolicy(**policy))
        for got, want in zip(tensors, expected(make, op)):
            assert_near(got, want, limits[got.dtype.to_real()], f"{got.dtype} {got.shape}")
        assert_equal_everywhere(tensors)


@WAYS
@pytest.mark.ranks(3)
def test_one_tensor_that_is_no_list(policy):
    for op, shape in [(ReduceOp.SUM, (601, 500)), (ReduceOp.AVG, (601, 500)), (ReduceOp.SUM, ())]:
        tensor = data(shape=shape)
        shardsync.all_reduce(tensor, op, reduce=ReducePolicy(**policy))
        assert_sums([tensor], floats(shape), op)


def test_lists_without_elements_and_other_iterables():
    shardsync.all_reduce([])
    shardsync.all_reduce([torch.zeros(0), torch.zeros(3, 0, dtype=torch.int64)])
    tensors = floats((3,), (4,))(dist.get_rank())
    shardsync.all_reduce(tensor for tensor in tensors)
    assert_sums(tensors, floats((3,), (4,)))


@pytest.mark.parametrize("wire", ["exact", "int4"])
def test_integers_bools_and_complex_values_are_exact_on_any_wire(wire):
    def wide(rank, size):
        generator = torch.Generator().manual_seed(rank)
        return torch.randint(-(2**62), 2**62, (size,), generator=generator)

    rank, sizes = dist.get_rank(), (9000, 3)
    integers = [wide(rank, size).to(dtype) for dtype in INTEGERS for size in sizes]
    mask = torch.arange(8).remainder(6).eq(rank) | torch.arange(8).eq(7)
    rotations = torch.arange(300) * (1 + 2j) * rank
    strided = wide(rank, 12).view(3, 4).t()
    with small_buckets():
        everything = [*integers, mask, data(), rotations, strided]
        shardsync.all_reduce(everything, reduce=ReducePolicy(wire=wire))
    for got in integers:  # sums wrap around, as torch's do
        want = sum(wide(other, len(got)) for other in range(4)).to(got.dtype)
        assert got.tolist() == want.tolist(), got.dtype
    assert mask.view(torch.uint8).tolist() == [1, 1, 1, 1, 0, 0, 1, 1]
    assert torch.equal(rotations, torch.arange(300) * (6 + 12j))
    assert torch.equal(strided, sum(wide(other, 12) for other in range(4)).view(3, 4).t())


@WAYS
def test_any_strides_even_if_they_differ_between_ranks(policy):
    def laid_out(values, rank):
        if rank == 1:
            return values.permute(2, 0, 1).contiguous().permute(1, 2, 0)
        if rank == 2:
            return torch.zeros(*values.shape, 2)[..., 1].copy_(values)
        return values

    def make(rank):
        complex_ = torch.view_as_complex(data(rank, shape=(7, 2)))
        return [
            *(laid_out(each, rank) for each in floats((3, 67, 41), (2, 3, 4), (1, 1, 5000))(rank)),
            data(rank, shape=(4001,))[1:],
            complex_.conj(),
            complex_.clone().conj().imag,
        ]

    with small_buckets():
        check(make, reduce=ReducePolicy(**policy))
        check(lambda rank: make(rank)[:1], ReduceOp.AVG, reduce=ReducePolicy(**policy))


def test_what_lies_between_the_elements_of_a_view_is_left_alone():
    whole = data(shape=(90, 70))
    want = whole.clone()
    want[1::2, 3:60] = expected(floats((90, 70)))[0][1::2, 3:60]
    with small_buckets():
        shardsync.all_reduce(whole[1::2, 3:60])
    torch.testing.assert_close(whole, want)


@WAYS
def test_memory_that_is_passed_twice_is_reduced_once(policy):
    def make(rank):
        a, b, c, d, e = floats((5000,), (9000,), (1, 50), (3000,), (40, 60))(rank)
        twice = [a, a.clone() if rank == 3 else a]  # a rank's aliases are its own affair
        return [*twice, b[:6000], c.expand(90, 50), d.unfold(0, 8, 4), e, b[2000:], e.t(), e[:, 5]]

    with small_buckets():
        check(make, reduce=ReducePolicy(**policy))


def test_the_local_shards_of_dtensors():
    grid = mesh(dp=2, tp=2)
    make = floats((3 - grid["tp"].get_local_rank(), 5))
    (local,) = make(dist.get_rank())
    tensor = DTensor.from_local(local, grid["tp"], [Shard(0)], shape=(5, 5), stride=(5, 1))
    parameter = torch.nn.Parameter(tensor.clone())
    pending = functional_all_reduce(torch.ones(2), "sum", grid["tp"])
    shardsync.all_reduce([tensor, parameter, pending], ReduceOp.SUM, grid.get_group("dp"))
    for got in (tensor, parameter):
        assert got.placements == (Shard(0),)
        assert_sums([got.to_local()], make, ranks=grid["dp"].mesh.tolist())
    assert pending.tolist() == [4, 4]


@WAYS
@pytest.mark.parametrize("async_op", [False, True])
def test_autograd_does_not_see_the_change(policy, async_op):
    def make(rank):
        leaf = data(rank).requires_grad_()
        with torch.inference_mode():
            frozen = data(rank, 1, torch.float64).t()
        return [leaf, leaf.double().exp(), torch.nn.Parameter(data(rank, 2).t()), frozen]

    leaf, saved, *_ = tensors = make(dist.get_rank())
    node = saved.grad_fn
    handle = shardsync.all_reduce(tensors, async_op=async_op, reduce=ReducePolicy(**policy))
    assert not async_op or handle.wait()
    assert_sums(tensors, make)
    assert leaf.is_leaf and leaf.requires_grad and saved.grad_fn is node
    saved.sum().backward()  # as after torch's call, which leaves the version alone too


def test_a_first_call_in_inference_mode_serves_later_ones():
    group, options = dist.new_group(), {"reduce": ReducePolicy(wire="int8"), "tolerance": 3e-2}
    with torch.inference_mode():
        check(floats((3000,)), group=group, **options)
    check(floats((3000,)), group=group, **options)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("wire", NARROW)
def test_on_a_narrow_wire_no_tensor_spoils_its_neighbour(wire):
    scales = [1e6, 1e-6, 1, 1e4, 1e-4, 0]

    def make(rank, scales=scales):
        return [each * scale for each, scale in zip(floats(*[(3001,)] * 6)(rank), scales)]

    policy, level = ReducePolicy(wire=wire), make(dist.get_rank(), [1] * 6)
    tensors = [torch.full((3,), torch.inf), *make(dist.get_rank())]
    shardsync.all_reduce(level, reduce=policy)
    shardsync.all_reduce(tensors, reduce=policy)
    want = torch.cat(expected(lambda rank: make(rank, [1] * 6)))
    usual = float((torch.cat(level) - want).norm() / want.norm())
    assert 1e-4 < usual < 1
    assert not tensors[0].isfinite().any()
    assert_sums(tensors[1:], make, tolerance=1.5 * usual)
    assert_equal_everywhere(tensors[1:])


def test_rounding_noise_is_fresh_in_each_call_and_has_no_bias():
    make, policy = floats((2000,)), ReducePolicy(wire="int4")
    results = [check(make, reduce=policy, tolerance=0.3)[0] for _ in range(25)]
    assert_sums([sum(results) / 25], make, tolerance=0.3 / 5)


@pytest.mark.parametrize("layout", ["aabb", "abcd", "aaab"])
def test_across_hosts_a_narrow_wire_sends_fewer_bytes(layout):
    make, sent = floats((600, 500), (77,)), {}
    with hosts(*layout):
        group = dist.new_group()
        for wire, limit in {"exact": 1e-6, "int8": 3e-2}.items():
            policy = ReducePolicy(wire=wire)
            for op in (ReduceOp.AVG, ReduceOp.SUM):
                tensors = check(make, op, group, limit, reduce=policy)
            assert_equal_everywhere(tensors)
            sent[wire] = bytes_sent(lambda: shardsync.all_reduce(tensors, op, group, reduce=policy))  # noqa: B023
    # Inside a host, two thirds of the bytes stay exact.
    assert sent["int8"] < sent["exact"] * (0.8 if layout == "aabb" else 0.28)
    dist.barrier()
    dist.destroy_process_group(group)


@pytest.mark.parametrize("algorithm", ["native", "exchange", "two_level"])
def test_a_sum_keeps_the_smallest_fp16_values(algorithm):
    tensors = [torch.full((3,), 2.0**-24 * dist.get_rank(), dtype=torch.float16) for _ in range(2)]
    with hosts(*"aabb"):
        group = dist.new_group()  # a group learns its hosts at its first call
        shardsync.all_reduce(tensors, group=group, reduce=ReducePolicy(algorithm))
    dist.destroy_process_group(group)
    assert torch.cat(tensors).tolist() == [6 * 2.0**-24] * 6
