"""Turns the one definition of a step, in TensorFlow, into programs. No op of it runs here."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from resnet.common.base.errors import UserError
from resnet.common.engines.jax_engine.program import RATE, Program
from resnet.common.estimator.specs import EstimatorSpec, Features, Forward, RunConfig
from resnet.common.estimator.step import Step

_WAY_OUT = "Take it out of the model_fn or the backbone, or pass --engine=tensorflow on a CPU or GPU."


class _AmongReplicas(tf.distribute.ReplicaContext):
    """Where a layer asks for a sum over replicas, as synchronised batch norm does, the module gets an all_reduce."""

    def __init__(self, replicas: int) -> None:
        super().__init__(tf.distribute.get_strategy(), 0)
        self._replicas, self._keys = replicas, itertools.count(1)

    def total(self, value: tf.Tensor) -> tf.Tensor:
        if self._replicas == 1:
            return value
        group = {"group_size": self._replicas, "group_key": 1, "instance_key": next(self._keys), "ordering_token": []}
        return tf.raw_ops.CollectiveReduceV2(input=value, merge_op="Add", final_op="Id", **group)

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        is_mean = str(getattr(reduce_op, "value", reduce_op)).upper() == "MEAN"
        total = tf.custom_gradient(lambda one: (self.total(one), self.total))
        return tf.nest.map_structure(lambda one: total(one) / self._replicas if is_mean else total(one), value)


def _stablehlo(function: Any, arguments: Sequence[Any]) -> str:
    try:
        text = str(function.experimental_get_compiler_ir(*arguments)(stage="stablehlo"))
    except ValueError as error:
        found = re.search(r"XLA_CPU_JIT: (\w+) \(", str(error))
        cause = f"TensorFlow's op {found[1]}" if found else f"what XLA refuses ({str(error).splitlines()[0][:300]})"
        raise UserError(f"The step uses {cause}, which cannot run under JAX. {_WAY_OUT}") from None
    if re.search(r"tensor<[\dx]*\?", text):
        raise UserError(
            "The step has a shape that depends on its values, as tf.boolean_mask, tf.unique and tf.where with one "
            f"argument give, which cannot run under JAX. {_WAY_OUT}"
        )
    return text.replace("= mhlo.copy ", "= stablehlo.convert ")  # Both are identities, and a TPU refuses the first.


class Lowered:
    """A spec's programs for `replicas`. Each is made at its first use, for one replica's inputs of those shapes."""

    def __init__(self, spec: EstimatorSpec, config: RunConfig, replicas: int) -> None:
        self._spec, self._config, self._replicas = spec, config, replicas
        self._context, self._rate = _AmongReplicas(replicas), tf.Variable(0.0, trainable=False)
        self.variables: dict[str, Any] = {**spec.variables, **spec.unsaved, RATE: self._rate}
        self.sums: dict[str, tf.Variable] = {}
        self.programs: dict[Any, Program] = {}

    def enter(self, phase: int, before: Step | None) -> Step:
        self.step = step = Step(self._spec, phase, self._config, self._replicas, before)
        self.sums = {f"sum/{index}": one for index, one in enumerate([*step.totals, *step.gradient_sums])}
        self.variables = {**self._spec.variables, **self._spec.unsaved, RATE: self._rate, **step.state, **self.sums}
        self.programs = {key: program for key, program in self.programs.items() if not program.changed}
        own_gradients = step.gradients

        def gradients(features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
            found = own_gradients(features, labels)
            self._average_statistics()
            return found

        step.gradients, step.over_replicas = gradients, self._context.total
        return step

    def _average_statistics(self) -> None:
        """On every step, and not when they are read, so that the time of a checkpoint changes no bit."""
        variables = [self._spec.variables[name] for name in self.step.training_pass.statistics]
        if variables and self._replicas > 1:
            means = self._context.total(tf.concat([tf.reshape(one, [-1]) for one in variables], 0)) / self._replicas
            for one, mean in zip(
                variables, tf.split(means, [one.shape.num_elements() for one in variables]), strict=True
            ):
                one.assign(tf.reshape(mean, one.shape), read_value=False)

    def _names(self, traced: Any) -> list[str]:
        """Of what the function captured. A large constant, or a variable outside the spec, gets a new one."""
        names = {id(getattr(one, "handle", one)): name for name, one in self.variables.items()}
        variables = {id(variable.handle): variable for variable in traced.variables}
        for tensor in traced.captured_inputs:
            if id(tensor) not in names:
                names[id(tensor)] = f"captured/{id(tensor)}"
                self.variables[names[id(tensor)]] = variables.get(id(tensor), tensor)
        return [names[id(tensor)] for tensor in traced.captured_inputs]

    def traced(self, function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Any]) -> tuple[Any, Any, Any]:
        """The function, example arguments of the shapes of `inputs`, and its trace for them."""

        def on_a_replica(*arguments: Any) -> Sequence[tf.Tensor]:
            with self._context:
                return function(*arguments)

        compiled = tf.function(on_a_replica, jit_compile=True, autograph=False)
        zeros = tf.nest.map_structure(lambda one: tf.zeros(one.shape, one.dtype), tuple(inputs))
        return compiled, zeros, compiled.get_concrete_function(*zeros)

    def _program(self, key: object, function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Any]) -> Program:
        key = (key, str(inputs))
        if key not in self.programs:
            compiled, zeros, traced = self.traced(function, inputs)
            text, names, first = _stablehlo(compiled, zeros), self._names(traced), len(tf.nest.flatten(zeros))
            aliases = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
            changed = [names[int(argument) - first] for argument, _ in sorted(aliases, key=lambda one: int(one[1]))]
            self.programs[key] = Program(text, names, changed, [name for name in names if name in self.sums])
        return self.programs[key]

    def _totals(self) -> list[tf.Tensor]:
        return [tf.stack([total.read_value() for total in self.step.totals])]

    def on_a_batch(self, features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
        """The whole step, or one of its parts. The output is the step's totals."""
        if self._config.accumulation_steps == 1:
            self.step.whole(features, labels, self._rate.read_value())
        else:
            self.step.accumulate(features, labels)
        return self._totals()

    def training(self, batch: Sequence[Any]) -> Program:
        return self._program("training", self.on_a_batch, batch)

    def finish(self) -> Program | None:
        """The update after the parts, where a step has any."""

        def update() -> list[tf.Tensor]:
            self.step.finish(self._rate.read_value())
            return self._totals()

        return self._program("finish", update, ()) if self._config.accumulation_steps > 1 else None

    def statistics(self, features: Mapping[str, Any]) -> Program:
        def forward(features: Features) -> list[tf.Tensor]:
            outputs = self.step.training_pass.forward(features)
            self._average_statistics()
            return [outputs]

        return self._program("statistics", forward, (features,))

    def inference(self, forward: Forward, features: Mapping[str, Any]) -> Program:
        return self._program(forward, lambda features: [forward(features)], (features,))

    def value(self, name: str) -> np.ndarray:
        """As the host has it, which is before any step."""
        return np.asarray(self.variables[name].numpy())
