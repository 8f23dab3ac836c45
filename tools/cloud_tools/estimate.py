"""From one step's work to a run's time and price."""

import math
from typing import Any

from resnet.resnet_params import Params
from resnet.tools.cloud_tools.prices import HOURS_PER_MONTH, Prices
from resnet.tools.cloud_tools.tpu_compiler import Needs
from resnet.tools.cloud_tools.tpu_types import TpuType

# ResNet-50 at 224 px and batch 1,024: tensorflow/tpu's issue 156, and the README of Flax's ImageNet example.
PUBLISHED = {"v2-8": 3100, "v3-8": 8100}
# A step's time over that of its arithmetic at peak rate plus its traffic at full bandwidth. From the v2-8 alone.
_SLOWDOWN = 1.32
_INFERENCE_SHARE = 1 / 3
_IMAGES_PER_HOST_CORE, _WITH_A_POLICY = 570, 0.6  # ImageNet's files at 224 px: docs/performance.md.


def images_per_second(needs: Needs, params: Params, tpu: TpuType) -> float:
    seconds = _SLOWDOWN * tpu.chip.devices * (needs.flops / tpu.chip.flops + needs.traffic / tpu.chip.bandwidth)
    return params.train_batch_size / params.grad_accum_steps / seconds


def published_rate(params: Params, tpu: TpuType) -> int | None:
    is_plain = params.describe_network() == "ResNet-50" and params.precision == "bfloat16" and params.freeze == "none"
    return (
        PUBLISHED.get(tpu.name)
        if is_plain and (params.largest_image_size, params.train_batch_size) == (224, 1024)
        else None
    )


def of_run(rate: float, params: Params, tpu: TpuType, prices: Prices, gigabytes: float) -> dict[str, Any]:
    evaluations = math.ceil(params.train_steps / params.steps_per_eval) if params.mode == "train_and_eval" else 0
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
