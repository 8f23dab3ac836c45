"""Signals and kills lose nothing but the steps since the last checkpoint."""

import os
import random
import signal
import time

import pytest

from resnet.common.base.errors import Stopped, UserError
from resnet.common.estimator.training import Training
from resnet.common.storage import run_log
from resnet.common.storage.checkpoints import CheckpointFolder
from tests import helpers
from tests.helpers import SMALL, changed, log_rows, weights
from tests.processes import finish, last_logged_step, trainer, wait_for

KILLS = int(os.environ.get("RESNET_TEST_KILLS", "3"))


def steady_rows(model_dir):
    """The log without its timings. Sums are cut at other steps after a restart, so their last digits may differ."""
    timings = ("images_per_sec", "input_wait_fraction")
    return [
        {k: pytest.approx(v, rel=1e-5) if isinstance(v, float) else v for k, v in row.items() if k not in timings}
        for row in log_rows(model_dir)
    ]


def assert_same_run(folder, reference):
    ours, theirs = weights(folder), weights(reference)
    assert {name: array.tobytes() for name, array in ours.items()} == {n: a.tobytes() for n, a in theirs.items()}
    rows = [
        {key: row[key] for key in steady} for row, steady in zip(log_rows(folder), steady_rows(reference), strict=True)
    ]
    assert rows == steady_rows(reference)
    assert [int(row["step"]) for row in helpers.read_csv(folder / "training_log.csv")] == [row["step"] for row in rows]


def test_kills_at_random_moments_change_nothing(photos, tmp_path):
    values = SMALL | {"data_dir": photos, "train_steps": 16 * (KILLS + 1), "steps_per_eval": 16}
    values |= {"log_step_count_steps": 2, "save_checkpoints_steps": 3, "bn_refresh_batches": 4}
    helpers.run(model_dir=tmp_path / "alone", **values)
    folder, moments, saved = tmp_path / "killed", random.Random(0), 0
    for kill in range(KILLS):
        with trainer(model_dir=folder, use_async_checkpointing=kill % 2 == 1, **values) as process:
            # One kill in four comes during start-up; the others somewhere in the steps, saves and evaluations.
            target = 0 if kill % 4 == 3 else last_logged_step(folder) + moments.randint(1, 4)
            wait_for(lambda target=target: last_logged_step(folder) >= target, process)
            moment, latest = time.monotonic() + moments.uniform(0, 0.5 if target else 2), last_logged_step(folder) + 6
            wait_for(lambda at=moment, step=latest: time.monotonic() > at or last_logged_step(folder) >= step, process)
        newest = CheckpointFolder(str(folder)).load_newest()
        assert (newest.step if newest else 0) >= max(saved, last_logged_step(folder) - 6)
        saved = newest.step if newest else 0
    helpers.run(model_dir=folder, **values)
    assert_same_run(folder, tmp_path / "alone")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_a_second_trainer_is_refused(number, photos, tmp_path):
    values = {"data_dir": photos, "model_dir": tmp_path, "mode": "train", "train_steps": 10**6, **SMALL}
    with trainer(iterations_per_loop=10**6, log_step_count_steps=10**6, **values) as process:
        while "Training: 1/" not in process.stdout.readline():
            assert process.poll() is None
        with pytest.raises(UserError, match="Another trainer is running"):
            helpers.run(**values)
        process.send_signal(number)
        output = finish(process, 128 + number)
    assert f"Stopped at step {CheckpointFolder(str(tmp_path)).load_newest().step} with nothing lost" in output


def test_a_signal_during_the_last_refresh_of_batch_norm_is_made_up_for(small_dir, small_trained, monkeypatch):
    (small_dir / "model.ckpt-30.json").unlink()
    refresh = Training.refresh_statistics

    def interrupted(training, give_up):
        calls = iter([lambda: None, lambda: signal.raise_signal(signal.SIGTERM)])
        return refresh(training, lambda: next(calls)() or give_up())

    with monkeypatch.context() as patch, pytest.raises(Stopped, match="step 30"):
        patch.setattr(Training, "refresh_statistics", interrupted)
        helpers.run(model_dir=small_dir)
    assert all("moving" in name for name in changed(weights(small_trained), weights(small_dir)))
    assert "split" not in run_log.read_rows(str(small_dir))[-1]
    helpers.run(model_dir=small_dir)
    assert_same_run(small_dir, small_trained)


def test_a_background_save_that_fails_stops_the_run(small_dir, monkeypatch):
    def full(folder, checkpoint, keep):
        raise UserError("No space left")

    monkeypatch.setattr(CheckpointFolder, "save", full)
    with pytest.raises(UserError, match="No space left"):
        helpers.run(model_dir=small_dir, mode="train", train_steps=31, use_async_checkpointing=True)
