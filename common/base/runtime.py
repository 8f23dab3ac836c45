"""Starts TensorFlow: tuned for this machine, quietly, and only when something needs it."""

import contextlib
import ctypes
import functools
import gc
import importlib
import logging
import os
import platform
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from resnet.common.base import machine

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8
_MOST_CORES_FOR_ONE_ARENA = 8
_SHOW_AT_THE_END = (
    "import os, sys; os.read(0, 1); os.lseek(1, 0, 0); os.write(2, os.read(1, 2**20)); sys.exit(sys.argv[1])"
)
_IMPORT_DIED = "The process ended while TensorFlow loaded. `tools/cloud.py doctor` checks that the packages fit."
_verbose = _is_command = False


def use_tf_keras() -> None:
    """Makes `tf.keras` mean tf-keras, and spares TensorFlow the import of Keras 3."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


def avoid_onednn() -> None:
    """For training at batch 1, where oneDNN's convolutions are hundreds of times slower on AVX2 processors."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


def uses_onednn() -> bool:
    return os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("1", "true")


def _keep_freed_memory() -> None:
    """Stops glibc from returning each step's activations to the kernel, which must then zero them again."""
    tuned_by_user = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    # One arena means one lock, which costs more than it saves when many threads decode images.
    if platform.libc_ver()[0] != "glibc" or tuned_by_user or machine.cores() > _MOST_CORES_FOR_ONE_ARENA:
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_ARENA_MAX, 1)
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


@contextlib.contextmanager
def as_a_command(verbose: bool = False) -> Iterator[None]:
    """What a command changes in other libraries while it runs. A mere import, or a Predictor, changes none of it."""
    global _verbose, _is_command
    import absl.logging
    from PIL import Image

    loggers = {one: one.level for one in (logging.getLogger("tensorflow"), absl.logging.get_absl_logger())}
    before = _verbose, _is_command, Image.MAX_IMAGE_PIXELS
    _verbose, _is_command, Image.MAX_IMAGE_PIXELS = verbose, True, None  # Our own limit on pixels applies.
    use_tf_keras()
    _keep_freed_memory()
    for logger in loggers:
        logger.setLevel(logging.WARNING if verbose else logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")  # About odd metadata, with no file name to act on.
            yield
    finally:
        _verbose, _is_command, Image.MAX_IMAGE_PIXELS = before
        for logger, level in loggers.items():
            logger.setLevel(level)


@contextlib.contextmanager
def _shown_if_killed(held: IO[bytes], last_words: str) -> Iterator[None]:
    """Another process prints `held` if this one dies in the block: an abort runs no Python."""
    command = [sys.executable, "-ISc", _SHOW_AT_THE_END, f"Error: {last_words}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=held, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


@contextlib.contextmanager
def hidden_stderr(last_words: str = "") -> Iterator[None]:
    """Holds back what C++ prints before its log level applies, and shows it only if the block fails.

    `last_words` are for a block that may abort the process.
    """
    if _verbose:
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with (
        tempfile.TemporaryFile() as held,
        _shown_if_killed(held, last_words) if last_words else contextlib.nullcontext(),
    ):
        os.dup2(held.fileno(), 2)
        try:
            yield
        except Exception:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """No garbage collection among objects that all stay, and no JAX, which TensorFlow imports for one converter."""
    was_collecting, hides_jax = gc.isenabled(), "jax" not in sys.modules
    gc.disable()
    if hides_jax:
        sys.modules["jax"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("ml_dtypes")  # It loads faster before TensorFlow's symbols are there to search.
        yield
    finally:
        if hides_jax:
            del sys.modules["jax"]
        if _is_command:
            gc.freeze()
        if was_collecting:
            gc.enable()


@functools.cache
def tensorflow() -> Any:
    """Imports TensorFlow. Call it before any module that imports TensorFlow itself: these choices are read once."""
    if "tensorflow" not in sys.modules:
        if platform.machine().lower() in ("x86_64", "amd64") and sys.platform != "darwin":
            os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "0" if _verbose else "3")
    with hidden_stderr(_IMPORT_DIED), _importing_quickly():
        import tensorflow as tf

        tf.config.list_physical_devices()
    return tf


class _LateTensorFlow:
    def __getattr__(self, name: str) -> Any:
        return getattr(tensorflow(), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _LateTensorFlow()  # For modules that must load without TensorFlow: it is imported at the first use.


def local_cpu() -> str:
    """This process's own CPU. Connected to a remote TPU, ops run on its host unless they are placed here."""
    names = [device.name for device in tf.config.list_logical_devices("CPU")]
    return next((name for name in names if name.startswith("/job:localhost")), "/device:CPU:0")


def on_this_cpu() -> Any:
    return tf.device(local_cpu())
