"""The settings that follow from the hardware: precision, compilation, and what fits in memory."""

import math
from collections.abc import Iterator

from resnet.catalog import backbones, sizes
from resnet.common.base.errors import UserError
from resnet.settings.draft import Draft, RuleSet
from resnet.settings.notices import Notice
from resnet.settings.params import SettingValues

RULES = RuleSet(lambda s: s.facts.devices)
TRAINING_RULES = RuleSet(lambda s: s.facts.devices and s.facts.data and s.trains)
_LARGEST_BATCH = {"CPU": 32, "GPU": 128, "TPU": 128}  # Per replica. Beyond this there is little speed to gain.
_USABLE_SHARE = {"CPU": 0.5, "GPU": 0.75, "TPU": 0.75}
# Training bytes per convolution output in float32. XLA's figure is from compiling ResNet-50 for a TPU v2.
_BYTES_PER_ACTIVATION, _BYTES_PER_ACTIVATION_WITH_XLA = 10, 7
_INFERENCE_FITS_MORE = 4
_FOR_OUR_KERNELS = ("tensorflow", "CPU", "float32", "channels_last")


def activations(params: SettingValues) -> int:
    """For one image. A backbone that a script registers has none listed."""
    size = sizes.square_side(params.largest_size)
    if params.own_shape:
        return params.own_shape.activations(size)
    spec = backbones.find(params.backbone)
    return max(int(spec.activations * (size / spec.image_size) ** 2), size**2)


def _capacity(s: Draft) -> int:
    """The training images that one replica holds at once. It goes by total memory, so that it is repeatable."""
    with_xla = s.use_tpu or (s.devices.kind == "GPU" and s.jit_compile)
    per_value = _BYTES_PER_ACTIVATION_WITH_XLA if with_xla else _BYTES_PER_ACTIVATION
    per_image = max(activations(s), s.facts.own_activations) * per_value // (1 if s.precision == "float32" else 2)
    return max(int(s.devices.memory * _USABLE_SHARE[s.devices.kind] / per_image), 2)


def default_batch(s: Draft, images: float = math.inf) -> int:
    """A power of two for each replica, and no more than `images`: a batch that repeats them teaches nothing more."""
    most = min(_capacity(s), _LARGEST_BATCH[s.devices.kind], images / s.devices.replicas)
    return int(2 ** math.floor(math.log2(max(most, 2))) * s.devices.replicas)


def _channels_first_runs(s: Draft) -> bool:
    """On a CPU only oneDNN has that layout, and not on every one in 16 bits."""
    if not s.family.has_channels_first:
        return False
    return s.devices.kind != "CPU" or (s.devices.has_onednn and s.precision == "float32")


def _compiles(s: Draft, wanted: bool) -> bool:
    """JAX always does. Under TensorFlow a TPU compiles by itself, and elsewhere replicas cannot meet inside XLA."""
    return s.devices.engine == "jax" or (wanted and not (s.use_tpu or (s.sync_batch_norm and s.num_cores > 1)))


def _inference_batch(s: Draft, wanted: int) -> int:
    return min(wanted, _capacity(s) * _INFERENCE_FITS_MORE * s.devices.replicas)


RULES.defaults |= {
    "precision": lambda s: s.devices.fastest_precision,
    "jit_compile": lambda s: s.devices.kind == "GPU",
    "tuned_cpu_kernels": lambda s: not s.jit_compile,
    "num_parallel_calls": lambda s: 64 if s.devices.is_remote_tpu else s.devices.cores,  # Its host has 96 or more.
    "eval_batch_size": default_batch,
    "predict_batch_size": lambda s: s.eval_batch_size,
    "cache_memory_mb": lambda s: s.devices.free_memory // 3 // 2**20,
}
RULES.limits |= {
    "use_tpu": lambda s, _: s.devices.kind == "TPU",
    "num_cores": lambda s, _: s.devices.replicas,
    "jit_compile": _compiles,
    "precision": lambda s, wanted: "bfloat16" if s.use_tpu and wanted == "float16" else wanted,
    "data_format": lambda s, wanted: wanted if _channels_first_runs(s) else "channels_last",
    "transpose_input": lambda s, wanted: wanted and s.use_tpu,
    "tuned_cpu_kernels": lambda s, wanted: (
        wanted and (s.devices.engine, s.devices.kind, s.precision, s.data_format) == _FOR_OUR_KERNELS
    ),
    "eval_batch_size": _inference_batch,
    "predict_batch_size": _inference_batch,
}


def _divisible_batch(s: Draft, wanted: int) -> int:
    rounded = math.ceil(wanted / s.num_cores) * s.num_cores
    if rounded != wanted and "train_batch_size" in s.given:
        raise UserError(f"train_batch_size {wanted} does not divide among {s.num_cores} replicas, as {rounded} would.")
    return rounded


def _fewest_parts(s: Draft) -> int:
    per_replica, fits = s.train_batch_size // s.num_cores, _capacity(s)
    return next(n for n in range(1, per_replica + 1) if per_replica % n == 0 and per_replica // n <= fits)


def _equal_parts(s: Draft, parts: int) -> int:
    per_replica = s.train_batch_size // s.num_cores
    if parts == per_replica > 1 and "grad_accum_steps" not in s.given:
        raise UserError(
            f"A batch of {per_replica} for each replica does not fit in memory, and has no divisor that does. "
            f"Choose a train_batch_size that is a multiple of {default_batch(s)}."
        )
    if per_replica % parts:
        raise UserError(f"grad_accum_steps {parts} does not divide each replica's batch of {per_replica}.")
    return parts


TRAINING_RULES.defaults["grad_accum_steps"] = _fewest_parts
TRAINING_RULES.limits |= {"train_batch_size": _divisible_batch, "grad_accum_steps": _equal_parts}


def notices(s: Draft) -> Iterator[Notice]:
    moved = [name for name in RULES.limits if name in s.given and name in s.derived]
    own_reasons = {"tuned_cpu_kernels": "except on a CPU, in float32 and channels_last"}
    if s.devices.engine == "jax":
        own_reasons = dict.fromkeys(("jit_compile", "tuned_cpu_kernels"), "under JAX, which always compiles with XLA")
    if not s.family.has_channels_first:
        own_reasons["data_format"] = f"with backbone={s.backbone}"
    yield from (Notice(f"{name} has no effect {own_reasons[name]}.") for name in moved if name in own_reasons)
    if rest := [f"{name}={s.given[name]}" for name in moved if name not in own_reasons]:
        yield Notice(
            f"{', '.join(rest)} give{'s' * (len(rest) == 1)} way to the hardware here ({s.devices.describe()})."
        )
    if s.devices.kind == "CPU" and s.precision != "float32" and s.mode_spec.uses_devices:
        yield Notice(f"precision={s.precision} is slower than float32 on most CPUs.")
    at_once = s.train_batch_size // s.num_cores // s.grad_accum_steps
    if TRAINING_RULES.applies(s) and at_once > _capacity(s):
        yield Notice(
            f"{at_once} images at once may not fit; --grad_accum_steps={_fewest_parts(s)} would.", is_warning=True
        )
