"""Why a training run is as fast as it is: its figures, its bottleneck, and the setting that would help."""

import dataclasses
from collections.abc import Mapping

import msgspec

from resnet.common.base import console, machine
from resnet.common.storage import files, text_files
from resnet.settings.params import Params

FORMAT_VERSION = 1
FILE_NAME = "verdict.json"
NOTABLE_WAIT = 0.1
_NOTABLE_SHARE, _STATISTICS = 0.2, "batch-norm statistics"
_GOOD_USE = {"CPU": 0.35, "GPU": 0.15, "TPU": 0.15}  # A ResNet on an accelerator is bound by memory well below peak.
_FULL_BATCH = {"CPU": 32, "GPU": 128, "TPU": 128}


@dataclasses.dataclass(frozen=True)
class Figures:
    """Of one process. The rates are None where it made no step but the one that compiles."""

    step: int
    device: str
    replicas: int
    seconds: Mapping[str, float]
    images_per_sec: float | None
    input_wait_fraction: float | None
    flops_per_sec: float | None
    peak_flops_per_sec: float | None
    peak_source: str
    peak_host_memory_bytes: int
    peak_device_memory_bytes: int | None

    @property
    def flops_utilization(self) -> float | None:
        return self.flops_per_sec / self.peak_flops_per_sec if self.flops_per_sec and self.peak_flops_per_sec else None

    def share(self, *activities: str) -> float:
        return sum(self.seconds.get(name, 0.0) for name in activities) / sum(self.seconds.values())


def input_advice(params: Params) -> str:
    if params.input_pipeline == "basic":
        return "Use --input_pipeline=optimized."
    if params.num_parallel_calls < machine.cores():
        return f"Raise --num_parallel_calls to {machine.cores()}, this machine's cores."
    if params.train_resize == "bicubic" or not params.fast_jpeg_decode:
        return "Use --train_resize=bilinear and --fast_jpeg_decode."
    shrink = f"imagenet_to_gcs.py --max_short_side={max(params.largest_image_size * 8 // 7, 256)}"
    if files.is_remote(params.data_dir):
        cache = "raise --cache_memory_mb" if params.use_cache else "turn --use_cache on"
        return f"Keep the bucket in this region and {cache}, or shrink the records with {shrink}."
    policy = f", drop --augment_name={params.augment_name}" if params.augment_name else ""
    return f"Shrink larger images with {shrink}{policy}, or use a host with more cores."


def _compute_advice(figures: Figures, params: Params) -> str:
    device, use = figures.device, figures.flops_utilization
    limit = f"The {device} is the limit"
    if device == "CPU" and (params.precision != "float32" or params.jit_compile):
        return f"{limit}. Most are faster with --precision=float32 and --nojit_compile."
    if device != "CPU" and params.precision == "float32":
        return f"{limit}. --precision=bfloat16 (float16 on an older GPU) would use its matrix units."
    if device == "GPU" and not (params.jit_compile or params.sync_batch_norm):
        return f"{limit}. --jit_compile would fuse its small operations."
    if params.iterations_per_loop < 10 and params.train_batch_size / (figures.images_per_sec or 1) < 0.05:
        return "The steps are short, and each few return to Python. Raise --iterations_per_loop."
    at_once = params.train_batch_size // params.grad_accum_steps // figures.replicas
    # Where the run's length is in steps, a larger batch only lengthens it.
    may_grow = params.grad_accum_steps > 1 or (params.train_epochs and params.train_steps >= 2 * params.min_train_steps)
    if use is not None and use < _GOOD_USE[device] and at_once < _FULL_BATCH[device] and may_grow:
        wish = "Lower --grad_accum_steps" if params.grad_accum_steps > 1 else "Raise --train_batch_size"
        return f"{at_once} images at once are too few to keep the {device} busy. {wish}."
    freeze = ", --freeze" if params.resnet_checkpoint and params.freeze != "backbone" else ""
    if use is not None and use < _GOOD_USE[device]:
        return (
            f"{limit}, though this network's layers are too small or too bound by memory to fill it. Only less work "
            f"helps: a lower --image_size{freeze} or fewer --train_{'epochs' if may_grow else 'steps'}."
        )
    return f"{limit}. Only a faster one helps, or less work: a lower --image_size{freeze} or a smaller network."


def _fewer_saves(params: Params, saves: int) -> str:
    """Nothing where the only one is the last."""
    if saves < 2:
        return ""
    periods = {"save_checkpoints_steps": params.save_checkpoints_steps or params.train_steps}
    periods["steps_per_eval"] = params.steps_per_eval if params.mode_spec.evaluates_periodically else params.train_steps
    name = min(periods, key=lambda name: periods[name])
    explains_most = periods[name] < params.train_steps and 2 * params.train_steps / periods[name] > saves
    return f"--{name}" if explains_most else "--save_checkpoints_secs"


def _overheads(figures: Figures, params: Params, saves: int) -> dict[str, str]:
    """What to say of each, where a setting would shorten it in this run."""
    is_periodic = params.mode_spec.evaluates_periodically and params.steps_per_eval < params.train_steps
    rarer = _fewer_saves(params, saves)
    # On a CPU the writing would only take its time from the steps.
    can_overlap = not params.use_async_checkpointing and (figures.device != "CPU" or files.is_remote(params.model_dir))
    fewer = "A lower --image_size would shorten it" if params.num_folds else "Lower --num_eval_images"
    found = {
        "frozen layers": "The one pass through the frozen layers took {} of the time, so more epochs cost little. "
        "A lower --image_size would shorten it."
    }
    if is_periodic or params.num_eval_images > 2 * params.eval_batch_size:
        found["evaluation"] = f"Evaluation took {{}} of the time. {'Raise --steps_per_eval' if is_periodic else fewer}."
    if rarer:
        found["checkpoints"] = (
            f"Checkpoints took {{}} of the time. Raise {rarer}{', or pass --use_async_checkpointing' * can_overlap}."
        )
    if cures := [*[f"raise {rarer}"] * bool(rarer), *["lower --bn_refresh_batches"] * (params.bn_refresh_batches > 2)]:
        took = "Measuring batch-norm statistics before each checkpoint took {} of the time."
        found[_STATISTICS] = f"{took} To shorten it, {' or '.join(cures)}."
    return found


def bottleneck(figures: Figures, params: Params, saves: int) -> tuple[str, str]:
    """Its name, and a sentence or two. `saves` counts the checkpoints that this process wrote."""
    wait = figures.input_wait_fraction
    if wait is None:
        return "none", "The run made too few steps to be judged."
    overheads = _overheads(figures, params, saves)
    # What no setting would shorten is also paid once, however long the run.
    starts = 1 - figures.share("training steps", "waiting for input", *overheads)
    shares = {name: figures.share(name, *["report"] * (name == "evaluation")) for name in overheads}
    name, share = max(shares.items(), key=lambda item: item[1])
    # Then no image is decoded while it trains.
    is_cached = figures.share("frozen layers") and not params.augment_while_frozen and params.unfreeze_epoch is None
    if (
        wait >= NOTABLE_WAIT
        and not is_cached
        and (share < _NOTABLE_SHARE or figures.share("waiting for input") >= share)
    ):
        return "input", f"The {figures.device} waited for input {wait:.0%} of its training time. {input_advice(params)}"
    if share >= _NOTABLE_SHARE:
        return name, overheads[name].format(f"{share:.0%}")
    if starts > 0.5:
        return (
            "start-up",
            f"Starting, compiling and finishing took {starts:.0%} of this short run. A longer one pays them once.",
        )
    return "compute", _compute_advice(figures, params)


def _flops(rate: float) -> str:
    return f"{rate / 1e12:,.1f} TFLOP/s" if rate >= 1e12 else f"{rate / 1e9:,.1f} GFLOP/s"


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 600 else console.duration(seconds)


@dataclasses.dataclass(frozen=True)
class Verdict:
    figures: Figures
    bottleneck: str
    advice: str

    def lines(self) -> list[tuple[str, str]]:
        figures, lines = self.figures, []
        if figures.images_per_sec is not None:
            rate, wait = figures.images_per_sec, figures.input_wait_fraction
            lines.append(("Speed", f"{rate:,.1f} images/s, waiting {wait:.1%} of the time for input"))
        if figures.flops_per_sec:
            use, peak = figures.flops_utilization, figures.peak_flops_per_sec or 0
            of_peak = f", {use:.0%} of the {figures.device}'s {_flops(peak)} ({figures.peak_source})" if use else ""
            lines.append(("Compute", _flops(figures.flops_per_sec) + of_peak))
        spent = sorted(figures.seconds.items(), key=lambda item: -item[1])
        parts = ", ".join(f"{name} {_time(seconds)}" for name, seconds in spent if seconds >= 0.05)
        lines.append(("Time", f"{_time(sum(figures.seconds.values()))}: {parts}"))
        memory = f"{figures.peak_host_memory_bytes / 1e9:.2f} GB at most"
        if figures.peak_device_memory_bytes:
            memory += f", and {figures.peak_device_memory_bytes / 1e9:.2f} GB on each {figures.device}"
        return [*lines, ("Memory", memory)]

    def show(self) -> None:
        console.titled([*self.lines(), ("Verdict", self.advice)])

    def write(self, model_dir: str) -> None:
        more: dict[str, object] = {"flops_utilization": self.figures.flops_utilization}
        more |= {"bottleneck": self.bottleneck, "advice": self.advice}
        text_files.write_json(files.join(model_dir, FILE_NAME), FORMAT_VERSION, vars(self.figures) | more)


def read(model_dir: str) -> Verdict | None:
    found = text_files.read_json_if_there(files.join(model_dir, FILE_NAME), FORMAT_VERSION, dict)
    return msgspec.convert(found | {"figures": found}, Verdict) if found else None
