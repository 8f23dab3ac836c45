"""Connects a run to its devices, and says what to do when they fail."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.devices import cluster, faults, tpu_detection
from resnet.common.devices.cloud_tpu import CloudTpu
from resnet.common.storage import files
from resnet.settings.params import FAKE_DATA, Params

if TYPE_CHECKING:
    from resnet.common.estimator.engine import Engine


def _memory_advice(params: Params) -> str:
    advice = f"Lower --eval_batch_size or --predict_batch_size (now {params.eval_batch_size})"
    if params.trains:
        advice = (
            f"Raise --grad_accum_steps (now {params.grad_accum_steps}), which keeps the recipe, or lower "
            f"--train_batch_size (now {params.train_batch_size}), --eval_batch_size (now {params.eval_batch_size})"
        )
    return f"{advice}, --image_size or --cache_memory_mb. Checkpoints are intact."


def cluster_for(params: Params) -> cluster.Cluster:
    found, follows = cluster.from_environment(), params.mode == "eval" and params.eval_timeout is not None
    is_for_one_host = params.mode in ("predict", "export") or follows or (params.preview and params.trains)
    return dataclasses.replace(found, addresses=()) if is_for_one_host else found


class Hardware:
    """Making one settles which devices are meant, with no network and no TensorFlow."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self.cluster = cluster_for(params)
        self.tpu = None if params.mode == "export" else tpu_detection.find(params.tpu, search=params.use_tpu)
        self._cloud_tpu: CloudTpu | None = None
        if self.tpu and self.cluster.has_peers:
            raise UserError("A TPU pod is driven from one host. Unset TF_CONFIG, or pass --nouse_tpu and no --tpu.")
        if self.tpu and params.logical_devices > 1:
            raise UserError("logical_devices splits the CPU, so it needs --nouse_tpu and no --tpu.")
        if self.tpu:
            tpu_detection.prepare_environment(self.tpu)

    def check_data_is_reachable(self, data_dir: str) -> None:
        if self.tpu and not self.tpu.is_local and not (files.is_remote(data_dir) or data_dir in FAKE_DATA):
            raise UserError(
                f"A remote TPU cannot read {data_dir} on this machine. Convert and upload it with "
                "tools/datasets/imagenet_to_gcs.py --gcs_output_path=gs://..., and give that as --data_dir."
            )

    def connect(self) -> "Engine":
        params, target = self._params, self.tpu
        if target and not target.is_named and (params.tpu_zone or params.gcp_project):
            console.notice("tpu_zone and gcp_project have no effect unless the TPU is given by name.")
        if target and target.is_named:
            self._cloud_tpu = CloudTpu(target.address, params.tpu_zone, params.gcp_project, params.connect_timeout)
            target = self._cloud_tpu.wait_until_healthy()
        runtime.tensorflow()
        from resnet.common.devices import distribution
        from resnet.common.engines.tf_distribute import TensorFlowEngine

        if target:
            return TensorFlowEngine(*distribution.on_tpu(target, params.connect_timeout))
        found = distribution.on_cpus_or_gpus(self.cluster, params.logical_devices, params.connect_timeout)
        return TensorFlowEngine(*found)

    def _lost(self, cause: str) -> Exception:
        if self.tpu is None:
            return UserError(f"Lost another worker ({cause}). Start every worker again: they resume together.")
        if self._cloud_tpu is not None:
            self._cloud_tpu.wait_until_healthy()  # Raises if it was preempted.
        return faults.ConnectionLostError(f"Lost the connection to the TPU ({cause}).")

    @contextlib.contextmanager
    def faults_explained(self, params: Callable[[], Params]) -> Iterator[None]:
        """`params` gives the settings as far as they are known."""
        is_networked = self.cluster.has_peers or (self.tpu is not None and not self.tpu.is_local)
        with faults.explained(lambda: _memory_advice(params()), self._lost if is_networked else None):
            yield
