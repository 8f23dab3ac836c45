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
from resnet.tools.cloud_tools import actions
from resnet.tools.cloud_tools.actions import Facts

POLL_SECONDS = 10.0
_SLUG = "resnet-trainer-bucket"
_SCRIPT = """from kaggle_datasets import KaggleDatasets

with open({file!r}, "w") as file:
    file.write(KaggleDatasets().get_gcs_path({name!r}))
"""


def add_to(group: Any) -> None:
    parser = actions.add_action(group, "kaggle", "Finds a Kaggle data set's current bucket.", _run)
    parser.add_argument(
        "dataset", type=actions.matching(r"(\w[\w-]*/)?\w[\w-]*", "OWNER/NAME, or a competition's name")
    )
    parser.add_argument(
        "--user",
        type=actions.matching(r"\w[\w-]*", "a user name"),
        default=os.environ.get("KAGGLE_USERNAME"),
        help="yours at Kaggle (default: KAGGLE_USERNAME)",
    )
    parser.add_argument("--timeout", type=float, default=1800, help="seconds to wait for the notebook")


def _through_a_notebook(flags: argparse.Namespace, folder: str) -> str | None:
    kernel, answer = f"{flags.user}/{_SLUG}", f"bucket-{uuid.uuid4().hex[:8]}.txt"  # Not an earlier run's.
    metadata = {"id": kernel, "title": _SLUG, "code_file": "script.py", "language": "python", "kernel_type": "script"}
    sources = {"dataset_sources" if "/" in flags.dataset else "competition_sources": [flags.dataset]}
    options = {"is_private": "true", "enable_internet": "true"}
    files.write_text(os.path.join(folder, "kernel-metadata.json"), json.dumps(metadata | sources | options))
    files.write_text(
        os.path.join(folder, "script.py"), _SCRIPT.format(file=answer, name=flags.dataset.rpartition("/")[2])
    )
    push, status = ["kaggle", "kernels", "push", "-p", folder], ["kaggle", "kernels", "status", kernel]
    fetch = ["kaggle", "kernels", "output", kernel, "-p", folder]
    console.info("\n".join(map(shlex.join, (push, status, fetch))))
    console.info(f"This runs a private notebook, {kernel}, in your account. It costs nothing.")
    if not flags.yes:
        return None

    def obstacle() -> str | None:
        state = actions.execute(status, capture=True).partition("has status")[2].lower()
        if "error" in state or "cancel" in state:
            raise UserError(f"The notebook {kernel} failed. Check that {flags.dataset} exists and is public.")
        return None if "complete" in state else "it has not ended"

    actions.execute(push)
    waiting.until(obstacle, "the notebook", flags.timeout, POLL_SECONDS)
    actions.execute(fetch)
    path = os.path.join(folder, answer)
    return files.read_bytes(path).decode(errors="replace").strip() if os.path.exists(path) else ""


def _run(flags: argparse.Namespace) -> Facts:
    if importlib.util.find_spec("kaggle_datasets"):  # This is one of Kaggle's notebooks.
        try:
            client = importlib.import_module("kaggle_datasets").KaggleDatasets()
            bucket = client.get_gcs_path(flags.dataset.rpartition("/")[2])
        except Exception as error:  # Its errors are its own.
            raise UserError(f"Kaggle gave no bucket ({error}). Add the data set to this notebook.") from None
        if isinstance(bucket, str) and os.path.isdir(bucket):  # A TPU VM reads its own disk, and is given that.
            return Facts({"ran": True, "bucket": bucket}, bucket)
    elif not flags.user:
        raise UserError("Outside a Kaggle notebook, give your Kaggle name as --user.")
    else:
        with tempfile.TemporaryDirectory() as folder:
            bucket = _through_a_notebook(flags, folder)
    if bucket is None:
        return Facts({"ran": False, "bucket": None}, "Nothing was run. To run it, add --yes.")
    if not re.fullmatch(r"gs://[\w./-]+", bucket):
        raise UserError(f"Kaggle gave no bucket for {flags.dataset}: {bucket[:100]!r}")
    return Facts({"ran": True, "bucket": bucket}, bucket)
