"""gs:// for every path, through TensorFlow's own client."""

import collections
import csv
import json
import os
import time
import uuid

import pytest

from resnet.catalog.architecture import Architecture
from resnet.common.base.errors import UserError
from resnet.common.storage import claim, files
from resnet.common.storage.checkpoints import CheckpointFolder
from resnet.datasets.convert import conversion
from resnet.weights import tf1
from tests import helpers, reference_data
from tests.helpers import convert, run, train


@pytest.fixture
def bucket(gcs):
    """A new name each time, since the client remembers what it has seen."""
    return f"b{uuid.uuid4().hex[:8]}"


def fail_once_each(gcs, statuses):
    """The first request of each (method, end of name) gets its status."""
    pending = dict(statuses)

    def fault(method, name):
        return next((pending.pop(key) for key in list(pending) if key[0] == method and name.endswith(key[1])), None)

    gcs.fault = fault
    return pending


def test_the_tutorials_commands_run_on_a_bucket_that_sometimes_fails(gcs, bucket, photos, tmp_path, capsys):
    convert(photos, tmp_path / "records", gcs_output_path=f"gs://{bucket}/data", project="p")
    names = tf1.variable_names(Architecture(10))
    shapes = Architecture(10).variable_shapes(1001)
    arrays = {names[name]: reference_data.seeded_weight(names[name], shape) for name, shape in shapes.items()}
    reference_data.write_tf1_checkpoint(tmp_path / "tf1", arrays)
    gcs.put_folder(f"{bucket}/resnet-nhwc-2018-02-07", tmp_path / "tf1")
    gcs.put(f"{bucket}/small.yaml", b"image_size: 8\nlog_step_count_steps: 1\n")
    statuses = {("PUT", ".safetensors"): 503, ("POST", "params.yaml"): 429, ("GET", "train-00000-of-00001"): 503}
    pending = fail_once_each(gcs, statuses)
    paths = [f"--data_dir=gs://{bucket}/data", f"--model_dir=gs://{bucket}/model"]
    helpers.resnet_main.run(
        [
            *paths,
            "--param_overrides=train_steps=42,iterations_per_loop=6,num_parallel_calls=64,train_batch_size=64",
            f"--resnet_checkpoint=gs://{bucket}/resnet-nhwc-2018-02-07",
            *(
                "--mode=train_and_eval",
                "--steps_per_eval=42",
                "--profile_every_n_steps=1",
                "--tpu_profile_duration=15000",
            ),
            *(f"--export_dir=gs://{bucket}/exported-model", f"--config_file=gs://{bucket}/small.yaml"),
        ]
    )
    helpers.resnet_main.run([*paths, "--mode=predict", "--predict_batch_size=360", "--num_test_images=372"])
    assert not pending
    assert "Warning" not in capsys.readouterr().err
    model = gcs.under(f"{bucket}/model/")
    assert b"<svg" in model["report.html"]
    assert any(name.startswith("plugins/profile/") and name.endswith(".xplane.pb") for name in model)
    assert json.loads(model["eval_results.json"])["global_step"] == 42
    assert len(model["metrics.jsonl"].splitlines()) == len(model["training_log.csv"].splitlines()) - 1 == 43
    assert len(list(csv.DictReader(model["predictions.csv"].decode().splitlines()))) == 6
    assert not [name for name in model if name.startswith((".", "claim"))]
    uploads = collections.Counter(name for name in gcs.uploads if name.startswith(f"{bucket}/model/"))
    assert any("tfevents" in name for name in uploads)
    assert max(count for name, count in uploads.items() if "claim" not in name) <= 5
    assert [name for name in gcs.uploads if "exported-model/1/" in name][-1].endswith("/1/saved_model.pb")
    assert "variables/variables.index" in gcs.under(f"{bucket}/exported-model/1/")


def test_a_run_resumes_exactly_when_its_data_has_moved(gcs, bucket, small_trained, photos):
    gcs.put_folder(f"{bucket}/model", small_trained)
    del gcs.objects[f"{bucket}/model/model.ckpt-30.json"]
    gcs.put_folder(f"{bucket}/photos", photos)
    run(model_dir=f"gs://{bucket}/model", data_dir=f"gs://{bucket}/photos")
    assert not helpers.changed(helpers.weights(small_trained), helpers.weights(f"gs://{bucket}/model"))


def test_a_refusal_comes_before_training_and_names_the_role(gcs, bucket, photos, tmp_path):
    gcs.fault = lambda method, name: 403 if method != "GET" or "secret" in name else None
    for paths in ({"model_dir": f"gs://{bucket}/m"}, {"model_dir": tmp_path, "export_dir": f"gs://{bucket}/e"}):
        with pytest.raises(UserError, match=r"Cannot write to .*roles/storage\.objectUser"):
            train(photos, **paths)
    assert not CheckpointFolder(str(tmp_path)).steps()
    with pytest.raises(PermissionError, match=r"roles/storage\.objectViewer"):
        train(f"gs://{bucket}/secret", tmp_path)


def test_a_failing_listing_is_not_an_empty_folder(gcs, bucket):
    gcs.put(f"{bucket}/model/model.ckpt-5.json", b"{}")
    gcs.fault = lambda method, name: 403
    with pytest.raises(PermissionError):
        CheckpointFolder(f"gs://{bucket}/model").steps()


def test_an_interrupted_upload_is_refused_as_data_and_carries_on(gcs, bucket, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "_SMALLEST_SHARD_BYTES", 10_000)
    target = f"gs://{bucket}/data"
    gcs.fault = lambda method, name: 403 if method == "POST" and "/validation-" in name else None
    with pytest.raises(PermissionError):
        convert(photos, tmp_path / "records", gcs_output_path=target)
    with pytest.raises(UserError, match="INCOMPLETE"):
        train(target, tmp_path / "run")
    gcs.fault = lambda method, name: None
    manifest = convert(photos, tmp_path / "records", gcs_output_path=target)
    shards = [shard["name"] for split in manifest["splits"].values() for shard in split["shards"]]
    assert len(shards) > 6
    assert [gcs.uploads.count(f"{bucket}/data/{name}") for name in shards] == [1] * len(shards)
    expected = {
        name: (tmp_path / "records" / name).read_bytes() for name in [*shards, "manifest.json", "digests.safetensors"]
    }
    assert {name: data for name, data in gcs.under(f"{bucket}/data/").items() if name} == expected


def test_an_object_that_is_replaced_meanwhile_is_read_whole(gcs, bucket):
    versions = [b"[" + b"1," * count + b"1]" for count in range(20)]
    upcoming = iter(versions)
    gcs.fault = lambda method, name: gcs.put(f"{bucket}/growing.json", next(upcoming))
    assert files.read_bytes(f"gs://{bucket}/growing.json") in versions


def test_a_live_claim_refuses_and_a_dead_one_does_not(gcs, bucket, monkeypatch):
    monkeypatch.setattr(claim, "RENEW_SECONDS", 0.2)
    folder = f"gs://{bucket}/model"
    with claim.claimed(folder), pytest.raises(UserError, match="Another trainer"), claim.claimed(folder):
        pass
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 1.0)
    dead = {"format_version": 1, "id": "x", "host": "preempted", "pid": 1, "renewed": time.time()}
    files.write_text(f"{folder}/claim.json", json.dumps(dead))
    with claim.claimed(folder):
        assert json.loads(gcs.objects[f"{bucket}/model/claim.json"])["pid"] == os.getpid()
