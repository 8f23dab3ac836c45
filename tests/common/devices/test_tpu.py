"""Finding, awaiting and losing a TPU, as far as fakes on loopback go."""

import datetime
import http.server
import json
import os
import socket
import sys
import threading
import types

import cloud_tpu_client
import httplib2
import pytest
import tensorflow as tf
from googleapiclient import discovery

from resnet.common.base.errors import UserError
from resnet.common.devices import cloud_tpu, cluster, distribution, faults, tpu_detection
from resnet.common.engines import choice
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.settings.params import Params
from resnet.startup.hardware import Hardware
from resnet.tools.cloud_tools import doctor
from tests import helpers, v1_client
from tests.processes import finish, forked, free_ports, started, trainer, wait_for

TRACE = helpers.ROOT / "tests" / "trace_on_tpu_strategy.py"
REMOTE = helpers.ROOT / "tests" / "remote_worker.py"
READY = {"state": "READY", "health": "HEALTHY", "acceleratorType": "v3-8"}
READY |= {"networkEndpoints": [{"ipAddress": "127.0.0.1", "port": 1}, {"ipAddress": "127.0.0.2", "port": 2}]}


@pytest.fixture
def pci(tmp_path, monkeypatch):
    """A machine with only Google's virtual network card, and a way to add a chip."""

    def add(name, *values):
        for file, value in zip(("vendor", "device", "subsystem_device"), values, strict=True):
            helpers.write(tmp_path / "pci" / name / file, f"{value}\n")

    monkeypatch.setattr(tpu_detection, "PCI_DEVICES", tmp_path / "pci")
    add("0", "0x1ae0", "0x0042", "0x0058")
    return add


@pytest.mark.parametrize(
    ("environment", "has_chip", "address"),
    [
        ({}, False, None),
        ({}, True, "local"),
        ({"TPU_NAME": "local"}, True, "local"),
        ({"TPU_NAME": "this-vm"}, True, "local"),
        ({"TPU_NAME": "pod", "TPU_LOAD_LIBRARY": "0"}, True, "pod"),
        ({"TPU_NAME": "grpc://127.0.0.1:8470"}, False, "grpc://127.0.0.1:8470"),
        ({"COLAB_TPU_ADDR": "127.0.0.1:8470"}, False, "grpc://127.0.0.1:8470"),
        (
            {"KUBE_GOOGLE_CLOUD_TPU_ENDPOINTS": "grpc://127.0.0.1,grpc://127.0.0.2"},
            False,
            "grpc://127.0.0.1,grpc://127.0.0.2",
        ),
        ({"TPU_ACCELERATOR_TYPE": "v5litepod-4"}, False, "local"),
    ],
)
def test_environments(environment, has_chip, address, pci, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if has_chip:
        pci("1", "0x1ae0", "0x0027", "0x004f")
        assert tpu_detection.attached_generation() == "v3"
    assert getattr(tpu_detection.find("", search=True), "address", None) == address
    assert tpu_detection.find("", search=False) is None


def test_without_a_tpu_there_is_no_resolver_and_no_connection(pci, monkeypatch):
    monkeypatch.setattr(tf.distribute.cluster_resolver.TPUClusterResolver, "__init__", None)
    monkeypatch.setattr(socket.socket, "connect", None)
    assert Hardware(Params(use_tpu=True)).connect().devices.kind == "CPU"
    with pytest.raises(UserError, match=r"this machine has none.*make install-tpu"):
        Hardware(Params(tpu="local", use_tpu=False))
    monkeypatch.undo()
    monkeypatch.setenv("TPU_ACCELERATOR_TYPE", "v4-8")
    monkeypatch.setattr(choice, "installed", {"tensorflow-tpu": "2.20.0", "libtpu": "0.0.14"}.get)
    with pytest.raises(UserError, match=r"cannot see the machine's TPU.*make install-tpu"):
        Hardware(Params()).connect()


def test_a_remote_tpu_needs_a_bucket_and_an_answer(photos, tmp_path):
    values = {"tpu": f"grpc://127.0.0.1:{free_ports(1)[0]}", "model_dir": tmp_path, "connect_timeout": 0.1}
    with pytest.raises(UserError, match="A remote TPU cannot read"):
        helpers.run(data_dir=photos, **values)
    with pytest.raises(UserError, match=r"waiting 0\.1 s for the TPU's workers.*does not answer"):
        helpers.run(data_dir="fake", **values)


@pytest.fixture
def api(monkeypatch):
    """The Cloud TPU API, behind the real client. It gives `replies` in turn, and repeats the last."""
    replies = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            assert self.path.startswith("/v1/projects/p/locations/z/nodes/my-tpu")
            reply = replies.pop(0) if len(replies) > 1 else replies[0]
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply if isinstance(reply, dict) else {}).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        name = {"name": {"type": "string", "location": "path", "required": True}}
        get = {"id": "get", "path": "v1/{+name}", "httpMethod": "GET", "parameters": name, "response": {"$ref": "Node"}}
        resource = {"methods": {"get": get}}
        for level in ("nodes", "locations", "projects"):
            resource = {"resources": {level: resource}}
        document = {"rootUrl": f"http://127.0.0.1:{server.server_port}/", "servicePath": "", **resource}
        document["schemas"] = {"Node": {"type": "object", "properties": {}}}
        service = discovery.build_from_document(document, http=httplib2.Http(proxy_info=None))
        client = cloud_tpu_client.Client
        monkeypatch.setattr(cloud_tpu_client, "Client", lambda *place: client(*place, service=service))
        monkeypatch.setattr(cloud_tpu, "POLL_SECONDS", 0.01)
        yield replies
        server.shutdown()


def test_a_named_tpu_is_awaited_through_passing_faults(api, capsys):
    api += [503, *[{"state": "CREATING"}] * 3, *[READY | {"health": "UNHEALTHY_MAINTENANCE"}] * 3, READY]
    target = cloud_tpu.CloudTpu("my-tpu", "z", "p", timeout=30).wait_until_healthy()
    assert (target.address, target.generation) == ("grpc://127.0.0.1:1,grpc://127.0.0.2:2", "v3")
    output = capsys.readouterr().out
    assert all(words in output for words in ("does not answer", "state CREATING", "UNHEALTHY_MAINTENANCE"))


@pytest.mark.parametrize(
    ("reply", "error", "message"),
    [
        (READY, faults.ConnectionLostError, "Lost the connection"),
        ({"state": "PREEMPTED"}, cloud_tpu.PreemptedError, "is PREEMPTED"),
        ("out of memory", UserError, "ran out of memory"),
        ({"state": "REPAIRING"}, UserError, "waiting 1 s for the TPU my-tpu to be healthy"),
        (404, UserError, "Check --tpu, --tpu_zone"),
    ],
)
def test_preemption_is_told_from_a_passing_fault(reply, error, message, api, monkeypatch):
    on_the_cpu = distribution.on_cpus_or_gpus(cluster.Cluster(), 1, 1)
    monkeypatch.setattr("resnet.common.devices.distribution.on_tpu", lambda target, timeout: on_the_cpu)
    hardware = Hardware(Params(tpu="my-tpu", tpu_zone="z", gcp_project="p", connect_timeout=1))
    api.append(READY)
    hardware.connect()
    symptom = {"symptomType": "OUT_OF_MEMORY", "createTime": datetime.datetime.now(datetime.timezone.utc).isoformat()}
    api[0] = READY | {"symptoms": [symptom]} if reply == "out of memory" else reply
    with pytest.raises(error, match=message), hardware.faults_explained(None):
        raise tf.errors.UnavailableError(None, None, "Socket closed")


def test_the_doctor_describes_a_named_tpu(api):
    api.append(READY)
    facts, check = doctor._check_tpu(Params(tpu="my-tpu", tpu_zone="z", gcp_project="p"))
    assert (facts["generation"], facts["chips"], facts["memory_gib_per_chip"], check.ok) == ("v3", 4, 32, True)
    api[0] = 403
    assert "roles/tpu.viewer" in doctor._check_tpu(Params(tpu="my-tpu", tpu_zone="z", gcp_project="p"))[1].detail


def test_reconnecting_stops_when_it_brings_no_progress(monkeypatch):
    monkeypatch.setenv("RESNET_RESTARTS", "7/5")
    with pytest.raises(UserError, match="Gave up after 5 new connections"):
        faults.restart(faults.ConnectionLostError("Lost."), step=7)


def test_a_remote_worker_trains_from_a_bucket_and_is_reconnected_after_a_restart(gcs, photos, tmp_path):
    helpers.convert(photos, tmp_path / "records", gcs_output_path="gs://remote/data")
    [port], folder = free_ports(1), CheckpointFolder(str(tmp_path / "run"))
    values = helpers.SMALL | {
        "tpu": f"grpc://127.0.0.1:{port}",
        "data_dir": "gs://remote/data",
        "model_dir": folder.path,
    }
    values |= {
        "train_steps": 12,
        "steps_per_eval": 4,
        "bn_refresh_batches": 2,
        "precision": "float32",
        "export_dir": tmp_path / "export",
    }
    with forked(REMOTE, serve=port) as worker:
        with trainer(**values) as process:
            assert "is a TensorFlow worker, but it has no TPU" in finish(process, 1)
        # Not forked, since it reconnects by running its command line again.
        with started("-m", "tests.remote_worker", *helpers.flags(eval_batch_size=8, **values)) as process:
            wait_for(folder.steps, process)
            worker.kill()
            worker.communicate()
            with forked(REMOTE, serve=port):
                assert "Reconnecting, to resume from step" in finish(process)
                with forked(REMOTE, mode="predict", **values) as predictor:
                    assert "Predicted 6 images" in finish(predictor)
    results = helpers.read_json(tmp_path / "run" / "eval_results.json")
    assert (results["global_step"], results["num_examples"]) == (12, 37)
    assert "transpose_input: true" in (tmp_path / "run" / "params.yaml").read_text()
    assert len(v1_client.answers(tmp_path / "export" / "1", photos / "test/red/0.jpg")["classify"]["classes"]) == 1


def test_the_newer_methods_trace_under_tpu_strategy(photos):
    with forked(TRACE, data_dir=photos, **helpers.TINIEST, **helpers.EVERY_METHOD, eval_flip=True) as process:
        counts = json.loads(finish(process).splitlines()[-1])
    assert counts["training"]["StatelessRandomUniformFullIntV2"] > 4
    assert not any("Random" in op for op in counts["evaluation"])


@pytest.mark.parametrize(
    "values",
    [
        {},
        {
            "grad_accum_steps": 2,
            "optimizer": "adamw",
            "sync_batch_norm": True,
            "quantization_aware": True,
            "weight_clusters": 8,
        },
    ],
)
def test_every_step_traces_under_tpu_strategy(values, photos):
    with forked(TRACE, data_dir=photos, **helpers.SMALL, **values) as process:
        counts = json.loads(finish(process).splitlines()[-1])
    assert all(ops["TPUReplicateMetadata"] for ops in counts.values())
    updates = counts["training"]["ResourceApplyAdam" if values else "ResourceApplyMomentum"]
    assert updates == 8
    assert (counts["training"]["CrossReplicaSum"] > updates) == bool(values)
    assert counts["training"]["CrossReplicaSum"] >= updates


@pytest.mark.parametrize(
    ("device", "generation"), [("0x0063", "v5e"), ("0x0062", "v5p"), ("0x006f", "v6e"), ("0x005e", None)]
)
def test_newer_chips_are_set_up_for_pjrt_before_tensorflow_loads(device, generation, pci, monkeypatch):
    pci("1", "0x1ae0", device, "0x0000")
    monkeypatch.setattr(choice, "installed", {"tensorflow-tpu": "2.20.0", "libtpu": "0.0.14"}.get)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setitem(sys.modules, "libtpu", types.SimpleNamespace(get_library_path=lambda: "/lib/libtpu.so"))
    assert Hardware(Params()).tpu.generation == (generation or "v4")
    names = ("PJRT_DEVICE", "NEXT_PLUGGABLE_DEVICE_USE_C_API", "TF_PLUGGABLE_DEVICE_LIBRARY_PATH")
    assert list(map(os.environ.get, names)) == (["TPU", "true", "/lib/libtpu.so"] if generation else [None] * 3)
    monkeypatch.setitem(sys.modules, "libtpu", None)
    if generation:
        with pytest.raises(UserError, match="libtpu is not installed"):
            Hardware(Params())


def test_a_tpu7x_is_found_and_a_vms_own_name_means_its_chips(pci, monkeypatch):
    pci("1", "0x1ae0", "0x0076", "0x0000")
    assert tpu_detection.find("my-vm", search=True) == tpu_detection.Target("local", "this machine", "tpu7x")
    assert tpu_detection.memory_per_device("tpu7x") == 96 * 2**30
    monkeypatch.setenv("TPU_LOAD_LIBRARY", "0")
    assert tpu_detection.find("my-pod", search=True).is_named
