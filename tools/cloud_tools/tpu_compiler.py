"""What one replica's step needs: from the real TPU compiler, in a process of its own, or by arithmetic."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import resnet
import resnet.common
from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Scope
from resnet.common.engines.jax_engine.program import Program
from resnet.common.storage import files, text_files
from resnet.settings import device_rules
from resnet.settings.params import SCHEMA, Params
from resnet.tools.cloud_tools.tpu_types import TpuType

_CACHE_VERSION = 1
_UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_VERSIONS = "import importlib.metadata as m; print(m.version('jax'), m.version('libtpu'))"
# In bfloat16, for each value that a convolution puts out. From compiling ResNet-50 for a v2.
_MEMORY_PER_ACTIVATION, _TRAFFIC_PER_ACTIVATION = 3.3, 24.0
_WEIGHT_COPIES = 3  # With their gradients and the optimizer's state.
_NOT_IN_A_STEP = ["train_batch_size", "train_steps", "train_epochs", "steps_per_eval", "log_step_count_steps"]
_NOT_IN_A_STEP += ["base_learning_rate", "bn_refresh_batches"]


@dataclasses.dataclass(frozen=True)
class Needs:
    """In bytes and operations. Where the compiler ran out of memory it gives only `memory`, and perhaps `limit`."""

    compiled: bool
    memory: float = 0.0
    flops: float = 0.0
    traffic: float = 0.0
    out_of_memory: bool = False
    limit: float = 0.0
    error: str = ""


def from_error(message: str) -> Needs:
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        return Needs(True, error=message.strip().partition("\n")[0])
    size = r"([\d.]+)([BKMGT])"
    if used := re.search(rf"Used {size} of {size}", message) or re.search(
        rf"\({size}\) exceeds available HBM \({size}", message
    ):
        return Needs(True, float(used[1]) * _UNITS[used[2]], out_of_memory=True, limit=float(used[3]) * _UNITS[used[4]])
    if one := re.search(r"size=(\d+)\) would exceed memory \(size=(\d+)", message):
        return Needs(True, float(one[1]), out_of_memory=True, limit=float(one[2]))
    return Needs(True, out_of_memory=True)


def _steps(params: Params, tpu: TpuType) -> Any:
    from resnet.training import lowering

    return lowering.Steps(params, tpu.replicas)


def by_arithmetic(params: Params, tpu: TpuType) -> Needs:
    images = params.train_batch_size // tpu.replicas // params.grad_accum_steps
    activations = images * device_rules.activations(params) * (2 if params.precision == "float32" else 1)
    one_image = _steps(dataclasses.replace(params, train_batch_size=2 * tpu.replicas, grad_accum_steps=1), tpu)
    memory = activations * _MEMORY_PER_ACTIVATION + _WEIGHT_COPIES * one_image.weight_bytes
    return Needs(False, memory, one_image.flops() / 2 * images, activations * _TRAFFIC_PER_ACTIVATION)


@functools.cache
def _source_digest() -> str:
    """Of every module of the trainer, at any depth. The checkout's link to common/ is not followed, so it is named."""
    roots = (Path(resnet.__file__).parent, Path(resnet.common.__file__).parent)
    digest = hashlib.sha256(importlib.metadata.version("tf-keras").encode())
    for path in sorted({path.resolve() for root in roots for path in root.rglob("*.py")}):
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Compiler:
    """`python` is one that has the extra `plan`. `versions` is empty where it has not."""

    def __init__(self, python: str | None, timeout: float) -> None:
        self._python, self._timeout = python or sys.executable, timeout
        found = subprocess.run([self._python, "-c", _VERSIONS], capture_output=True, text=True, check=False)
        self.versions = found.stdout.strip()

    def _cache_path(self, params: Params, tpu: TpuType, step: str) -> str:
        values = SCHEMA.within({name: getattr(params, name) for name in SCHEMA.fields}, Scope.MODEL, Scope.RECIPE)
        values = {name: value for name, value in values.items() if name not in _NOT_IN_A_STEP}
        batch = params.train_batch_size // params.grad_accum_steps if step == "training" else params.eval_batch_size
        device = (params.precision, params.data_format, params.transpose_input, batch / tpu.replicas, tpu.topology)
        key = ascii(
            (values, device, step, tpu.replicas > 1, params.grad_accum_steps > 1, self.versions, _source_digest())
        )
        return files.cache_dir("plans", f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json")

    def _run(self, program: Program, tpu: TpuType) -> Needs:
        environment = os.environ | {"TPU_ACCELERATOR_TYPE": TpuType(tpu.generation, 4).name}
        # Only the package, by its own path: the Python may be another environment's.
        script = (
            "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module(sys.argv.pop(), None, '__main__')"
        )
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            program.save(file.name)
            command = [self._python, "-c", script, file.name, tpu.topology, f"{__package__}.compile_step"]
            command.append(os.path.dirname(os.path.dirname(resnet.__file__)))
            try:
                result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=self._timeout)
            except subprocess.TimeoutExpired:
                return Needs(False, error=f"the compiler did not finish in {self._timeout:g} s (--compile_timeout)")
        if result.returncode:
            last = result.stderr.strip().rpartition("\n")[2][:300]
            return Needs(False, error=f"the compiler's process ended with status {result.returncode}: {last}")
        found = json.loads(result.stdout.splitlines()[-1])
        return from_error(found["error"]) if "error" in found else Needs(True, **found)

    def needs(self, params: Params, tpu: TpuType, step: str = "training") -> Needs:
        """`compiled` is false, with an `error`, where the compiler gave no verdict."""
        path = self._cache_path(params, tpu, step)
        with contextlib.suppress(OSError, UserError):
            return text_files.read_json(path, _CACHE_VERSION, Needs)
        batch = params.train_batch_size // params.grad_accum_steps if step == "training" else params.eval_batch_size
        console.notice(
            f"Compiling the {step} step for {tpu.generation}, at {-(-batch // tpu.replicas):,} images a replica."
        )
        needs = self._run(getattr(_steps(params, tpu), step)(), tpu)
        if needs.compiled:
            with contextlib.suppress(OSError):
                files.make_dirs(files.dirname(path))
                text_files.write_json(path, _CACHE_VERSION, needs)
        return needs
