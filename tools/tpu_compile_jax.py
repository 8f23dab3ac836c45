"""Gives a StableHLO file to libtpu's compiler: `tpu_compile_jax.py FILE TOPOLOGY`. It needs jax and libtpu only."""

import os
import sys
import time

if not __package__:  # Run as a script.
    sys.path[0] = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))
# Without these, libtpu asks a metadata server which TPU it is on.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "TPU_WORKER_HOSTNAMES": "localhost"}
os.environ |= {"TPU_WORKER_ID": "0", "TPU_STDERR_LOG_LEVEL": "3", "TPU_LOG_DIR": "disabled"}

import jax
from jax.experimental import topologies

from resnet.tools import stablehlo


def main() -> None:
    with open(sys.argv[1]) as file:
        function, inputs = stablehlo.as_function(file.read())
    device = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(sys.argv[2], platform="tpu").devices[0])
    shapes = [jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=device) for shape in inputs]
    started = time.monotonic()
    try:
        compiled = function.lower(*shapes).compile()
    except jax.errors.JaxRuntimeError as error:
        sys.exit(f"  {str(error).splitlines()[0]}")
    cost = compiled.cost_analysis()
    print(
        f"  compiled in {time.monotonic() - started:.0f} s. For each replica: "
        f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f} GB of temporaries, "
        f"{cost['flops'] / 1e12:.2f} TFLOP and {cost['bytes accessed'] / 1e9:.1f} GB of memory traffic a step."
    )


if __name__ == "__main__":
    main()
