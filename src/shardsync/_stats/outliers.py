"""Judging the norms that ranks sent against those of their data-parallel peers.

[Note: outliers without a table of ranks by parameters]
Of each set of peers, a few send the norm of every parameter. That gives all ranks each parameter's
median. Every other rank sends only the few norms that stand furthest above the last medians, which
are called its nominations. They are then judged against the new medians, like the samples.
"""

import math
from typing import NamedTuple

import numpy as np

from .channel import Floats, Indices
from .roster import Block, Roster

RATIO = 10.0  # a norm must be this many times its peers' median to be an outlier
# It must also reach this share of a peer's whole gradient. A part far below that hardly moves the
# model, and can differ much between healthy ranks.
FLOOR = 0.2
# Where healthy ranks differ widely, as in experts with few tokens, the ratio must also reach their
# scatter to this power. That is not asked of a norm that is `DOMINANT` times a whole gradient's.
SCATTER_POWER, DOMINANT = 9, 3.0
HUGE = math.sqrt(np.finfo(np.float32).max)  # above this a norm is an outlier without any peers
NOMINATIONS = 3


class Yardsticks(NamedTuple):
    """For each piece, its peers' median norm, and the norm from which it is an outlier."""

    medians: Floats
    limits: Floats


class Finding(NamedTuple):
    """One norm that has reached its limit. Findings sort by how bad they are."""

    ratio: float
    name: int  # its index in the roster. Among equals the last is nearest to where backward began
    row: int


def nominate(norms: Floats, pieces: Indices, last: Yardsticks | None) -> Floats:
    """The worst of this rank's `norms`, as pairs of one more than the piece, and the norm."""
    scores = _or_inf(norms) / (1 if last is None else last.limits[pieces])
    worst = np.argsort(scores, kind="stable")[::-1][:NOMINATIONS]
    pairs = np.zeros((NOMINATIONS, 2))
    pairs[: len(worst)] = np.stack([pieces[worst] + 1, norms[worst]], axis=1)
    return pairs


def judge(roster: Roster, samples: Floats, nominations: Floats) -> tuple[list[Finding], Yardsticks]:
    """Each rank's worst finding, the worst first, and the yardsticks that they were held to."""
    sticks = Yardsticks(np.zeros(roster.pieces), np.full(roster.pieces, HUGE))
    findings = []
    for block in roster.blocks:
        if size := math.prod(block.shape):
            norms = samples[block.first_sample : block.first_sample + size].reshape(block.shape)
            findings += _judge_block(block, norms, sticks)
    rows, places = np.nonzero(nominations[..., 0])
    pieces = nominations[rows, places, 0].astype(np.intp) - 1
    norms = _or_inf(nominations[rows, places, 1])
    for at in np.flatnonzero(norms >= sticks.limits[pieces]):
        ratio, name = norms[at] / sticks.medians[pieces[at]], roster.piece_names[pieces[at]]
        findings.append(Finding(float(ratio), int(name), int(rows[at])))
    worst = {finding.row: finding for finding in sorted(findings)}
    return sorted(worst.values(), key=lambda each: (-each.ratio, each.row)), sticks


def _judge_block(block: Block, norms: Floats, sticks: Yardsticks) -> list[Finding]:
    """Judge `norms`, by set of peers, sampled rank and parameter, and fill in their `sticks`.

    A median leaves out the rank that is judged, or one of two ranks could never stand out. It also
    leaves out zeros, which come from ranks that have not used the parameter.
    """
    norms = _or_inf(norms)
    valid = np.isfinite(norms) & (norms > 0)
    keyed = np.where(valid, norms, np.inf)
    ordered, count = np.sort(keyed, axis=1), valid.sum(axis=1, keepdims=True)
    place = np.where(valid, keyed.argsort(axis=1).argsort(axis=1), norms.shape[1])
    of_all = _median(ordered, count, np.full_like(count, norms.shape[1]))
    of_others = _median(ordered, count - valid, place)

    # The size of a healthy gradient. A lower median with zeros in it is safe from a faulty rank.
    lower = np.sort(norms, axis=1)[:, [(norms.shape[1] - 1) // 2]]
    whole = np.sqrt((np.where(np.isfinite(lower), lower, 0) ** 2).sum(axis=2, keepdims=True))
    scatter = _scatter(np.where(valid & (of_others > 0), norms / of_others, np.nan))

    def yardsticks(medians: Floats) -> Yardsticks:
        # A parameter that no peer has used is held against their whole gradient.
        medians = np.where(medians > 0, medians, whole)
        beyond_scatter = np.minimum(medians * scatter**SCATTER_POWER, DOMINANT * whole)
        limits = np.maximum(np.maximum(RATIO * medians, FLOOR * whole), beyond_scatter)
        return Yardsticks(medians, np.where(medians > 0, limits, HUGE))

    for column, values in zip(sticks, yardsticks(of_all)):
        column[block.first_piece : block.first_piece + values.size] = values.ravel()
    medians, limits = yardsticks(of_others)
    ratios = np.where(norms >= limits, norms / medians, 0)[..., ::-1]
    last = ratios.shape[2] - 1
    return [
        Finding(float(ratios[at].max()), int(block.names[last - ratios[at].argmax()]), int(row))
        for at in zip(*np.nonzero(ratios.any(axis=2)))
        for row in [block.sampled[at]]
    ]


def _scatter(ratios: Floats) -> Floats:
    """For each set of peers, the factor within which 9 in 10 of a typical rank's `ratios` lie.

    It is taken around the rank's own median ratio, so a rank that is scaled as a whole does not add
    to it. Neither does a fault in one layer's weight and bias. A ratio that is NaN does not count.
    """
    logs = np.sort(np.log(ratios), axis=2)
    last = (~np.isnan(logs)).sum(axis=2, keepdims=True) - 1
    apart = np.sort(np.abs(logs - np.take_along_axis(logs, last // 2, axis=2)), axis=2)
    chosen = np.maximum(np.minimum(last * 9 // 10, last - 2), 0)
    by_rank = np.sort(np.nan_to_num(np.take_along_axis(apart, chosen, axis=2)), axis=1)
    return np.exp(by_rank[:, [(ratios.shape[1] - 1) // 2]])


def _median(ordered: Floats, count: Indices, left_out: Indices) -> Floats:
    """The median of the first `count` along axis 1, without the place `left_out`, or else 0."""
    middles = []
    for at in ((count - 1) // 2, count // 2):
        at = np.clip(at + (at >= left_out), 0, ordered.shape[1] - 1)
        middles.append(np.take_along_axis(ordered, at, axis=1))
    return np.where(count > 0, middles[0] / 2 + middles[1] / 2, 0)


def _or_inf(norms: Floats) -> Floats:
    return np.where(np.isnan(norms), np.inf, norms)
