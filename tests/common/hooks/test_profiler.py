import os
import subprocess

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

from resnet.common import tpu_profiler_hook
from tests import helpers
from tests.processes import forked, free_ports

SHORT = {"mode": "train", "tpu_profile_duration": 1}


def traces(model_dir):
    return sorted(model_dir.glob("plugins/profile/*/*.xplane.pb"))


def events(path):
    planes = xplane_pb2.XSpace.FromString(path.read_bytes()).planes
    return " ".join(event.name for plane in planes for event in plane.event_metadata.values())


def test_traces_hold_the_steps_and_only_the_newest_of_ours_are_kept(photos, tmp_path):
    theirs = helpers.write(tmp_path / "plugins/profile/2020_01_01/host.xplane.pb", b"")
    helpers.train_small(photos, tmp_path, train_steps=14, profile_every_n_steps=4, keep_profiles_max=2, **SHORT)
    assert [path.parent.name for path in traces(tmp_path)] == [theirs.parent.name, "step-000000008", "step-000000012"]
    assert "Conv2D" in events(traces(tmp_path)[-1])
    if python := os.environ.get("RESNET_TEST_XPROF_PYTHON"):
        result = subprocess.run(
            [python, helpers.ROOT / "tests/xprof_client.py", tmp_path], capture_output=True, text=True
        )
        assert "Conv2D" in result.stdout, result.stderr


def test_traces_by_the_clock_stay_within_their_bytes_and_the_end_cuts_one_short(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(tpu_profiler_hook, "MOST_BYTES_KEPT", 1)
    helpers.train_small(photos, tmp_path, train_steps=3, profile_every_n_secs=1e-6, iterations_per_loop=1, **SHORT)
    assert [path.parent.name for path in traces(tmp_path)] == ["step-000000002"]
    helpers.run(model_dir=tmp_path, train_steps=6, profile_every_n_steps=4, **SHORT | {"tpu_profile_duration": 500_000})
    assert [path.parent.name for path in traces(tmp_path)] == ["step-000000004"]


def test_a_window_past_the_end_is_a_warning(photos, tmp_path, capsys):
    helpers.train_small(photos, tmp_path, train_steps=2, profile_every_n_steps=100, **SHORT)
    assert "No trace will be captured: the first would start after step 100" in capsys.readouterr().err


def test_a_failed_capture_stops_nothing(photos, tmp_path, capsys):
    with tf.profiler.experimental.Profile(str(tmp_path / "other")):  # Only one can run in a process.
        helpers.train_small(photos, tmp_path / "run", train_steps=8, profile_every_n_steps=1, **SHORT)
    assert capsys.readouterr().err.count("A profiler trace failed") == 3
    service = f"127.0.0.1:{free_ports(1)[0]}"
    helpers.run(model_dir=tmp_path / "run", train_steps=11, profile_every_n_steps=10, profiler_service=service, **SHORT)
    assert "A profiler trace failed" in capsys.readouterr().err
    assert (helpers.log_rows(tmp_path / "run")[-1]["step"], traces(tmp_path / "run")) == (11, [])


def test_a_remote_workers_profiler_service_is_traced(photos, tmp_path):
    [port] = free_ports(1)
    worker = (
        f"import time, tensorflow as tf; tf.profiler.experimental.server.start({port}); print('ready', flush=True)\n"
        "while True: tf.linalg.cholesky(tf.eye(2)); time.sleep(0.01)"
    )
    with forked(helpers.write(tmp_path / "worker.py", worker)) as process:
        assert any("ready" in line for line in process.stdout)
        values = SHORT | {"tpu_profile_duration": 500, "profiler_service": f"127.0.0.1:{port}"}
        helpers.train_small(photos, tmp_path, train_steps=3, profile_every_n_steps=2, **values)
    [trace] = traces(tmp_path)
    assert "Cholesky" in events(trace)
    assert not (tmp_path / ".profiling").exists()
