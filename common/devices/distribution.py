"""Connects TensorFlow to the devices of a run: a TPU, several hosts, several devices or one."""

import socket

import numpy as np
import tensorflow as tf

from resnet.common.base import machine, waiting
from resnet.common.base.errors import UserError
from resnet.common.devices import gpus, tpu_detection
from resnet.common.devices.cluster import Cluster
from resnet.common.devices.facts import Devices
from resnet.common.devices.tpu_detection import Target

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
            cause = f"{host}:{port} does not answer ({error.strerror or error})"
            return f"{cause}. A TPU VM serves no such port by itself: there, run the command on the VM"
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


def keep_off_accelerators() -> None:
    """Leaves TensorFlow the CPU alone. It has taken no GPU memory until its first op."""
    try:
        for kind in ("GPU", "TPU"):
            tf.config.set_visible_devices([], kind)
    except RuntimeError:
        if tf.config.get_visible_devices("GPU"):
            raise UserError(
                "TensorFlow already holds the GPU in this process. Run no op of it before the trainer."
            ) from None


def on_cpus_or_gpus(cluster: Cluster, logical_devices: int, timeout: float) -> Connected:
    """`logical_devices` above 1 splits the CPU, to try several replicas on a machine that has no accelerator."""
    visible = tf.config.get_visible_devices("GPU")
    if logical_devices > 1:
        if visible or cluster.has_peers:
            raise UserError(
                'logical_devices splits the CPU of one host. Unset TF_CONFIG, and set CUDA_VISIBLE_DEVICES="".'
            )
        parts = [tf.config.LogicalDeviceConfiguration()] * logical_devices
        try:
            tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], parts)
        except RuntimeError:
            raise UserError("logical_devices cannot change once TensorFlow has run an op in this process.") from None
    kind = "GPU" if visible else "CPU"
    if cluster.has_peers:
        with waiting.or_exit(f"the workers of TF_CONFIG ({', '.join(cluster.addresses)}) to join", timeout):
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
    elif len(devices := tf.config.list_logical_devices(kind)) > 1:
        strategy = tf.distribute.MirroredStrategy(devices)
    else:
        strategy = tf.distribute.get_strategy()
    memory = gpus.least_memory() if visible else machine.total_memory() // logical_devices
    details = [tf.config.experimental.get_device_details(gpu) for gpu in visible]
    capability = min((detail.get("compute_capability", (0, 0)) for detail in details), default=(0, 0))
    # Every worker must derive the same batch, so all go by the smallest.
    memory, replicas = int(-largest(strategy, -memory)), strategy.num_replicas_in_sync
    precision = gpus.fastest_precision(capability)
    return Devices(kind, replicas, memory, precision, cluster.is_chief, not cluster.has_peers), strategy
