"""Connects JAX to the devices of a run: a TPU, GPUs or the CPU, of one host or several."""

import contextlib
import functools
import os
import signal
from typing import Any

import jax

from resnet.common.base import machine, runtime, waiting
from resnet.common.base.errors import UserError
from resnet.common.devices import gpus, tpu_detection
from resnet.common.devices.cluster import Cluster
from resnet.common.devices.facts import Devices
from resnet.common.engines.jax_engine.replicas import Replicas
from resnet.common.storage import files

_SECONDS_TO_PART = 10


def _join(what: str, timeout: float, **place: Any) -> None:
    handler = signal.getsignal(signal.SIGTERM)
    with waiting.or_exit(what, timeout), runtime.hidden_stderr("The process ended while JAX started."):
        jax.distributed.initialize(initialization_timeout=int(timeout) + 60, **place)
    with contextlib.suppress(ValueError):  # JAX takes SIGTERM for itself. Only the main thread can take it back.
        signal.signal(signal.SIGTERM, handler)


@functools.cache
def join_tpu(with_others: bool, timeout: float) -> Cluster:
    """Starts this host's TPU, and tells its place in the pod. Every host of a pod must call it."""
    names = os.environ.get("TPU_WORKER_HOSTNAMES")  # Colab, Kaggle and GKE set it. Elsewhere JAX asks the VM.
    if with_others and (names is None or "," in names):
        with contextlib.suppress(ValueError):  # Nothing describes a pod.
            _join("the TPU's hosts to join", timeout)
    try:
        with waiting.or_exit("the TPU to start", timeout):
            jax.devices("tpu")
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:400].rstrip(".")
        raise UserError(
            f"JAX cannot use this machine's TPU: {cause}. Only one process can hold it, and a notebook does once it "
            f"has used JAX. {tpu_detection.INSTALL_HINT} --nouse_tpu runs on the CPU."
        ) from None
    os.environ["TPU_LOAD_LIBRARY"] = "0"  # While it loads, so that a TensorFlow built for TPUs leaves this one alone.
    try:
        runtime.tensorflow()
    finally:
        del os.environ["TPU_LOAD_LIBRARY"]
    return Cluster(tuple(f"host {index}" for index in range(jax.process_count())), jax.process_index())


def _cpus_or_gpus(cluster: Cluster, logical_devices: int, timeout: float) -> list[Any]:
    if logical_devices > 1 or tpu_detection.attached_generation():
        jax.config.update("jax_platforms", "cpu")
    if logical_devices > 1:
        with contextlib.suppress(RuntimeError):  # JAX has started, and perhaps with enough.
            jax.config.update("jax_num_cpu_devices", logical_devices)
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")  # The batch is fitted to the whole card.
    if cluster.has_peers:
        place = {"coordinator_address": cluster.addresses[0], "num_processes": len(cluster.addresses)}
        what = f"the workers of TF_CONFIG ({', '.join(cluster.addresses)}) to join"
        _join(what, timeout, process_id=cluster.index, cluster_detection_method="deactivate", **place)
    with runtime.hidden_stderr("The process ended while JAX started."):
        found = jax.devices("cpu" if logical_devices > 1 else None)
    if found[0].platform != "cpu" or cluster.has_peers:
        return list(found)
    if len(found) < logical_devices:
        raise UserError(f"JAX has already started in this process, with fewer than {logical_devices} CPU devices.")
    return list(found[:logical_devices])


def connect(
    tpu: tpu_detection.Target | None, cluster: Cluster, logical_devices: int, timeout: float
) -> tuple[Devices, list[Any]]:
    """On a TPU, `cluster` is `join_tpu`'s. Without peers, only this host's devices are used."""
    if tpu:
        found = list(jax.devices("tpu") if cluster.has_peers else jax.local_devices(backend="tpu"))
        memory, precision = tpu_detection.memory_per_device(tpu.generation), "bfloat16"
    elif (found := _cpus_or_gpus(cluster, logical_devices, timeout))[0].platform == "gpu":
        memory = gpus.least_memory()
        precision = gpus.fastest_precision(min(_capability(device) for device in jax.local_devices()))
    else:
        memory, precision = machine.total_memory() // logical_devices, "float32"
    kind = "TPU" if tpu else found[0].platform.upper()
    if kind != "CPU" and not jax.config.jax_compilation_cache_dir:  # A preempted run is spared minutes.
        jax.config.update("jax_compilation_cache_dir", files.cache_dir("compiled"))
    memory = int(-Replicas(found).largest(-memory))  # Every worker must derive the same batch.
    place = (cluster.is_chief, not cluster.has_peers, tpu.generation if tpu else "")
    return Devices(kind, len(found), memory, precision, *place, engine="jax"), found


def _capability(device: Any) -> tuple[int, int]:
    major, _, minor = str(device.compute_capability).partition(".")
    return (int(major), int(minor)) if major.isdecimal() else (8, 0)  # AMD's names are not numbers.
