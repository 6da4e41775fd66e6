import pytest

from shardsync._plan.topology import Hosts, Load, choose, choose_transport, link_bytes

BLOCK = 200_000_000
MIXED, FP32 = Load(BLOCK, 2, 4), Load(BLOCK, 4, 4)


def cluster(hosts, each):
    return Hosts([rank // each for rank in range(hosts * each)])


@pytest.mark.parametrize(
    ("hosts", "load", "algorithm"),
    [
        (cluster(1, 8), MIXED, "native"),
        (cluster(1, 8), FP32, "native"),
        (cluster(1, 2), MIXED, "native"),
        (cluster(8, 1), MIXED, "native"),
        (cluster(128, 1), MIXED, "native"),
        (cluster(8, 8), MIXED, "native"),
        (cluster(2, 2), MIXED, "native"),
        (cluster(2, 8), FP32, "native"),
        (cluster(128, 8), MIXED, "native"),
        (cluster(8, 8), FP32._replace(op="all-reduce"), "native"),
        (cluster(128, 8), MIXED._replace(narrow=1.03), "two_level"),
        (cluster(1, 8), Load(10, 4, 4, narrow=1.03), "exchange"),
        (Hosts("aaaaaaaabbbb"), MIXED, "native"),
    ],
)
@pytest.mark.parametrize("backend", ["nccl", "xccl", "one that is not known"])
def test_auto_on_other_backends_than_gloo(backend, hosts, load, algorithm):
    assert choose("auto", backend, hosts, load).name == algorithm


@pytest.mark.parametrize(
    ("hosts", "load", "algorithm"),
    [
        (cluster(1, 8), FP32, "exchange"),
        (cluster(8, 1), FP32._replace(op="all-reduce"), "exchange"),
        (cluster(2, 2), MIXED, "two_level"),
        (cluster(2, 2), FP32._replace(op="all-reduce"), "two_level"),
        (cluster(8, 8), MIXED._replace(narrow=1.03), "two_level"),
        (Hosts("aaaaaaaabbbb"), FP32._replace(op="all-reduce"), "native"),
        (Hosts("aaaaaaaabbbb"), Load(BLOCK, 2, 2, op="all-reduce"), "exchange"),  # for fp32 sums
        (Hosts("aab"), MIXED, "exchange"),
    ],
)
def test_auto_on_gloo(hosts, load, algorithm):
    assert choose("auto", "gloo", hosts, load).name == algorithm


def test_peer_memory_on_gpus_is_used_only_if_asked_for():
    assert choose_transport("auto", "nccl", "cuda", cluster(1, 8)).name == "group"
    assert choose_transport("peer", "nccl", "cuda", cluster(1, 8)).name == "peer"
    assert choose("auto", "nccl", cluster(1, 8), FP32, peer=True).name == "exchange"
    assert choose("auto", "nccl", cluster(2, 8), FP32, peer=True).name == "two_level"
    with pytest.raises(ValueError, match="Use algorithm='auto' or 'two_level'"):
        choose("exchange", "nccl", cluster(2, 8), FP32, peer=True)


def test_a_flat_exchange_puts_four_times_the_bytes_on_the_network():
    sent = {name: link_bytes(name, cluster(8, 8), MIXED) for name in ("exchange", "two_level")}
    assert sent == {"exchange": 14 * BLOCK, "two_level": 3.5 * BLOCK}


def test_two_level_refuses_uneven_hosts():
    with pytest.raises(ValueError, match=r"hosts have \[2, 1\]. Use algorithm='auto'"):
        choose("two_level", "gloo", Hosts("aab"), MIXED)
