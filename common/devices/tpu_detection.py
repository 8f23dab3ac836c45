"""Finds the TPU of a run from the flag, the environment and the PCI bus, with no network and no TensorFlow."""

import contextlib
import dataclasses
import importlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from resnet.common.base.errors import UserError
from resnet.common.devices.facts import CHIPS

PCI_DEVICES = Path("/sys/bus/pci/devices")
INSTALL_HINT = 'On a TPU VM, install with `make install-tpu`, or `pip install ".[jax-tpu]"`.'
_GOOGLE = "0x1ae0"
_GENERATION_BY_DEVICE = {"0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "tpu7x"}
_GENERATION_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}  # Both are the device 0x0027.
DEFAULT_PORT = 8470


@dataclasses.dataclass(frozen=True)
class Target:
    """`address` is local, grpc://... or a name. `source` says where it came from, for messages."""

    address: str
    source: str
    generation: str = ""

    @property
    def is_local(self) -> bool:
        return self.address == "local"

    @property
    def is_named(self) -> bool:
        return not self.is_local and not self.address.startswith("grpc://")


def generation_of(accelerator_type: str) -> str:
    return accelerator_type.partition("-")[0].replace("v5litepod", "v5e")


def memory_per_device(generation: str) -> int:
    """In bytes. An unknown TPU is taken for the smallest."""
    return CHIPS.get(generation, CHIPS["v2"]).memory_per_device


def endpoints(address: str, default_port: int = DEFAULT_PORT) -> list[tuple[str, int]]:
    """Splits grpc://host[:port][,...]."""
    matches = [re.fullmatch(r"(?:grpc://)?([\w.-]+)(?::(\d{1,5}))?", part.strip()) for part in address.split(",")]
    found = [(match[1], int(match[2] or default_port)) for match in matches if match]
    if len(found) < len(matches) or any(port > 65535 for _, port in found):
        raise UserError(f"The address {address!r} is not of the form grpc://HOST:PORT.")
    return found


def on_the_bus(*names: str) -> Iterator[list[str]]:
    """Those attributes of each PCI device."""
    for device in sorted(PCI_DEVICES.glob("*")):
        with contextlib.suppress(OSError):
            yield [(device / name).read_text().strip() for name in names]


def attached_chips() -> list[str]:
    """The generation of each TPU chip on this machine's PCI bus."""
    chips = []
    for vendor, model, subsystem in on_the_bus("vendor", "device", "subsystem_device"):
        generation = _GENERATION_BY_SUBSYSTEM.get(subsystem) if model == "0x0027" else _GENERATION_BY_DEVICE.get(model)
        if vendor == _GOOGLE and generation:  # Google's virtual network cards have the same vendor.
            chips.append(generation)
    return chips


def attached_generation() -> str:
    """Returns the generation of this machine's own TPU, or nothing."""
    return next(iter(attached_chips()), generation_of(os.environ.get("TPU_ACCELERATOR_TYPE", "")))


def _means_own_chips(attached: str, name: str) -> bool:
    """On a TPU VM a name is the VM's own. Only a pod's coordinator, which loads no library, looks it up."""
    return bool(attached) and not name.startswith("grpc://") and os.environ.get("TPU_LOAD_LIBRARY") != "0"


def _from_environment(attached: str) -> tuple[str, str]:
    for variable in ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "COLAB_TPU_ADDR"):
        if value := os.environ.get(variable):
            return f"grpc://{value.removeprefix('grpc://')}", variable
    name = os.environ.get("TPU_NAME", "")
    return ("local", "this machine") if _means_own_chips(attached, name) else (name, "TPU_NAME")


def find(flag: str, search: bool) -> Target | None:
    """Returns the TPU that `flag` gives, else with `search` the one that the environment offers."""
    if not (flag or search):
        return None
    attached = attached_generation()
    address, source = (flag, "--tpu") if flag else _from_environment(attached)
    if not address:
        return None
    target = Target(address, source, attached)
    if target.is_local and not attached:
        raise UserError(
            f"{source} asks for a local TPU, but this machine has none. Pass --tpu=NAME or --tpu=grpc://HOST:8470 for "
            f"a remote one, or {'leave out --tpu' if flag else 'pass --nouse_tpu'} to run here. {INSTALL_HINT}"
        )
    if target.is_named and not re.fullmatch(r"[\w-]+", address):
        raise UserError(f"{source} must be local, grpc://HOST:PORT or a TPU's name, not {address!r}.")
    if not (target.is_local or target.is_named):
        endpoints(address)
    return Target("local", "this machine", attached) if _means_own_chips(attached, address) else target


def prepare_environment(target: Target) -> None:
    """v5e, v5p and v6e run through PJRT, which TensorFlow must be told before it is imported."""
    if target.is_local and target.generation in ("v5e", "v5p", "v6e"):
        try:
            library = importlib.import_module("libtpu").get_library_path()
        except ImportError:
            raise UserError(f"This machine has a TPU, but libtpu is not installed. {INSTALL_HINT}") from None
        os.environ.setdefault("PJRT_DEVICE", "TPU")
        os.environ.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        os.environ.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)
