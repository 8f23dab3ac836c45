"""Writes the trainer's own compiled step into a folder, for run_step.py on a machine that has only JAX.

  python tools/benchmarks/write_step.py FOLDER [--exact] [the trainer's flags]

The default is ResNet-50 in bfloat16 at batch 256. The folder takes about 2 MB: it has each array's mean and deviation,
from which the runner draws its own. --exact adds the arrays themselves, and TensorFlow's losses on them.
"""

import json
import os
import sys
from collections.abc import Sequence

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

import numpy as np

from resnet import resnet_main
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, run_command
from resnet.settings.params import SCHEMA

_DEFAULTS = {"train_batch_size": 256, "precision": "bfloat16", "transpose_input": False, "jit_compile": True}
_CHECKED_STEPS = 3


def run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        raise UserError(__doc__)
    folder, flags = arguments[0], [flag for flag in arguments[1:] if flag != "--exact"]
    params = SCHEMA.build(_DEFAULTS | resnet_main.read_flags(flags))
    runtime.tensorflow()
    from resnet.training import lowering

    steps = lowering.Steps(params, 1)
    step, total = steps.training(), steps.step.totals[0]
    values, losses = step.values(), list[float]()
    os.makedirs(folder, exist_ok=True)
    with open(os.path.join(folder, "step.mlir"), "w") as file:
        file.write(step.text)
    if "--exact" in arguments:
        np.savez(os.path.join(folder, "arguments.npz"), *values)
        for _ in range(_CHECKED_STEPS):
            step()
            losses.append(float(total) - sum(losses))
    description = {
        "title": f"{params.describe_network()}, {params.precision}, {params.image_size} px",
        "peer": {"depth": params.resnet_depth, "size": params.image_size, "batch": params.train_batch_size},
        "flops": steps.step.flops,
        "loss_argument": step.place_of(total),
        "losses": losses,
        "arguments": [[float(f(value)) for f in (np.mean, np.std, np.max)] for value in values],
    }
    with open(os.path.join(folder, "step.json"), "w") as file:
        json.dump(description, file)
    console.info(f"Wrote {folder}. Run it with: python tools/benchmarks/run_step.py {folder}")


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
