"""What TPUs and storage cost."""

import math
import os

from resnet.common import yaml_text
from resnet.common.errors import UserError, did_you_mean
from resnet.tools.cloud_tools.tpu_types import TpuType

HOURS_PER_MONTH = 730


def _read(path: str) -> dict[str, float]:
    prices = {}
    for name, text in yaml_text.read_mapping(path).items():
        try:
            prices[name] = float(text)
        except (TypeError, ValueError):
            prices[name] = math.nan
        if not 0 <= prices[name] < math.inf:
            raise UserError(f"{path}: {name[:40]} must be a number of dollars, such as 1.25.")
    return prices


class Prices:
    """`path` is a file with the user's own, which replace those of the same names."""

    def __init__(self, path: str | None = None) -> None:
        self._dollars = _read(os.path.join(os.path.dirname(__file__), "prices.yaml"))
        for name, price in _read(path).items() if path else ():
            if name not in self._dollars:
                raise UserError(f"{path}: there is no price {name[:40]}.{did_you_mean(name[:40], self._dollars)}")
            self._dollars[name] = price

    def per_hour(self, tpu: TpuType, spot: bool) -> float:
        return self._dollars[tpu.generation + "_spot" * spot] * tpu.chips

    def per_month(self, storage: str, gigabytes: float) -> float:
        return self._dollars[storage] * gigabytes
