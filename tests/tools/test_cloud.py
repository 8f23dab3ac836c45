"""doctor, vm and disk, with recording stand-ins for the programs that they drive."""

import json
import os
import sys

import pytest

from resnet.common.base.errors import UserError
from resnet.common.devices import tpu_detection
from resnet.tools import cloud
from resnet.tools.cloud_tools import doctor
from tests import helpers

TPU_VM, QUEUE = ["compute", "tpus", "tpu-vm"], ["compute", "tpus", "queued-resources"]


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Puts a program first on PATH. It runs `code`, and the returned function gives its calls."""

    def make(name, code=""):
        log = helpers.write(tmp_path / f"{name}.calls", "")
        record = f"import json, sys; print(json.dumps(sys.argv[1:]), file=open({str(log)!r}, 'a'), flush=True)"
        helpers.write(tmp_path / "bin" / name, f"#!{sys.executable}\n{record}\n{code}").chmod(0o755)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return make


def facts(capsys, *arguments):
    cloud.run([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "call", "cost"),
    [
        (
            "vm create a --tpu_type=v5e-8 --spot --project=p",
            [
                *TPU_VM,
                "create",
                "a",
                "--accelerator-type=v5litepod-8",
                "--version=v2-alpha-tpuv5-lite",
                "--spot",
                "--zone=z",
                "--project=p",
            ],
            "$1.92 an hour",
        ),
        (
            "vm create a --tpu_type=v2-8 --queued",
            [
                *QUEUE,
                "create",
                "a",
                "--node-id=a",
                "--accelerator-type=v2-8",
                "--runtime-version=tpu-ubuntu2204-base",
                "--zone=z",
            ],
            "an hour",
        ),
        ("vm delete a --queued", [*QUEUE, "delete", "a", "--force", "--quiet", "--zone=z"], "boot disk is lost"),
        ("vm delete a", [*TPU_VM, "delete", "a", "--quiet", "--zone=z"], "boot disk is lost"),
        (
            "disk create d --size_gb=200",
            ["compute", "disks", "create", "d", "--size=200GB", "--type=pd-balanced", "--zone=z"],
            "$37.40 a month",
        ),
        (
            "disk attach d --vm=a --read_only",
            ["alpha", *TPU_VM, "attach-disk", "a", "--disk=d", "--mode=read-only", "--zone=z"],
            "nothing",
        ),
        ("disk delete d", ["compute", "disks", "delete", "d", "--quiet", "--zone=z"], "is lost"),
    ],
)
def test_gcloud_runs_only_with_yes(arguments, call, cost, stand_in, capsys):
    calls, arguments = stand_in("gcloud", "print('chatter')"), [*arguments.split(), "--zone=z"]
    cloud.run(arguments)
    shown = capsys.readouterr().out
    assert (f"gcloud {' '.join(call)}\n" in shown, cost in shown, calls()) == (True, True, [])
    assert facts(capsys, *arguments, "--yes")["ran"]
    assert calls() == [call]


def test_a_listing_a_failure_and_a_name_that_is_not_one(stand_in, capsys):
    nodes = [
        {"name": "projects/p/nodes/a", "acceleratorType": "v3-8", "state": "READY", "schedulingConfig": {"spot": True}}
    ]
    stand_in("gcloud", f"print(json.dumps({[*nodes, {'name': 'b', 'acceleratorType': 'v9-1'}]}))")
    assert [vm["dollars_per_hour"] for vm in facts(capsys, "vm", "list", "--zone=z")["vms"]] == [2.04, None]
    calls = stand_in("gcloud", "sys.exit(2)")
    with pytest.raises(SystemExit):
        cloud.run(["vm", "delete", "a; rm -r b", "--zone=z", "--yes"])
    assert not calls()
    with pytest.raises(UserError, match="ended with status 2"):
        cloud.run(["vm", "delete", "a", "--zone=z", "--yes"])


def test_the_queue_is_listed_and_a_pod_is_told_its_engine(stand_in, capsys):
    request = {"name": "p/a", "state": {"state": "WAITING_FOR_RESOURCES"}, "spot": {}}
    request["tpu"] = {"nodeSpec": [{"node": {"acceleratorType": "v3-8"}}]}
    calls = stand_in("gcloud", f"print(json.dumps({[request]}))")
    [found] = facts(capsys, "vm", "list", "--zone=z", "--queued")["vms"]
    assert (found["state"], found["dollars_per_hour"], calls()[0][:3]) == ("WAITING_FOR_RESOURCES", 2.04, QUEUE)
    for kind, is_pod in (("v3-8", False), ("v3-32", True)):
        cloud.run(["vm", "create", "a", f"--tpu_type={kind}", "--zone=z"])
        assert ("is a pod of 4 hosts, and its image starts no TensorFlow worker" in capsys.readouterr().err) == is_pod


def blank(path):
    with open(path, "wb") as file:
        file.truncate(16 * 2**20)
    return path


_PARTITION = bytes([0, 0, 2, 0, 0x83, 0, 2, 0, 0, 8, 0, 0, 0, 8, 0, 0]) + bytes(48) + b"\x55\xaa"


@pytest.mark.parametrize(
    ("offset", "data", "holds"), [(446, _PARTITION, "dos"), (9000, b"mine", "data of an unknown kind")]
)
def test_a_disk_with_partitions_or_any_data_is_never_formatted(offset, data, holds, tmp_path):
    with open(image := blank(tmp_path / "disk"), "r+b") as file:
        file.seek(offset)
        file.write(data)
    before = image.read_bytes()
    with pytest.raises(UserError, match=f"is not blank: it holds {holds}"):
        cloud.run(["disk", "format", str(image), "--yes"])
    assert image.read_bytes() == before


def test_a_blank_disk_is_formatted_once_and_mounted_on_an_empty_folder(tmp_path, stand_in, capsys):
    image = blank(tmp_path / "a disk")
    cloud.run(["disk", "format", str(image)])
    assert not any(image.read_bytes())
    cloud.run(["disk", "format", str(image), "--yes"])
    assert image.read_bytes()[1080:1082] == b"\x53\xef"
    with pytest.raises(UserError, match="it holds ext4"):
        cloud.run(["disk", "format", str(image), "--yes"])
    mounts = stand_in("mount")
    stand_in("sudo", "import os; os.execv(sys.argv[1], sys.argv[1:])")
    cloud.run(["disk", "mount", str(image), str(tmp_path / "data"), "--yes"])
    assert mounts() == [["-o", "discard,defaults", str(image), str(tmp_path / "data")]]
    with pytest.raises(UserError, match="a mount would hide"):
        cloud.run(["disk", "mount", str(image), str(tmp_path), "--yes"])
    stand_in("wipefs", "sys.exit(1)")
    with pytest.raises(UserError, match="ended with status 1"):
        cloud.run(["disk", "format", str(blank(image)), "--yes"])
    assert not any(image.read_bytes())


def test_a_kaggle_bucket_comes_from_a_private_notebook_or_from_this_one(stand_in, tmp_path, capsys, monkeypatch):
    module = "class KaggleDatasets:\n    def get_gcs_path(self, name): return 'gs://kds-' + name"
    site = helpers.write(tmp_path / "site" / "kaggle_datasets.py", module).parent
    notebook = f"""import os
if sys.argv[2] == 'push':
    os.chdir(sys.argv[4]); sys.path.append({str(site)!r})
    assert json.load(open('kernel-metadata.json'))['dataset_sources'] == ['owner/flowers']
    import runpy; runpy.run_path('script.py')
print('me/x has status "KernelWorkerStatus.COMPLETE"')"""
    calls, arguments = stand_in("kaggle", notebook), ("disk", "kaggle", "owner/flowers", "--user=me")
    assert (facts(capsys, *arguments)["bucket"], calls()) == (None, [])
    assert facts(capsys, *arguments, "--yes")["bucket"] == "gs://kds-flowers"
    assert [call[1] for call in calls()] == ["push", "status", "output"]
    monkeypatch.syspath_prepend(site)
    assert facts(capsys, "disk", "kaggle", "roses")["bucket"] == "gs://kds-roses"
    monkeypatch.setattr(sys.modules["kaggle_datasets"].KaggleDatasets, "get_gcs_path", lambda *_: str(site))
    assert facts(capsys, "disk", "kaggle", "roses")["bucket"] == str(site)  # As on a TPU VM.


@pytest.mark.parametrize(
    ("versions", "has_tpu", "fix"),
    [
        ({"tensorflow": "2.22.0", "tf-keras": "2.22.0", "libtpu": "0.0.42.1"}, False, None),
        ({"tensorflow-tpu": "2.20.0", "tf-keras": "2.20.1", "libtpu": "0.0.14"}, True, None),
        ({"tensorflow-tpu": "2.20.0", "tf-keras": "2.20.1", "libtpu": "0.0.55"}, True, "pip install libtpu==0.0.14"),
        ({"tensorflow": "2.20.0", "tf-keras": "2.22.0"}, False, 'pip install --no-deps "tf-keras==2.20.*"'),
        ({"tensorflow": "2.22.0", "tensorflow-tpu": "2.20.0"}, True, "make install-tpu, in a new environment"),
        ({"tensorflow": "2.22.0", "tf-keras": "2.22.0"}, True, "make install-tpu"),
        ({"tensorflow": "2.22.0", "tf-keras": "2.22.0", "jax": "0.10.2", "libtpu": "0.0.42.1"}, True, None),
    ],
)
def test_packages_that_do_not_fit_come_with_their_cure(versions, has_tpu, fix):
    assert [found for _, found in doctor.package_problems(versions, has_tpu)] == ([fix] if fix else [])


def test_the_doctor_counts_chips_and_survives_an_import_that_aborts(tmp_path, photos, stand_in, capsys, monkeypatch):
    for chip in "0123":
        for file, value in {"vendor": "0x1ae0", "device": "0x0027", "subsystem_device": "0x004f"}.items():
            helpers.write(tmp_path / "pci" / chip / file, value)
    monkeypatch.setattr(tpu_detection, "PCI_DEVICES", tmp_path / "pci")
    monkeypatch.setenv("PYTHONPATH", str(helpers.write(tmp_path / "bad/tensorflow.py", "import os; os.abort()").parent))
    stand_in("nvidia-smi", "print('Tesla T4, 15360 MiB')")
    found = facts(
        capsys, "doctor", f"--data_dir={photos}", f"--model_dir={tmp_path}/pci/0/vendor/run", "--export_dir=gs://b/e"
    )
    assert found["tpu"] == {"generation": "v3", "chips": 4, "memory_gib_per_chip": 32, "local": True}
    assert found["gpus"] == ["Tesla T4, 15360 MiB"]
    failed = {check["name"]: check["detail"] for check in found["checks"] if not check["ok"]}
    assert list(failed) == ["packages", "import", "model_dir", "export_dir"]
    assert "signal 6" in failed["import"]


def test_a_sound_machine_passes_without_tensorflow_in_the_doctors_process(photos, tmp_path):
    script = "import sys; sys.modules['tensorflow'] = None; from resnet.tools import cloud; cloud.main()"
    result = helpers.python(
        "-c", script, "doctor", f"--data_dir={photos}", f"--model_dir={tmp_path}/a/b", cwd=helpers.ROOT
    )
    assert (result.returncode, result.stdout.count("ok  "), list(tmp_path.iterdir())) == (0, 8, []), result


@pytest.mark.slow
def test_the_doctor_asks_whether_the_engine_sees_the_gpu(stand_in, capsys, monkeypatch):
    stand_in("nvidia-smi", "print('NVIDIA GeForce RTX 5090, 32607 MiB')")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    [failed] = [check for check in facts(capsys, "doctor", "--engine=jax")["checks"] if not check["ok"]]
    assert (failed["name"], "since JAX does not see the GPU" in failed["detail"]) == ("engine", True)
