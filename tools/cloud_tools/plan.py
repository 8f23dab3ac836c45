"""Whether a recipe compiles for a TPU and fits it, and what it would take and cost. Any other flag is the trainer's."""

import argparse
import dataclasses
from typing import Any

from resnet import resnet_main
from resnet.catalog import sizes
from resnet.common.base import console, runtime
from resnet.common.base.errors import UserError
from resnet.common.devices.facts import Devices
from resnet.settings import checks, draft, need
from resnet.settings.params import FAKE_DATA, Given, Params
from resnet.settings.resolution import Settings
from resnet.tools.cloud_tools import actions, estimate, plan_text, tpu_compiler, tpu_types
from resnet.tools.cloud_tools.actions import CommandResult
from resnet.tools.cloud_tools.prices import Prices
from resnet.tools.cloud_tools.tpu_compiler import StepCost, TpuCompiler
from resnet.tools.cloud_tools.tpu_types import TpuType

_IMAGENET_GIGABYTES = 150.0
_IMAGENET_IMAGES = 1_281_167
_USABLE_MEMORY_FRACTION = 0.93  # Where the memory is from arithmetic.
_MAX_ACCUMULATION_TRIES = 4
_IGNORED_SETTINGS = ("engine", "tpu", "tpu_zone", "gcp_project", "model_dir", "export_dir")
_NEEDS_THAT_A_PLAN_LEAVES_UNMET = (need.REAL_DATA, need.EXPORT_DIR, need.USE_OF_CHECKPOINT)
_ESTIMATES_NOTE = (
    "Time and price are estimates, for an input that keeps up and a run that is never preempted. "
    "The JAX engine's step on one host is considered, without the time that its sums across replicas take."
)
_ARITHMETIC_NOTE = "Memory and speed are from arithmetic alone."
_INSTALL_HINT = 'For the compiler\'s verdict, run: pip install ".[plan]"'


def add_commands(commands: Any) -> None:
    parser = actions.add_command(commands, "plan", __doc__, run, takes_trainer_flags=True)
    parser.add_argument(
        "--tpu_type", action="append", required=True, help="such as v2-8; several, with commas, are compared"
    )
    actions.add_prices(parser)
    parser.add_argument("--nocompile", action="store_true", help="give the arithmetic estimate alone, at once")
    parser.add_argument("--eval_step", action="store_true", help="compile the evaluation step too")
    parser.add_argument("--compile_timeout", type=float, default=1800, help="seconds for each compilation")
    parser.add_argument("--jax_python", help="the Python that has jax and libtpu (default: this one)")


def _resolve_for_tpu(given: Given, tpu: TpuType) -> tuple[Settings, float]:
    """Returns the settings that the trainer would use on that TPU, and the data's gigabytes (by default ImageNet's)."""
    runtime.tensorflow()
    from resnet.startup import settling

    devices = Devices(
        "TPU", tpu.replicas, tpu.chip.memory_per_device, "bfloat16", generation=tpu.generation, engine="jax"
    )
    settings, data, _ = settling.settle(given, draft.Facts(), devices)
    for notice in settings.notices:
        if notice.unmet_need not in _NEEDS_THAT_A_PLAN_LEAVES_UNMET:
            notice.show()
    data_bytes = sum(shard.size for shard in data.shards) if data else 0
    if data_bytes:
        return settings, data_bytes / 1e9
    return settings, _IMAGENET_GIGABYTES * settings.params.num_train_images / _IMAGENET_IMAGES


def _fits(cost: StepCost, tpu: TpuType) -> bool:
    if cost.out_of_memory or cost.error:
        return False
    usable_fraction = 1 if cost.compiled else _USABLE_MEMORY_FRACTION
    return cost.memory <= tpu.chip.memory_per_device * usable_fraction


@dataclasses.dataclass(frozen=True)
class _Trial:
    """Settings, and what their training step costs."""

    params: Params
    cost: StepCost
    fits: bool


class _Planner:
    """Tries settings on one type of TPU: with the compiler, or by arithmetic if there is none or once it has failed."""

    def __init__(self, tpu: TpuType, compiler: TpuCompiler | None) -> None:
        self._tpu = tpu
        self._compiler = compiler
        self.notes: list[str] = []

    def _cost(self, params: Params) -> StepCost:
        if self._compiler is not None:
            cost = self._compiler.cost(params, self._tpu)
            if cost.compiled:
                return cost
            self.notes.append(f"Memory and speed on {self._tpu.name} are from arithmetic, since {cost.error}.")
            self._compiler = None
        return tpu_compiler.cost_by_arithmetic(params, self._tpu)

    def attempt(self, params: Params) -> _Trial:
        cost = self._cost(params)
        return _Trial(params, cost, fits=_fits(cost, self._tpu))

    def _next_accumulation(self, too_large: _Trial) -> int | None:
        """Returns the fewest micro-batches that divide a replica's batch and may fit, or None if there are none."""
        current = too_large.params.grad_accum_steps
        replica_batch = too_large.params.train_batch_size // self._tpu.replicas
        limit = too_large.cost.limit or self._tpu.chip.memory_per_device
        minimum = current * too_large.cost.memory / limit
        for micro_batches in range(current + 1, replica_batch + 1):
            if micro_batches >= minimum and replica_batch % micro_batches == 0:
                return micro_batches
        return None

    def find_fit(self, requested: _Trial, trainers_choice: Params) -> _Trial | None:
        """Returns `requested` if it fits, else a trial with more micro-batches that does, or None."""
        if requested.cost.error:
            return None
        trial = requested
        if not trial.fits and trainers_choice.grad_accum_steps > trial.params.grad_accum_steps:
            trial = self.attempt(trainers_choice)
        for _ in range(_MAX_ACCUMULATION_TRIES):
            if trial.fits:
                break
            micro_batches = self._next_accumulation(trial)
            if micro_batches is None:
                break
            trial = self.attempt(dataclasses.replace(trial.params, grad_accum_steps=micro_batches))
        return trial if trial.fits else None


def _suggestion(requested: Params, fitting: _Trial, trainers_choice: Params) -> dict[str, Any]:
    """Returns two ways to fit: more micro-batches, or a smaller batch in as many as were requested."""
    micro_batch_size = requested.train_batch_size // fitting.params.grad_accum_steps
    return {
        "grad_accum_steps": fitting.params.grad_accum_steps,
        "train_batch_size": micro_batch_size * requested.grad_accum_steps,
        "memory_needed_bytes": round(fitting.cost.memory),
        "is_the_trainers_default": fitting.params is trainers_choice,
    }


def _evaluation_verdict(params: Params, tpu: TpuType, compiler: TpuCompiler) -> dict[str, Any]:
    cost = compiler.cost(params, tpu, step="evaluation")
    return {
        "compiled": cost.compiled,
        "fits": cost.compiled and _fits(cost, tpu),
        "memory_needed_bytes": round(cost.memory) or None,
        "compile_error": cost.error or None,
    }


def _make_plan(
    given: Given, tpu: TpuType, compiler: TpuCompiler | None, prices: Prices, with_eval_step: bool
) -> dict[str, Any]:
    """Returns the plan for one type of TPU, as --json prints it."""
    settings, gigabytes = _resolve_for_tpu(given, tpu)
    trainers_choice = settings.params
    params = dataclasses.replace(trainers_choice, grad_accum_steps=settings.given.get("grad_accum_steps", 1))
    planner = _Planner(tpu, compiler)
    requested = planner.attempt(params)
    fitting = planner.find_fit(requested, trainers_choice)
    plan: dict[str, Any] = {
        "tpu_type": tpu.name,
        "chips": tpu.chips,
        "replicas": tpu.replicas,
        "hosts": tpu.hosts,
        "network": f"{params.describe_network()} at {sizes.text(params.largest_size)} px, {params.precision}",
        "train_batch_size": params.train_batch_size,
        "grad_accum_steps": params.grad_accum_steps,
        "train_steps": params.train_steps,
        "compiled": requested.cost.compiled,
        "compile_error": requested.cost.error or None,
        "fits": requested.fits,
        "memory_needed_bytes": round(requested.cost.memory) or None,
        "memory_available_bytes": round(requested.cost.limit) or tpu.chip.memory_per_device,
        "suggestion": None,
        "estimate": None,
        "published_images_per_sec": estimate.published_rate(params, tpu),
        "notes": planner.notes,
    }
    if fitting is not None:
        plan["estimate"] = estimate.whole_run(fitting.cost, fitting.params, tpu, prices, gigabytes)
        if fitting is not requested:
            plan["suggestion"] = _suggestion(params, fitting, trainers_choice)
    if compiler is not None and with_eval_step:
        plan["evaluation"] = _evaluation_verdict(params, tpu, compiler)
    return plan


def _read_trainer_flags(trainer_flags: list[str]) -> Given:
    """Returns the given settings that a plan depends on. Raises UserError for any that cannot be planned."""
    values = resnet_main.read_flags(trainer_flags)
    ignored = []
    for name in _IGNORED_SETTINGS:
        if values.pop(name, None):
            ignored.append(name)
    if ignored:
        console.notice(f"A plan does not depend on {', '.join(ignored)}.")
    values["data_dir"] = values.get("data_dir") or FAKE_DATA[0]
    given = Given(values)
    if not given.trains:
        raise UserError(f"plan is for training, not for --mode={given.mode}.")
    checks.refuse_unsupported(given)
    checks.check_data_dir(given)
    return given


def run(flags: argparse.Namespace) -> CommandResult:
    tpus = [tpu_types.parse(name) for name in ",".join(flags.tpu_type).split(",")]
    prices = Prices(flags.prices)  # A mistake in the file is told before any long work.
    given = _read_trainer_flags(flags.trainer_flags)
    general_notes = [_ESTIMATES_NOTE]
    compiler = None if flags.nocompile else TpuCompiler(flags.jax_python, flags.compile_timeout)
    if compiler is None:
        general_notes.append(_ARITHMETIC_NOTE)
    elif not compiler.versions:
        compiler = None
        general_notes.append(f"{_ARITHMETIC_NOTE} {_INSTALL_HINT}")

    plans = [_make_plan(given, tpu, compiler, prices, with_eval_step=flags.eval_step) for tpu in tpus]
    text = plan_text.describe(plans, general_notes)
    for plan in plans:
        plan["notes"] = plan_text.remarks(plan) + general_notes
    data = plans[0] if len(plans) == 1 else {"plans": plans}
    return CommandResult(data, text, failed=any(plan["compile_error"] for plan in plans))
