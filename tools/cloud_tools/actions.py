"""What the subcommands share: their parsers, results that print as text or JSON, and actions.

An action costs money or changes a disk, so its commands are shown first, and run only with --yes.
"""

import argparse
import dataclasses
import itertools
import re
import shlex
from collections.abc import Callable, Sequence
from typing import Any

from resnet.common.base import console
from resnet.tools.cloud_tools import programs

DRY_RUN_TEXT = "Nothing was run. To run it, add --yes."


@dataclasses.dataclass(frozen=True)
class CommandResult:
    """`data` is printed with --json, and `text` without. `failed` makes the exit status 1."""

    data: dict[str, Any]
    text: str
    failed: bool = False


def matching(pattern: str, description: str) -> Callable[[str], str]:
    """Returns an argparse type that takes only such text. That also keeps another program from reading it as a flag."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise argparse.ArgumentTypeError(f"{text!r} is not {description}")
        return text

    return check


RESOURCE_NAME = matching(
    r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", "a name of lowercase letters, digits and dashes that starts with a letter"
)
_PROJECT_ID = matching(r"[a-z0-9][-a-z0-9.:]*", "a project")


def add_group(commands: Any, name: str, description: str | None) -> Any:
    """Adds a command such as `vm`, and returns the object to which its own subcommands are added."""
    parser = commands.add_parser(name, help=description, description=description)
    return parser.add_subparsers(required=True, dest="action")


def add_command(
    commands: Any,
    name: str,
    description: str | None,
    run: Callable[[argparse.Namespace], CommandResult | None],
    *,
    takes_trainer_flags: bool = False,
    has_json: bool = True,
) -> argparse.ArgumentParser:
    """Adds a subcommand that `run` carries out, and returns its parser."""
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=description, description=description, allow_abbrev=False
    )
    parser.set_defaults(run=run, takes_trainer_flags=takes_trainer_flags, json=False)
    if has_json:
        parser.add_argument("--json", action="store_true", help="print one JSON object, and messages to stderr")
    return parser


def add_action(
    commands: Any, name: str, description: str, run: Callable[[argparse.Namespace], CommandResult]
) -> argparse.ArgumentParser:
    """Adds a subcommand that is a dry run without --yes, and returns its parser."""
    parser = add_command(commands, name, description, run)
    parser.add_argument("--yes", action="store_true", help="do it; without this, only show what would be run")
    return parser


def add_zone_and_project(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zone", "--tpu_zone", required=True, type=RESOURCE_NAME, help="such as us-central1-b")
    parser.add_argument("--project", "--gcp_project", type=_PROJECT_ID, help="default: gcloud's")


def add_prices(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prices", help="a YAML file of prices that replace the built-in ones")


def run_if_confirmed(
    flags: argparse.Namespace, commands: Sequence[Sequence[str]], *, cost: str, next_step: str = "", **json_fields: Any
) -> CommandResult:
    """Shows the commands and what they cost, and runs them if --yes was given."""
    for command in commands:
        console.info(shlex.join(command))
    console.info(cost)
    data = {"commands": commands, "ran": flags.yes, "cost": cost, **json_fields}
    if not flags.yes:
        return CommandResult(data, DRY_RUN_TEXT)
    for command in commands:
        programs.run(command)
    return CommandResult(data, f"Done. {next_step}".strip())


def table(rows: Sequence[Sequence[str]]) -> str:
    """Returns the rows in aligned columns. A row may be shorter than the others."""
    columns = itertools.zip_longest(*rows, fillvalue="")
    widths = [max(map(len, column)) for column in columns]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=False)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
