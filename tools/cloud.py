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


def run(arguments: Sequence[str]) -> bool:
    """Returns whether all was well."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (plan, doctor, vm, disk, jobs):
        module.add_to(commands)
    flags, others = parser.parse_known_args(arguments)
    if others and not flags.takes_trainer_flags:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    flags.trainer_flags = [argument for argument in others if argument != "--"]
    with contextlib.redirect_stdout(sys.stderr if flags.json else sys.stdout):
        facts = flags.run(flags)
    if facts is None:
        return True
    if flags.json:
        print(json.dumps(facts.data, indent=1))
    else:
        console.info(facts.text)
    return not facts.failed


def main() -> None:
    run_command(lambda: sys.exit(0 if run(sys.argv[1:]) else 1))


if __name__ == "__main__":
    main()
