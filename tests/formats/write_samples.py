"""Writes one small sample of each kind of file, with the answers that go with it.

Run it with a release's own code, in a folder whose path may be stored, and keep the result under that release's name:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/formats/write_samples.py /tmp/data

Stored checkpoints are of `tiny`, and stored answers are what `answers` and `resumed` return. Those three must stay as
they are.
"""

import json
import pathlib
import shutil
import subprocess
import sys

from resnet import api  # First, since it tunes TensorFlow.

# isort: split
import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from resnet.predictor import Predictor

BACKBONE = "format_sample"
COLOURS = {"blue": (40, 40, 200), "green": (40, 200, 40), "red": (200, 40, 40)}
PHOTOS = 30
TRAIN_STEPS = 12
RESUMED_STEPS = 14
SHARED_SETTINGS = {
    "backbone": BACKBONE,
    "train_steps": TRAIN_STEPS,
    "train_batch_size": 4,
    "base_learning_rate": 4.0,
    "bn_refresh_batches": 2,
    "log_step_count_steps": 6,
    "report_heat_maps": False,
}
SPLITS = {"validation_split": 0.2, "test_split": 0.2}
CONFIDENCE = {"calibrate": True, "reject_unknown": 0.7}
# By the model folder's name.
RUN_SETTINGS = {
    "from_input_fn": {"class_names": list(COLOURS)},
    "corrected": {"label_column": "colour", **SPLITS, **CONFIDENCE},
    "tags": {"multi_label": True, "moving_average_decay": 0.9, **CONFIDENCE},
    "folds": {"multi_label": True, "label_column": "tags", "num_folds": 2, "test_split": 0.2, **CONFIDENCE},
}
EXPORT_FORMATS = {"corrected": "litert,onnx", "tags": "litert", "folds": "litert"}
# Event files are named after the machine, and the pages are built from the other files.
NOT_KEPT = ("events.*", "eval", "eval_test", ".lock", "report.html", "audit.html")


def tiny(images):
    x = tf_keras.layers.Conv2D(4, 3, strides=2, use_bias=False, name="conv")(images)
    x = tf_keras.layers.BatchNormalization(name="norm")(x)
    return tf_keras.layers.ReLU(name="relu")(x)


def register_backbone():
    api.register_backbone(BACKBONE, tiny, image_size=8)


def paths_for(root, run):
    """Returns the settings that say where a run's data lies now."""
    return {
        "from_input_fn": {},
        "corrected": {"data_dir": root / "photos", "corrections": root / "audit" / "audit.csv"},
        "tags": {"data_dir": root / "records"},
        "folds": {"data_dir": root / "photos"},
    }[run]


def input_fn_for(root, run):
    """Returns None for a run that reads files."""
    if run != "from_input_fn":
        return None
    images = [path.read_bytes() for path in sorted((root / "photos").glob("*.jpg"))[:12]]
    labels = np.arange(len(images)) % len(COLOURS)
    return lambda params: tf.data.Dataset.from_tensor_slices((images, labels))


def answers(model, root):
    """Returns what an Estimator or a Predictor says of four of the photographs."""
    paths = sorted((root / "photos").glob("*.jpg"))[:4]
    predictions = model.predict_many(paths) if isinstance(model, Predictor) else model.predict(paths)
    return [
        {
            "class_name": prediction.class_name,
            "tags": " ".join(prediction.tags),
            "known": prediction.known,
            "familiarity": prediction.familiarity,
            **dict(zip(COLOURS, prediction.probabilities.tolist(), strict=True)),
        }
        for prediction in predictions
    ]


def scores(root, run):
    """Returns the metrics of the test split."""
    return api.Estimator(root / run, **paths_for(root, run)).evaluate(input_fn_for(root, run), split="test")


def resumed(root, run):
    """Trains a little longer, and returns the metrics of validation."""
    estimator = api.Estimator(root / run, train_steps=RESUMED_STEPS, report_heat_maps=False, **paths_for(root, run))
    input_fn = input_fn_for(root, run)
    metrics = estimator.train_and_evaluate(input_fn, input_fn)
    return {name: value for name, value in metrics.items() if name not in ("std", "folds")}


def audit_flags(root):
    settings = {
        "mode": "audit",
        "model_dir": root / "audit",
        "data_dir": root / "photos",
        "resnet_checkpoint": root / "from_input_fn",
        "label_column": "colour",
        **SPLITS,
    }
    return [f"--{name}={value}" for name, value in settings.items()]


def write_photos(folder):
    """One has a wrong colour in the table, and the last is a copy, so that the audit finds something."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    names = list(COLOURS)
    rows = ["file,colour,tags"]
    for index in range(PHOTOS):
        colour = names[index % len(names)]
        tags = [colour]
        if index % 4 == 0:
            tags.append(names[(index + 1) % len(names)])
        mean = np.max([COLOURS[tag] for tag in tags], axis=0) / 2 + np.array(COLOURS[colour]) / 2
        pixels = mean + random.normal(0, 35, 3) + random.normal(0, 10, (12, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index:02}.jpg", optimize=True)
        rows.append(f"{index:02}.jpg,{'red' if index == 15 else colour},{' '.join(tags)}")
    shutil.copy(folder / f"{PHOTOS - 4}.jpg", folder / f"{PHOTOS - 1}.jpg")
    (folder / "labels.csv").write_text("\n".join(rows) + "\n")


def write_records(root):
    command = [sys.executable, "-P", "-m", "resnet.tools.datasets.imagenet_to_gcs"]
    command += [f"--raw_data_dir={root / 'photos'}", f"--local_scratch_dir={root / 'records'}"]
    command += ["--multi_label", "--label_column=tags"]
    command += [f"--{name}={value}" for name, value in SPLITS.items()]
    subprocess.run(command, check=True)


def write_run(root, run):
    settings = SHARED_SETTINGS | RUN_SETTINGS[run] | paths_for(root, run)
    if run in EXPORT_FORMATS:
        settings |= {"export_dir": root / "exports" / run, "export_formats": EXPORT_FORMATS[run]}
        settings["export_moving_average"] = "moving_average_decay" in settings
    input_fn = input_fn_for(root, run)
    api.Estimator(root / run, **settings).train_and_evaluate(input_fn, input_fn)


def record_answers(root):
    """Returns the answers of each run. It changes the runs."""
    by_run = {}
    for run in RUN_SETTINGS:
        by_run[run] = {"predictions": answers(api.Estimator(root / run), root), "test": scores(root, run)}
        if run in EXPORT_FORMATS:
            by_run[run]["export"] = answers(Predictor(root / "exports" / run), root)
        by_run[run]["resumed"] = resumed(root, run)
    return by_run


def main(root):
    register_backbone()
    write_photos(root / "photos")
    write_records(root)
    write_run(root, "from_input_fn")
    api.main(audit_flags(root))
    for run in ("corrected", "tags", "folds"):
        write_run(root, run)
    samples = shutil.copytree(root, root.with_suffix(".samples"), ignore=shutil.ignore_patterns(*NOT_KEPT))
    (samples / "answers.json").write_text(json.dumps(record_answers(root), indent=1) + "\n")
    shutil.rmtree(root)
    samples.rename(root)


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
