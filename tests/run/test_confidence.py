"""--calibrate and --reject_unknown, from the fit to every place that answers."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from resnet.api import Estimator
from resnet.inference import exports, runners
from resnet.inference.formats import FORMATS
from resnet.predictor import Predictor
from resnet.tasks import calibration, ood
from resnet.tasks.single_label import SingleLabel
from resnet.tools.serving import protocol
from tests import helpers

KNOWN, STRANGE = (helpers.encoded(helpers.picture(one), "PNG") for one in (helpers.COLOURS["red"], (250, 250, 0)))


@pytest.mark.parametrize("excess", [0.4, 3.0])
def test_the_temperature_undoes_too_much_or_too_little_sureness(excess):
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (20_000, 5))
    labels = (logits + random.gumbel(size=logits.shape)).argmax(1)  # Drawn with the logits' own probabilities.
    assert calibration.temperature(SingleLabel(), labels, logits * excess) == pytest.approx(excess, rel=0.03)
    right, wrong = (calibration.reliability(SingleLabel(), labels, special.softmax(logits * t, 1)) for t in (1, excess))
    assert calibration.error(right) < 0.015 < 0.1 < calibration.error(wrong)


@given(st.lists(st.floats(-1, 1, width=32), min_size=1, max_size=60, unique=True), st.floats(0.5, 1))
def test_the_threshold_keeps_the_share_that_was_asked_for(scores, share):
    least = ood.threshold(scores, share)
    assert sum(one >= least for one in scores) >= share * len(scores) - 1e-6
    assert sum(one >= least + 2e-3 for one in scores) < share * len(scores) + 1


@pytest.fixture(scope="module")
def confident(trained, tmp_path_factory):
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("confident") / "run", ignore=lambda *_: ["export"])
    values = {"calibrate": True, "reject_unknown": 0.95, "export_formats": ",".join(FORMATS)}
    helpers.run(model_dir=folder, export_dir=folder / "export", **values)  # A finished run trains nothing more.
    return folder


def test_predict_is_calibrated_and_keeps_the_share_of_validation(confident, trained, photos, tmp_path):
    temperature = helpers.read_json(confident / "report" / "calibration.json")["temperature"]
    images = shutil.copytree(photos / "val", tmp_path / "images")
    helpers.write(images / "strange.png", STRANGE)
    helpers.run(mode="predict", model_dir=confident, predict_input=images)
    *rows, strange = sorted(helpers.read_csv(confident / "predictions.csv"), key=lambda row: row["file"])
    assert (strange["known"], [row["known"] for row in rows].count("true")) == ("false", 37)
    plain = Predictor(trained / "export").predict(rows[0]["file"])
    assert plain.known is None
    tempered = special.softmax(np.log(plain.probabilities) / temperature).max()
    assert float(rows[0]["probability"]) == pytest.approx(tempered, abs=1e-4) != plain.probability
    assert f"at temperature {temperature:g}: calibration error" in (confident / "report.html").read_text()


def test_every_export_and_the_server_answer_as_the_model_does(confident):
    expected = list(Estimator(confident).predict([KNOWN, STRANGE]))
    assert [one.known for one in expected] == [True, False]
    for name, kind in FORMATS.items():
        known, strange = Predictor(confident / "export", name).predict_many([KNOWN, STRANGE])
        assert (known.known, strange.known) == (True, False), name
        close = 0.2 if kind.is_int8 else 0.01
        assert known.probability == pytest.approx(expected[0].probability, abs=close), name
        assert [known.familiarity, strange.familiarity] == pytest.approx([e.familiarity for e in expected], abs=close)
    runner = runners.load(exports.find(str(confident / "export"), "saved_model"))
    answers = runner.run([runner.prepare(KNOWN), runner.prepare(STRANGE)])
    reply = protocol.reply(protocol.PredictRequest("classify", (), True), answers, runner.description.class_names)
    assert [row["known"] for row in json.loads(json.dumps(reply))["predictions"]] == [True, False]


def test_both_can_be_turned_off_for_one_command(confident, trained):
    [found] = Estimator(confident, calibrate=False, reject_unknown=0).predict(KNOWN)
    assert found.known is None
    assert found.probability == pytest.approx(Predictor(trained / "export").predict(KNOWN).probability, abs=1e-4)
