"""Gives a StableHLO file to libtpu's compiler, and prints JSON: `compile_step.py FILE TOPOLOGY`."""

import json
import os
import sys
from typing import Any

# Without these, libtpu asks a metadata server which TPU it is on.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "TPU_WORKER_HOSTNAMES": "localhost"}
os.environ |= {"TPU_WORKER_ID": "0", "TPU_STDERR_LOG_LEVEL": "3", "TPU_LOG_DIR": "disabled"}
os.environ["ALLOW_MULTIPLE_LIBTPU_LOAD"] = "1"  # It drives no chip, so it need not be the only one.

import jax
from jax.experimental import topologies

from resnet.tools import stablehlo


def compiled(text: str, topology: str) -> dict[str, Any]:
    function, inputs = stablehlo.as_function(text)
    device = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(topology, platform="tpu").devices[0])
    try:
        program = function.lower(
            *(jax.ShapeDtypeStruct(one.shape, one.dtype, sharding=device) for one in inputs)
        ).compile()
    except jax.errors.JaxRuntimeError as error:
        return {"error": str(error)[:2000]}
    cost, memory = program.cost_analysis(), program.memory_analysis()
    sizes = ("temp", "argument", "output", "generated_code")
    used = sum(getattr(memory, f"{name}_size_in_bytes") for name in sizes) - memory.alias_size_in_bytes
    return {"memory": used, "flops": cost["flops"], "traffic": cost["bytes accessed"]}


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        print(json.dumps(compiled(file.read(), sys.argv[2])))
