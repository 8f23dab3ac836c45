"""Writes the JAX engine's own training step into a folder, for run_step.py on a machine that has only JAX.

  python tools/benchmarks/write_step.py FOLDER [--exact] [the trainer's flags]

The default is ResNet-50 in bfloat16 at batch 256. The folder takes about 2 MB: it has each array's mean and deviation,
from which the runner draws its own. --exact adds the arrays themselves, and TensorFlow's losses on them.
"""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

import numpy as np

from resnet import resnet_main
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError, run_command
from resnet.common.base.runtime import tf
from resnet.settings.params import SCHEMA

_DEFAULTS = {"train_batch_size": 256, "precision": "bfloat16", "transpose_input": False, "jit_compile": True}
_CHECKED_STEPS = 3
_LEARNING_RATE = 0.01


def _random_input(spec: Any, num_classes: int) -> np.ndarray:
    """Returns random pixels or labels, and zeros for any other input."""
    upper_bounds = {"uint8": 256, "int32": num_classes}
    upper_bound = upper_bounds.get(spec.dtype.name, 1)
    return np.random.default_rng(0).integers(0, upper_bound, tuple(spec.shape)).astype(spec.dtype.name)


def _statistics(array: np.ndarray) -> list[Any]:
    """Returns the arguments from which run_step.py makes a random array like this one."""
    return [array.shape, array.dtype.name, float(np.mean(array)), float(np.std(array)), float(np.max(array))]


def _tensorflow_losses(step: Any, batch: Any) -> list[float]:
    """Returns the losses of a few steps on the same batch."""
    train_step = tf.function(step.whole, autograph=False)
    losses = []
    for _ in range(_CHECKED_STEPS):
        step.reset()
        train_step(*batch, tf.constant(_LEARNING_RATE))
        losses.append(float(step.totals[0]))
    return losses


def run(arguments: Sequence[str]) -> None:
    if not arguments or arguments[0].startswith("-"):
        raise UserError(__doc__)
    folder = arguments[0]
    is_exact = "--exact" in arguments
    flags = [argument for argument in arguments[1:] if argument != "--exact"]
    params = SCHEMA.build(_DEFAULTS | resnet_main.read_flags(flags))
    if params.grad_accum_steps > 1:
        raise UserError("The benchmark times whole steps. Leave out --grad_accum_steps.")
    runtime.tensorflow()
    from resnet.training import lowering

    steps = lowering.Steps(params, 1)
    program = steps.training()
    step = steps.lowered.step
    batch = tf.nest.map_structure(lambda spec: _random_input(spec, params.num_label_classes), steps.batch)
    variables = [steps.lowered.value(name) for name in program.variables]
    arrays = tf.nest.flatten(batch) + variables

    os.makedirs(folder, exist_ok=True)
    program.save(os.path.join(folder, "program.json"))
    if is_exact:
        np.savez(os.path.join(folder, "arguments.npz"), *arrays)
    description = {
        "title": f"{params.describe_network()}, {params.precision}, {params.pixels}",
        "peer": {"depth": params.resnet_depth, "size": params.image_size, "batch": params.train_batch_size},
        "flops": step.flops,
        "rate": _LEARNING_RATE,
        "losses": _tensorflow_losses(step, batch) if is_exact else [],
        "arguments": [_statistics(array) for array in arrays],
    }
    with open(os.path.join(folder, "step.json"), "w") as file:
        json.dump(description, file)
    console.info(f"Wrote {folder}. Run it with: python tools/benchmarks/run_step.py {folder}")


if __name__ == "__main__":
    run_command(lambda: run(sys.argv[1:]))
