"""The candidate that is fine-tuned: whether it is chosen, how it keeps to the time, and what it is trained on."""

import dataclasses
import signal

import numpy as np
import pytest

from resnet.api import Estimator, Stopped
from resnet.common.estimator.specs import InputContext
from resnet.imagenet_input import ImageNetInput
from resnet.pipeline.features import IMAGES
from resnet.search import candidates, leaderboard, record
from resnet.search.candidates import Pass, Weights
from resnet.search.clock import TooSlowError
from resnet.search.costs import Costs
from resnet.search.fine_tuning import choice, cross_fitting, training
from resnet.search.fine_tuning.pace import Pace
from resnet.search.machine_speed import Slowdown
from resnet.search.record import Trial
from tests import helpers

COSTS = Costs(1500, 0, 1, Slowdown(1, 1, 1, 1), has_int8=True)
RESNET = Pass(candidates.RESNET18.name, 224)
DINOV2 = Pass(candidates.DINOV2_SMALL.name, 224)


def trying(one):
    return COSTS.of_fine_tuning(one) if one.epochs else COSTS.of_features(one, 1500, int8=True)


def chosen(accuracies, left, tried=(), **given):
    ranked = [Trial(one, "", {"top_1_accuracy": accuracy}, 0, 0, 0) for one, accuracy in accuracies.items()]
    return choice.next_pass(ranked, given, tried, left, trying, lambda one: 20)


def test_a_resnet_is_fine_tuned_once_if_it_is_near_the_leader_and_there_is_time():
    alone = chosen({RESNET: 0.8}, 1800, resnet_depth=18)
    assert candidates.weights_of(alone).resnet_depth == 18 and alone.teacher == DINOV2
    assert trying(alone) + trying(DINOV2) < 1800
    assert chosen({RESNET: 0.8}, 1800, [alone]) is None
    assert chosen({RESNET: 0.8}, 100) is None
    assert chosen({RESNET: 0.8}, 1800, image_size=100).image_size == 100
    leader = dataclasses.replace(DINOV2, image_size=84)
    assert chosen({leader: 0.82, RESNET: 0.8}, 1800).teacher == leader
    assert chosen({leader: 0.9, RESNET: 0.8}, 1800) is None


def test_a_training_is_shortened_when_time_is_short_and_keeps_its_length_afterwards():
    one = dataclasses.replace(RESNET, epochs=8)
    planned = COSTS.of_fine_tuning(one)
    counts = [1000, 1000, 1000, 1500]

    def first_steps(seconds, decided):
        return Pace(one, COSTS, decided, lambda: None, lambda: seconds).steps(0, counts)

    decided = {}
    assert 125 < first_steps(0.8 * planned, decided) < first_steps(2 * planned, {}) == 250
    assert first_steps(0, decided) == decided["0"]
    with pytest.raises(TooSlowError):
        first_steps(0.4 * planned, {})


def assert_each_image_comes_with_its_own_target(trainer, rows):
    params = dataclasses.replace(trainer.params, random_crop=False, random_flip=False)
    batches = ImageNetInput(trainer.split, params).evaluation(InputContext(90))
    all_crops = np.concatenate([features[IMAGES] for features, _, _ in batches])
    some = training._InputWithTargets(trainer.split, rows, rows[:, None], params)
    features, targets = next(iter(some.training(InputContext(len(rows)))))
    seen = targets.numpy()[:, 0].astype(int)
    assert sorted(seen) == rows.tolist()
    np.testing.assert_array_equal(features[IMAGES], all_crops[seen])


@pytest.mark.slow
def test_a_taught_resnet_is_scored_on_images_that_it_never_saw_and_resumes(
    dinov2, faint, trained, tmp_path, monkeypatch
):
    weights = Weights(str(trained), (16, 32, 64, 128), 0.001, 0, 0, resnet_depth=10, backbone_lr_factor=1.0)
    monkeypatch.setattr(candidates, "LADDER", [(weights, 16), (dinov2, 14)])
    monkeypatch.setattr(candidates, "HEADS", candidates.HEADS[:1])
    monkeypatch.setattr(candidates, "FINE_TUNING_FOLDS", 2)
    monkeypatch.setattr(candidates, "FINE_TUNING_EPOCHS", [2])
    monkeypatch.setattr(cross_fitting, "_FEWEST_IMAGES", 8)
    monkeypatch.setattr(cross_fitting, "is_better_teacher", lambda *_: True)
    monkeypatch.setattr(cross_fitting.CrossFitting, "is_promising", lambda *_: True)
    monkeypatch.setattr(leaderboard, "ranked", lambda trials, _: sorted(trials, key=lambda one: -one.features.epochs))
    trainings = []
    backbone_after = training.Trainer.backbone_after

    def stop_in_the_second(trainer, rows, targets, folder, hook):
        trainings.append((rows, targets))
        if len(trainings) == 2:
            trainer.stop_request.signal_number = signal.SIGTERM
        if len(trainings) == 1:
            assert_each_image_comes_with_its_own_target(trainer, rows)
        return backbone_after(trainer, rows, targets, folder, hook)

    monkeypatch.setattr(training.Trainer, "backbone_after", stop_in_the_second)
    run = tmp_path / "run"
    settings = {"data_dir": faint, "time_limit": 600, "resnet_depth": 10, "resize_mode": "squash", "eval_flip": False}
    with pytest.raises(Stopped, match="at step 1 "):
        Estimator(run, **settings).train_and_evaluate()
    promised = Estimator(run, **settings).train_and_evaluate()

    first, second, resumed, last = trainings
    assert sorted([*first[0], *second[0]]) == last[0].tolist() == list(range(90))
    np.testing.assert_array_equal(resumed[1], second[1])
    assert 0.5 < last[1].max(1).min() < 0.9  # The teacher doubts some labels, and overrules none.
    winner = helpers.read_csv(run / "leaderboard.csv")[0]
    assert winner["epochs"] == "2" and dinov2.name in winner["teacher"] and float(winner["score"]) > 0.6
    assert record.read(str(run)).training_steps["2"] == 6
    assert any("stage4" in name for name in helpers.changed(helpers.weights(run), helpers.weights(trained)))
    assert Estimator(run).evaluate(split="test")["loss"] == pytest.approx(promised["loss"], abs=1e-4)
    assert Estimator(run, **settings).train_and_evaluate() == promised and len(trainings) == 4
