"""Which engine drives the devices, and why. For a TPU it imports neither."""

import dataclasses
import importlib.metadata
import re
from collections.abc import Sequence
from typing import Any

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.devices import gpus, tpu_detection
from resnet.common.devices.facts import Devices

TENSORFLOW = "tensorflow"
JAX = "jax"
LIBTPU_FOR_TENSORFLOW = "0.0.14"
OLDEST_JAX = "0.6.2"
_NEWEST_CAPABILITY_IN_THE_WHEEL = 9
_JAX_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_ASKED = "as --engine says"


@dataclasses.dataclass(frozen=True)
class Choice:
    """An engine and why. `unusable` says why TensorFlow cannot drive this machine's GPUs, if it cannot."""

    engine: str
    reason: str
    unusable: str = ""


def installed(name: str) -> str:
    """Returns a distribution's version, or "" if it is not installed."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _choose_jax(reason: str) -> Choice:
    """Raises UserError unless a JAX that is new enough is installed."""
    version = installed("jax")
    if _version_numbers(version) < _version_numbers(OLDEST_JAX):
        raise UserError(
            f"The JAX engine needs jax {OLDEST_JAX} or later, and this Python has {version or 'none'}. "
            'Install the extra for your machine: pip install ".[jax-tpu]", ".[jax-cuda]" or, for a CPU, ".[jax]".'
        )
    return Choice(JAX, reason)


def _tpu_obstacle(tpu: tpu_detection.Target) -> str:
    """Returns why TensorFlow cannot drive this machine's TPU, or "" if it can."""
    if tpu.generation == "tpu7x":
        return "TensorFlow does not support TPU7x"
    if not installed("tensorflow-tpu"):
        return "this TensorFlow cannot drive a TPU"
    if installed("libtpu") not in (LIBTPU_FOR_TENSORFLOW, ""):
        return f"tensorflow-tpu needs libtpu {LIBTPU_FOR_TENSORFLOW}"
    return ""


def for_tpu(wanted: str, tpu: tpu_detection.Target) -> Choice:
    """Returns the engine for a TPU. `wanted` is --engine. Raises UserError if it, or with auto each, cannot be used."""
    if not tpu.is_local:
        if wanted == JAX:
            raise UserError(
                f"JAX cannot drive a remote TPU ({tpu.address}, from {tpu.source}). Run the command on the TPU's own "
                "hosts, or leave out --engine."
            )
        return Choice(TENSORFLOW, "since the TPU is remote" if wanted == "auto" else _ASKED)
    if wanted == JAX:
        return _choose_jax(_ASKED)
    obstacle = _tpu_obstacle(tpu)
    if not obstacle:
        return Choice(TENSORFLOW, "since it can drive this TPU" if wanted == "auto" else _ASKED)
    if wanted == "auto" and installed("jax"):
        return _choose_jax(f"since {obstacle}")
    about_jax = "leave out --engine" if installed("jax") else "JAX is not installed"
    raise UserError(
        f"This machine has a TPU, but {obstacle}; {about_jax}. "
        f"{tpu_detection.INSTALL_HINT} --nouse_tpu runs on the CPU."
    )


def _newest_built_capability() -> int:
    """Returns the newest major compute capability that this TensorFlow has kernels for."""
    names = runtime.tensorflow().sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    capabilities = [int(re.sub(r"\D", "", name)) for name in names]  # sm_89 is 8.9.
    return max((capability // 10 for capability in capabilities), default=_NEWEST_CAPABILITY_IN_THE_WHEEL)


def _gpu_obstacle(visible_gpus: Sequence[Any]) -> str:
    """Returns why TensorFlow cannot drive this machine's GPUs, or "" if it can or there are none."""
    if not visible_gpus:
        return "TensorFlow finds no CUDA libraries or driver for the GPU" if gpus.are_attached() else ""
    details = [runtime.tensorflow().config.experimental.get_device_details(gpu) for gpu in visible_gpus]
    major, minor = max(detail.get("compute_capability", (0, 0)) for detail in details)
    if major > _newest_built_capability():
        return f"this TensorFlow has no kernels for compute capability {major}.{minor}"
    return ""


def for_this_host(wanted: str) -> Choice:
    """Returns the engine for this machine's GPUs or CPU. `wanted` is --engine."""
    if wanted == JAX:
        return _choose_jax(_ASKED)
    visible_gpus = runtime.tensorflow().config.list_physical_devices("GPU")
    obstacle = _gpu_obstacle(visible_gpus)
    if wanted == TENSORFLOW:
        return Choice(TENSORFLOW, _ASKED, unusable=obstacle)
    if obstacle and any(installed(plugin) for plugin in _JAX_CUDA_PLUGINS):
        return _choose_jax(f"since {obstacle}")
    if visible_gpus and not obstacle:
        return Choice(TENSORFLOW, "since it can drive the GPU")
    return Choice(TENSORFLOW, "the default on a CPU", unusable=obstacle)


def warning(chosen: Choice, devices: Devices) -> str:
    """Returns a warning if the machine's GPU is not used or may not work, or "" if all is well."""
    if devices.kind == "CPU":
        cause = chosen.unusable
        if not cause and chosen.engine == JAX and gpus.are_attached():
            cause = "JAX does not see the GPU"
        if cause:
            return (
                f"This machine has a GPU, but the run uses its CPU, since {cause}. "
                f'{gpus.INSTALL_HINT} CUDA_VISIBLE_DEVICES="" asks for the CPU.'
            )
    if chosen.unusable:
        return f"The run may fail, since {chosen.unusable}. {gpus.INSTALL_HINT}"
    return ""
