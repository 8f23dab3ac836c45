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


def mesh_of(devices: Sequence[Any]) -> Mesh:
    """A host's devices are neighbours, so that its input is one stretch of the global batch."""
    return Mesh(np.array(sorted(devices, key=operator.attrgetter("process_index", "id"))), (AXIS,))


def layout(is_own: bool) -> PartitionSpec:
    """What each replica has its own of is stacked on a first axis."""
    return PartitionSpec(AXIS) if is_own else PartitionSpec()


class Sharded:
    """`function(changed, unchanged, inputs)` gives `(changed, outputs)`, all lists, and reuses `changed`'s memory."""

    def __init__(self, program: Program, mesh: Mesh) -> None:
        call, shapes = embedding.as_function(program.text, mesh.size)
        self.changed, self.unchanged, own = list(program.changed), program.unchanged, set(program.own)
        self._mesh, self._own, count = mesh, own, len(shapes) - len(program.variables)
        self.input_shapes, self.shapes = shapes[:count], dict(zip(program.variables, shapes[count:], strict=True))

        def on_a_replica(changed: list[Any], unchanged: list[Any], inputs: list[Any]) -> tuple[list[Any], list[Any]]:
            values = dict(zip(self.changed + self.unchanged, changed + unchanged, strict=True))
            variables = (values[name][0] if name in own else values[name] for name in program.variables)
            results = list(call(*(one[0] for one in inputs), *variables))
            outputs = len(results) - len(changed)
            new = zip(self.changed, results[outputs:], strict=True)
            return [one[None] if name in own else one for name, one in new], [one[None] for one in results[:outputs]]

        changed, unchanged = ([layout(name in own) for name in names] for names in (self.changed, self.unchanged))
        layouts = {"in_specs": (changed, unchanged, layout(True)), "out_specs": (changed, layout(True))}
        self.function = jax.jit(jax.shard_map(on_a_replica, mesh=mesh, check_vma=False, **layouts), donate_argnums=0)

    def abstract_arguments(self) -> tuple[list[jax.ShapeDtypeStruct], ...]:
        """For compiling without arrays, inside `embedding.wide_types`."""

        def placed(one: jax.ShapeDtypeStruct, is_own: bool) -> jax.ShapeDtypeStruct:
            shape = (self._mesh.size, *one.shape) if is_own else one.shape
            return jax.ShapeDtypeStruct(shape, one.dtype, sharding=NamedSharding(self._mesh, layout(is_own)))

        variables = (
            [placed(self.shapes[n], n in self._own) for n in names] for names in (self.changed, self.unchanged)
        )
        return *variables, [placed(one, True) for one in self.input_shapes]
