"""Compiles a saved program for a host's cores with libtpu, and prints JSON: `compile_step.py FILE TOPOLOGY`."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

# Without these, libtpu asks a metadata server which TPU it is on.
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_WORKER_HOSTNAMES"] = "localhost"
os.environ["TPU_WORKER_ID"] = "0"

os.environ["TPU_STDERR_LOG_LEVEL"] = "3"
os.environ["TPU_LOG_DIR"] = "disabled"
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # It drives no chip, so it need not be the only one.

import jax
from jax.experimental import topologies

from resnet.common.engines.jax_engine import embedding, sharding
from resnet.common.engines.jax_engine.program import Program


def compile_and_measure(step: Program, devices: Sequence[Any]) -> dict[str, Any]:
    """Returns one device's `memory`, `flops` and `traffic`, or else the compiler's `error`."""
    try:
        with embedding.wide_types():
            sharded = sharding.Sharded(step, sharding.mesh_of(devices))
            executable = sharded.function.lower(*sharded.abstract_arguments()).compile()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)[:2000]}
    cost = executable.cost_analysis()
    memory = executable.memory_analysis()
    memory_bytes = (
        memory.temp_size_in_bytes
        + memory.argument_size_in_bytes
        + memory.output_size_in_bytes
        + memory.generated_code_size_in_bytes
        - memory.alias_size_in_bytes
    )
    return {"memory": memory_bytes, "flops": cost["flops"], "traffic": cost["bytes accessed"]}


def main(program_path: str, topology: str) -> None:
    devices = topologies.get_topology_desc(topology, platform="tpu").devices
    print(json.dumps(compile_and_measure(Program.load(program_path), devices)))


if __name__ == "__main__":
    main(*sys.argv[1:])
