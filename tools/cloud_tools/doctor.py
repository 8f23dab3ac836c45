"""Checks this machine's devices and packages, and a run's paths. Any other flag is the trainer's."""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from resnet import resnet_main
from resnet.common.base import machine
from resnet.common.base.errors import UserError
from resnet.common.devices import gpus, tpu_detection
from resnet.common.devices.cloud_tpu import CloudTpu
from resnet.common.devices.facts import CHIPS
from resnet.common.engines import choice
from resnet.common.engines.choice import LIBTPU_FOR_TENSORFLOW
from resnet.common.storage import files
from resnet.images import reading
from resnet.settings.checks import check_data_dir
from resnet.settings.params import BUILT_IN_DATA, SCHEMA, Params
from resnet.tools.cloud_tools import actions, programs, tpu_types
from resnet.tools.cloud_tools.actions import CommandResult

_TENSORFLOW_PACKAGES = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_TENSORFLOW_SERIES = ("2.20", "2.21", "2.22")
_PROBE_TIMEOUT_SECONDS = 180
_API_TIMEOUT_SECONDS = 30


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def add_commands(commands: Any) -> None:
    actions.add_command(commands, "doctor", __doc__, run, takes_trainer_flags=True)


def _tpu_info(generation: str, chips: int | None) -> dict[str, Any]:
    memory = CHIPS[generation].memory_gib if generation in CHIPS else None
    return {"generation": generation, "chips": chips, "memory_gib_per_chip": memory}


def _describe_tpu(info: Mapping[str, Any]) -> str:
    text = f"{info['generation']}, {info['chips'] or 'an unknown number of'} chips"
    if info["memory_gib_per_chip"]:
        text += f" of {info['memory_gib_per_chip']} GiB"
    return text


def _check_named_tpu(name: str, params: Params) -> tuple[dict[str, Any], Check]:
    """Asks Google's API about it. Raises UserError if that gives no answer."""
    node = CloudTpu(name, params.tpu_zone, params.gcp_project, _API_TIMEOUT_SECONDS).facts()
    tpu_type = node["accelerator_type"]
    chips = tpu_types.parse(tpu_type).chips
    info = _tpu_info(tpu_detection.generation_of(tpu_type), chips) | node
    is_ready = node["state"] == "READY" and node["health"] == "HEALTHY"
    return info, Check("TPU", ok=is_ready, detail=f"{name}: {_describe_tpu(info)}, {node['state']}, {node['health']}")


def _check_tpu(params: Params) -> tuple[dict[str, Any] | None, Check]:
    """Returns what is known of the TPU that a run would use, or None if there is none; and its check."""
    try:
        target = tpu_detection.find(params.tpu, search=True)
        if target is None:
            return None, Check("TPU", ok=True, detail="none")
        if target.is_named:
            return _check_named_tpu(target.address, params)
    except UserError as error:
        return None, Check("TPU", ok=False, detail=str(error))
    if not target.is_local:
        detail = f"{target.address}: an address does not tell its kind"
        return {"address": target.address}, Check("TPU", ok=True, detail=detail)
    chips = len(tpu_detection.attached_chips()) or None
    info = _tpu_info(target.generation, chips) | {"local": True}
    return info, Check("TPU", ok=True, detail=f"{_describe_tpu(info)}, on this host")


def _cpu_name() -> str:
    if os.path.exists("/proc/cpuinfo"):
        for line in files.read_bytes("/proc/cpuinfo").decode().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _cpu_info() -> dict[str, Any]:
    return {"name": _cpu_name(), "cores": machine.cores(), "memory_gib": round(machine.total_memory() / 2**30, 1)}


def _installed_versions() -> dict[str, str]:
    versions = {name: choice.installed(name) for name in (*_TENSORFLOW_PACKAGES, "tf-keras", "jax", "libtpu")}
    return {name: version for name, version in versions.items() if version}


def package_problems(versions: Mapping[str, str], has_tpu: bool) -> Iterator[tuple[str, str]]:
    """Yields each problem with the command that fixes it.

    Only the packages' records are read: a wrong libtpu aborts an import.
    """
    tensorflows = [name for name in _TENSORFLOW_PACKAGES if name in versions]
    install = "make install-tpu" if has_tpu or "tensorflow-tpu" in tensorflows else "make install"
    if not tensorflows:
        yield "TensorFlow is not installed", f"{install}, in a new environment"
        return
    if len(tensorflows) > 1:
        yield f"{' and '.join(tensorflows)} are installed over each other", f"{install}, in a new environment"
        return

    [tensorflow] = tensorflows
    series = ".".join(versions[tensorflow].split(".")[:2])
    if series not in _TENSORFLOW_SERIES:
        yield f"TensorFlow {series} is not one of {_TENSORFLOW_SERIES[0]} to {_TENSORFLOW_SERIES[-1]}", install
    elif not versions.get("tf-keras", "").startswith(f"{series}."):
        yield f"tf-keras must be {series}, as TensorFlow is", f'pip install --no-deps "tf-keras=={series}.*"'

    if "jax" in versions and "libtpu" in versions:  # JAX can drive a TPU, so TensorFlow need not.
        return
    if has_tpu and tensorflow != "tensorflow-tpu":
        yield f"{tensorflow} cannot drive this machine's TPU, and JAX with libtpu is not installed", install
    if tensorflow == "tensorflow-tpu" and versions.get("libtpu") != LIBTPU_FOR_TENSORFLOW:
        yield f"tensorflow-tpu needs libtpu {LIBTPU_FOR_TENSORFLOW}", f"pip install libtpu=={LIBTPU_FOR_TENSORFLOW}"


def _check_packages(versions: Mapping[str, str], has_tpu: bool) -> list[Check]:
    """Returns a failed check for each problem, or else one that lists the packages."""
    problems = list(package_problems(versions, has_tpu))
    if problems:
        return [Check("packages", ok=False, detail=problem, fix=fix) for problem, fix in problems]
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return [Check("packages", ok=True, detail=listed)]


def _cause_of_crash(stderr: str) -> str:
    """Returns the first fatal line of TensorFlow's log, or else the last line."""
    lines = [line for line in stderr.splitlines() if line.strip()]
    for line in lines:
        if line.startswith("F0"):
            return line
    return lines[-1] if lines else ""


def _check_import_and_engine(params: Params, has_tpu: bool) -> list[Check]:
    """Returns the check of TensorFlow's import, and if that passed, the engine's.

    It connects to this host's devices as a run would, in a process of its own.
    """
    command = [sys.executable, "-m", f"{__package__}.engine_probe", params.engine, str(has_tpu)]
    environment = os.environ | {"PYTHONPATH": programs.python_path(), "TF_CONFIG": "", "NO_GCE_CHECK": "True"}
    try:
        probe = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_PROBE_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        detail = f"TensorFlow and the engine did not start in {_PROBE_TIMEOUT_SECONDS} s"
        return [Check("import", ok=False, detail=detail)]
    if probe.returncode:
        ending = f"signal {-probe.returncode}" if probe.returncode < 0 else f"status {probe.returncode}"
        detail = f"starting TensorFlow and the engine ends with {ending}: {_cause_of_crash(probe.stderr)[:300]}"
        return [Check("import", ok=False, detail=detail, fix="make install, or make install-tpu")]
    engine = json.loads(probe.stdout.splitlines()[-1])
    return [
        Check("import", ok=True, detail="TensorFlow and tf-keras load"),
        Check("engine", ok=engine["ok"], detail=engine["detail"]),
    ]


def _first_data_file(data_dir: str) -> str | None:
    """Returns the path of a TFRecord file or else of an image, or None if there is neither."""
    from resnet.datasets.tfrecords import record_files

    records = record_files.find(data_dir)
    if records:
        return records[0]
    if not files.is_dir(data_dir):
        return None
    image = next(reading.walk(data_dir), None)
    return files.join(data_dir, image) if image else None


def _check_data(params: Params) -> Check:
    if params.data_dir in BUILT_IN_DATA:
        return Check("data_dir", ok=True, detail=f"{params.data_dir} is built in")
    check_data_dir(params)
    path = _first_data_file(params.data_dir)
    if path is None:
        return Check("data_dir", ok=False, detail=f"{params.data_dir} holds no image and no TFRecord file")
    first_bytes = files.read_bytes(path, 1024)
    return Check("data_dir", ok=bool(first_bytes), detail=f"read the start of {path}")


def _check_writable(name: str, path: str) -> Check:
    """A local folder that does not exist is not made: its nearest parent is tried."""
    while not (files.is_remote(path) or os.path.lexists(path)):
        path = files.dirname(path)
    files.require_writable(path, name)
    return Check(name, ok=True, detail=f"{path} is writable")


def _check_paths(params: Params, tensorflow_loads: bool) -> Iterator[Check]:
    for name in ("data_dir", "model_dir", "export_dir"):
        path = getattr(params, name)
        if not path:
            continue
        try:
            if files.is_remote(path) and not tensorflow_loads:
                yield Check(name, ok=False, detail="a bucket cannot be tried until TensorFlow loads")
            elif name == "data_dir":
                yield _check_data(params)
            else:
                yield _check_writable(name, path)
        except (UserError, OSError) as error:
            yield Check(name, ok=False, detail=str(error))


def _row(check: Check) -> tuple[str, str, str]:
    verdict = "ok" if check.ok else "FAIL"
    detail = f"{check.detail}. To fix it: {check.fix}" if check.fix else check.detail
    return verdict, check.name, detail


def run(flags: argparse.Namespace) -> CommandResult:
    params = SCHEMA.build(resnet_main.read_flags(flags.trainer_flags))
    tpu, tpu_check = _check_tpu(params)
    has_local_tpu = bool(tpu and tpu.get("local"))
    gpu_names = gpus.ask_driver("name,memory.total", units=True)
    cpu = _cpu_info()
    versions = _installed_versions()
    import_check, *engine_checks = _check_import_and_engine(params, has_local_tpu)
    checks = [
        tpu_check,
        Check("GPU", ok=True, detail="; ".join(gpu_names) or "none"),
        Check("CPU", ok=True, detail=f"{cpu['name']}, {cpu['cores']} cores, {cpu['memory_gib']} GiB"),
        *_check_packages(versions, has_local_tpu),
        import_check,
        *engine_checks,
        *_check_paths(params, tensorflow_loads=import_check.ok),
    ]
    ok = all(check.ok for check in checks)
    data = {
        "ok": ok,
        "tpu": tpu,
        "gpus": gpu_names,
        "cpu": cpu,
        "packages": versions,
        "checks": [dataclasses.asdict(check) for check in checks],
    }
    return CommandResult(data, actions.table([_row(check) for check in checks]), failed=not ok)
