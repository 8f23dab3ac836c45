"""What `data_dir` can be."""

import hashlib
import http.server
import io
import os
import tarfile
import threading

import pytest

from resnet.catalog import class_names
from resnet.common.base.errors import UserError
from resnet.common.devices.facts import Devices
from resnet.datasets import discovery, record_sets
from resnet.datasets.folders import built_in, layouts
from resnet.pipeline import predict_input
from resnet.settings.model_folder import Saved
from tests import helpers
from tests.helpers import convert, encoded, picture, train_small, write, write_classes, write_records

JPEG = encoded(picture((99, 99, 99)))


def discover(data_dir, **values):
    return discovery.discover(helpers.resolved({"data_dir": str(data_dir), **values}).draft)


def counts(data):
    return {name: split.count for name, split in data.splits.items()}


def tpu_records(path, labels, **more):
    return write_records(path, [{"image/encoded": JPEG, "image/class/label": label, **more} for label in labels])


@pytest.mark.parametrize("nested", [False, True])
def test_tensorflow_tpu_records(nested, tmp_path):
    for split, labels in (("train", [1, 2, 3, 3]), ("validation", [2])):
        examples = [{"image/encoded": JPEG, "image/class/label": n, "image/class/text": b"c%d" % n} for n in labels]
        write_records(tmp_path / (split if nested else "") / f"{split}-00000-of-00001", examples)
    data = discover(tmp_path)
    assert (counts(data), data.class_names) == ({"train": 4, "validation": 1}, ("c1", "c2", "c3"))
    assert data.splits["train"].keys.first_label == 1


def test_a_sample_of_imagenet_keeps_imagenets_classes(tmp_path):
    synsets = class_names.imagenet_synsets()
    examples = [
        {"image/encoded": JPEG, "image/class/label": n + 1, "image/class/synset": synsets[n].encode()} for n in (3, 8)
    ]
    write_records(tmp_path / "train-00000-of-00001", examples)
    assert discover(tmp_path).class_names == class_names.imagenet()


def test_tfrec_files_are_split_by_file_or_by_record(tmp_path):
    for index in range(5):
        write_records(tmp_path / f"flowers0{index}-10.tfrec", [{"image": JPEG, "class": n % 5} for n in range(10)])
    by_file = discover(tmp_path / "*.tfrec", validation_split=0.2)
    assert (counts(by_file), by_file.num_classes) == ({"train": 40, "validation": 10}, 5)
    assert [os.path.basename(shard.path) for shard in by_file.splits["validation"].shards] == ["flowers00-10.tfrec"]
    by_record = discover(tmp_path, validation_split=0.1)
    read = {name: sum(len(list(shard.read())) for shard in split.shards) for name, split in by_record.splits.items()}
    assert counts(by_record) == read == {"train": 45, "validation": 5}


def test_a_glob_finds_records_of_any_name(tmp_path):
    write_records(tmp_path / "part-a", [{"image": JPEG, "class": n % 2} for n in range(10)])
    write(tmp_path / "part-notes", "Made on Monday.")
    assert counts(discover(tmp_path / "part-*")) == {"train": 9, "validation": 1}


def test_kaggle_folders_with_an_unlabelled_test_split(tmp_path):
    for split in ("train", "val"):
        write_records(tmp_path / split / "00-192x192-2.tfrec", [{"image": JPEG, "class": n} for n in (0, 1)])
    write_records(tmp_path / "test" / "00-192x192-1.tfrec", [{"image": JPEG, "id": b"abc"}])
    data = discover(tmp_path)
    assert counts(data) == {"train": 2, "validation": 2, "test": 1}
    with pytest.raises(UserError, match="have no labels"):
        data.split("test")


def test_tensorflow_datasets_records_train_with_png_inside(tmp_path):
    examples = [{"image": encoded(picture(c), "PNG"), "label": n} for n, c in enumerate(helpers.COLOURS.values())]
    write_records(tmp_path / "data" / "colours-train.tfrecord-00000-of-00001", examples * 7)
    write(tmp_path / "data" / "dataset_info.json", "{}")
    write(tmp_path / "data" / "label.labels.txt", "blue\ngreen\nred\n")
    assert discover(tmp_path / "data").class_names == ("blue", "green", "red")
    train_small(tmp_path / "data", tmp_path / "run", train_steps=2)
    assert helpers.read_json(tmp_path / "run" / "eval_results.json")["num_examples"] == 2


def test_labels_out_of_range_are_errors(tmp_path):
    tpu_records(tmp_path / "train-00000-of-00001", [0, 1, 2])
    with pytest.raises(UserError, match=r"train-00000-of-00001 has the label 0.*--label_offset=0"):
        discover(tmp_path)
    assert discover(tmp_path, label_offset=0).num_classes == 3
    with pytest.raises(UserError, match="has the label 2, outside 0 to 1"):
        discover(tmp_path, label_offset=0, num_label_classes=2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"image/class/label": 3}, "has the label 3"),
        ({"image/encoded": JPEG[:400]}, "has a record that cannot be used"),
    ],
)
def test_a_bad_record_met_in_training_names_its_shard(bad, message, tmp_path, monkeypatch):
    monkeypatch.setattr(record_sets, "_MOST_BYTES_TO_COUNT", 0)
    tpu_records(tmp_path / "train-00000-of-00002", [1, 2])
    write_records(tmp_path / "train-00001-of-00002", [{"image/encoded": JPEG, "image/class/label": 1, **bad}])
    with pytest.raises(UserError, match=f"train-00001-of-00002 {message}"):
        train_small(tmp_path, tmp_path / "run", mode="train", train_steps=2, num_train_images=3, num_label_classes=2)


@pytest.mark.parametrize("with_manifest", [True, False])
def test_a_shard_cut_short_is_named(with_manifest, photos, tmp_path):
    convert(photos, tmp_path)
    os.truncate(tmp_path / "train-00000-of-00001", 5000)
    if not with_manifest:
        (tmp_path / "manifest.json").unlink()
    with pytest.raises(UserError, match=r"train-00000-of-00001 is (damaged|cut short)"):
        discover(tmp_path)


def test_nothing_to_train_on_is_an_error(tmp_path):
    with pytest.raises(UserError, match="needs --data_dir"):
        helpers.run(model_dir=tmp_path / "run")
    with pytest.raises(UserError, match="no labelled images"):
        discover(tmp_path)
    write(tmp_path / "train-00000-of-00001", b"")
    with pytest.raises(UserError, match="Every train shard is empty"):
        discover(tmp_path)
    tpu_records(tmp_path / "train-00000-of-00001", [1, 2])
    with pytest.raises(UserError, match="no validation split"):
        train_small(tmp_path, tmp_path / "run")


def test_an_image_folder_is_converted_once_and_again_when_it_changes(tmp_path, capsys):
    write_classes(tmp_path, {"blue": 10, "red": 10})
    for change, message, total in (
        (lambda: None, "converted once", 20),
        (lambda: None, "", 20),
        (lambda: write(tmp_path / "red" / "new.jpg", JPEG), "has changed", 21),
        (lambda: os.utime(tmp_path / "red" / "new.jpg", (1, 1)), "has changed", 21),
    ):
        change()
        assert sum(counts(discover(tmp_path)).values()) == total
        output = capsys.readouterr().out
        assert message in output if message else not output


@pytest.fixture
def flowers_server(tmp_path, monkeypatch):
    archive = io.BytesIO()
    write(write_classes(tmp_path / "source", {"daisy": 10, "roses": 10}) / "LICENSE.txt", "CC BY")
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.add(tmp_path / "source", "flower_photos")
    replies = [archive.getvalue()[:-9], archive.getvalue()]

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(replies.pop(0))

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("RESNET_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setattr(built_in, "FLOWERS_URL", f"http://127.0.0.1:{server.server_port}/flower_photos.tgz")
        monkeypatch.setattr(built_in, "FLOWERS_SHA256", hashlib.sha256(replies[1]).hexdigest())
        yield replies
        server.shutdown()


def test_flowers_is_checked_and_downloaded_once(flowers_server):
    with pytest.raises(UserError, match="wrong checksum"):
        discover("flowers")
    assert discover("flowers").class_names == discover("flowers").class_names == ("daisy", "roses")
    assert not flowers_server


@pytest.mark.parametrize(("gigabytes", "shards", "is_known"), [(144, 1024, True), (40, 1024, False), (144, 512, False)])
def test_imagenet_is_known_by_its_shards_names_and_sizes_without_being_read(gigabytes, shards, is_known, tmp_path):
    for split, count, size in (("train", shards, gigabytes), ("validation", 128, 6.7)):
        for index in range(count):  # One record, and then a hole that takes no room and cannot be read.
            os.truncate(tpu_records(tmp_path / f"{split}-{index:05d}-of-{count:05d}", [1]), int(size * 1e9 / count))
    if not is_known:
        with pytest.raises(UserError, match="is cut short, damaged"):
            discover(tmp_path)
        return
    data = discover(tmp_path)
    assert (counts(data), data.split("train").counted) == ({"train": 1281167, "validation": 50000}, False)
    params = helpers.resolved({}, Devices("TPU", 8, 2**33, "bfloat16"), data=data.facts).params
    assert (params.class_names, params.train_steps, params.lr_schedule) == (class_names.imagenet(), 112590, "step")


def test_split_seed_decides_which_images_are_held_out(tmp_path):
    write_classes(tmp_path, {"blue": 20, "red": 20})
    first, again, other = (
        {item.name for item in predict_input.record_items(discover(tmp_path, split_seed=seed).split("validation"))}
        for seed in (0, 0, 1)
    )
    assert (len(first), len(other), first == again, first == other) == (4, 4, True, False)


def test_a_layout_is_one_row(tmp_path, monkeypatch):
    def by_prefix(survey):
        return {"": {name: name[:3] for name in survey.tree.images}}

    for index in range(20):
        write(tmp_path / f"{'cat' if index % 2 else 'dog'}{index}.jpg", encoded(picture((9, 9, 9), index)))
    monkeypatch.setattr(layouts, "LAYOUTS", [*layouts.LAYOUTS, layouts.Layout("CLASSN.jpg", by_prefix, "table")])
    assert (discover(tmp_path).class_names, discover(tmp_path).lines) == (("cat", "dog"), (("Layout", "CLASSN.jpg"),))
    write(tmp_path / "any.csv", "")  # Predict looks for labels only beside a table.
    source = predict_input.find(helpers.resolved({"predict_input": str(tmp_path), "class_names": ("cat", "dog")}), None)
    assert [item.classes for item in source.items] == [(0,)] * 10 + [(1,)] * 10


def classes_of(data_dir, saved=None, **values):
    data = discover(data_dir, **values)
    given, facts = (
        {"data_dir": str(data_dir), "model_dir": "run", **values},
        {"saved": saved, "has_checkpoint": bool(saved)},
    )
    settings = helpers.resolved(given, Devices("CPU", 1, 2**34), data=data.facts, **facts)
    return settings, list(data.for_model(settings).splits["train"].classes[:3])


def test_with_1001_classes_label_0_is_the_background_as_in_tensorflow_tpu(tmp_path):
    tpu_records(tmp_path / "plain" / "train-00000-of-00001", [1, 2, 3])
    settings, classes = classes_of(tmp_path / "plain", num_label_classes=1001)
    assert (classes, settings.params.class_names[:2]) == ([1, 2, 3], ("background", "1"))
    assert classes_of(tmp_path / "plain", settings.as_saved(), mode="eval")[1] == [1, 2, 3]
    assert classes_of(tmp_path / "plain", num_label_classes=1001, label_offset=0)[1] == [0, 1, 2]
    assert classes_of(tmp_path / "plain", num_label_classes=1000)[1] == [0, 1, 2]
    tpu_records(tmp_path / "full" / "train-00000-of-00001", [1, 1001])
    assert classes_of(tmp_path / "full", num_label_classes=1001)[1] == [0, 1, 2]
    tpu_records(tmp_path / "imagenet" / "train-00000-of-00001", [1, 1000])
    settings, classes = classes_of(tmp_path / "imagenet", num_label_classes=1001)
    assert (classes, settings.params.class_names[1:]) == ([1, 2, 3], class_names.imagenet())
    assert class_names.ids_by_name(settings.params.class_names)["n01440764"] == 1
    earlier = Saved({"num_label_classes": 1001}, {"class_names": class_names.numbered(1001)}, {})
    assert classes_of(tmp_path / "imagenet", earlier)[1] == [0, 1, 2]
