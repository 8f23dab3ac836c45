"""Creates, lists and deletes TPU VMs."""

import argparse
import json
from typing import Any

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.tools.cloud_tools import actions, programs, tpu_types
from resnet.tools.cloud_tools.actions import CommandResult
from resnet.tools.cloud_tools.prices import Prices

_TPU_VM = ("compute", "tpus", "tpu-vm")
_QUEUE = ("compute", "tpus", "queued-resources")


def add_commands(commands: Any) -> None:
    group = actions.add_group(commands, "vm", __doc__)

    parser = actions.add_action(group, "create", "Creates a TPU VM.", _create)
    parser.add_argument("name", type=actions.RESOURCE_NAME)
    actions.add_zone_and_project(parser)
    actions.add_prices(parser)
    parser.add_argument("--tpu_type", required=True, help="such as v2-8")
    parser.add_argument("--spot", action="store_true", help="cheaper, and may be taken away at any time")
    parser.add_argument("--queued", action="store_true", help="wait in Google's queue for one, as it advises for v5e")
    parser.add_argument("--runtime_version", help="the VM's software (default: the base image of that generation)")

    description = "Lists a zone's TPU VMs, and what they cost. It changes nothing."
    parser = actions.add_command(group, "list", description, _list)
    actions.add_zone_and_project(parser)
    actions.add_prices(parser)
    parser.add_argument("--queued", action="store_true", help="list the requests in the queue instead")

    parser = actions.add_action(group, "delete", "Deletes a TPU VM with its boot disk.", _delete)
    parser.add_argument("name", type=actions.RESOURCE_NAME)
    actions.add_zone_and_project(parser)
    parser.add_argument("--queued", action="store_true", help="it was created with --queued: delete its request too")


def _create(flags: argparse.Namespace) -> CommandResult:
    tpu = tpu_types.parse(flags.tpu_type)
    if tpu.hosts > 1 and not flags.runtime_version:
        console.notice(
            f"{tpu.name} is a pod of {tpu.hosts} hosts, and its image starts no TensorFlow worker. Install with "
            "`make install-tpu`, which brings JAX, and run the same command on every host (ssh --worker=all)."
        )
    accelerator = f"--accelerator-type={tpu.name}"
    version = flags.runtime_version or tpu.runtime_version
    ssh = " ".join(programs.gcloud_command(flags, [*_TPU_VM, "ssh", flags.name]))
    if flags.queued:
        words = [*_QUEUE, "create", flags.name, f"--node-id={flags.name}", accelerator, f"--runtime-version={version}"]
        next_step = f"To log in, once `vm list` shows it: {ssh}"
    else:
        words = [*_TPU_VM, "create", flags.name, accelerator, f"--version={version}"]
        next_step = f"To log in: {ssh}"
    if flags.spot:
        words.append("--spot")
    command = programs.gcloud_command(flags, words)
    price = Prices(flags.prices).per_hour(tpu, spot=flags.spot)
    cost = f"It costs about ${price:,.2f} an hour, or ${24 * price:,.0f} a day, busy or idle, until it is deleted."
    return actions.run_if_confirmed(flags, [command], cost=cost, next_step=next_step, dollars_per_hour=price)


def _describe(node: dict[str, Any], prices: Prices) -> dict[str, Any]:
    """Returns what is listed of one of gcloud's nodes."""
    scheduling = node.get("schedulingConfig", {})
    spot = bool(scheduling.get("spot") or scheduling.get("preemptible"))
    tpu_type = node.get("acceleratorType", "")
    try:
        price = prices.per_hour(tpu_types.parse(tpu_type), spot=spot)
    except UserError:  # A generation that this release does not know.
        price = None
    return {
        "name": node["name"].rpartition("/")[2],
        "tpu_type": tpu_type,
        "state": node.get("state", ""),
        "spot": spot,
        "dollars_per_hour": price,
    }


def _requested_node(request: dict[str, Any]) -> dict[str, Any]:
    """Returns a queued request in the form of the node that it asks for."""
    return {
        **request["tpu"]["nodeSpec"][0]["node"],
        "name": request["name"],
        "state": request["state"]["state"],
        "schedulingConfig": {"spot": "spot" in request},
    }


def _list(flags: argparse.Namespace) -> CommandResult:
    prices = Prices(flags.prices)
    resource = _QUEUE if flags.queued else _TPU_VM
    output = programs.output_of(programs.gcloud_command(flags, [*resource, "list", "--format=json"]))
    try:
        nodes = json.loads(output or "[]")
        if flags.queued:
            nodes = [_requested_node(request) for request in nodes]
        vms = [_describe(node, prices) for node in nodes]
    except (ValueError, LookupError, AttributeError, TypeError):
        raise UserError(f"gcloud's answer is not a list of TPUs: {output[:200]!r}") from None
    if not vms:
        kind = "queued request" if flags.queued else "TPU VM"
        return CommandResult({"vms": []}, f"There is no {kind} in {flags.zone}.")
    rows = [("name", "type", "state", "", "$ an hour while it runs")]
    for vm in vms:
        spot = "spot" if vm["spot"] else ""
        price = f"{vm['dollars_per_hour']:,.2f}" if vm["dollars_per_hour"] else "?"
        rows.append((vm["name"], vm["tpu_type"], vm["state"], spot, price))
    return CommandResult({"vms": vms}, actions.table(rows))


def _delete(flags: argparse.Namespace) -> CommandResult:
    if flags.queued:
        words = [*_QUEUE, "delete", flags.name, "--force", "--quiet"]
    else:
        words = [*_TPU_VM, "delete", flags.name, "--quiet"]
    cost = "Its charges end, and what is on its boot disk is lost. Buckets and other disks stay, and are charged."
    return actions.run_if_confirmed(flags, [programs.gcloud_command(flags, words)], cost=cost)
