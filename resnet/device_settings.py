"""Works out the settings that follow from the hardware: precision, compilation, and what fits in memory."""

import functools
import math

from resnet import backbones, keras_backbone
from resnet.common import console, machine, runtime
from resnet.common.distribution import Devices
from resnet.common.errors import UserError
from resnet.common.settings import Settings, Values
from resnet.resnet_params import Params

_LARGEST_BATCH = {"CPU": 32, "GPU": 128, "TPU": 128}  # Per replica. Beyond this there is little speed to gain.
_USABLE_SHARE = {"CPU": 0.5, "GPU": 0.75, "TPU": 0.75}
# Training bytes per convolution output in float32. XLA's figure is from compiling ResNet-50 for a TPU v2.
_BYTES_PER_ACTIVATION, _BYTES_PER_ACTIVATION_WITH_XLA = 10, 7
_INFERENCE_FITS_MORE = 4


@functools.cache
def _own_activations(backbone: backbones.Registered, image_size: int) -> int:
    with runtime.on_this_cpu():
        return keras_backbone.activations(keras_backbone.stock_model(backbone.entry.name, image_size))


def activations(params: Params) -> int:
    size = params.largest_image_size
    if params.backbone == backbones.RESNET:
        return params.architecture.activations(size)
    if backbones.is_registered(params.backbone):
        return max(_own_activations(backbones.REGISTERED[params.backbone], size), size**2)
    entry = backbones.find(params.backbone)
    return int(entry.activations * (size / entry.image_size) ** 2)


def capacity(params: Params, devices: Devices) -> int:
    """The training images that one replica holds at once. It goes by total memory, so that it is repeatable."""
    with_xla = devices.kind != "CPU" and (devices.kind == "TPU" or params.jit_compile)
    per_value = _BYTES_PER_ACTIVATION_WITH_XLA if with_xla else _BYTES_PER_ACTIVATION
    per_image = activations(params) * per_value
    per_image //= 1 if params.precision == "float32" else 2
    return max(int(devices.memory * _USABLE_SHARE[devices.kind] / per_image), 2)


def default_batch(params: Params, devices: Devices, images: float = math.inf) -> int:
    """A power of two for each replica, and no more than `images`: a batch that repeats them teaches nothing more."""
    most = min(capacity(params, devices), _LARGEST_BATCH[devices.kind], images / devices.replicas)
    return int(2 ** math.floor(math.log2(max(most, 2))) * devices.replicas)


def _give_way(settings: Settings[Params], devices: Devices, hardware: Values) -> None:
    ignored = [
        f"{name}={settings.given[name]}" for name in hardware if settings.given.get(name) not in (None, hardware[name])
    ]
    if ignored:
        verb = "gives" if len(ignored) == 1 else "give"
        console.notice(f"{', '.join(ignored)} {verb} way to the hardware here ({devices.describe()}).")
    settings.force(**hardware)


def derive(settings: Settings[Params], devices: Devices) -> None:
    is_tpu = devices.kind == "TPU"
    hardware: Values = {"use_tpu": is_tpu, "num_cores": devices.replicas}
    if is_tpu or (settings.params.sync_batch_norm and devices.replicas > 1):
        hardware["jit_compile"] = False  # A TPU compiles by itself; elsewhere replicas cannot meet inside XLA.
    if is_tpu and settings.given.get("precision") == "float16":
        hardware["precision"] = "bfloat16"
    if devices.kind == "CPU" and not (
        runtime.uses_onednn() and settings.given.get("precision", "float32") == "float32"
    ):
        hardware["data_format"] = "channels_last"  # Only oneDNN has the other layout, and not on every CPU in 16 bits.
    if settings.params.backbone != backbones.RESNET and settings.params.data_format != "channels_last":
        console.notice(f"data_format has no effect with backbone={settings.params.backbone}.")
        settings.force(data_format="channels_last")
    if not is_tpu:
        hardware["transpose_input"] = False
    _give_way(settings, devices, hardware)
    settings.derive(precision=devices.fastest_precision, jit_compile=devices.kind == "GPU", transpose_input=is_tpu)
    # A remote TPU's host is not this machine, and has 96 cores or more.
    settings.derive(num_parallel_calls=64 if devices.is_remote_tpu else machine.cores())
    params = settings.params
    if (devices.kind, params.precision, params.data_format) != ("CPU", "float32", "channels_last"):
        if settings.given.get("tuned_cpu_kernels"):
            console.notice("tuned_cpu_kernels has no effect except on a CPU, in float32 and channels_last.")
        settings.force(tuned_cpu_kernels=False)
    settings.derive(tuned_cpu_kernels=not params.jit_compile)
    if devices.kind == "CPU" and params.precision != "float32" and params.mode != "export":
        console.notice(f"precision={params.precision} is slower than float32 on most CPUs.")
    settings.derive(eval_batch_size=default_batch(params, devices))
    settings.derive(predict_batch_size=settings.params.eval_batch_size)
    most = capacity(params, devices) * _INFERENCE_FITS_MORE * devices.replicas
    sizes = ("eval_batch_size", "predict_batch_size")
    _give_way(settings, devices, {name: most for name in sizes if getattr(settings.params, name) > most})
    settings.derive(cache_memory_mb=machine.available_memory() // 3 // 2**20)


def derive_accumulation(settings: Settings[Params], devices: Devices) -> None:
    """Splits each replica's batch into the fewest equal parts that fit."""
    params = settings.params
    per_replica, rest = divmod(params.train_batch_size, devices.replicas)
    if rest:
        raise UserError(
            f"train_batch_size {params.train_batch_size} does not divide among {devices.replicas} replicas. "
            f"Pass --train_batch_size={(per_replica + 1) * devices.replicas}."
        )
    fits = capacity(params, devices)
    parts = next(n for n in range(1, per_replica + 1) if per_replica % n == 0 and per_replica // n <= fits)
    if parts == per_replica > 1 and not settings.is_set("grad_accum_steps"):
        raise UserError(
            f"A batch of {per_replica} for each replica does not fit in memory, and has no divisor that does. "
            f"Choose a train_batch_size that is a multiple of {default_batch(params, devices)}."
        )
    settings.derive(grad_accum_steps=parts)
    chosen = settings.params.grad_accum_steps
    if per_replica % chosen:
        raise UserError(f"grad_accum_steps {chosen} does not divide each replica's batch of {per_replica}.")
    if per_replica // chosen > fits:
        console.warning(
            f"{per_replica // chosen} images at once may not fit in memory; --grad_accum_steps={parts} would."
        )
