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
DEFAULT_PORT = 8470
_GOOGLE_VENDOR = "0x1ae0"
_GENERATION_BY_DEVICE = {"0x005e": "v4", "0x0063": "v5e", "0x0062": "v5p", "0x006f": "v6e", "0x0076": "tpu7x"}
_V2_OR_V3_DEVICE = "0x0027"  # Only the subsystem tells these two apart.
_GENERATION_BY_SUBSYSTEM = {"0x004e": "v2", "0x004f": "v3"}
_ENDPOINT = re.compile(r"(?:grpc://)?(?P<host>[\w.-]+)(?::(?P<port>\d{1,5}))?")
_HIGHEST_PORT = 65535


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
    """Returns the generation of a type: v4 for v4-8, and v5e for v5litepod-4."""
    return accelerator_type.partition("-")[0].replace("v5litepod", "v5e")


def memory_per_device(generation: str) -> int:
    """Returns the bytes of one replica. An unknown TPU is taken for the smallest."""
    return CHIPS.get(generation, CHIPS["v2"]).memory_per_device


def endpoints(address: str, default_port: int = DEFAULT_PORT) -> list[tuple[str, int]]:
    """Returns each (host, port) of grpc://HOST[:PORT][,...]. Raises UserError for any other form."""
    malformed = f"The address {address!r} is not of the form grpc://HOST:PORT."
    pairs = []
    for part in address.split(","):
        match = _ENDPOINT.fullmatch(part.strip())
        if match is None:
            raise UserError(malformed)
        port = int(match["port"] or default_port)
        if port > _HIGHEST_PORT:
            raise UserError(malformed)
        pairs.append((match["host"], port))
    return pairs


def pci_attributes(*names: str) -> Iterator[list[str]]:
    """Yields the values of these attributes for each PCI device that has them all."""
    for device in sorted(PCI_DEVICES.glob("*")):
        with contextlib.suppress(OSError):
            yield [(device / name).read_text().strip() for name in names]


def attached_chips() -> list[str]:
    """Returns the generation of each TPU chip on this machine's PCI bus."""
    chips = []
    for vendor, device, subsystem in pci_attributes("vendor", "device", "subsystem_device"):
        if device == _V2_OR_V3_DEVICE:
            generation = _GENERATION_BY_SUBSYSTEM.get(subsystem)
        else:
            generation = _GENERATION_BY_DEVICE.get(device)
        if vendor == _GOOGLE_VENDOR and generation:  # Google's virtual network cards have the same vendor.
            chips.append(generation)
    return chips


def attached_generation() -> str:
    """Returns the generation of this machine's own TPU, or "" if it has none."""
    if chips := attached_chips():
        return chips[0]
    return generation_of(os.environ.get("TPU_ACCELERATOR_TYPE", ""))


def _means_local_tpu(attached: str, name: str) -> bool:
    """Whether `name` stands for this machine's chips, of the generation `attached`.

    On a TPU VM a name is the VM's own. Only a pod's coordinator, which loads no library, looks it up.
    """
    return bool(attached) and not name.startswith("grpc://") and os.environ.get("TPU_LOAD_LIBRARY") != "0"


def _from_environment(attached: str) -> tuple[str, str]:
    """Returns the address that the environment offers, which may be "", and where it came from."""
    for variable in ("KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS", "COLAB_TPU_ADDR"):
        if value := os.environ.get(variable):
            return f"grpc://{value.removeprefix('grpc://')}", variable
    name = os.environ.get("TPU_NAME", "")
    if _means_local_tpu(attached, name):
        return "local", "this machine"
    return name, "TPU_NAME"


def find(flag: str, search: bool) -> Target | None:
    """Returns the TPU that `flag` gives, else with `search` the one that the environment offers, else None."""
    if not (flag or search):
        return None
    attached = attached_generation()
    if flag:
        address = flag
        source = "--tpu"
    else:
        address, source = _from_environment(attached)
    if not address:
        return None
    target = Target(address, source, attached)
    if target.is_local and not attached:
        to_run_here = "leave out --tpu" if flag else "pass --nouse_tpu"
        raise UserError(
            f"{source} asks for a local TPU, but this machine has none. Pass --tpu=NAME or --tpu=grpc://HOST:8470 for "
            f"a remote one, or {to_run_here} to run here. {INSTALL_HINT}"
        )
    if target.is_named and not re.fullmatch(r"[\w-]+", address):
        raise UserError(f"{source} must be local, grpc://HOST:PORT or a TPU's name, not {address!r}.")
    if not (target.is_local or target.is_named):
        endpoints(address)  # Refuses a malformed address now, before anything waits for it.
    if _means_local_tpu(attached, address):
        return Target("local", "this machine", attached)
    return target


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
