"""This machine's NVIDIA GPUs, as the driver and the PCI bus tell them, whatever an engine sees."""

import os
import subprocess

from resnet.common.devices import tpu_detection

INSTALL_HINT = 'Install with `make install-gpu`, or for JAX with `pip install ".[jax-cuda]"`.'
_NVIDIA, _DISPLAY_OR_3D = "0x10de", "0x03"
_UNKNOWN_MEMORY = 8 * 2**30


def ask_driver(fields: str, units: bool = False) -> list[str]:
    """A line for each GPU."""
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader" + ",nounits" * (not units)]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def are_attached() -> bool:
    """Not if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    on_the_bus = tpu_detection.on_the_bus("vendor", "class")
    return any(made == _NVIDIA and kind.startswith(_DISPLAY_OR_3D) for made, kind in on_the_bus) or bool(
        ask_driver("name")
    )


def least_memory() -> int:
    """In bytes. TensorFlow does not tell a GPU's size."""
    sizes = [int(size) * 2**20 for size in ask_driver("memory.total") if size.strip().isdecimal()]
    return min(sizes, default=_UNKNOWN_MEMORY)


def fastest_precision(compute_capability: tuple[int, int]) -> str:
    """Tensor cores came with 7.0, and bfloat16 with 8.0."""
    return "bfloat16" if compute_capability >= (8, 0) else "float16" if compute_capability >= (7, 0) else "float32"
