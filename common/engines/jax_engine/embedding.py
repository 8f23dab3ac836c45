"""Calls a StableHLO module from a JAX function. Every call past JAX's stable interface is in this file."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental
import jax.extend
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func
from jax.interpreters import mlir

_ALL_REDUCE = re.compile(r'("stablehlo\.all_reduce"\([^)]*\)) <\{.*?\}>')
_DTYPES = {  # By their names in MLIR.
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i1": "bool",
    "i8": "int8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "ui8": "uint8",
    "ui16": "uint16",
    "ui32": "uint32",
    "ui64": "uint64",
}


def wide_types() -> Any:
    """Returns a scope in which this thread's arrays may have 64 bits, as the step's counters do."""
    if hasattr(jax, "enable_x64"):
        return jax.enable_x64(True)
    return jax.experimental.enable_x64(True)  # Where older releases have it.


def _reducing_over_devices(text: str, replicas: int) -> str:
    """Returns the module with each all_reduce among the devices of a shard_map, in the form that JAX gives its own."""
    handles = itertools.count(1)
    group = f"dense<[{list(range(replicas))}]> : tensor<1x{replicas}xi64>"

    def among_devices(match: re.Match[str]) -> str:
        channel = f"#stablehlo.channel_handle<handle = {next(handles)}, type = 1>"
        return f"{match[1]} <{{channel_handle = {channel}, replica_groups = {group}, use_global_device_ids}}>"

    return _ALL_REDUCE.sub(among_devices, text)


def _main_signature(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"].type


def _shape_and_dtype(tensor_type: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.numpy.dtype(_DTYPES[str(tensor_type.element_type)])
    return jax.ShapeDtypeStruct(tuple(tensor_type.shape), dtype)


def as_function(text: str, replicas: int) -> tuple[Callable[..., Sequence[Any]], list[jax.ShapeDtypeStruct]]:
    """Returns the module as a function to call inside a shard_map over all `replicas`, and its arguments' shapes."""
    text = _reducing_over_devices(text, replicas)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        signature = _main_signature(module)
        inputs = [_shape_and_dtype(tensor_type) for tensor_type in signature.inputs]
        outputs = [_shape_and_dtype(tensor_type) for tensor_type in signature.results]

    def abstract_outputs(*_: Any) -> list[Any]:
        return [jax.core.ShapedArray(output.shape, output.dtype) for output in outputs]

    def lower(context: Any, *operands: Any) -> Any:
        module = ir.Module.parse(text)  # Again, since it must belong to the MLIR context of the caller's module.
        result_types = _main_signature(module).results
        name = mlir.merge_mlir_modules(context.module_context.module, "step", module)
        return func.CallOp(list(result_types), name, list(operands)).results

    primitive = jax.extend.core.Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_outputs)
    mlir.register_lowering(primitive, lower)
    return primitive.bind, inputs
