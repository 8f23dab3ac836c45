"""Compiles the training and evaluation steps with the real TPU compiler, on a machine that has no TPU.

  make tpu-compile

Any other flag is the trainer's. It shows whether a recipe compiles for a TPU, and whether it fits one's memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet import resnet_main, setting_checks
from resnet.common import console, runtime
from resnet.common.errors import UserError, run_command
from resnet.resnet_params import SCHEMA, Params

_TOPOLOGIES = {"v2-8": ("v2:2x2", 8), "v3-8": ("v3:2x2", 8), "v4-8": ("v4:2x2x1", 4), "v5litepod-4": ("v5e:2x2", 4)}


def stablehlo(params: Params, replicas: int) -> dict[str, str]:
    """One replica's steps, as the trainer builds them. The sum of gradients across replicas is not part of them."""
    runtime.tensorflow()
    from resnet import lowering

    steps = lowering.Steps(params, replicas)
    return {"training": steps.training().text, "evaluation": steps.evaluation().text}


def _run() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--accelerator_type", default="v2-8", choices=_TOPOLOGIES)
    parser.add_argument("--jax_python", required=True, help="the Python of an environment that has jax and libtpu")
    arguments, trainer_flags = parser.parse_known_args()
    topology, replicas = _TOPOLOGIES[arguments.accelerator_type]
    given = resnet_main.read_flags(trainer_flags)
    params = SCHEMA.build(({"optimizer": "lars"} if given.get("enable_lars") else {}) | given)
    setting_checks.refuse_unsupported(params)
    environment = os.environ | {"TPU_ACCELERATOR_TYPE": arguments.accelerator_type}
    script = os.path.join(os.path.dirname(os.path.realpath(__file__)), "tpu_compile_jax.py")
    with tempfile.TemporaryDirectory() as folder:
        for name, text in stablehlo(params, replicas).items():
            path = os.path.join(folder, f"{name}.mlir")
            with open(path, "w") as file:
                file.write(text)
            console.info(f"{params.describe_network()}, {params.precision}, {arguments.accelerator_type}, {name} step:")
            if subprocess.run([arguments.jax_python, script, path, topology], env=environment, check=False).returncode:
                raise UserError(f"The {name} step did not compile.")


if __name__ == "__main__":
    run_command(_run)
