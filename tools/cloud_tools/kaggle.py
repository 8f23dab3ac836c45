"""Finds the bucket of a Kaggle data set. Kaggle moves it every few days, and tells only its own notebooks."""

import argparse
import importlib
import importlib.util
import json
import os
import re
import shlex
import tempfile
import uuid
from typing import Any

from resnet.common.base import console, waiting
from resnet.common.base.errors import UserError
from resnet.common.storage import files
from resnet.tools.cloud_tools import actions, programs
from resnet.tools.cloud_tools.actions import CommandResult

_POLL_SECONDS = 10.0
_NOTEBOOK_SLUG = "resnet-trainer-bucket"
_NOTEBOOK_SCRIPT = """from kaggle_datasets import KaggleDatasets

with open({file!r}, "w") as file:
    file.write(KaggleDatasets().get_gcs_path({name!r}))
"""
_DATASET = actions.matching(r"(\w[\w-]*/)?\w[\w-]*", "OWNER/NAME, or a competition's name")
_USER = actions.matching(r"\w[\w-]*", "a user name")


def add_commands(group: Any) -> None:
    parser = actions.add_action(group, "kaggle", "Finds a Kaggle data set's current bucket.", _find_bucket)
    parser.add_argument("dataset", type=_DATASET)
    default_user = os.environ.get("KAGGLE_USERNAME")
    parser.add_argument("--user", type=_USER, default=default_user, help="yours at Kaggle (default: KAGGLE_USERNAME)")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to wait for the notebook")


def _without_owner(dataset: str) -> str:
    return dataset.rpartition("/")[2]


def _ask_this_notebook(dataset: str) -> Any:
    """Returns what Kaggle's client gives for the data set: a bucket, or a local folder."""
    try:
        client = importlib.import_module("kaggle_datasets").KaggleDatasets()
        return client.get_gcs_path(_without_owner(dataset))
    except Exception as error:  # Its errors are its own.
        raise UserError(f"Kaggle gave no bucket ({error}). Add the data set to this notebook.") from None


def _write_notebook(folder: str, kernel: str, dataset: str, answer_file: str) -> None:
    sources_key = "dataset_sources" if "/" in dataset else "competition_sources"
    metadata = {
        "id": kernel,
        "title": _NOTEBOOK_SLUG,
        "code_file": "script.py",
        "language": "python",
        "kernel_type": "script",
        sources_key: [dataset],
        "is_private": "true",
        "enable_internet": "true",
    }
    script = _NOTEBOOK_SCRIPT.format(file=answer_file, name=_without_owner(dataset))
    files.write_text(os.path.join(folder, "kernel-metadata.json"), json.dumps(metadata))
    files.write_text(os.path.join(folder, "script.py"), script)


def _ask_a_new_notebook(flags: argparse.Namespace, folder: str) -> str | None:
    """Returns the notebook's answer, which is empty if it gave none; or None on a dry run."""
    kernel = f"{flags.user}/{_NOTEBOOK_SLUG}"
    answer_file = f"bucket-{uuid.uuid4().hex[:8]}.txt"  # Not an earlier run's.
    _write_notebook(folder, kernel, flags.dataset, answer_file)
    push = ["kaggle", "kernels", "push", "-p", folder]
    status = ["kaggle", "kernels", "status", kernel]
    fetch = ["kaggle", "kernels", "output", kernel, "-p", folder]
    for command in (push, status, fetch):
        console.info(shlex.join(command))
    console.info(f"This runs a private notebook, {kernel}, in your account. It costs nothing.")
    if not flags.yes:
        return None

    def reason_to_wait() -> str | None:
        state = programs.output_of(status).partition("has status")[2].lower()
        if "error" in state or "cancel" in state:
            raise UserError(f"The notebook {kernel} failed. Check that {flags.dataset} exists and is public.")
        return None if "complete" in state else "it has not ended"

    programs.run(push)
    waiting.until(reason_to_wait, "the notebook", flags.timeout, _POLL_SECONDS)
    programs.run(fetch)
    answer_path = os.path.join(folder, answer_file)
    if not os.path.exists(answer_path):
        return ""
    return files.read_bytes(answer_path).decode(errors="replace").strip()


def _find_bucket(flags: argparse.Namespace) -> CommandResult:
    in_kaggle_notebook = importlib.util.find_spec("kaggle_datasets") is not None
    if in_kaggle_notebook:
        bucket = _ask_this_notebook(flags.dataset)
        if isinstance(bucket, str) and os.path.isdir(bucket):  # A TPU VM reads its own disk, and is given that.
            return CommandResult({"ran": True, "bucket": bucket}, bucket)
    elif not flags.user:
        raise UserError("Outside a Kaggle notebook, give your Kaggle name as --user.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            bucket = _ask_a_new_notebook(flags, folder)
    if bucket is None:
        return CommandResult({"ran": False, "bucket": None}, actions.DRY_RUN_TEXT)
    if not re.fullmatch(r"gs://[\w./-]+", bucket):
        raise UserError(f"Kaggle gave no bucket for {flags.dataset}: {bucket[:100]!r}")
    return CommandResult({"ran": True, "bucket": bucket}, bucket)
