"""For `doctor`: `engine_probe.py ENGINE USE_TPU` connects to this host's devices, and prints what it finds as JSON."""

import importlib
import json
import sys
from typing import Any

from resnet.common.base import runtime
from resnet.common.base.errors import UserError
from resnet.common.engines import choice
from resnet.settings.params import Params
from resnet.startup.hardware import Hardware


def _probe(engine: str, use_tpu: bool) -> dict[str, Any]:
    """Returns the `ok` and the `detail` of the engine's check. A GPU that a run would leave unused fails it."""
    try:
        hardware = Hardware(Params(mode="predict", engine=engine, use_tpu=use_tpu))
        chosen = None if hardware.tpu else choice.for_this_host(engine)
        devices = hardware.connect().devices
    except UserError as error:
        return {"ok": False, "detail": str(error)}
    detail = f"{devices.describe_engine()}: {devices.describe()}."
    if chosen is not None and devices.kind == "CPU":
        unused_gpu_warning = choice.warning(chosen, devices)
        if unused_gpu_warning:
            return {"ok": False, "detail": f"{detail} {unused_gpu_warning}"}
    return {"ok": True, "detail": detail}


def main(engine: str, use_tpu: str) -> None:
    with runtime.as_a_command():
        result = _probe(engine, use_tpu=use_tpu == "True")
        runtime.tensorflow()
        importlib.import_module("tf_keras")
    print(json.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
