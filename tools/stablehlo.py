"""Calls a StableHLO module from JAX. It needs nothing else, so it runs where TensorFlow is not installed."""

import re
from typing import Any

import jax
import jax.extend
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32", "i64": "int64"}
_DTYPES |= {"ui8": "uint8", "i1": "bool"}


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


def updated_arguments(text: str) -> dict[int, int]:
    """For each argument that is a variable which the module changes, the place of its new value among the results."""
    pairs = re.findall(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>", text)
    return {int(argument): int(result) for argument, result in pairs}


def as_function(text: str) -> tuple[Any, list[Any]]:
    """Returns a jitted function that reuses its variables' memory, as TensorFlow does, and its arguments' shapes."""
    jax.config.update("jax_enable_x64", True)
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
    return jax.jit(lambda *arguments: primitive.bind(*arguments), donate_argnums=tuple(updated_arguments(text))), inputs
