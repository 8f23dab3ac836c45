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
_DTYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "f64": "float64", "i1": "bool"}
_DTYPES |= {f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


def wide_types() -> Any:
    """A scope in which this thread's arrays may have 64 bits, as the step's counters do."""
    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def _over(replicas: int, text: str) -> str:
    """Makes each all_reduce one among the devices of a shard_map, in the form that JAX gives to its own."""
    channels, group = itertools.count(1), f"dense<[{list(range(replicas))}]> : tensor<1x{replicas}xi64>"

    def among_devices(found: re.Match[str]) -> str:
        channel = f"#stablehlo.channel_handle<handle = {next(channels)}, type = 1>"
        return f"{found[1]} <{{channel_handle = {channel}, replica_groups = {group}, use_global_device_ids}}>"

    return _ALL_REDUCE.sub(among_devices, text)


def as_function(text: str, replicas: int) -> tuple[Callable[..., Sequence[Any]], list[jax.ShapeDtypeStruct]]:
    """The module as a function to call inside a shard_map over all `replicas`, and its arguments' shapes."""
    text = _over(replicas, text)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        signature = ir.SymbolTable(module.operation)["main"].type
        inputs, outputs = (
            [(tuple(kind.shape), jax.numpy.dtype(_DTYPES[str(kind.element_type)])) for kind in kinds]
            for kinds in (signature.inputs, signature.results)
        )

    def lower(context: Any, *operands: Any) -> Any:
        module = ir.Module.parse(text)
        results = ir.SymbolTable(module.operation)["main"].type.results
        name = mlir.merge_mlir_modules(context.module_context.module, "step", module)
        return func.CallOp(list(results), name, list(operands)).results

    primitive = jax.extend.core.Primitive("step")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_: [jax.core.ShapedArray(*output) for output in outputs])
    mlir.register_lowering(primitive, lower)
    return primitive.bind, [jax.ShapeDtypeStruct(*one) for one in inputs]
