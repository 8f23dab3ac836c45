"""Thresholds that hold on new images, with a margin for how few images they were fitted on.

If a threshold is the k-th lowest of n scores, the share of new scores below it has the distribution Beta(k, n + 1 - k),
whatever the scores' own. The count among the next m is then beta-binomial, and that is what is held to the target.
"""

import bisect
import math

import numpy as np

CONFIDENCE = 0.95
_FEWEST_NEW_IMAGES = 200
_NEW_IMAGES_PER_KNOWN = 0.25  # So the margin vanishes as the known images grow in number.


def _log_gamma(values: np.ndarray) -> np.ndarray:
    return np.array([math.lgamma(value) for value in values.tolist()])


def assured_share(failures: int, count: int) -> float:
    """Returns the least share of new images that succeed, with CONFIDENCE, where so many of `count` failed."""
    if failures >= count:
        return 0.0
    new = max(_FEWEST_NEW_IMAGES, round(_NEW_IMAGES_PER_KNOWN * count))
    failing = np.arange(new + 1)
    passing = new - failing
    log_weights = _log_gamma(failing + failures + 1) - _log_gamma(failing + 1)
    log_weights += _log_gamma(passing + count - failures) - _log_gamma(passing + 1)
    cumulative = np.cumsum(np.exp(log_weights - log_weights.max()))
    most_failing = int(np.searchsorted(cumulative, CONFIDENCE * cumulative[-1]))
    return (new - most_failing) / new


def failures_allowed(count: int, target: float) -> int | None:
    """Returns the most of `count` images that may fail while `target` is assured. None if even none are too many."""
    assuring = bisect.bisect_left(range(count), True, key=lambda failures: assured_share(failures, count) < target)
    return assuring - 1 if assuring else None


def fewest_images(target: float) -> int:
    """Returns how many images, with no failure among them, assure `target`; up to a million."""
    high = 1
    while high < 2**20 and assured_share(0, high) < target:
        high *= 2
    return bisect.bisect_left(range(high), True, key=lambda count: assured_share(0, count) >= target)
