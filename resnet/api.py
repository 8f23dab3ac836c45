"""The Python interface. See docs/python.md."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

from resnet import resnet_main
from resnet.catalog.backbones import register_backbone
from resnet.common.base import runtime
from resnet.common.base.errors import Stopped, UserError, run_command
from resnet.common.devices import tpu_detection
from resnet.common.engines import choice
from resnet.estimator import Estimator
from resnet.predictor import BadImageError, Prediction
from resnet.settings import commands
from resnet.startup.job import Hook

__all__ = ["BadImageError", "Estimator", "Hook", "Prediction", "Stopped", "UserError", "main", "register_backbone"]


def _prepare_for_an_attached_tpu() -> None:
    with contextlib.suppress(UserError):  # The run itself reports a TPU that cannot be used.
        tpu = tpu_detection.find("", search=True)
        if tpu and choice.for_tpu("auto", tpu).engine == choice.TENSORFLOW:
            tpu_detection.prepare_environment(tpu)


# TensorFlow reads its tuning and the kind of TPU once, and the user's script is about to import it.
_prepare_for_an_attached_tpu()
runtime.use_tf_keras()
runtime.tensorflow()


def main(arguments: Sequence[str] | None = None, model_fn: Callable[[Any], Any] | None = None) -> None:
    """Runs the trainer's command line. `model_fn` takes the trainer's own spec, and returns the one to use."""
    flags = sys.argv[1:] if arguments is None else arguments
    functions = {"model_fn": commands.name_of(model_fn, "model_fn")} if model_fn else {}
    caller = commands.this_process() if arguments is None else commands.Caller((), functions)
    run_command(lambda: resnet_main.run(flags, reconnect=arguments is None, model_fn=model_fn, caller=caller))
