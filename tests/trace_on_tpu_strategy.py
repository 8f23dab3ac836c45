"""Builds the job under the real TPUStrategy, with CPUs as its cores, and traces the steps without running them.

Prints the count of each op. This finds what TPUStrategy refuses in Python; only hardware can show that the graphs run.
"""

import collections
import json
import sys
import types

from resnet import precedence, resnet_main
from resnet.common import runtime

tf = runtime.tensorflow()


def tpu_strategy_on_cpus():
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    cpus = [device.name for device in tf.config.list_logical_devices("CPU")]
    cores = [types.SimpleNamespace(name=f"/job:localhost/replica:0/task:0/device:TPU:{index}") for index in (0, 1)]
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
    resolver.get_tpu_system_metadata = lambda: types.SimpleNamespace(
        devices=cores, num_cores=2, num_hosts=1, num_of_cores_per_host=2
    )
    strategy = tf.distribute.TPUStrategy(resolver)
    names = [f"/job:localhost/replica:0/task:0{name}" for name in cpus]
    strategy.extended._tpu_devices[:, 0] = names
    strategy.extended._device_input_worker_devices = {names[0]: names}
    return strategy


def op_counts(function, *arguments):
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return collections.Counter(
        node.op for part in (graph.node, *(f.node_def for f in graph.library.function)) for node in part
    )


def main():
    from resnet import job
    from resnet.common.distribution import Devices
    from resnet.common.specs import distributed_input
    from resnet.common.training import Training
    from resnet.job_input import JobInput

    given = resnet_main.read_flags(sys.argv[1:])
    devices = Devices("TPU", tpu_strategy_on_cpus(), 8 * 2**30, "bfloat16")
    prepared = job.prepare(given, precedence.over_saved(given, None), None, devices)
    estimator, inputs, steps = prepared.estimator, JobInput(prepared), [tf.constant(n, tf.int64) for n in (0, 1)]
    training = Training(estimator.spec, estimator.config, inputs.training, 1, None)
    estimator.load_weights(training.snapshot().arrays)
    features, labels, weights = next(iter(distributed_input(estimator.config, inputs.evaluation(False), 8)))
    evaluate = estimator._on_replicas("eval", estimator.eval_step, lambda rows: devices.strategy.gather(rows, 0))
    predict = estimator._on_replicas("predict", estimator.spec.infer, lambda logits: devices.strategy.gather(logits, 0))
    counts = {
        "training": op_counts(training._loop._compiled, training._batches(), *steps),
        "refresh": op_counts(training._forward_only, *next(training._batches())),
        "evaluation": op_counts(evaluate, features, labels, weights),
        "prediction": op_counts(predict, features),
    }
    print(json.dumps(counts))


main()
