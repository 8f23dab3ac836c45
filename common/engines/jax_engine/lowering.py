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

_ADVICE = "Take it out of the model_fn or the backbone, or pass --engine=tensorflow on a CPU or GPU."
_UNSUPPORTED_OP = re.compile(r"XLA_CPU_JIT: (\w+) \(")
_DYNAMIC_SHAPE = re.compile(r"tensor<[\dx]*\?")
_ALIAS = re.compile(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>")


class _AllReduceContext(tf.distribute.ReplicaContext):
    """Where a layer asks for a sum over replicas, as synchronised batch norm does, the module gets an all_reduce."""

    def __init__(self, replicas: int) -> None:
        super().__init__(tf.distribute.get_strategy(), 0)
        self._replicas = replicas
        self._instance_keys = itertools.count(1)

    def sum_over_replicas(self, value: tf.Tensor) -> tf.Tensor:
        if self._replicas == 1:
            return value
        return tf.raw_ops.CollectiveReduceV2(
            input=value,
            merge_op="Add",
            final_op="Id",
            group_size=self._replicas,
            group_key=1,
            instance_key=next(self._instance_keys),
            ordering_token=[],
        )

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        op_name = str(getattr(reduce_op, "value", reduce_op))  # It is a ReduceOp, or its name.
        is_mean = op_name.upper() == "MEAN"

        @tf.custom_gradient
        def differentiable_sum(tensor: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self.sum_over_replicas(tensor), self.sum_over_replicas  # The gradients are summed too.

        def reduce(tensor: tf.Tensor) -> tf.Tensor:
            total = differentiable_sum(tensor)
            return total / self._replicas if is_mean else total

        return tf.nest.map_structure(reduce, value)


def _stablehlo(function: Any, arguments: Sequence[Any]) -> str:
    """Returns a compiled tf.function as a StableHLO module. Raises UserError if that cannot run under JAX."""
    try:
        compiler_ir = function.experimental_get_compiler_ir(*arguments)
        text = str(compiler_ir(stage="stablehlo"))
    except ValueError as error:
        if unsupported := _UNSUPPORTED_OP.search(str(error)):
            cause = f"TensorFlow's op {unsupported[1]}"
        else:
            first_line = str(error).splitlines()[0]
            cause = f"what XLA refuses ({first_line[:300]})"
        raise UserError(f"The step uses {cause}, which cannot run under JAX. {_ADVICE}") from None
    if _DYNAMIC_SHAPE.search(text):
        raise UserError(
            "The step has a shape that depends on its values, as tf.boolean_mask, tf.unique and tf.where with one "
            f"argument give, which cannot run under JAX. {_ADVICE}"
        )
    return text.replace("= mhlo.copy ", "= stablehlo.convert ")  # Both are identities, and a TPU refuses the first.


def _updated_arguments(text: str) -> list[int]:
    """Returns the indices of the module's arguments that have a new value among its results, in the results' order."""
    argument_by_result = {int(result): int(argument) for argument, result in _ALIAS.findall(text)}
    return [argument_by_result[result] for result in sorted(argument_by_result)]


class Lowered:
    """A spec's programs for `replicas`. Each is made at its first use, for one replica's inputs of those shapes."""

    def __init__(self, spec: EstimatorSpec, config: RunConfig, replicas: int) -> None:
        self._spec = spec
        self._config = config
        self._replicas = replicas
        self._context = _AllReduceContext(replicas)
        self._rate = tf.Variable(0.0, trainable=False)
        self._sums: dict[str, tf.Variable] = {}  # Each replica has its own values of these.
        self.total_names: list[str] = []  # Of the sums that are the step's totals.
        self.variables: dict[str, Any] = {**spec.variables, **spec.unsaved, RATE: self._rate}
        self.programs: dict[Any, Program] = {}

    def enter(self, phase: int, before: Step | None) -> Step:
        """Returns the step of a phase, from which programs are made from now on."""
        step = Step(self._spec, phase, self._config, self._replicas, before)
        self.step = step
        sums = [*step.totals, *step.gradient_sums]
        self._sums = {f"sum/{index}": variable for index, variable in enumerate(sums)}
        self.total_names = list(self._sums)[: len(step.totals)]
        self.variables = {**self._spec.variables, **self._spec.unsaved, RATE: self._rate, **step.state, **self._sums}
        # A program that changes no variable is for inference, and so is the same in every phase.
        self.programs = {key: program for key, program in self.programs.items() if not program.changed}
        compute_gradients = step.gradients

        def gradients_then_statistics(features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
            gradients = compute_gradients(features, labels)
            self._average_statistics()
            return gradients

        step.gradients = gradients_then_statistics
        step.sum_over_replicas = self._context.sum_over_replicas
        return step

    def _average_statistics(self) -> None:
        """Averages batch norm's statistics over the replicas, all in one all_reduce.

        It is done on every step, and not when they are read, so that the time of a checkpoint changes no bit.
        """
        variables = [self._spec.variables[name] for name in self.step.training_pass.statistics]
        if not variables or self._replicas == 1:
            return
        joined = tf.concat([tf.reshape(variable, [-1]) for variable in variables], axis=0)
        means = self._context.sum_over_replicas(joined) / self._replicas
        sizes = [variable.shape.num_elements() for variable in variables]
        for variable, mean in zip(variables, tf.split(means, sizes), strict=True):
            variable.assign(tf.reshape(mean, variable.shape), read_value=False)

    def _name_captures(self, concrete: Any) -> list[str]:
        """Returns the name in `variables` of each tensor that a concrete function captured.

        A large constant, or a variable outside the spec, is added there under a new name.
        """
        names_by_id = {}
        for name, variable in self.variables.items():
            captured_as = getattr(variable, "handle", variable)  # A constant is captured as itself.
            names_by_id[id(captured_as)] = name
        variables_by_id = {id(variable.handle): variable for variable in concrete.variables}
        for tensor in concrete.captured_inputs:
            if id(tensor) not in names_by_id:
                name = f"captured/{id(tensor)}"
                names_by_id[id(tensor)] = name
                self.variables[name] = variables_by_id.get(id(tensor), tensor)
        return [names_by_id[id(tensor)] for tensor in concrete.captured_inputs]

    def traced(self, function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Any]) -> tuple[Any, Any, Any]:
        """Returns the function compiled, zeros of the shapes of `inputs`, and its concrete function for them."""

        def on_a_replica(*arguments: Any) -> Sequence[tf.Tensor]:
            with self._context:
                return function(*arguments)

        compiled = tf.function(on_a_replica, jit_compile=True, autograph=False)
        zeros = tf.nest.map_structure(lambda spec: tf.zeros(spec.shape, spec.dtype), tuple(inputs))
        return compiled, zeros, compiled.get_concrete_function(*zeros)

    def _lower(self, function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Any]) -> Program:
        compiled, zeros, concrete = self.traced(function, inputs)
        text = _stablehlo(compiled, zeros)
        names = self._name_captures(concrete)
        input_count = len(tf.nest.flatten(zeros))  # The variables come after the inputs.
        changed = [names[argument - input_count] for argument in _updated_arguments(text)]
        per_replica = [name for name in names if name in self._sums]
        return Program(text, variables=names, changed=changed, per_replica=per_replica)

    def _program(self, purpose: object, function: Callable[..., Sequence[tf.Tensor]], inputs: Sequence[Any]) -> Program:
        """Returns the function's program, which is lowered once for each purpose and shape of the inputs."""
        key = (purpose, str(inputs))
        if key not in self.programs:
            self.programs[key] = self._lower(function, inputs)
        return self.programs[key]

    def _totals(self) -> list[tf.Tensor]:
        return [tf.stack([total.read_value() for total in self.step.totals])]

    def on_a_batch(self, features: Features, labels: tf.Tensor) -> list[tf.Tensor]:
        """Makes the whole step, or accumulates one micro-batch. Returns the step's totals, stacked."""
        if self._config.accumulation_steps == 1:
            self.step.whole(features, labels, self._rate.read_value())
        else:
            self.step.accumulate(features, labels)
        return self._totals()

    def training(self, batch: Sequence[Any]) -> Program:
        """Returns the program of `on_a_batch`."""
        return self._program("training", self.on_a_batch, batch)

    def finish(self) -> Program | None:
        """Returns the program that updates the weights after the micro-batches, or None if a step is one batch."""
        if self._config.accumulation_steps == 1:
            return None

        def update() -> list[tf.Tensor]:
            self.step.finish(self._rate.read_value())
            return self._totals()

        return self._program("finish", update, ())

    def statistics(self, features: Mapping[str, Any]) -> Program:
        """Returns the program that only updates batch norm's statistics."""

        def forward(features: Features) -> list[tf.Tensor]:
            outputs = self.step.training_pass.forward(features)
            self._average_statistics()
            return [outputs]

        return self._program("statistics", forward, (features,))

    def inference(self, forward: Forward, features: Mapping[str, Any]) -> Program:
        """Returns the program whose one output is that of `forward`."""
        return self._program(forward, lambda features: [forward(features)], (features,))

    def value(self, name: str) -> np.ndarray:
        """Returns a variable's value on the host, which no step changes."""
        return np.asarray(self.variables[name].numpy())
