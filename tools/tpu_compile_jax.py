"""Gives a StableHLO file to libtpu's compiler: `tpu_compile_jax.py FILE TOPOLOGY`. It needs jax and libtpu only."""

import os
import sys
import time
from typing import Any

# Without these, libtpu asks a metadata server which TPU it is on.
os.environ |= {"TPU_SKIP_MDS_QUERY": "1", "JAX_PLATFORMS": "cpu", "TPU_WORKER_HOSTNAMES": "localhost"}
os.environ |= {"TPU_WORKER_ID": "0", "TPU_STDERR_LOG_LEVEL": "3", "TPU_LOG_DIR": "disabled"}

import jax
import jax.extend
from jax.experimental import topologies
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

_DTYPES = {"f32": "float32", "bf16": "bfloat16", "i32": "int32", "i64": "int64", "ui8": "uint8", "i1": "bool"}


def _parse(text: str) -> Any:
    """TensorFlow leaves mhlo.copy ops, which the TPU compiler refuses. Each is an identity."""
    module, copies = ir.Module.parse(text), []

    def note(operation: Any) -> Any:
        if operation.name == "mhlo.copy":
            copies.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(note)
    for copy in copies:
        copy.results[0].replace_all_uses_with(copy.operands[0])
        copy.erase()
    return module


def _as_function(text: str) -> tuple[Any, list[Any]]:
    """Returns a JAX function that calls the module, and the shapes of its arguments."""
    with mlir.make_ir_context():
        signature = ir.SymbolTable(_parse(text).operation)["main"].type
        inputs, outputs = (
            [jax.core.ShapedArray(kind.shape, jax.numpy.dtype(_DTYPES[str(kind.element_type)])) for kind in kinds]
            for kinds in (signature.inputs, signature.results)
        )

    def lower(context: Any, *operands: Any) -> Any:
        module = _parse(text)
        results = ir.SymbolTable(module.operation)["main"].type.results
        name = mlir.merge_mlir_modules(context.module_context.module, "step", module)
        return func.CallOp(list(results), name, list(operands)).results

    primitive = jax.extend.core.Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: outputs)
    mlir.register_lowering(primitive, lower)
    return primitive.bind, inputs


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    with open(sys.argv[1]) as file:
        function, inputs = _as_function(file.read())
    device = jax.sharding.SingleDeviceSharding(topologies.get_topology_desc(sys.argv[2], platform="tpu").devices[0])
    shapes = [jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=device) for shape in inputs]
    started = time.monotonic()
    try:
        compiled = jax.jit(lambda *arguments: function(*arguments)).lower(*shapes).compile()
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
