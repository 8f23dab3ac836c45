"""For `doctor`: `engine_probe.py ENGINE USE_TPU` connects to this host's devices, and prints what it finds as JSON."""

import importlib
import json
import sys

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.settings.params import Params
from resnet.startup.hardware import Hardware


def main(engine: str, use_tpu: str) -> None:
    with runtime.as_a_command():
        try:
            devices = Hardware(Params(mode="predict", engine=engine, use_tpu=use_tpu == "True")).connect().devices
            found = {"ok": True, "detail": f"{devices.describe_engine()}: {devices.describe()}."}
        except UserError as error:
            found = {"ok": False, "detail": str(error)}
        runtime.tensorflow()
        importlib.import_module("tf_keras")
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
