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

import resnet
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
from resnet.tools.cloud_tools import actions, tpu_types
from resnet.tools.cloud_tools.actions import Facts, add_parser

_TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
_SECONDS_TO_IMPORT, _SECONDS_FOR_THE_API = 180, 30


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    detail: str
    fix: str = ""


def add_to(commands: Any) -> None:
    add_parser(commands, "doctor", __doc__, run, takes_trainer_flags=True)


def _describe_tpu(generation: str, chips: int | None, **more: Any) -> tuple[dict[str, Any], str]:
    memory = CHIPS[generation].memory_gib if generation in CHIPS else None
    text = f"{generation}, {chips or 'an unknown number of'} chips" + (f" of {memory} GiB" if memory else "")
    return {"generation": generation, "chips": chips, "memory_gib_per_chip": memory, **more}, text


def _tpu(params: Params) -> tuple[dict[str, Any] | None, Check]:
    try:
        target = tpu_detection.find(params.tpu, search=True)
        if target is None:
            return None, Check("TPU", True, "none")
        if target.is_named:
            found = CloudTpu(target.address, params.tpu_zone, params.gcp_project, _SECONDS_FOR_THE_API).facts()
            chips = tpu_types.parse(found["accelerator_type"]).chips
            facts, text = _describe_tpu(tpu_detection.generation_of(found["accelerator_type"]), chips, **found)
            is_ready = (found["state"], found["health"]) == ("READY", "HEALTHY")
            return facts, Check("TPU", is_ready, f"{target.address}: {text}, {found['state']}, {found['health']}")
    except UserError as error:
        return None, Check("TPU", False, str(error))
    if not target.is_local:
        return {"address": target.address}, Check("TPU", True, f"{target.address}: an address does not tell its kind")
    facts, text = _describe_tpu(target.generation, len(tpu_detection.attached_chips()) or None, local=True)
    return facts, Check("TPU", True, f"{text}, on this host")


def _cpu() -> dict[str, Any]:
    lines = files.read_bytes("/proc/cpuinfo").decode().splitlines() if os.path.exists("/proc/cpuinfo") else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())
    return {"name": name, "cores": machine.cores(), "memory_gib": round(machine.total_memory() / 2**30, 1)}


def _installed() -> dict[str, str]:
    versions = {name: choice.installed(name) for name in (*_TENSORFLOWS, "tf-keras", "jax", "libtpu")}
    return {name: version for name, version in versions.items() if version}


def package_problems(versions: Mapping[str, str], has_tpu: bool) -> Iterator[tuple[str, str]]:
    """Each with the command that mends it. Only the packages' records are read: a wrong libtpu aborts an import."""
    found = [name for name in _TENSORFLOWS if name in versions]
    install = "make install-tpu" if has_tpu or "tensorflow-tpu" in found else "make install"
    has_jax = {"jax", "libtpu"} <= versions.keys()
    if len(found) != 1:
        problem = f"{' and '.join(found)} are installed over each other" if found else "TensorFlow is not installed"
        yield problem, f"{install}, in a new environment"
        return
    series = ".".join(versions[found[0]].split(".")[:2])
    if series not in ("2.20", "2.21", "2.22"):
        yield f"TensorFlow {series} is not one of 2.20 to 2.22", install
    elif not versions.get("tf-keras", "").startswith(f"{series}."):
        yield f"tf-keras must be {series}, as TensorFlow is", f'pip install --no-deps "tf-keras=={series}.*"'
    if has_tpu and found != ["tensorflow-tpu"] and not has_jax:
        yield f"{found[0]} cannot drive this machine's TPU, and JAX with libtpu is not installed", install
    if found == ["tensorflow-tpu"] and not has_jax and versions.get("libtpu") != LIBTPU_FOR_TENSORFLOW:
        yield f"tensorflow-tpu needs libtpu {LIBTPU_FOR_TENSORFLOW}", f"pip install libtpu=={LIBTPU_FOR_TENSORFLOW}"


def _engine_checks(params: Params, has_tpu: bool) -> list[Check]:
    """Connects to this host's devices as a run would, in a process of its own."""
    command = [sys.executable, "-m", f"{__package__}.engine_probe", params.engine, str(has_tpu)]
    path = [os.path.dirname(os.path.dirname(resnet.__file__)), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TF_CONFIG": "", "NO_GCE_CHECK": "True"}
    try:
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_SECONDS_TO_IMPORT)
    except subprocess.TimeoutExpired:
        return [Check("import", False, f"TensorFlow and the engine did not start in {_SECONDS_TO_IMPORT} s")]
    lines = [line for line in result.stderr.splitlines() if line.strip()]
    if result.returncode:
        how = f"signal {-result.returncode}" if result.returncode < 0 else f"status {result.returncode}"
        cause = next((line for line in lines if line.startswith("F0")), lines[-1] if lines else "")[:300]
        detail = f"starting TensorFlow and the engine ends with {how}: {cause}"
        return [Check("import", False, detail, "make install, or make install-tpu")]
    found = json.loads(result.stdout.splitlines()[-1])
    warnings = [line.removeprefix("Warning: ") for line in lines if line.startswith("Warning: This machine has")]
    detail = " ".join([found["detail"], *warnings])
    return [
        Check("import", True, "TensorFlow and tf-keras load"),
        Check("engine", found["ok"] and not warnings, detail),
    ]


def _first_file(location: str) -> str | None:
    from resnet.datasets.tfrecords import record_files

    records = record_files.find(location)
    image = None if records or not files.is_dir(location) else next(reading.walk(location), None)
    return records[0] if records else image and files.join(location, image)


def _data_check(params: Params) -> Check:
    if params.data_dir in BUILT_IN_DATA:
        return Check("data_dir", True, f"{params.data_dir} is built in")
    check_data_dir(params)
    path = _first_file(params.data_dir)
    if not path:
        return Check("data_dir", False, f"{params.data_dir} holds no image and no TFRecord file")
    return Check("data_dir", bool(files.read_bytes(path, 1024)), f"read the start of {path}")


def _folder_check(name: str, path: str) -> Check:
    """A local folder that does not exist is not made: its nearest parent is tried."""
    while not (files.is_remote(path) or os.path.lexists(path)):
        path = files.dirname(path)
    files.require_writable(path, name)
    return Check(name, True, f"{path} takes files")


def _path_checks(params: Params, tensorflow_loads: bool) -> Iterator[Check]:
    for name in ("data_dir", "model_dir", "export_dir"):
        path = getattr(params, name)
        try:
            if files.is_remote(path) and not tensorflow_loads:
                yield Check(name, False, "a bucket cannot be tried until TensorFlow loads")
            elif path:
                yield _data_check(params) if name == "data_dir" else _folder_check(name, path)
        except (UserError, OSError) as error:
            yield Check(name, False, str(error))


def run(flags: argparse.Namespace) -> Facts:
    params = SCHEMA.build(resnet_main.read_flags(flags.trainer_flags))
    (tpu, tpu_check), cpu, versions = _tpu(params), _cpu(), _installed()
    cards, has_tpu = gpus.ask_driver("name,memory.total", units=True), bool(tpu and tpu.get("local"))
    problems = [Check("packages", False, *one) for one in package_problems(versions, has_tpu)]
    listed, started = (
        ", ".join(f"{name} {version}" for name, version in versions.items()),
        _engine_checks(params, has_tpu),
    )
    checks = [
        tpu_check,
        Check("GPU", True, "; ".join(cards) or "none"),
        Check("CPU", True, f"{cpu['name']}, {cpu['cores']} cores, {cpu['memory_gib']} GiB"),
        *(problems or [Check("packages", True, listed)]),
        *started,
        *_path_checks(params, started[0].ok),
    ]
    rows = [("ok" if c.ok else "FAIL", c.name, c.detail + f". To mend it: {c.fix}" * bool(c.fix)) for c in checks]
    ok = all(check.ok for check in checks)
    data = {"ok": ok, "tpu": tpu, "gpus": cards, "cpu": cpu, "packages": versions, "checks": list(map(vars, checks))}
    return Facts(data, actions.table(rows), failed=not ok)
