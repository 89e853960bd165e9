"""The statistics. Their unit is the task, since tries of one task are not independent."""

from math import comb, sqrt
from statistics import NormalDist


def wilson_interval(rate: float, tasks: int) -> list[float]:
    """At 95%. With several tries it errs wide: a share varies no more than a pass or fail does."""
    z = NormalDist().inv_cdf(0.975)
    centre = rate + z**2 / (2 * tasks)
    margin = z * sqrt(rate * (1 - rate) / tasks + z**2 / (4 * tasks**2))
    return [round(abs(centre + side * margin) / (1 + z**2 / tasks), 6) for side in (-1, 1)]


def sign_test(better: int, worse: int) -> float:
    """How often chance alone splits the tasks that differ this unevenly, either way."""
    differing = better + worse
    tail = sum(comb(differing, count) for count in range(min(better, worse) + 1))
    return min(1.0, 2 * tail / (1 << differing))
