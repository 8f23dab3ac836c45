"""What TPUs and storage cost."""

import math
import os

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.config import yaml_text
from resnet.tools.cloud_tools.tpu_types import TpuType

_BUILT_IN_PRICES = os.path.join(os.path.dirname(__file__), "prices.yaml")


def _read_prices(path: str) -> dict[str, float]:
    prices = {}
    for name, text in yaml_text.read_mapping(path).items():
        try:
            price = float(text)
        except (TypeError, ValueError):
            price = math.nan
        if not math.isfinite(price) or price < 0:
            raise UserError(f"{path}: {name[:40]} must be a number of dollars, such as 1.25.")
        prices[name] = price
    return prices


class Prices:
    """In dollars. `path` is a file with the user's own, which replace those of the same names."""

    def __init__(self, path: str | None = None) -> None:
        self._dollars = _read_prices(_BUILT_IN_PRICES)
        replacements = _read_prices(path) if path else {}
        for name, price in replacements.items():
            if name not in self._dollars:
                raise UserError(f"{path}: there is no price {name[:40]}.{did_you_mean(name[:40], self._dollars)}")
            self._dollars[name] = price

    def per_hour(self, tpu: TpuType, *, spot: bool) -> float:
        name = f"{tpu.generation}_spot" if spot else tpu.generation
        return self._dollars[name] * tpu.chips

    def per_month(self, storage: str, gigabytes: float) -> float:
        """`storage` is "bucket" or "disk"."""
        return self._dollars[storage] * gigabytes
