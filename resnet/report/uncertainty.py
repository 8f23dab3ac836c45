"""How much of a score, or of the gap between two, could be the luck of which images were held out."""

import math

import numpy as np

Z = 1.96


def standard_error(share: float, count: int) -> float:
    return math.sqrt(max(share * (1 - share), 0) / count)


def interval(share: float, count: int) -> tuple[float, float]:
    """Wilson's, for 95%."""
    middle, half = share + Z**2 / (2 * count), Z * math.sqrt(standard_error(share, count) ** 2 + (Z / 2 / count) ** 2)
    return max((middle - half) / (1 + Z**2 / count), 0), min((middle + half) / (1 + Z**2 / count), 1)


def paired_chance(first: np.ndarray, second: np.ndarray) -> float:
    """McNemar's exact test on the same images: the chance of so wide a gap between equally good models."""
    count, fewer = int((first != second).sum()), int(min((first & ~second).sum(), (second & ~first).sum()))
    logs = (math.lgamma(count + 1) - math.lgamma(k + 1) - math.lgamma(count - k + 1) for k in range(fewer + 1))
    return min(2 * sum(math.exp(one - count * math.log(2)) for one in logs), 1.0)


def unpaired_chance(first: tuple[float, int], second: tuple[float, int]) -> float:
    """The same for two shares, each with its count of images."""
    pooled = (first[0] * first[1] + second[0] * second[1]) / (first[1] + second[1])
    spread = math.hypot(standard_error(pooled, first[1]), standard_error(pooled, second[1]))
    return math.erfc(abs(first[0] - second[0]) / spread / math.sqrt(2)) if spread else 1.0
