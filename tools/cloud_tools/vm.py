"""Creates, lists and deletes TPU VMs."""

import argparse
import contextlib
import json
from typing import Any

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.tools.cloud_tools import actions, tpu_types
from resnet.tools.cloud_tools.actions import Facts
from resnet.tools.cloud_tools.estimate import Prices

_TPU_VM, _QUEUE = ("compute", "tpus", "tpu-vm"), ("compute", "tpus", "queued-resources")


def add_to(commands: Any) -> None:
    group = actions.add_group(commands, "vm", __doc__)
    create = actions.add_action(group, "create", "Creates a TPU VM.", _create)
    listing = actions.add_parser(
        group, "list", "Lists a zone's TPU VMs, and what they cost. It changes nothing.", _list
    )
    delete = actions.add_action(group, "delete", "Deletes a TPU VM with its boot disk.", _delete)
    for parser in (create, delete):
        parser.add_argument("name", type=actions.NAME)
    for parser in (create, listing, delete):
        actions.add_place(parser)
    for parser in (create, listing):
        parser.add_argument("--prices", help="a YAML file of prices that replace the built-in ones")
    create.add_argument("--tpu_type", required=True, help="such as v2-8")
    create.add_argument("--spot", action="store_true", help="cheaper, and may be taken away at any time")
    create.add_argument("--queued", action="store_true", help="wait in Google's queue for one, as it advises for v5e")
    delete.add_argument("--queued", action="store_true", help="it was created with --queued: delete its request too")
    listing.add_argument("--queued", action="store_true", help="list the requests in the queue instead")
    create.add_argument("--runtime_version", help="the VM's software (default: the base image of that generation)")


def _create(flags: argparse.Namespace) -> Facts:
    tpu = tpu_types.parse(flags.tpu_type)
    kind, version = f"--accelerator-type={tpu.name}", flags.runtime_version or tpu.runtime_version
    command = [*_TPU_VM, "create", flags.name, kind, f"--version={version}"]
    if flags.queued:
        command = [*_QUEUE, "create", flags.name, f"--node-id={flags.name}", kind, f"--runtime-version={version}"]
    if tpu.hosts > 1 and not flags.runtime_version:
        console.notice(
            f"{tpu.name} is a pod of {tpu.hosts} hosts, and its image starts no TensorFlow worker. Install with "
            "`make install-tpu`, which brings JAX, and run the same command on every host (ssh --worker=all)."
        )
    price, log_in = Prices(flags.prices).per_hour(tpu, flags.spot), actions.gcloud(flags, *_TPU_VM, "ssh", flags.name)
    return actions.offer(
        flags,
        [actions.gcloud(flags, *command, *["--spot"] * flags.spot)],
        f"It costs about ${price:,.2f} an hour, or ${24 * price:,.0f} a day, busy or idle, until it is deleted.",
        f"To log in{', once `vm list` shows it' * flags.queued}: {' '.join(log_in)}",
        dollars_per_hour=price,
    )


def _described(node: dict[str, Any], prices: Prices) -> dict[str, Any]:
    scheduling, kind, price = node.get("schedulingConfig", {}), node.get("acceleratorType", ""), None
    spot = bool(scheduling.get("spot") or scheduling.get("preemptible"))
    with contextlib.suppress(UserError):  # A generation that this release does not know.
        price = prices.per_hour(tpu_types.parse(kind), spot)
    name = node["name"].rpartition("/")[2]
    return {"name": name, "tpu_type": kind, "state": node.get("state", ""), "spot": spot, "dollars_per_hour": price}


def _as_node(request: dict[str, Any]) -> dict[str, Any]:
    node = request["tpu"]["nodeSpec"][0]["node"]
    return node | {
        "name": request["name"],
        "state": request["state"]["state"],
        "schedulingConfig": {"spot": "spot" in request},
    }


def _list(flags: argparse.Namespace) -> Facts:
    prices = Prices(flags.prices)
    answer = actions.execute(
        actions.gcloud(flags, *(_QUEUE if flags.queued else _TPU_VM), "list", "--format=json"), capture=True
    )
    try:
        found = [_described(_as_node(node) if flags.queued else node, prices) for node in json.loads(answer or "[]")]
    except (ValueError, LookupError, AttributeError, TypeError):
        raise UserError(f"gcloud's answer is not a list of TPUs: {answer[:200]!r}") from None
    rows = [("name", "type", "state", "", "$ an hour while it runs")]
    for vm in found:
        price = f"{vm['dollars_per_hour']:,.2f}" if vm["dollars_per_hour"] else "?"
        rows.append((vm["name"], vm["tpu_type"], vm["state"], "spot" * vm["spot"], price))
    text = actions.table(rows)
    return Facts(
        {"vms": found},
        text if found else f"There is no {'queued request' if flags.queued else 'TPU VM'} in {flags.zone}.",
    )


def _delete(flags: argparse.Namespace) -> Facts:
    command = [*_QUEUE, "delete", flags.name, "--force"] if flags.queued else [*_TPU_VM, "delete", flags.name]
    return actions.offer(
        flags,
        [actions.gcloud(flags, *command, "--quiet")],
        "Its charges end, and what is on its boot disk is lost. Buckets and other disks stay, and are charged.",
    )
