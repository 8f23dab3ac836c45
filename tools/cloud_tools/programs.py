"""Runs other programs. No shell ever reads their arguments."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence

import resnet
from resnet.common.base.errors import UserError

PACKAGE_PARENT = os.path.dirname(os.path.dirname(resnet.__file__))  # The folder from which `resnet` is imported.
_STDERR_DESCRIPTOR = 2
_INSTALL_HINTS = {"gcloud": "Install the Google Cloud CLI, and run: gcloud init", "kaggle": "Run: pip install kaggle"}


def python_path() -> str:
    """Returns the PYTHONPATH with which a child process finds this very package."""
    inherited = os.environ.get("PYTHONPATH")
    return PACKAGE_PARENT + os.pathsep + inherited if inherited else PACKAGE_PARENT


def gcloud_command(flags: argparse.Namespace, words: Sequence[str]) -> list[str]:
    """Returns the command `gcloud WORDS`, for the zone and the project in `flags`."""
    command = ["gcloud", *words, f"--zone={flags.zone}"]
    if flags.project:
        command.append(f"--project={flags.project}")
    return command


def _run(command: Sequence[str], stdout: int) -> subprocess.CompletedProcess[str]:
    program = command[0]
    if shutil.which(program) is None:
        raise UserError(f"{program} is not installed. {_INSTALL_HINTS.get(program, '')}".strip())
    sys.stderr.flush()
    result = subprocess.run(command, stdout=stdout, text=True, check=False)
    if result.returncode:
        raise UserError(f"This ended with status {result.returncode}: {shlex.join(command)}")
    return result


def run(command: Sequence[str]) -> None:
    """Runs a program, whose output goes to stderr. Raises UserError if it is missing or fails."""
    _run(command, stdout=_STDERR_DESCRIPTOR)


def output_of(command: Sequence[str]) -> str:
    """Returns what a program prints. Raises UserError if it is missing or fails."""
    return _run(command, stdout=subprocess.PIPE).stdout
