"""What one replica's step needs: from the real TPU compiler, in a process of its own, or by arithmetic."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import math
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
from resnet.tools.cloud_tools import programs
from resnet.tools.cloud_tools.tpu_types import TpuType

_CACHE_VERSION = 1
_PRINT_VERSIONS = "import importlib.metadata as m; print(m.version('jax'), m.version('libtpu'))"
# Its last two arguments are a module and the folder of its package. That folder comes last on the path, so that the
# Python, which may be another environment's, keeps its own libraries.
_RUN_MODULE = "import runpy, sys; sys.path.append(sys.argv.pop()); runpy.run_module(sys.argv.pop(), None, '__main__')"

# Bytes in bfloat16, for each value that a convolution puts out. From compiling ResNet-50 for a v2.
_MEMORY_PER_ACTIVATION = 3.3
_TRAFFIC_PER_ACTIVATION = 24.0
_WEIGHT_COPIES = 3  # With their gradients and the optimizer's state.

_SETTINGS_NOT_IN_A_STEP = (
    "train_batch_size",
    "train_steps",
    "train_epochs",
    "steps_per_eval",
    "log_step_count_steps",
    "base_learning_rate",
    "bn_refresh_batches",
)

_BYTES_PER_UNIT = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
# The compiler's ways of saying how much memory it needed, and how much there is.
_OUT_OF_MEMORY_PATTERNS = (
    r"Used (?P<needed>[\d.]+[BKMGT]) of (?P<limit>[\d.]+[BKMGT])",
    r"\((?P<needed>[\d.]+[BKMGT])\) exceeds available HBM \((?P<limit>[\d.]+[BKMGT])",
    r"size=(?P<needed>\d+)\) would exceed memory \(size=(?P<limit>\d+)",
)


@dataclasses.dataclass(frozen=True)
class StepCost:
    """What one replica's step takes, in bytes and operations.

    `compiled` says whether this is the compiler's verdict. Where that ran out of memory, it gives at most the `memory`
    that it needed and the device's `limit`.
    """

    compiled: bool
    memory: float = 0.0
    flops: float = 0.0
    traffic: float = 0.0
    out_of_memory: bool = False
    limit: float = 0.0
    error: str = ""


def _parse_bytes(size: str) -> float:
    """Returns the bytes of a size such as 7.48G or 1024."""
    if size[-1] in _BYTES_PER_UNIT:
        return float(size[:-1]) * _BYTES_PER_UNIT[size[-1]]
    return float(size)


def cost_from_error(message: str) -> StepCost:
    """Returns the verdict in one of the compiler's errors, which come only as text."""
    if "RESOURCE_EXHAUSTED" not in message or "hbm" not in message.lower():
        first_line = message.strip().partition("\n")[0]
        return StepCost(compiled=True, error=first_line)
    for pattern in _OUT_OF_MEMORY_PATTERNS:
        match = re.search(pattern, message)
        if match:
            needed = _parse_bytes(match["needed"])
            limit = _parse_bytes(match["limit"])
            return StepCost(compiled=True, out_of_memory=True, memory=needed, limit=limit)
    return StepCost(compiled=True, out_of_memory=True)


def _lower_steps(params: Params, tpu: TpuType) -> Any:
    from resnet.training import lowering  # It imports TensorFlow.

    return lowering.Steps(params, tpu.replicas)


def cost_by_arithmetic(params: Params, tpu: TpuType) -> StepCost:
    """Returns an estimate for one micro-batch of training, which needs no compiler."""
    images = params.train_batch_size // tpu.replicas // params.grad_accum_steps
    size_over_bfloat16 = 2 if params.precision == "float32" else 1
    activations = images * device_rules.activations(params) * size_over_bfloat16
    traced_images = 2
    small_batch = dataclasses.replace(params, train_batch_size=traced_images * tpu.replicas, grad_accum_steps=1)
    traced = _lower_steps(small_batch, tpu)
    return StepCost(
        compiled=False,
        memory=activations * _MEMORY_PER_ACTIVATION + _WEIGHT_COPIES * traced.weight_bytes,
        flops=traced.flops() / traced_images * images,
        traffic=activations * _TRAFFIC_PER_ACTIVATION,
    )


@functools.cache
def _source_digest() -> str:
    """Returns a digest of every module of the trainer, at any depth."""
    paths: set[Path] = set()
    for package in (resnet, resnet.common):  # rglob does not follow the checkout's link to common/.
        folder = Path(package.__path__[0])
        paths.update(path.resolve() for path in folder.rglob("*.py"))
    digest = hashlib.sha256(importlib.metadata.version("tf-keras").encode())
    for path in sorted(paths):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _images_per_replica(params: Params, tpu: TpuType, step: str) -> float:
    if step == "training":
        return params.train_batch_size // params.grad_accum_steps / tpu.replicas
    return params.eval_batch_size / tpu.replicas


class TpuCompiler:
    """Compiles in `python`, which should have the extra `plan`. `versions` is empty where it has not."""

    def __init__(self, python: str | None, timeout: float) -> None:
        self._python = python or sys.executable
        self._timeout = timeout
        result = subprocess.run([self._python, "-c", _PRINT_VERSIONS], capture_output=True, text=True, check=False)
        self.versions = result.stdout.strip()

    def _cache_path(self, params: Params, tpu: TpuType, step: str) -> str:
        """Returns a path that changes with anything that could change the compiler's verdict."""
        all_settings = {name: getattr(params, name) for name in SCHEMA.fields}
        settings = SCHEMA.within(all_settings, Scope.MODEL, Scope.RECIPE)
        key = (
            {name: value for name, value in settings.items() if name not in _SETTINGS_NOT_IN_A_STEP},
            params.precision,
            params.data_format,
            params.transpose_input,
            params.grad_accum_steps > 1,
            step,
            _images_per_replica(params, tpu, step),
            tpu.topology,
            tpu.replicas > 1,
            self.versions,
            _source_digest(),
        )
        digest = hashlib.sha256(ascii(key).encode()).hexdigest()
        return files.cache_dir("plans", f"{digest[:32]}.json")

    def _compile(self, program: Program, tpu: TpuType) -> StepCost:
        environment = os.environ | {"TPU_ACCELERATOR_TYPE": tpu.one_host.name}
        module = f"{__package__}.compile_step"
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            program.save(file.name)
            command = [self._python, "-c", _RUN_MODULE, file.name, tpu.topology, module, programs.PACKAGE_PARENT]
            try:
                result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=self._timeout)
            except subprocess.TimeoutExpired:
                error = f"the compiler did not finish in {self._timeout:g} s (--compile_timeout)"
                return StepCost(compiled=False, error=error)
        if result.returncode:
            last_line = result.stderr.strip().rpartition("\n")[2]
            error = f"the compiler's process ended with status {result.returncode}: {last_line[:300]}"
            return StepCost(compiled=False, error=error)
        reply = json.loads(result.stdout.splitlines()[-1])
        if "error" in reply:
            return cost_from_error(reply["error"])
        return StepCost(compiled=True, **reply)

    def cost(self, params: Params, tpu: TpuType, step: str = "training") -> StepCost:
        """Returns the verdict on the "training" or "evaluation" step, from the cache if it is there.

        Where the compiler gave no verdict, `compiled` is false and `error` says why.
        """
        path = self._cache_path(params, tpu, step)
        with contextlib.suppress(OSError, UserError):
            return text_files.read_json(path, _CACHE_VERSION, StepCost)
        images = math.ceil(_images_per_replica(params, tpu, step))
        console.notice(f"Compiling the {step} step for {tpu.generation}, at {images:,} images a replica.")
        steps = _lower_steps(params, tpu)
        program = steps.training() if step == "training" else steps.evaluation()
        cost = self._compile(program, tpu)
        if cost.compiled:
            with contextlib.suppress(OSError):
                files.make_dirs(files.dirname(path))
                text_files.write_json(path, _CACHE_VERSION, cost)
        return cost
