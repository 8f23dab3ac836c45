"""Scores a fine-tuned candidate out of fold, and then fits it on all images.

A backbone is fine-tuned without each fold in turn. An image is answered by the backbone that never saw it, with a head
that was fitted without its group. What is done lies in the model folder, so a killed search repeats none of it.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import safetensors.numpy

from resnet.common.base import console
from resnet.common.base.errors import UserError
from resnet.common.base.waiting import StopRequest
from resnet.common.storage import files
from resnet.common.storage.checkpoints import Arrays
from resnet.heads import fitting, groups
from resnet.search import candidates, saving
from resnet.search.candidates import HeadChoice, Pass
from resnet.search.fine_tuning import choice, training
from resnet.search.fine_tuning.pace import Pace
from resnet.search.record import Trial
from resnet.search.trials import Candidate, TrialRunner
from resnet.startup.context import Context
from resnet.tasks import calibration, kinds

FOLDER = "fine_tuning"
FORMAT_VERSION = 1
_FEWEST_IMAGES = 128  # For one training.
_TEACHERS_SHARE = 0.5  # Of a target.


def is_possible(runner: TrialRunner, leader: Candidate) -> bool:
    """Returns whether there are enough images in enough groups, and not too many to hold each one's probabilities."""
    assert runner.groups is not None, "the leader's trial found them"
    folds = groups.folds(runner.groups, candidates.FINE_TUNING_FOLDS)
    has_groups = len(np.unique(runner.groups)) >= candidates.FINE_TUNING_FOLDS
    has_images = len(folds) - np.bincount(folds).max() >= _FEWEST_IMAGES
    has_probabilities = leader.out_of_fold.probabilities is not None
    return has_groups and has_images and has_probabilities and training.can_take_rows_of(runner.training.split)


def is_better_teacher(teacher: Candidate, trials: Sequence[Trial]) -> bool:
    """Returns whether its out-of-fold loss is less than that of each ResNet so far."""
    metrics = teacher.out_of_fold.metrics
    headline = teacher.out_of_fold.task.headline(metrics, teacher.settings.params.num_label_classes)
    console.info(f"  The teacher, out of fold: {headline}, loss {metrics['loss']:.4f}")
    return all(metrics["loss"] < trial.metrics["loss"] for trial in trials if choice.is_resnet(trial.features))


def _folder_name(problem: str, one_pass: Pass) -> str:
    digest = hashlib.sha256(ascii((problem, one_pass)).encode()).hexdigest()
    return f"version-{FORMAT_VERSION}-{digest[:16]}"


def remove_all_but(model_dir: str, problem: str, leader: Pass) -> None:
    """Removes the files of each fine-tuning that does not lead."""
    root = files.join(model_dir, FOLDER)
    for name in files.list_dir(root):
        if name != _folder_name(problem, leader):
            files.remove(files.join(root, name))
    if not files.list_dir(root):
        files.remove(root)


def _stored(path: str, compute: Callable[[str], Arrays]) -> Arrays:
    """Returns the arrays in that file. If it is not there, `compute` gives them, with a folder for its checkpoints."""
    if not files.exists(path):
        checkpoints = path.removesuffix(".safetensors")
        files.make_dirs(checkpoints)
        arrays = compute(checkpoints)
        with files.replacing(path) as file:
            file.write(safetensors.numpy.save(arrays))
        files.remove(checkpoints)
    try:
        return safetensors.numpy.load(files.read_bytes(path))
    except safetensors.SafetensorError:
        raise UserError(f"{path} is damaged. Delete it, and that training is repeated.") from None


@dataclasses.dataclass
class CrossFitting:
    """Of one pass that has epochs. `problem` is the search record's, and `after_batch` may raise to stop."""

    context: Context
    runner: TrialRunner
    problem: str
    one_pass: Pass
    head: HeadChoice
    pace: Pace
    stop_request: StopRequest
    after_batch: Callable[[int, int], None]

    def __post_init__(self) -> None:
        assert self.runner.groups is not None, "a frozen pass comes first"
        self._folder = files.join(self.context.params.model_dir, FOLDER, _folder_name(self.problem, self.one_pass))
        self._labels = self.runner.labels(self.runner.training)
        self._classes = self.context.params.num_label_classes
        self._folds = groups.folds(self.runner.groups, candidates.FINE_TUNING_FOLDS)
        # The last training leaves out a fold that has no images.
        self._rows = [np.flatnonzero(self._folds != fold) for fold in range(candidates.FINE_TUNING_FOLDS + 1)]

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        """The teacher's head is fitted on those rows alone, or the labels of the others would leak through it."""
        runner = self.runner
        targets = runner.task.targets(self._labels[rows], self._classes)
        teacher = self.one_pass.teacher
        if teacher is None:
            return targets
        head = runner.first_head(teacher)
        features = runner.features(teacher, runner.training, self.after_batch)
        fitted = fitting.fit(runner.examples(teacher, head, features).only(rows), head.has_kernel)
        return (1 - _TEACHERS_SHARE) * targets + _TEACHERS_SHARE * runner.task.probabilities(fitted.out_of_fold_logits)

    def _fine_tuned(self, number: int, checkpoints: str) -> Arrays:
        """Returns the backbone of one of the trainings."""
        runner = self.runner
        steps = self.pace.steps(number, list(map(len, self._rows)))
        rows = self._rows[number]
        console.info(f"  Training {number + 1} of {len(self._rows)}: {steps:,} steps on {len(rows):,} images")
        params = runner.resolved(self.one_pass, candidates.fine_tuning_settings(self.one_pass, steps)).params
        arrays = runner.weights(self.one_pass).arrays
        trainer = training.Trainer(params, arrays, runner.training.split, self.context.engine, self.stop_request)
        return trainer.backbone_after(rows, self._targets(rows), checkpoints, self.pace)

    def _answers(self, fold: int) -> Arrays:
        """Returns the uncalibrated `logits` and the `familiarity` of one fold's images."""

        def compute(checkpoints: str) -> Arrays:
            runner = self.runner
            features = runner.features_with(self.one_pass, self._fine_tuned(fold, checkpoints), self.after_batch)
            fitted = fitting.fit(runner.examples(self.one_pass, self.head, features), self.head.has_kernel)
            is_unseen = self._folds == fold
            embeddings = runner.last_stage(self.one_pass, features)
            return {
                "logits": fitted.out_of_fold_logits[is_unseen] * fitted.temperature,
                "familiarity": saving.familiarity_of_unseen(embeddings, is_unseen, self._classes),
            }

        return _stored(files.join(self._folder, f"fold-{fold + 1}.safetensors"), compute)

    def is_promising(self, leader: Candidate, metric: str) -> bool:
        """Returns whether it beats the leader on the first fold, by the metric or by the loss."""
        runner = self.runner
        rows = np.flatnonzero(self._folds == 0)
        images = runner.training.only(rows.tolist())
        logits = self._answers(0)["logits"]
        logits = logits / calibration.temperature(runner.task, self._labels[rows], logits) + runner.log_class_weights
        ours = runner.score(images, logits).metrics
        assert leader.out_of_fold.probabilities is not None, "is_possible says so"
        leaders_logits = runner.task.logits(leader.out_of_fold.probabilities[rows])
        theirs = runner.score(images, leaders_logits.astype(np.float32)).metrics
        names = [name for name in dict.fromkeys([metric, "loss"]) if name in ours and name in theirs]
        figures = ", ".join(f"{name} {ours[name]:.4f} against {theirs[name]:.4f}" for name in names)
        console.info(f"  On the first fold, beside the leader: {figures}")
        return any(
            ours[name] < theirs[name] if kinds.is_better_lower(name) else ours[name] > theirs[name] for name in names
        )

    def candidate(self) -> Candidate:
        """Returns the model that is fine-tuned on all images, with the folds' answers for its out-of-fold ones."""
        runner = self.runner
        logits = np.empty((len(self._folds), self._classes), np.float32)
        familiarity = []
        for fold in range(candidates.FINE_TUNING_FOLDS):
            answers = self._answers(fold)
            logits[self._folds == fold] = answers["logits"]
            familiarity += answers["familiarity"].tolist()
        runner.fine_tuned[self.one_pass] = _stored(
            files.join(self._folder, "backbone.safetensors"),
            lambda checkpoints: self._fine_tuned(candidates.FINE_TUNING_FOLDS, checkpoints),
        )
        features = runner.features(self.one_pass, runner.training, self.after_batch)
        examples = runner.examples(self.one_pass, self.head, features)
        fitted = fitting.fit(examples, self.head.has_kernel).answering(logits, examples)
        candidate = runner.candidate(self.one_pass, self.head, features, fitted)
        return dataclasses.replace(candidate, familiarity=tuple(familiarity))
