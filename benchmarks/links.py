"""Bytes on the slowest link, calculated from the model that `algorithm="auto"` uses on NCCL."""

from shardsync._plan.topology import Hosts, Load, choose, link_bytes

from . import harness

ELEMENTS = 218_112_000  # a Llama-3 8B block, in bf16 with fp32 reduction


def main() -> None:
    exact, rows = Load(ELEMENTS, 2, 4), []
    for gpus in (8, 64, 1024):
        hosts = Hosts([rank // 8 for rank in range(gpus)])
        sent = {
            name: link_bytes(name, hosts, exact) for name in ("native", "exchange", "two_level")
        }
        narrow = exact._replace(narrow=132 / 128)
        sent["auto, int8"] = link_bytes(choose("auto", "nccl", hosts, narrow)[0], hosts, narrow)
        megabytes = {f"{name} MB": count / 1e6 for name, count in sent.items()}
        rows.append({"GPUs": gpus, **megabytes, "auto": choose("auto", "nccl", hosts, exact)[0]})
    harness.report("links", rows, harness.parser(__doc__).parse_args())


if __name__ == "__main__":
    main()
