"""The Python interface: the trainer with a backbone or a `model_fn` of your own. See docs/backbones.md."""

import contextlib
import sys
from collections.abc import Sequence

from resnet import resnet_main
from resnet.backbones import register_backbone
from resnet.common import runtime, tpu_detection
from resnet.common.errors import UserError, run_command
from resnet.modes import ModelFn

__all__ = ["main", "register_backbone"]

# TensorFlow reads its tuning and the kind of TPU once, and the user's script is about to import it.
with contextlib.suppress(UserError):  # The run itself reports a TPU that cannot be used.
    if attached := tpu_detection.find("", search=True):
        tpu_detection.prepare_environment(attached)
runtime.tensorflow()


def main(arguments: Sequence[str] | None = None, model_fn: ModelFn | None = None) -> None:
    """Runs the trainer's command line. `model_fn` takes the trainer's own spec, and returns the one to use."""
    flags = sys.argv[1:] if arguments is None else arguments
    run_command(lambda: resnet_main.run(flags, reconnect=arguments is None, model_fn=model_fn))
