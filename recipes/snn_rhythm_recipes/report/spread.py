"""A figure with its uncertainty."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from scipy.stats import binomtest


class Spread(NamedTuple):
    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float], samples: int | None = None) -> "Spread":
        """Over several seeds, one standard deviation each way. For one seed's share of `samples`, a 95% interval."""
        mean = statistics.fmean(values)
        if len(values) > 1:
            return cls(mean, mean - statistics.stdev(values), mean + statistics.stdev(values))
        if samples is None:
            return cls(mean, mean, mean)
        low, high = binomtest(round(mean * samples), samples).proportion_ci(method="wilson")
        return cls(mean, min(low, mean), max(high, mean))

    def overlaps(self, other: "Spread") -> bool:
        return self.low <= other.high and other.low <= self.high
