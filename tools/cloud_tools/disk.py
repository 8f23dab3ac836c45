"""Creates, attaches, formats, mounts and deletes a persistent disk; finds a Kaggle data set's bucket."""

import argparse
import json
import os
import shutil
import stat
from typing import Any

from resnet.common.base.errors import UserError, some
from resnet.tools.cloud_tools import actions, kaggle
from resnet.tools.cloud_tools.actions import Facts
from resnet.tools.cloud_tools.estimate import Prices

_BLANK_BYTES = 2**20
_FREE = "This costs nothing."


def add_to(commands: Any) -> None:
    group = actions.add_group(commands, "disk", __doc__)
    create = actions.add_action(group, "create", "Creates a disk.", _create)
    attach = actions.add_action(group, "attach", "Attaches a disk to a TPU VM.", _attach)
    formatting = actions.add_action(group, "format", "On the VM: makes a file system on a disk that is blank.", _format)
    mount = actions.add_action(group, "mount", "On the VM: mounts a disk, for this user to write.", _mount)
    delete = actions.add_action(group, "delete", "Deletes a disk with all that is on it.", _delete)
    kaggle.add_to(group)
    for parser in (create, attach, delete):
        parser.add_argument("name", type=actions.NAME)
        actions.add_place(parser)
    for parser in (formatting, mount):
        parser.add_argument("device", type=os.path.abspath, help="such as /dev/disk/by-id/google-persistent-disk-1")
    for parser in (attach, mount):
        parser.add_argument("--read_only", action="store_true", help="as several hosts must share a disk")
    create.add_argument("--size_gb", required=True, type=actions.matching(r"[1-9]\d{1,4}", "a size from 10 GB on"))
    create.add_argument(
        "--type", default="pd-balanced", type=actions.NAME, help="default: pd-balanced; a v6e needs hyperdisk-balanced"
    )
    create.add_argument("--prices", help="a YAML file of prices that replace the built-in ones")
    attach.add_argument("--vm", required=True, type=actions.NAME)
    mount.add_argument("folder", type=os.path.abspath)


def _create(flags: argparse.Namespace) -> Facts:
    price = Prices(flags.prices).per_month("disk", int(flags.size_gb))
    command = actions.gcloud(
        flags, "compute", "disks", "create", flags.name, f"--size={flags.size_gb}GB", f"--type={flags.type}"
    )
    cost = f"At an SSD's price it costs ${price:,.2f} a month, attached or not, until it is deleted."
    return actions.offer(flags, [command], cost, dollars_per_month=price)


def _attach(flags: argparse.Namespace) -> Facts:
    options = (f"--disk={flags.name}", f"--mode={'read-only' if flags.read_only else 'read-write'}")
    command = actions.gcloud(flags, "alpha", "compute", "tpus", "tpu-vm", "attach-disk", flags.vm, *options)
    return actions.offer(flags, [command], _FREE, "On the VM, find it with: ls -l /dev/disk/by-id")


def _delete(flags: argparse.Namespace) -> Facts:
    command = actions.gcloud(flags, "compute", "disks", "delete", flags.name, "--quiet")
    return actions.offer(flags, [command], "Its charges end, and all that is on it is lost.")


def _tool(name: str, with_sudo: bool) -> list[str]:
    path = shutil.which(name, path=os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"]))
    if path is None:
        raise UserError(f"{name} is not installed, so the disk is left alone.")
    return ["sudo", path] if with_sudo and os.geteuid() != 0 else [path]


def _require_disk(device: str) -> None:
    if not os.path.exists(device) or not (os.path.isfile(device) or stat.S_ISBLK(os.stat(device).st_mode)):
        raise UserError(f"{device} is not a disk. List them with: ls -l /dev/disk/by-id")


def _require_blank(device: str, with_sudo: bool) -> None:
    """Any doubt refuses. wipefs knows file systems, partition tables, RAID and encryption; zeros rule out the rest."""
    answer = actions.execute([*_tool("wipefs", with_sudo), "--no-act", "--json", device], capture=True)
    try:
        found = [signature["type"] for signature in json.loads(answer)["signatures"]] if answer.strip() else []
    except (ValueError, KeyError, TypeError):
        found = ["something that wipefs does not name"]
    if not found:
        dump = [*_tool("od", with_sudo), "--address-radix=n", "--format=x1", f"--read-bytes={_BLANK_BYTES}", device]
        found = [] if set(actions.execute(dump, capture=True).split()) <= {"00", "*"} else ["data of an unknown kind"]
    if found:
        raise UserError(
            f"{device} is not blank: it holds {some(dict.fromkeys(found))}. It is left as it is; try `disk mount`."
        )


def _format(flags: argparse.Namespace) -> Facts:
    _require_disk(flags.device)
    with_sudo = not os.access(flags.device, os.R_OK | os.W_OK)
    _require_blank(flags.device, with_sudo)
    options = ("-q", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0,discard")
    return actions.offer(
        flags, [[*_tool("mkfs.ext4", with_sudo), *options, flags.device]], f"The disk is blank. {_FREE}"
    )


def _mount(flags: argparse.Namespace) -> Facts:
    _require_disk(flags.device)
    if os.path.ismount(flags.folder) or (os.path.lexists(flags.folder) and os.listdir(flags.folder)):
        raise UserError(f"{flags.folder} is in use, and a mount would hide what is there. Choose an empty folder.")
    options = "ro,noload" if flags.read_only else "discard,defaults"
    commands = [[*_tool("mkdir", True), "-p", flags.folder]]
    commands.append([*_tool("mount", True), "-o", options, flags.device, flags.folder])
    if not flags.read_only:
        commands.append([*_tool("chown", True), f"{os.getuid()}:{os.getgid()}", flags.folder])
    return actions.offer(flags, commands, _FREE, "After a reboot, mount it again.")
