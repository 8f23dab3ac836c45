"""Plans a run on a Cloud TPU, checks a machine, rents one, and keeps a job going on it."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet.common.base import console
from resnet.common.base.errors import run_command
from resnet.tools.cloud_tools import disk, doctor, jobs, plan, vm


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the subcommand's flags. `run` is its function, and `trainer_flags` are those that it passes on."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (plan, doctor, vm, disk, jobs):
        module.add_commands(commands)
    flags, unknown = parser.parse_known_args(arguments)
    if unknown and not flags.takes_trainer_flags:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    flags.trainer_flags = [argument for argument in unknown if argument != "--"]
    return flags


def run(arguments: Sequence[str]) -> bool:
    """Runs a subcommand and prints its result. Returns whether it succeeded."""
    flags = _parse(arguments)
    message_stream = sys.stderr if flags.json else sys.stdout
    with contextlib.redirect_stdout(message_stream):
        result = flags.run(flags)
    if result is None:
        return True
    if flags.json:
        print(json.dumps(result.data, indent=1))
    else:
        console.info(result.text)
    return not result.failed


def _run_and_exit() -> None:
    succeeded = run(sys.argv[1:])
    sys.exit(0 if succeeded else 1)


def main() -> None:
    run_command(_run_and_exit)


if __name__ == "__main__":
    main()
