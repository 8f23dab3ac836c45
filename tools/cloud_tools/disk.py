"""Creates, attaches, formats, mounts and deletes a persistent disk; finds a Kaggle data set's bucket."""

import argparse
import json
import os
import shutil
import stat
from typing import Any

from resnet.common.base.errors import UserError, short_list
from resnet.tools.cloud_tools import actions, kaggle, programs
from resnet.tools.cloud_tools.actions import CommandResult
from resnet.tools.cloud_tools.prices import Prices

_BYTES_CHECKED_FOR_ZEROS = 2**20
_NO_COST = "This costs nothing."
_DEVICE_HELP = "such as /dev/disk/by-id/google-persistent-disk-1"
_READ_ONLY_HELP = "as several hosts must share a disk"
_SIZE = actions.matching(r"[1-9]\d{1,4}", "a size of 10 GB or more")


def add_commands(commands: Any) -> None:
    group = actions.add_group(commands, "disk", __doc__)

    parser = actions.add_action(group, "create", "Creates a disk.", _create)
    _add_name_and_location(parser)
    parser.add_argument("--size_gb", required=True, type=_SIZE)
    parser.add_argument(
        "--type",
        default="pd-balanced",
        type=actions.RESOURCE_NAME,
        help="default: pd-balanced; a v6e needs hyperdisk-balanced",
    )
    actions.add_prices(parser)

    parser = actions.add_action(group, "attach", "Attaches a disk to a TPU VM.", _attach)
    _add_name_and_location(parser)
    parser.add_argument("--read_only", action="store_true", help=_READ_ONLY_HELP)
    parser.add_argument("--vm", required=True, type=actions.RESOURCE_NAME)

    parser = actions.add_action(group, "format", "On the VM: makes a file system on a disk that is blank.", _format)
    parser.add_argument("device", type=os.path.abspath, help=_DEVICE_HELP)

    parser = actions.add_action(group, "mount", "On the VM: mounts a disk, for this user to write.", _mount)
    parser.add_argument("device", type=os.path.abspath, help=_DEVICE_HELP)
    parser.add_argument("folder", type=os.path.abspath)
    parser.add_argument("--read_only", action="store_true", help=_READ_ONLY_HELP)

    parser = actions.add_action(group, "delete", "Deletes a disk with all that is on it.", _delete)
    _add_name_and_location(parser)

    kaggle.add_commands(group)


def _add_name_and_location(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=actions.RESOURCE_NAME)
    actions.add_zone_and_project(parser)


def _create(flags: argparse.Namespace) -> CommandResult:
    price = Prices(flags.prices).per_month("disk", int(flags.size_gb))
    words = ["compute", "disks", "create", flags.name, f"--size={flags.size_gb}GB", f"--type={flags.type}"]
    command = programs.gcloud_command(flags, words)
    cost = f"At an SSD's price it costs ${price:,.2f} a month, attached or not, until it is deleted."
    return actions.run_if_confirmed(flags, [command], cost=cost, dollars_per_month=price)


def _attach(flags: argparse.Namespace) -> CommandResult:
    mode = "read-only" if flags.read_only else "read-write"
    words = ["alpha", "compute", "tpus", "tpu-vm", "attach-disk", flags.vm, f"--disk={flags.name}", f"--mode={mode}"]
    command = programs.gcloud_command(flags, words)
    next_step = "On the VM, find it with: ls -l /dev/disk/by-id"
    return actions.run_if_confirmed(flags, [command], cost=_NO_COST, next_step=next_step)


def _delete(flags: argparse.Namespace) -> CommandResult:
    command = programs.gcloud_command(flags, ["compute", "disks", "delete", flags.name, "--quiet"])
    return actions.run_if_confirmed(flags, [command], cost="Its charges end, and all that is on it is lost.")


def _system_command(program: str, arguments: list[str], *, as_root: bool) -> list[str]:
    """Returns the command, through sudo where that is needed. Raises UserError if the program is missing."""
    search_path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
    path = shutil.which(program, path=search_path)
    if path is None:
        raise UserError(f"{program} is not installed, so the disk is left alone.")
    if as_root and os.geteuid() != 0:
        return ["sudo", path, *arguments]
    return [path, *arguments]


def _require_disk(device: str) -> None:
    """A file passes too, as the image of a disk."""
    is_block_device = os.path.exists(device) and stat.S_ISBLK(os.stat(device).st_mode)
    if not (is_block_device or os.path.isfile(device)):
        raise UserError(f"{device} is not a disk. List them with: ls -l /dev/disk/by-id")


def _signatures(device: str, as_root: bool) -> list[str]:
    """Returns what wipefs recognises on the disk: file systems, partition tables, RAID and encryption."""
    output = programs.output_of(_system_command("wipefs", ["--no-act", "--json", device], as_root=as_root))
    if not output.strip():
        return []
    try:
        return [signature["type"] for signature in json.loads(output)["signatures"]]
    except (ValueError, KeyError, TypeError):
        return ["something that wipefs does not name"]


def _starts_with_zeros(device: str, as_root: bool) -> bool:
    arguments = ["--address-radix=n", "--format=x1", f"--read-bytes={_BYTES_CHECKED_FOR_ZEROS}", device]
    dump = programs.output_of(_system_command("od", arguments, as_root=as_root))
    return set(dump.split()) <= {"00", "*"}  # A star stands for repeated lines.


def _require_blank(device: str, as_root: bool) -> None:
    """Raises UserError if there is any doubt that the disk is blank."""
    contents = _signatures(device, as_root)
    if not contents and not _starts_with_zeros(device, as_root):
        contents = ["data of an unknown kind"]
    if contents:
        distinct = short_list(dict.fromkeys(contents))
        raise UserError(f"{device} is not blank: it holds {distinct}. It is left as it is; try `disk mount`.")


def _format(flags: argparse.Namespace) -> CommandResult:
    _require_disk(flags.device)
    needs_root = not os.access(flags.device, os.R_OK | os.W_OK)
    _require_blank(flags.device, needs_root)
    arguments = ["-q", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0,discard", flags.device]
    command = _system_command("mkfs.ext4", arguments, as_root=needs_root)
    return actions.run_if_confirmed(flags, [command], cost=f"The disk is blank. {_NO_COST}")


def _mount(flags: argparse.Namespace) -> CommandResult:
    _require_disk(flags.device)
    folder = flags.folder
    if os.path.ismount(folder) or (os.path.lexists(folder) and os.listdir(folder)):
        raise UserError(f"{folder} is in use, and a mount would hide what is there. Choose an empty folder.")
    options = "ro,noload" if flags.read_only else "discard,defaults"
    commands = [
        _system_command("mkdir", ["-p", folder], as_root=True),
        _system_command("mount", ["-o", options, flags.device, folder], as_root=True),
    ]
    if not flags.read_only:
        commands.append(_system_command("chown", [f"{os.getuid()}:{os.getgid()}", folder], as_root=True))
    return actions.run_if_confirmed(flags, commands, cost=_NO_COST, next_step="After a reboot, mount it again.")
