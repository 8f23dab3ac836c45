"""This machine's NVIDIA GPUs, as the driver and the PCI bus tell them, whatever an engine sees."""

import os
import subprocess

from resnet.common.devices import tpu_detection

INSTALL_HINT = 'Install with `make install-gpu`, or for JAX with `pip install ".[jax-cuda]"`.'
_NVIDIA_VENDOR = "0x10de"
_DISPLAY_OR_3D_CLASS = "0x03"
_ASSUMED_MEMORY = 8 * 2**30


def ask_driver(fields: str, units: bool = False) -> list[str]:
    """Returns nvidia-smi's line of `fields` for each GPU, or [] if it is missing or fails."""
    output_format = "csv,noheader" if units else "csv,noheader,nounits"
    command = ["nvidia-smi", f"--query-gpu={fields}", f"--format={output_format}"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def are_attached() -> bool:
    """Whether the machine has an NVIDIA GPU. False if CUDA_VISIBLE_DEVICES hides them all."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    for vendor, device_class in tpu_detection.pci_attributes("vendor", "class"):
        if vendor == _NVIDIA_VENDOR and device_class.startswith(_DISPLAY_OR_3D_CLASS):
            return True
    return bool(ask_driver("name"))


def least_memory() -> int:
    """Returns the bytes of the smallest GPU, which TensorFlow does not tell; 8 GiB if the driver does not either."""
    sizes = [int(size) * 2**20 for size in ask_driver("memory.total") if size.strip().isdecimal()]
    return min(sizes, default=_ASSUMED_MEMORY)


def fastest_precision(compute_capability: tuple[int, int]) -> str:
    """Returns the fastest type to compute in. Tensor cores came with 7.0, and bfloat16 with 8.0."""
    if compute_capability >= (8, 0):
        return "bfloat16"
    if compute_capability >= (7, 0):
        return "float16"
    return "float32"
