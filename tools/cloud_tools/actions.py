"""What the subcommands share: parsers, facts that print as text or JSON, and commands that run only with --yes.

Those cost money or change a disk, so they are shown first. No shell ever reads them.
"""

import argparse
import dataclasses
import itertools
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from resnet.common.base import console
from resnet.common.base.errors import UserError

Command = Sequence[str]
_HOW_TO_GET = {"gcloud": "Install the Google Cloud CLI, and run: gcloud init", "kaggle": "Run: pip install kaggle"}


@dataclasses.dataclass(frozen=True)
class Facts:
    data: dict[str, Any]
    text: str
    failed: bool = False


def add_parser(
    commands: Any,
    name: str,
    description: str | None,
    run: Callable[[argparse.Namespace], Facts | None],
    takes_trainer_flags: bool = False,
    prints_facts: bool = True,
) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=description, description=description, allow_abbrev=False
    )
    parser.set_defaults(run=run, takes_trainer_flags=takes_trainer_flags, json=False)
    if prints_facts:
        parser.add_argument("--json", action="store_true", help="print one JSON object, and messages to stderr")
    return parser


def add_group(commands: Any, name: str, description: str) -> Any:
    return commands.add_parser(name, help=description, description=description).add_subparsers(
        required=True, dest="action"
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in itertools.zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def matching(pattern: str, what: str) -> Callable[[str], str]:
    """An argparse type. It also keeps a value from being read as a flag."""

    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not {what}")
        return text

    return checked


NAME = matching(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", "a name: small letters, digits and dashes, from a letter")


def add_action(
    commands: Any, name: str, description: str, run: Callable[[argparse.Namespace], Facts]
) -> argparse.ArgumentParser:
    parser = add_parser(commands, name, description, run)
    parser.add_argument("--yes", action="store_true", help="do it; without this, only show what would be run")
    return parser


def add_place(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zone", "--tpu_zone", required=True, type=NAME, help="such as us-central1-b")
    parser.add_argument(
        "--project", "--gcp_project", type=matching(r"[a-z0-9][-a-z0-9.:]*", "a project"), help="default: gcloud's"
    )


def gcloud(flags: argparse.Namespace, *words: str) -> list[str]:
    return ["gcloud", *words, f"--zone={flags.zone}", *([f"--project={flags.project}"] if flags.project else [])]


def execute(command: Command, capture: bool = False) -> str:
    """What the program prints goes to stderr, unless it is captured and returned."""
    if shutil.which(command[0]) is None:
        raise UserError(f"{command[0]} is not installed. {_HOW_TO_GET.get(command[0], '')}".strip())
    sys.stderr.flush()
    result = subprocess.run(command, stdout=subprocess.PIPE if capture else 2, text=True, check=False)
    if result.returncode:
        raise UserError(f"This ended with status {result.returncode}: {shlex.join(command)}")
    return result.stdout or ""


def offer(flags: argparse.Namespace, commands: Sequence[Command], cost: str, then: str = "", **facts: Any) -> Facts:
    console.info("\n".join([*map(shlex.join, commands), cost]))
    for command in commands if flags.yes else ():
        execute(command)
    text = f"Done. {then}".strip() if flags.yes else "Nothing was run. To run it, add --yes."
    return Facts({"commands": commands, "ran": flags.yes, "cost": cost, **facts}, text)
