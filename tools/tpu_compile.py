"""Compiles the training and evaluation steps with the real TPU compiler, on a machine that has no TPU.

  make tpu-compile

Any other flag is the trainer's. It shows whether a recipe compiles for a TPU, and whether it fits one's memory.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from typing import Any

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

from resnet import resnet_main, setting_checks
from resnet.common import console, runtime
from resnet.common.errors import UserError, run_command
from resnet.resnet_params import SCHEMA, Params

_TOPOLOGIES = {"v2-8": ("v2:2x2", 8), "v3-8": ("v3:2x2", 8), "v4-8": ("v4:2x2x1", 4), "v5litepod-4": ("v5e:2x2", 4)}


def stablehlo(params: Params, replicas: int) -> dict[str, str]:
    """One replica's steps, as the trainer builds them. The sum of gradients across replicas is not part of them."""
    tf = runtime.tensorflow()
    from resnet.common.estimator import Estimator
    from resnet.common.specs import RunConfig
    from resnet.common.train_loop import TrainLoop
    from resnet.model_fn import IMAGES, POSITION, TRANSPOSED_IMAGES, Classifier

    def batch(global_size: int, side: int) -> tuple[Any, Any]:
        count = global_size // replicas
        key, shape = (
            (TRANSPOSED_IMAGES, [side, side, 3, count]) if params.transpose_input else (IMAGES, [count, side, side, 3])
        )
        return {key: tf.zeros(shape, tf.uint8)}, tf.zeros([count], tf.int32)

    def lowered(step: Any, *arguments: Any) -> str:
        function = tf.function(step, jit_compile=True, autograph=False)
        return str(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))

    config = RunConfig(params.train_batch_size, params.eval_batch_size)
    estimator = Estimator(Classifier(params).model_fn, "", config, params)
    loop = TrainLoop(estimator.spec, estimator.spec.phases[-1], config)
    images, targets = batch(params.train_batch_size, max(params.train_image_sizes, default=params.image_size))
    if params.mixup_alpha or params.cutmix_alpha:
        targets = tf.one_hot(targets, params.num_label_classes)
    features, labels = batch(params.eval_batch_size, params.image_size)
    return {
        "training": lowered(loop.step, images | {POSITION: tf.constant(0, tf.int64)}, targets, tf.constant(0.1)),
        "evaluation": lowered(estimator.eval_step, features, labels, tf.ones(labels.shape)),
    }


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
