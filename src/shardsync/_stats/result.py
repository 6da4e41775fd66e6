"""What `stats` returns."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Outlier:
    """A rank whose gradient is far larger than that of its data-parallel peers, or not finite.

    Attributes:
        rank: The global rank.
        host: The name of its host.
        parameter: Where it is furthest from its peers.
        ratio: Its norm there over the median of its peers' norms. It is `inf` if the rank sent an
            inf or a NaN. `parameter` is then the last one in the model that had one.
    """

    rank: int
    host: str
    parameter: str
    ratio: float


@dataclasses.dataclass(frozen=True)
class Stats:
    """The figures of one gradient, over all its microbatches. They are the same on every rank.

    The lists are by global rank, and hold NaN for a rank that took no part.

    Attributes:
        norm: The 2-norm of the whole reduced gradient.
        norms: That of each parameter that has a gradient, by name.
        rank_norms: The norm of what each rank sent, before any mixing or division. It is NaN if
            that held an inf or a NaN.
        outliers: At most one for each rank, the worst first.
        noise_scale: The simple gradient noise scale, in units of one rank's batch. It is None with
            one sample, and `inf` if this step shows no signal above the noise.
        compute_seconds: Each rank's own work in forward and backward.
        wait_seconds: Each rank's waiting for other ranks.
    """

    norm: float
    norms: dict[str, float]
    rank_norms: list[float]
    outliers: list[Outlier]
    noise_scale: float | None
    compute_seconds: list[float]
    wait_seconds: list[float]

    def as_dict(self) -> dict[str, float]:
        """The figures under flat names such as `rank_norms/3`, for a logger of scalars."""
        flat = {"norm": self.norm, "outliers": float(len(self.outliers))}
        if self.noise_scale is not None and math.isfinite(self.noise_scale):
            flat["noise_scale"] = self.noise_scale
        flat |= {f"norms/{name}": norm for name, norm in self.norms.items()}
        for field in ("rank_norms", "compute_seconds", "wait_seconds"):
            flat |= {f"{field}/{rank}": value for rank, value in enumerate(getattr(self, field))}
        return flat | {f"outliers/{each.rank}": each.ratio for each in self.outliers}
