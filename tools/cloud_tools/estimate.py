"""From one step's cost to a run's time and price."""

import math
from typing import Any

from resnet.settings.params import Params
from resnet.tools.cloud_tools.prices import Prices
from resnet.tools.cloud_tools.tpu_compiler import StepCost
from resnet.tools.cloud_tools.tpu_types import TpuType

# ResNet-50 at 224 px and batch 1,024: tensorflow/tpu's issue 156, and the README of Flax's ImageNet example.
_PUBLISHED_IMAGES_PER_SECOND = {"v2-8": 3100, "v3-8": 8100}
# A step's time over that of its arithmetic at peak rate plus its traffic at full bandwidth. From the v2-8 alone.
_SLOWDOWN = 1.32
_EVAL_COST_PER_IMAGE = 1 / 3  # Of a training image's.
# The input pipeline's speed on ImageNet's files at 224 px: docs/performance.md.
_IMAGES_PER_SECOND_PER_CORE = 570
_SPEED_WITH_AUGMENT_POLICY = 0.6
_HOURS_PER_MONTH = 730


def images_per_second(cost: StepCost, params: Params, tpu: TpuType) -> float:
    chip = tpu.chip
    seconds_on_whole_chip = cost.flops / chip.flops + cost.traffic / chip.bandwidth
    seconds = _SLOWDOWN * chip.devices * seconds_on_whole_chip  # A chip's replicas share its rates.
    return params.train_batch_size / params.grad_accum_steps / seconds


def published_rate(params: Params, tpu: TpuType) -> int | None:
    """Returns the images a second that others measured for this recipe on this TPU, or None."""
    is_published_recipe = (
        params.describe_network() == "ResNet-50"
        and params.precision == "bfloat16"
        and params.freeze == "none"
        and params.largest_image_size == 224
        and params.train_batch_size == 1024
    )
    return _PUBLISHED_IMAGES_PER_SECOND.get(tpu.name) if is_published_recipe else None


def _hours(params: Params, rate: float) -> float:
    images: float = params.train_steps * params.train_batch_size
    if params.mode_spec.evaluates_periodically:
        evaluations = math.ceil(params.train_steps / params.steps_per_eval)
        images += evaluations * params.num_eval_images * _EVAL_COST_PER_IMAGE
    return images / rate / 3600


def _input_cores_per_host(params: Params, tpu: TpuType, rate: float) -> int:
    rate_per_core: float = _IMAGES_PER_SECOND_PER_CORE
    if params.augment_name:
        rate_per_core *= _SPEED_WITH_AUGMENT_POLICY
    return math.ceil(rate / tpu.hosts / rate_per_core)


def whole_run(cost: StepCost, params: Params, tpu: TpuType, prices: Prices, gigabytes: float) -> dict[str, Any]:
    """Returns a plan's `estimate`, for steps of that cost on so much data."""
    rate = images_per_second(cost, params, tpu)
    hours = _hours(params, rate)
    monthly = {storage: prices.per_month(storage, gigabytes) for storage in ("bucket", "disk")}
    return {
        "images_per_sec": rate,
        "hours": hours,
        "dollars": {
            "on_demand": hours * prices.per_hour(tpu, spot=False),
            "spot": hours * prices.per_hour(tpu, spot=True),
            "bucket": monthly["bucket"] * hours / _HOURS_PER_MONTH,
            "disk": monthly["disk"] * hours / _HOURS_PER_MONTH,
        },
        "storage_dollars_per_month": monthly,
        "storage_gb": round(gigabytes, 3),
        "input_cores_per_host": _input_cores_per_host(params, tpu, rate),
        "flops_per_replica": cost.flops,
        "memory_traffic_bytes": cost.traffic,
    }
