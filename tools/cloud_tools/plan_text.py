"""Plans, as a table and in sentences. A plan is the dictionary that `plan --json` prints."""

from collections.abc import Sequence
from typing import Any

from resnet.tools.cloud_tools import actions

_VERDICT_COLUMNS = ("TPU", "batch", "verdict by", "fits", "GiB a replica")
_ESTIMATE_COLUMNS = ("images/s", "hours", "$", "$ spot", "$ bucket", "$ disk", "host cores")


def _describe_suggestion(suggestion: dict[str, Any]) -> str:
    flag = f"--grad_accum_steps={suggestion['grad_accum_steps']}"
    if suggestion["is_the_trainers_default"]:
        flag += ", which the trainer chooses by itself,"
    return (
        f"the batch does not fit at once. {flag} fits and keeps the recipe; the estimates are for that. "
        f"--train_batch_size={suggestion['train_batch_size']} fits too."
    )


def _describe_evaluation(evaluation: dict[str, Any]) -> str:
    if evaluation["fits"]:
        return "fits"
    return evaluation["compile_error"] or "does not fit; lower --eval_batch_size"


def remarks(plan: dict[str, Any]) -> list[str]:
    """Returns the plan's own notes, and a sentence for each thing that the table cannot show."""
    sentences = []
    if plan["compile_error"]:
        sentences.append(f"the step does not compile: {plan['compile_error']}")
    elif plan["suggestion"]:
        sentences.append(_describe_suggestion(plan["suggestion"]))
    elif not plan["fits"]:
        sentences.append("no micro-batch that was tried fits. Lower --image_size or --train_batch_size.")
    if "evaluation" in plan:
        sentences.append(f"the evaluation step: {_describe_evaluation(plan['evaluation'])}.")
    published = plan["published_images_per_sec"]
    if plan["estimate"] and published:
        difference = plan["estimate"]["images_per_sec"] / published - 1
        sentences.append(f"the published rate is {published:,} images/s; this is {round(difference * 100):+}%.")
    return plan["notes"] + [f"{plan['tpu_type']}: {sentence}" for sentence in sentences]


def _gibibytes(num_bytes: int | None) -> str:
    return f"{num_bytes / 2**30:.1f}" if num_bytes else "?"


def _row(plan: dict[str, Any]) -> list[str]:
    cells = [
        plan["tpu_type"],
        f"{plan['train_batch_size']:,}",
        "compiler" if plan["compiled"] else "arithmetic",
        "yes" if plan["fits"] else "no",
        f"{_gibibytes(plan['memory_needed_bytes'])} of {_gibibytes(plan['memory_available_bytes'])}",
    ]
    estimate = plan["estimate"]
    if estimate:
        cells.append(f"{estimate['images_per_sec']:,.0f}")
        cells.append(f"{estimate['hours']:,.2f}")
        cells += [f"{price:,.2f}" for price in estimate["dollars"].values()]
        cells.append(str(estimate["input_cores_per_host"]))
    return cells


def _explain_columns(estimate: dict[str, Any]) -> str:
    monthly = estimate["storage_dollars_per_month"]
    return (
        f"Storage is for {estimate['storage_gb']:,g} GB while the run lasts, in a bucket (${monthly['bucket']:,.2f} a "
        f"month) or on a disk (${monthly['disk']:,.2f}). Host cores are what the input needs on each host."
    )


def describe(plans: Sequence[dict[str, Any]], general_notes: Sequence[str]) -> str:
    """Returns all that `plan` prints without --json."""
    title = f"{plans[0]['network']}, {plans[0]['train_steps']:,} steps"
    rows = [_row(plan) for plan in plans]
    lines = [title, actions.table([_VERDICT_COLUMNS + _ESTIMATE_COLUMNS, *rows])]
    for plan in plans:
        lines += remarks(plan)
    estimates = [plan["estimate"] for plan in plans if plan["estimate"]]
    if estimates:
        lines.append(_explain_columns(estimates[0]))
    lines += general_notes
    return "\n".join(lines)
