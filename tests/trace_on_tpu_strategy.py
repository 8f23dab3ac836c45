"""Builds the job under the real TPUStrategy, with CPUs as its cores, and traces the steps without running them.

Prints the count of each op. This finds what TPUStrategy refuses in Python; only hardware can show that the graphs run.
"""

import collections
import json
import os
import sys
import types

from resnet import resnet_main
from resnet.common.base import runtime

runtime.use_tf_keras()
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
    from resnet.common.base.stopwatch import Stopwatch
    from resnet.common.devices.facts import Devices
    from resnet.common.engines.tf_distribute import TensorFlowEngine
    from resnet.common.estimator.training import Training
    from resnet.datasets import class_weights
    from resnet.run.inputs import Inputs
    from resnet.settings.draft import Facts
    from resnet.settings.params import Given
    from resnet.startup import settling
    from resnet.training.model_fn import Classifier, build_executor

    engine = TensorFlowEngine(Devices("TPU", 2, 8 * 2**30, "bfloat16"), tpu_strategy_on_cpus())
    settings, data, _ = settling.settle(Given(resnet_main.read_flags(sys.argv[1:])), Facts(), engine.devices)
    classifier = Classifier(settings.params, class_weights.resolve(settings.params, data.split("train")))
    estimator, steps = build_executor(classifier, engine), [tf.constant(n, tf.int64) for n in (0, 1)]
    model, inputs = estimator.model, Inputs(settings, data, classifier, estimator, Stopwatch())
    training = Training(engine, model, estimator.config, inputs.training, 1, None)
    estimator.load_weights(training.snapshot().arrays)
    training_batches = training._batches()
    evaluation_batches = model.batches(inputs.evaluation(False), 8, endless=False)
    features, labels, weights = next(evaluation_batches)
    counts = {
        "training": op_counts(model.loop.steps, training_batches, *steps),
        "refresh": op_counts(model.loop.forward, *next(training_batches)),
        "evaluation": op_counts(model.on_replicas(model.spec.infer), features, labels, weights),
        "prediction": op_counts(model.on_replicas(model.spec.infer), features),
    }
    print(json.dumps(counts), flush=True)
    os._exit(0)  # The iterators are still prefetching, and TensorFlow can crash while it takes them down.


main()
