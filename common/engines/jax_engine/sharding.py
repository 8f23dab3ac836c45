"""Lays a program on a mesh: each device runs the whole of it, on its own share of the batch.

Automatic partitioning would not do: it gathers the whole batch at every batch norm.
"""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from resnet.common.engines.jax_engine import embedding
from resnet.common.engines.jax_engine.program import Program

AXIS = "replicas"
STACKED = PartitionSpec(AXIS)  # Each replica has its own value, at its index on an added first axis.
REPLICATED = PartitionSpec()  # All replicas have the same value.


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """Returns a mesh in which a host's devices are neighbours, so that its input is one stretch of the global batch."""
    in_order = sorted(devices, key=operator.attrgetter("process_index", "id"))
    return Mesh(np.array(in_order), (AXIS,))


class Sharded:
    """A program on a mesh.

    `function(changed, unchanged, inputs)` takes three lists of arrays. It returns the new values of `changed`, in
    the old ones' memory, and the outputs.
    """

    def __init__(self, program: Program, mesh: Mesh) -> None:
        call_module, argument_shapes = embedding.as_function(program.text, mesh.size)
        input_count = len(argument_shapes) - len(program.variables)
        self.input_shapes = argument_shapes[:input_count]
        self.shapes = dict(zip(program.variables, argument_shapes[input_count:], strict=True))
        self.changed = list(program.changed)
        self.unchanged = program.unchanged
        self._mesh = mesh
        self._per_replica = set(program.per_replica)

        def on_a_replica(changed: list[Any], unchanged: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            # Here a stacked array has a first axis of length 1, which the module neither takes nor returns.
            values = dict(zip(self.changed + self.unchanged, changed + unchanged, strict=True))
            arguments = [array[0] for array in inputs]
            for name in program.variables:
                arguments.append(values[name][0] if name in self._per_replica else values[name])
            results = list(call_module(*arguments))
            output_count = len(results) - len(changed)
            new_values = []
            for name, array in zip(self.changed, results[output_count:], strict=True):
                new_values.append(array[None] if name in self._per_replica else array)
            outputs = [array[None] for array in results[:output_count]]
            return new_values, outputs

        changed_layouts = [self._layout(name) for name in self.changed]
        unchanged_layouts = [self._layout(name) for name in self.unchanged]
        on_all_replicas = jax.shard_map(
            on_a_replica,
            mesh=mesh,
            in_specs=(changed_layouts, unchanged_layouts, STACKED),
            out_specs=(changed_layouts, STACKED),
            check_vma=False,
        )
        self.function = jax.jit(on_all_replicas, donate_argnums=0)

    def _layout(self, variable: str) -> PartitionSpec:
        return STACKED if variable in self._per_replica else REPLICATED

    def _on_the_mesh(self, local: jax.ShapeDtypeStruct, layout: PartitionSpec) -> jax.ShapeDtypeStruct:
        """Returns the shape over all replicas of an array whose shape on each is `local`."""
        shape = (self._mesh.size, *local.shape) if layout == STACKED else local.shape
        return jax.ShapeDtypeStruct(shape, local.dtype, sharding=NamedSharding(self._mesh, layout))

    def abstract_arguments(self) -> tuple[list[jax.ShapeDtypeStruct], ...]:
        """Returns the shapes of `function`'s arguments, for compiling without arrays inside `embedding.wide_types`."""
        changed = [self._on_the_mesh(self.shapes[name], self._layout(name)) for name in self.changed]
        unchanged = [self._on_the_mesh(self.shapes[name], self._layout(name)) for name in self.unchanged]
        inputs = [self._on_the_mesh(shape, STACKED) for shape in self.input_shapes]
        return changed, unchanged, inputs
