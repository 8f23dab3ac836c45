"""Commands that cost money or change a disk: shown first, and run only with --yes. No shell ever reads them."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import Any

from resnet.common import console
from resnet.common.errors import UserError
from resnet.tools.cloud_tools import output
from resnet.tools.cloud_tools.output import Facts

Command = Sequence[str]
_HOW_TO_GET = {"gcloud": "Install the Google Cloud CLI, and run: gcloud init", "kaggle": "Run: pip install kaggle"}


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
    parser = output.add_parser(commands, name, description, run)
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
