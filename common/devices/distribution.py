"""Connects TensorFlow to the devices of a run: a TPU, several hosts, several devices or one."""

import socket
import subprocess

import numpy as np
import tensorflow as tf

from resnet.common.base import machine, waiting
from resnet.common.base.errors import UserError
from resnet.common.devices import tpu_detection
from resnet.common.devices.cluster import Cluster
from resnet.common.devices.facts import Devices
from resnet.common.devices.tpu_detection import Target

_UNKNOWN_GPU_MEMORY = 8 * 2**30
Connected = tuple[Devices, tf.distribute.Strategy]


def largest(strategy: tf.distribute.Strategy, value: float) -> float:
    """Returns the largest of the workers' values. Every worker must call it, so it is also a barrier."""
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return value
    values = strategy.experimental_distribute_values_from_function(lambda _: tf.constant([value], tf.float64))
    return float(np.max(strategy.gather(values, 0)))


def _closed_port(address: str) -> str | None:
    for host, port in tpu_detection.endpoints(address):
        try:
            socket.create_connection((host, port), timeout=5).close()
        except OSError as error:
            return f"{host}:{port} does not answer ({error.strerror or error})"
    return None


def tpu_strategy(resolver: tf.distribute.cluster_resolver.TPUClusterResolver, target: Target) -> tf.distribute.Strategy:
    if not tf.config.list_logical_devices("TPU"):
        if target.is_local:
            hint = tpu_detection.INSTALL_HINT
            raise UserError(f"This TensorFlow cannot see the machine's TPU. {hint} --nouse_tpu runs on the CPU.")
        raise UserError(f"{target.address} is a TensorFlow worker, but it has no TPU.")
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def on_tpu(target: Target, timeout: float) -> Connected:
    """`target` is local or an address; a name is resolved beforehand, so that TensorFlow asks no API."""
    if not target.is_local:
        waiting.until(lambda: _closed_port(target.address), "the TPU's workers", timeout, interval=2)
    with waiting.or_exit(f"the TPU ({target.address}, from {target.source}) to start", timeout):
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(target.address)
        if not target.is_local:
            tf.config.experimental_connect_to_cluster(resolver)
        strategy = tpu_strategy(resolver, target)
    memory = tpu_detection.memory_per_device(target.generation)
    hosts = () if target.is_local else tuple(host for host, _ in tpu_detection.endpoints(target.address))
    replicas = strategy.num_replicas_in_sync
    return Devices("TPU", replicas, memory, "bfloat16", True, target.is_local, target.generation, hosts), strategy


def _gpu_memory() -> int:
    """TensorFlow does not tell a GPU's size."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        sizes = subprocess.run(command, capture_output=True, timeout=20, check=True).stdout.split()
        return min(map(int, sizes)) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return _UNKNOWN_GPU_MEMORY


def gpu_precision(compute_capability: tuple[int, int]) -> str:
    """Tensor cores came with 7.0, and bfloat16 with 8.0."""
    return "bfloat16" if compute_capability >= (8, 0) else "float16" if compute_capability >= (7, 0) else "float32"


def on_cpus_or_gpus(cluster: Cluster, logical_devices: int, timeout: float) -> Connected:
    """`logical_devices` above 1 splits the CPU, to try several replicas on a machine that has no accelerator."""
    gpus = tf.config.get_visible_devices("GPU")
    if logical_devices > 1:
        if gpus or cluster.has_peers:
            raise UserError(
                'logical_devices splits the CPU of one host. Unset TF_CONFIG, and set CUDA_VISIBLE_DEVICES="".'
            )
        parts = [tf.config.LogicalDeviceConfiguration()] * logical_devices
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
    kind = "GPU" if gpus else "CPU"
    if cluster.has_peers:
        with waiting.or_exit(f"the workers of TF_CONFIG ({', '.join(cluster.addresses)}) to join", timeout):
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
    elif len(devices := tf.config.list_logical_devices(kind)) > 1:
        strategy = tf.distribute.MirroredStrategy(devices)
    else:
        strategy = tf.distribute.get_strategy()
    memory = _gpu_memory() if gpus else machine.total_memory() // logical_devices
    details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    capability = min((detail.get("compute_capability", (0, 0)) for detail in details), default=(0, 0))
    # Every worker must derive the same batch, so all go by the smallest.
    memory, replicas = int(-largest(strategy, -memory)), strategy.num_replicas_in_sync
    return Devices(kind, replicas, memory, gpu_precision(capability), cluster.is_chief, not cluster.has_peers), strategy
