"""How much of a score, or of the gap between two, could be the luck of which images were held out."""

import math

_Z_95 = 1.96


def standard_error(proportion: float, count: int) -> float:
    """Returns the standard error of a proportion that was measured on `count` images."""
    return math.sqrt(max(proportion * (1 - proportion), 0) / count)


def wilson_interval(proportion: float, count: int) -> tuple[float, float]:
    """Returns the ends of the 95% confidence interval."""
    centre = proportion + _Z_95**2 / (2 * count)
    half_width = _Z_95 * math.sqrt(standard_error(proportion, count) ** 2 + (_Z_95 / 2 / count) ** 2)
    scale = 1 + _Z_95**2 / count
    low = (centre - half_width) / scale
    high = (centre + half_width) / scale
    return max(low, 0), min(high, 1)


def _log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def paired_p_value(only_first_right: int, only_second_right: int) -> float:
    """Returns the chance of so wide a gap between equally good models on the same images (McNemar's exact test).

    The arguments count the images on which just one of the two models is right.
    """
    disagreements = only_first_right + only_second_right
    fewer = min(only_first_right, only_second_right)
    log_outcomes = disagreements * math.log(2)
    tail = sum(math.exp(_log_binomial(disagreements, k) - log_outcomes) for k in range(fewer + 1))
    return min(2 * tail, 1.0)


def unpaired_p_value(first: float, first_count: int, second: float, second_count: int) -> float:
    """Returns the same chance for two proportions that were measured on different images (a two-sided z-test)."""
    pooled = (first * first_count + second * second_count) / (first_count + second_count)
    spread = math.hypot(standard_error(pooled, first_count), standard_error(pooled, second_count))
    if not spread:
        return 1.0
    return math.erfc(abs(first - second) / spread / math.sqrt(2))
