"""How fast this machine is, against the one on which the search's costs were measured. It needs no TensorFlow."""

import dataclasses
import statistics
import timeit
from collections.abc import Callable

import numpy as np

from resnet.common.base import machine

REFERENCE_GFLOPS = 150.0
_REFERENCE_CORES = 2
_REFERENCE_PYTHON_SECONDS = 0.0025
_SIDE = 768
_ROUNDS = 50


@dataclasses.dataclass(frozen=True)
class Slowdown:
    """How many times as long as on the reference machine each kind of work takes."""

    one_core: float  # Importing, tracing and exporting.
    all_cores: float  # Decoding images.
    products: float  # Fitting heads.
    backbone: float  # On a CPU it is that of `products`.


def _python_work() -> None:
    sum(number % 7 for number in range(50_000))


def _usual_seconds(work: Callable[[], object]) -> float:
    """Returns the median, since the search will be disturbed as often as these rounds are."""
    return statistics.median(timeit.repeat(work, number=1, repeat=_ROUNDS))


def measure() -> Slowdown:
    """Returns the CPU's."""
    matrix = np.full((_SIDE, _SIDE), 0.5, np.float32)
    one_core = _usual_seconds(_python_work) / _REFERENCE_PYTHON_SECONDS
    product_seconds = _usual_seconds(lambda: matrix @ matrix)
    products = REFERENCE_GFLOPS / (2 * _SIDE**3 / product_seconds / 1e9)
    return Slowdown(one_core, one_core * _REFERENCE_CORES / machine.cores(), products, backbone=products)
