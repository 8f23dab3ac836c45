"""Compiles a saved program for a host's cores with libtpu, and prints JSON: `compile_step.py FILE TOPOLOGY`."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any

# Without these, libtpu asks a metadata server which TPU it is on.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "TPU_WORKER_HOSTNAMES": "localhost"}
os.environ |= {"TPU_WORKER_ID": "0", "TPU_STDERR_LOG_LEVEL": "3", "TPU_LOG_DIR": "disabled"}
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # It drives no chip, so it need not be the only one.

import jax
from jax.experimental import topologies

from resnet.common.engines.jax_engine import embedding, sharding
from resnet.common.engines.jax_engine.program import Program


def compiled(step: Program, devices: Sequence[Any]) -> dict[str, Any]:
    """The figures are one device's."""
    try:
        with embedding.wide_types():
            sharded = sharding.Sharded(step, sharding.mesh_of(devices))
            program = sharded.function.lower(*sharded.abstract_arguments()).compile()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)[:2000]}
    cost, memory = program.cost_analysis(), program.memory_analysis()
    sizes = ("temp", "argument", "output", "generated_code")
    used = sum(getattr(memory, f"{name}_size_in_bytes") for name in sizes) - memory.alias_size_in_bytes
    return {"memory": used, "flops": cost["flops"], "traffic": cost["bytes accessed"]}


if __name__ == "__main__":
    cores = topologies.get_topology_desc(sys.argv[2], platform="tpu").devices
    print(json.dumps(compiled(Program.load(sys.argv[1]), cores)))
