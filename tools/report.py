"""Builds report.html again from a model folder, or one page that compares several, or exports. It needs no TensorFlow.

python tools/report.py run
python tools/report.py run_a run_b --output=comparison.html
python tools/report.py run run/export/1/model_int8.tflite
"""

import argparse
import os
import sys
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet.common.base import console
from resnet.common.base.errors import run_command
from resnet.common.storage import files
from resnet.report import comparison, page


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", metavar="MODEL_DIR")
    parser.add_argument("--model_dir", action="append", default=[], help="the same as giving MODEL_DIR")
    parser.add_argument("--output", help="default: MODEL_DIR/report.html for one run, comparison.html for several")
    flags = parser.parse_intermixed_args(arguments)
    folders = flags.folders + flags.model_dir
    if not folders:
        parser.error("give a model folder")
    runs = page.read_runs(folders)
    is_one_folder = len(runs) == 1 and files.is_dir(files.absolute(folders[0]))
    path = flags.output or (files.join(folders[0], page.FILE_NAME) if is_one_folder else "comparison.html")
    page.write_runs(runs, path)
    if len(runs) > 1:
        console.info(comparison.compare(runs).sentence)
    elif runs[0].diagnosis:
        runs[0].diagnosis.show()
    console.info(f"Wrote {path}.")


def main() -> None:
    run_command(lambda: run(sys.argv[1:]))


if __name__ == "__main__":
    main()
