"""What TPUs and storage cost, and from one step's work to a run's time and price."""

import math
import os
from typing import Any

from resnet.common.base.errors import UserError, did_you_mean
from resnet.common.config import yaml_text
from resnet.settings.params import Params
from resnet.tools.cloud_tools.tpu_compiler import Needs
from resnet.tools.cloud_tools.tpu_types import TpuType

# ResNet-50 at 224 px and batch 1,024: tensorflow/tpu's issue 156, and the README of Flax's ImageNet example.
PUBLISHED = {"v2-8": 3100, "v3-8": 8100}
# A step's time over that of its arithmetic at peak rate plus its traffic at full bandwidth. From the v2-8 alone.
_SLOWDOWN = 1.32
_INFERENCE_SHARE = 1 / 3
_IMAGES_PER_HOST_CORE, _WITH_A_POLICY = 570, 0.6  # ImageNet's files at 224 px: docs/performance.md.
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


def images_per_second(needs: Needs, params: Params, tpu: TpuType) -> float:
    seconds = _SLOWDOWN * tpu.chip.devices * (needs.flops / tpu.chip.flops + needs.traffic / tpu.chip.bandwidth)
    return params.train_batch_size / params.grad_accum_steps / seconds


def published_rate(params: Params, tpu: TpuType) -> int | None:
    is_plain = params.describe_network() == "ResNet-50" and params.precision == "bfloat16" and params.freeze == "none"
    is_usual = (params.largest_image_size, params.train_batch_size) == (224, 1024)
    return PUBLISHED.get(tpu.name) if is_plain and is_usual else None


def of_run(rate: float, params: Params, tpu: TpuType, prices: Prices, gigabytes: float) -> dict[str, Any]:
    evaluations = (
        math.ceil(params.train_steps / params.steps_per_eval) if params.mode_spec.evaluates_periodically else 0
    )
    images = params.train_steps * params.train_batch_size + evaluations * params.num_eval_images * _INFERENCE_SHARE
    hours = images / rate / 3600
    per_core = _IMAGES_PER_HOST_CORE * (_WITH_A_POLICY if params.augment_name else 1)
    monthly = {storage: prices.per_month(storage, gigabytes) for storage in ("bucket", "disk")}
    dollars = {"on_demand": hours * prices.per_hour(tpu, False), "spot": hours * prices.per_hour(tpu, True)}
    dollars |= {storage: price * hours / HOURS_PER_MONTH for storage, price in monthly.items()}
    return {
        "images_per_sec": rate,
        "hours": hours,
        "dollars": dollars,
        "storage_dollars_per_month": monthly,
        "storage_gb": round(gigabytes, 3),
        "input_cores_per_host": math.ceil(rate / tpu.hosts / per_core),
    }
