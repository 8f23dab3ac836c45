"""What every subcommand has in common: its parser, and facts that print as text or as JSON."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any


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
