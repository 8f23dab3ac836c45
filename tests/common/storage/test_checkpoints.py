import errno

import numpy as np
import pytest

from resnet.common.base.errors import UserError
from resnet.common.storage import files, run_log, text_files
from resnet.common.storage.checkpoints import Checkpoint, CheckpointFolder
from tests.helpers import write


def save(folder, step, keep=0):
    folder.save(Checkpoint(step, {"w": np.full(3, step, np.float32)}, {"examples_seen": step}), keep)


@pytest.fixture
def folder(tmp_path):
    return CheckpointFolder(str(tmp_path))


def test_the_newest_few_and_the_best_are_kept(folder):
    for step, score in enumerate([0.1, 0.9, 0.5, 0.4, 0.3], 1):
        save(folder, step, keep=2)
        folder.offer_best(step, score)
    assert folder.steps() == [2, 4, 5]
    assert (folder.load_named("best").state, folder.load_named("latest").step) == ({"examples_seen": 2}, 5)


def test_a_save_cut_short_is_invisible_and_cleared(folder, tmp_path):
    save(folder, 1)
    write(tmp_path / ".model.ckpt-2.safetensors.0a1b2c3d.tmp", b"half")
    write(tmp_path / "model.ckpt-3.safetensors", b"no record yet")
    assert folder.load_newest().step == 1
    folder.clear_after(1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.ckpt-1.json", "model.ckpt-1.safetensors"]


def test_a_full_disk_keeps_the_last_good_checkpoint(folder, tmp_path, monkeypatch):
    save(folder, 1)

    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(files, "sync", full)
    with pytest.raises(UserError, match=r"No space left.*step 1 is intact"):
        save(folder, 2, keep=1)
    assert (folder.load_newest().step, len(list(tmp_path.iterdir()))) == (1, 2)


def test_a_folder_of_damaged_or_newer_checkpoints_is_not_started_over(folder, tmp_path):
    save(folder, 1)
    write(tmp_path / "model.ckpt-1.json", "")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        folder.load_newest()
    save(folder, 1)
    write(tmp_path / "model.ckpt-2.json", '{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        folder.load_newest()


def test_rewinding_the_log_drops_later_rows_and_a_half_line(tmp_path):
    write(tmp_path / "metrics.jsonl", '{"step": 1}\n{"step": 2}\n{"st')
    log = run_log.RunLog(str(tmp_path), ["step", "loss"])
    log.rewind(1)
    log.add({"step": 2, "loss": 0.5})
    assert run_log.read_rows(str(tmp_path)) == [{"step": 1}, {"step": 2, "loss": 0.5}]
    assert (tmp_path / "training_log.csv").read_text() == "step,loss\n1,\n2,0.5\n"


def test_text_stays_text_in_a_spreadsheet():
    assert text_files.csv_line(["=1+1", 'a,"b"\r', "é", -1.5]) == '\'=1+1,"a,""b""\r",é,-1.5\n'
