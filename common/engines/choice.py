"""Which engine drives the devices, and why. For a TPU it imports neither."""

import dataclasses
import importlib.metadata
import re

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.devices import gpus, tpu_detection
from resnet.common.devices.facts import Devices

TENSORFLOW, JAX = "tensorflow", "jax"
LIBTPU_FOR_TENSORFLOW = "0.0.14"
OLDEST_JAX = "0.6.2"
_NEWEST_CAPABILITY_IN_THE_WHEEL = 9
_ASKED = "as --engine says"


@dataclasses.dataclass(frozen=True)
class Choice:
    """`unusable` says why TensorFlow cannot drive this machine's GPUs, if it cannot."""

    engine: str
    reason: str
    unusable: str = ""


def installed(name: str) -> str:
    """A distribution's version, or nothing."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _jax(reason: str) -> Choice:
    version = installed("jax")
    if _numbers(version) < _numbers(OLDEST_JAX):
        raise UserError(
            f"The JAX engine needs jax {OLDEST_JAX} or later, and this Python has {version or 'none'}. "
            'Install the extra for your machine: pip install ".[jax-tpu]", ".[jax-cuda]" or, for a CPU, ".[jax]".'
        )
    return Choice(JAX, reason)


def _tensorflow_lacks(tpu: tpu_detection.Target) -> str:
    if tpu.generation == "tpu7x":
        return "TensorFlow does not support TPU7x"
    if not installed("tensorflow-tpu"):
        return "this TensorFlow cannot drive a TPU"
    if installed("libtpu") not in (LIBTPU_FOR_TENSORFLOW, ""):
        return f"tensorflow-tpu needs libtpu {LIBTPU_FOR_TENSORFLOW}"
    return ""


def for_tpu(wanted: str, tpu: tpu_detection.Target) -> Choice:
    if not tpu.is_local:
        if wanted == JAX:
            raise UserError(
                f"JAX cannot drive a remote TPU ({tpu.address}, from {tpu.source}). Run the command on the TPU's own "
                "hosts, or leave out --engine."
            )
        return Choice(TENSORFLOW, "since the TPU is remote" if wanted == "auto" else _ASKED)
    if wanted == JAX:
        return _jax(_ASKED)
    if not (lack := _tensorflow_lacks(tpu)):
        return Choice(TENSORFLOW, "since it can drive this TPU" if wanted == "auto" else _ASKED)
    if wanted == "auto" and installed("jax"):
        return _jax(f"since {lack}")
    other = "leave out --engine" if installed("jax") else "JAX is not installed"
    raise UserError(
        f"This machine has a TPU, but {lack}; {other}. {tpu_detection.INSTALL_HINT} --nouse_tpu runs on the CPU."
    )


def _why_not_tensorflow() -> tuple[bool, str]:
    """Whether there is a GPU, and what keeps TensorFlow from it."""
    tf = runtime.tensorflow()
    if not (seen := tf.config.list_physical_devices("GPU")):
        is_there = gpus.are_attached()
        return is_there, "TensorFlow finds no CUDA libraries or driver for the GPU" * is_there
    built = tf.sysconfig.get_build_info().get("cuda_compute_capabilities", ())
    newest = max((int(re.sub(r"\D", "", name)) // 10 for name in built), default=_NEWEST_CAPABILITY_IN_THE_WHEEL)
    major, minor = max(tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0)) for gpu in seen)
    return True, f"this TensorFlow has no kernels for compute capability {major}.{minor}" * (major > newest)


def for_this_host(wanted: str) -> Choice:
    if wanted == JAX:
        return _jax(_ASKED)
    has_gpu, lack = _why_not_tensorflow()
    if wanted == TENSORFLOW:
        return Choice(TENSORFLOW, _ASKED, lack)
    if lack and any(installed(f"jax-cuda{major}-plugin") for major in (12, 13)):
        return _jax(f"since {lack}")
    return Choice(TENSORFLOW, "since it can drive the GPU" if has_gpu and not lack else "the default on a CPU", lack)


def warning(chosen: Choice, devices: Devices) -> str:
    """Where the machine's GPU is not used, or may not work."""
    if devices.kind == "CPU" and (chosen.unusable or (chosen.engine == JAX and gpus.are_attached())):
        return (
            f"This machine has a GPU, but the run uses its CPU, since {chosen.unusable or 'JAX does not see the GPU'}. "
            f'{gpus.INSTALL_HINT} CUDA_VISIBLE_DEVICES="" asks for the CPU.'
        )
    return f"The run may fail, since {chosen.unusable}. {gpus.INSTALL_HINT}" if chosen.unusable else ""
