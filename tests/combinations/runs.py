"""Trains one combination of features, through the public interface alone."""

import functools
import hashlib
import shutil
from fnmatch import fnmatch

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from resnet import api
from tests import helpers

BACKBONE = "two_stages"
CLASS_NAMES = ("blue", "green", "red")
TRAIN_IMAGES = 48
TEST_IMAGES = 12
INPUT_FN_VALIDATION_IMAGES = 16

BASE_SETTINGS = {
    "backbone": BACKBONE,
    "train_batch_size": 8,
    "eval_batch_size": 16,
    "optimizer": "adamw",
    "base_learning_rate": 1.0,
    "bn_refresh_batches": 0,  # Tracing it would be a third of the time.
    "bn_momentum": 0.5,
    "report_heat_maps": False,
}
# The run is stopped after an evaluation, a later checkpoint in mid-epoch, and a still later row of the log.
SAVE_STEP = 15
STOP_STEP = 17
SCHEDULE = {"train_steps": 28, "steps_per_eval": 14, "log_step_count_steps": 2, "save_checkpoints_steps": SAVE_STEP}

# What scoring may write. Any other file in a model folder counts as a part of the model.
RESULTS = (
    "eval_results*.json",
    "per_class*.csv",
    "per_slice.csv",
    "evaluations",
    "predictions.csv",
    "diagnosis.json",
    "verdict.json",
    "metrics.jsonl",
    "training_log.csv",
    "events.*",
    "report",
    "report.html",
    ".lock",
)


def two_stages(images):
    """The least network that has a stage to freeze, one to train, and batch norm.

    With fewer features, all of an image's may be zero, and then its cosine to the training images is not defined.
    """
    x = tf_keras.layers.Conv2D(8, 3, strides=2, activation="relu", name="first")(images)
    x = tf_keras.layers.Conv2D(32, 3, strides=2, use_bias=False, name="second")(x)
    x = tf_keras.layers.BatchNormalization(name="norm")(x)
    return tf_keras.layers.ReLU()(x)


def model_files(model_dir):
    """Returns the digest of each file of the model, by its path within the folder."""
    digests = {}
    for path in sorted(model_dir.rglob("*")):
        relative = path.relative_to(model_dir)
        is_result = any(fnmatch(part, pattern) for part in relative.parts for pattern in RESULTS)
        if path.is_file() and not is_result:
            digests[str(relative)] = hashlib.sha256(path.read_bytes()).hexdigest()
    return digests


class Data:
    """Images of mixed colours, with a table of labels, splits and patients.

    The labels are noisy, so that a calibrated model is not certain, and a difference shows in its probabilities.
    """

    def __init__(self, folder, multi_label, seed):
        self.folder = folder
        self.multi_label = multi_label
        random = np.random.default_rng(seed)
        self.paths = []
        self.labels = []
        rows = ["file,label,split,patient"]
        for index in range(TRAIN_IMAGES + TEST_IMAGES):
            split = "train" if index < TRAIN_IMAGES else "test"
            name = f"{split}/{index:02}.jpg"
            strengths = random.uniform(0, 1, len(CLASS_NAMES))
            label = self._label_for(strengths + random.normal(0, 0.2, len(CLASS_NAMES)))
            self.paths.append(helpers.write(folder / name, _photograph(strengths, [seed, index])))
            self.labels.append(label)
            rows.append(f"{name},{' '.join(np.compress(label, CLASS_NAMES))},{split},patient{index // 2}")
        helpers.write(folder / "labels.csv", "\n".join(rows))
        self.test_paths = self.paths[TRAIN_IMAGES:]
        self.test_labels = np.array(self.labels[TRAIN_IMAGES:])

    def _label_for(self, strengths):
        """Returns whether the image has each class."""
        if self.multi_label:
            return strengths >= min(0.5, strengths.max())
        return strengths == strengths.max()

    def input_fn(self, split):
        """Gives arrays for training, and otherwise the files' bytes, which is what predict reads."""
        rows = {
            "train": slice(INPUT_FN_VALIDATION_IMAGES, TRAIN_IMAGES),
            "validation": slice(INPUT_FN_VALIDATION_IMAGES),
            "test": slice(TRAIN_IMAGES, None),
        }[split]
        if split == "train":
            images = np.stack([Image.open(path) for path in self.paths[rows]])
        else:
            images = [path.read_bytes() for path in self.paths[rows]]
        labels = np.array(self.labels[rows], np.int32)
        if not self.multi_label:
            labels = labels.argmax(axis=1)
        return lambda params: tf.data.Dataset.from_tensor_slices((images, labels))


def _photograph(strengths, seed):
    """Its left third is dark, so that mirroring, cropping and padding each change the answer."""
    blue, green, red = 40 + 180 * strengths
    pixels = np.array(helpers.picture((red, green, blue), seed, size=(30, 36)))
    pixels[:, :10] //= 3
    return helpers.encoded(Image.fromarray(pixels), quality=95)


class Inputs:
    """What the features of one task may need. Each is made when it is first asked for, and never changed."""

    def __init__(self, folder, multi_label):
        self._folder = folder
        self._multi_label = multi_label

    @functools.cached_property
    def other_data(self):
        return Data(self._folder / "other_data", self._multi_label, seed=1)

    @functools.cached_property
    def corrections_table(self):
        rows = "file,suggested_label\ntrain/00.jpg,\ntrain/01.jpg,red\ntrain/02.jpg,green\ntrain/03.jpg,blue\n"
        return helpers.write(self._folder / "corrections.csv", rows)

    @functools.cached_property
    def trained_folds(self):
        model_dir = self._folder / "folds"
        settings = BASE_SETTINGS | {"multi_label": self._multi_label, "num_folds": 2, "train_steps": 20}
        helpers.run(model_dir=model_dir, data_dir=self.other_data.folder, **settings)
        return model_dir

    @property
    def trained_model(self):
        return self.trained_folds / "fold-1"


class CopyInMidRun(api.Hook):
    """Copies the model folder as a kill at STOP_STEP would leave it. Of folds, the last one's copy remains."""

    every_n_steps = STOP_STEP

    def __init__(self, model_dir, target):
        self._model_dir = model_dir
        self._target = target

    def after_step(self, step, metrics):
        if step == STOP_STEP:
            shutil.rmtree(self._target, ignore_errors=True)
            shutil.copytree(self._model_dir, self._target)


class Run:
    """A combination, trained and exported by one command. All that the command read or wrote lies in `home`."""

    def __init__(self, combination, home, inputs):
        self.combination = combination
        self.home = home
        self.other_data = inputs.other_data
        self.data = Data(home / "data", combination.has("multi_label"), seed=0)
        self.model_dir = home / "model"
        self.stopped_dir = home / "stopped"
        self.export_dir = home / "export"
        self.settings = self._settings_with(inputs)
        self.metrics = self.train(
            self.model_dir,
            hooks=[CopyInMidRun(self.model_dir, self.stopped_dir)],
            export_dir=self.export_dir,
            export_formats=combination.export_formats,
        )
        # The checks score the folder, in any order.
        self.as_trained_dir = shutil.copytree(self.model_dir, home / "as_trained")

    def _settings_with(self, inputs):
        settings = BASE_SETTINGS | SCHEDULE
        if self.combination.has("input_fn"):
            settings["class_names"] = CLASS_NAMES
        else:
            settings |= {"data_dir": self.data.folder, "label_column": "label", "validation_split": 0.3}
        for feature in self.combination.features:
            settings |= feature.settings
            for setting, attribute in feature.needs.items():
                source = getattr(inputs, attribute)
                copy = shutil.copytree if source.is_dir() else shutil.copy
                settings[setting] = copy(source, self.home / setting)
        return settings

    def train(self, model_dir, hooks=(), **settings):
        """Returns the metrics that the training command ends with."""
        estimator = api.Estimator(model_dir, **self.settings, **settings)
        if self.combination.has("input_fn"):
            return estimator.train_and_evaluate(self.data.input_fn("train"), self.data.input_fn("validation"), hooks)
        return estimator.train_and_evaluate(hooks=hooks)

    def evaluate(self, data, split):
        """Returns the metrics from an Estimator that has all the settings of training, as a user's script would."""
        if self.combination.has("input_fn"):
            return api.Estimator(self.model_dir, **self.settings).evaluate(data.input_fn(split), split)
        return api.Estimator(self.model_dir, **self.settings | {"data_dir": data.folder}).evaluate(split=split)

    @functools.cached_property
    def test_scores(self):
        """The metrics of the test split, and the rows of per_class.csv."""
        metrics = self.evaluate(self.data, "test")
        return metrics, helpers.read_csv(self.model_dir / "per_class.csv")

    @functools.cached_property
    def test_predictions(self):
        """The rows of predictions.csv for the test images, from a command that is told no setting of the run."""
        images = self.data.folder / "test"
        helpers.run(mode="predict", model_dir=self.model_dir, predict_input=images, predict_probabilities=True)
        return helpers.read_csv(self.model_dir / "predictions.csv")
