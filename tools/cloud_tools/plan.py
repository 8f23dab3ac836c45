"""Whether a recipe compiles for a TPU and fits it, and what it would take and cost. Any other flag is the trainer's."""

import argparse
import dataclasses
from collections.abc import Callable
from typing import Any

from resnet import resnet_main
from resnet.catalog import sizes
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.config.schema import Values
from resnet.common.devices.facts import Devices
from resnet.settings import checks, draft, need
from resnet.settings.params import FAKE_DATA, Given, Params
from resnet.settings.resolution import Settings
from resnet.tools.cloud_tools import actions, estimate, tpu_compiler, tpu_types
from resnet.tools.cloud_tools.actions import Facts, add_parser
from resnet.tools.cloud_tools.estimate import Prices
from resnet.tools.cloud_tools.tpu_compiler import Compiler, Needs
from resnet.tools.cloud_tools.tpu_types import TpuType

_IMAGENET_GB, _USABLE_MEMORY, _MOST_TRIES = 150.0, 0.93, 4
_ESTIMATES = (
    "Time and price are estimates, for an input that keeps up and a run that is never preempted. "
    "The JAX engine's step on one host is considered, without the time that its sums across replicas take."
)
_NO_COMPILER = 'Memory and speed are from arithmetic alone. For the compiler\'s verdict, run: pip install ".[plan]"'


def add_to(commands: Any) -> None:
    parser = add_parser(commands, "plan", __doc__, run, takes_trainer_flags=True)
    parser.add_argument(
        "--tpu_type", action="append", required=True, help="such as v2-8; several, with commas, are compared"
    )
    parser.add_argument("--prices", help="a YAML file of prices that replace the built-in ones")
    parser.add_argument("--nocompile", action="store_true", help="give the arithmetic estimate alone, at once")
    parser.add_argument("--eval_step", action="store_true", help="compile the evaluation step too")
    parser.add_argument("--compile_timeout", type=float, default=1800, help="seconds for each compilation")
    parser.add_argument("--jax_python", help="the Python that has jax and libtpu (default: this one)")


def _settled(given: Values, tpu: TpuType) -> tuple[Settings, float]:
    """As the trainer would work them out on that TPU, and the data's gigabytes. Without data, it is ImageNet."""
    runtime.tensorflow()
    from resnet.startup import settling

    devices = Devices(
        "TPU", tpu.replicas, tpu.chip.memory_per_device, "bfloat16", generation=tpu.generation, engine="jax"
    )
    settings, data, _ = settling.settle(Given(given), draft.Facts(), devices)
    for notice in settings.notices:
        if notice.unmet_need not in (need.REAL_DATA, need.EXPORT_DIR, need.USE_OF_CHECKPOINT):  # The plan's own doing.
            notice.show()
    size = sum(shard.size for shard in data.shards) if data else 0
    return settings, size / 1e9 or _IMAGENET_GB * settings.params.num_train_images / 1281167


def _fits(needs: Needs, tpu: TpuType) -> bool:
    room = tpu.chip.memory_per_device * (1 if needs.compiled else _USABLE_MEMORY)
    return not (needs.out_of_memory or needs.error) and needs.memory <= room


def _in_more_parts(
    params: Params, tpu: TpuType, measure: Callable[[Params], Needs], needs: Needs
) -> tuple[Params, Needs] | None:
    """`needs` are those of `params`, which do not fit."""
    per_replica, parts = params.train_batch_size // tpu.replicas, params.grad_accum_steps
    for _ in range(_MOST_TRIES):
        least = max(parts + 1, parts * needs.memory / (needs.limit or tpu.chip.memory_per_device))
        parts = next((n for n in range(parts + 1, per_replica + 1) if per_replica % n == 0 and n >= least), 0)
        if not parts:
            break
        candidate = dataclasses.replace(params, grad_accum_steps=parts)
        if _fits(needs := measure(candidate), tpu):
            return candidate, needs
    return None


def _plan(given: Values, tpu: TpuType, compiler: Compiler | None, flags: argparse.Namespace) -> dict[str, Any]:
    settings, gigabytes = _settled(given, tpu)
    own, notes = settings.params, list[str]()
    params = dataclasses.replace(own, grad_accum_steps=settings.given.get("grad_accum_steps", 1))

    def measure(params: Params) -> Needs:
        needs = compiler.needs(params, tpu) if compiler and not notes else Needs(False)
        if needs.compiled:
            return needs
        if needs.error:
            notes.append(f"Memory and speed on {tpu.name} are from arithmetic, since {needs.error}.")
        return tpu_compiler.by_arithmetic(params, tpu)

    whole = measure(params)
    runnable = (params, whole) if _fits(whole, tpu) else None
    if runnable is None and not whole.error:
        tried = (own, measure(own)) if own.grad_accum_steps > params.grad_accum_steps else (params, whole)
        runnable = tried if _fits(tried[1], tpu) else _in_more_parts(tried[0], tpu, measure, tried[1])
    plan: dict[str, Any] = {
        "tpu_type": tpu.name,
        "chips": tpu.chips,
        "replicas": tpu.replicas,
        "hosts": tpu.hosts,
        "network": f"{params.describe_network()} at {sizes.text(params.largest_size)} px, {params.precision}",
        "train_batch_size": params.train_batch_size,
        "grad_accum_steps": params.grad_accum_steps,
        "train_steps": params.train_steps,
        "compiled": whole.compiled,
        "compile_error": whole.error or None,
        "fits": _fits(whole, tpu),
        "memory_needed_bytes": round(whole.memory) or None,
        "memory_available_bytes": round(whole.limit) or tpu.chip.memory_per_device,
        "suggestion": None,
        "estimate": None,
        "published_images_per_sec": estimate.published_rate(params, tpu),
        "notes": notes,
    }
    if runnable is not None:
        chosen, needs = runnable
        rate = estimate.images_per_second(needs, chosen, tpu)
        plan["estimate"] = estimate.of_run(rate, chosen, tpu, Prices(flags.prices), gigabytes)
        plan["estimate"] |= {"flops_per_replica": needs.flops, "memory_traffic_bytes": needs.traffic}
        if chosen is not params:
            plan["suggestion"] = {
                "grad_accum_steps": chosen.grad_accum_steps,
                "train_batch_size": params.train_batch_size // chosen.grad_accum_steps * params.grad_accum_steps,
                "memory_needed_bytes": round(needs.memory),
                "is_the_trainers_default": chosen is own,
            }
    if compiler and flags.eval_step:
        needs = compiler.needs(params, tpu, "evaluation")
        plan["evaluation"] = {"compiled": needs.compiled, "fits": needs.compiled and _fits(needs, tpu)}
        plan["evaluation"] |= {"memory_needed_bytes": round(needs.memory) or None, "compile_error": needs.error or None}
    return plan


def _remarks(plan: dict[str, Any]) -> list[str]:
    name, found, remarks = plan["tpu_type"], plan["estimate"], list(plan["notes"])
    if plan["compile_error"]:
        remarks.append(f"{name}: the step does not compile: {plan['compile_error']}")
    elif better := plan["suggestion"]:
        by_itself = ", which the trainer chooses by itself," * better["is_the_trainers_default"]
        remarks.append(
            f"{name}: the batch does not fit at once. --grad_accum_steps={better['grad_accum_steps']}{by_itself} fits "
            f"and keeps the recipe; the estimates are for that. "
            f"--train_batch_size={better['train_batch_size']} fits too."
        )
    elif not plan["fits"]:
        remarks.append(f"{name}: no part of the batch that was tried fits. Lower --image_size or --train_batch_size.")
    if step := plan.get("evaluation"):
        outcome = "fits" if step["fits"] else step["compile_error"] or "does not fit; lower --eval_batch_size"
        remarks.append(f"{name}: the evaluation step: {outcome}.")
    if found and (published := plan["published_images_per_sec"]):
        off = found["images_per_sec"] / published - 1
        remarks.append(f"{name}: the published rate is {published:,} images/s; this is {round(off * 100):+}%.")
    return remarks


def _text(plans: list[dict[str, Any]], notes: list[str]) -> str:
    rows = [["TPU", "batch", "verdict by", "fits", "GiB a replica", "images/s", "hours"]]
    rows[0] += ["$", "$ spot", "$ bucket", "$ disk", "host cores"]
    for plan in plans:
        needed = f"{plan['memory_needed_bytes'] / 2**30:.1f}" if plan["memory_needed_bytes"] else "?"
        cells = [plan["tpu_type"], f"{plan['train_batch_size']:,}", "compiler" if plan["compiled"] else "arithmetic"]
        cells += ["yes" if plan["fits"] else "no", f"{needed} of {plan['memory_available_bytes'] / 2**30:.1f}"]
        if found := plan["estimate"]:
            cells += [f"{found['images_per_sec']:,.0f}", f"{found['hours']:,.2f}"]
            cells += [*(f"{price:,.2f}" for price in found["dollars"].values()), str(found["input_cores_per_host"])]
        rows.append(cells)
    lines = [f"{plans[0]['network']}, {plans[0]['train_steps']:,} steps", actions.table(rows)]
    lines += [remark for plan in plans for remark in _remarks(plan)]
    if found := next((plan["estimate"] for plan in plans if plan["estimate"]), None):
        monthly = found["storage_dollars_per_month"]
        lines.append(
            f"Storage is for {found['storage_gb']:,g} GB while the run lasts, in a bucket (${monthly['bucket']:,.2f} a "
            f"month) or on a disk (${monthly['disk']:,.2f}). Host cores are what the input needs on each host."
        )
    return "\n".join(lines + notes)


def run(flags: argparse.Namespace) -> Facts:
    tpus = [tpu_types.parse(name) for names in flags.tpu_type for name in names.split(",")]
    Prices(flags.prices)  # A mistake in the file is told before any long work.
    given = resnet_main.read_flags(flags.trainer_flags)
    if unused := [
        name
        for name in ("engine", "tpu", "tpu_zone", "gcp_project", "model_dir", "export_dir")
        if given.pop(name, None)
    ]:
        console.notice(f"A plan does not depend on {', '.join(unused)}.")
    given["data_dir"] = given.get("data_dir") or FAKE_DATA[0]
    params = Given(given)
    if not params.trains:
        raise UserError(f"plan is for training, not for --mode={params.mode}.")
    checks.refuse_unsupported(params)
    checks.check_data_dir(params)
    compiler = None if flags.nocompile else Compiler(flags.jax_python, flags.compile_timeout)
    notes = [_ESTIMATES]
    if compiler is None or not compiler.versions:
        compiler = None
        notes.append(_NO_COMPILER.partition(" For")[0] if flags.nocompile else _NO_COMPILER)
    plans = [_plan(given, tpu, compiler, flags) for tpu in tpus]
    text = _text(plans, notes)
    for plan in plans:
        plan["notes"] = [*_remarks(plan), *notes]
    return Facts(plans[0] if len(plans) == 1 else {"plans": plans}, text, failed=any(p["compile_error"] for p in plans))
