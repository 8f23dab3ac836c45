import io
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from sklearn.linear_model import Ridge

from resnet.audit import copies, findings, labels, neighbours
from resnet.tasks.single_label import SingleLabel
from tests import helpers


def clusters(count=300, classes=4):
    random = np.random.default_rng(0)
    true = np.arange(count) % classes
    return true, (random.normal(0, 1, (classes, 64))[true] + random.normal(0, 0.6, (count, 64))).astype(np.float32)


def audited(features, classes, task=None, splits=None, digests=None):
    count = len(features)
    pictures = np.random.default_rng(1).integers(0, 255, (count, copies.SIDE, copies.SIDE), np.uint8)
    own = list(map(str, range(count))), splits or ["train"] * count, classes, digests or range(count), [1] * count
    return findings.audit(findings.Images(*own, features, pictures), task or SingleLabel(), 4).findings


def test_the_left_out_answers_are_those_of_a_model_fitted_without_the_image():
    true, features = clusters(40)
    targets = np.eye(4, dtype=np.float32)[true]
    [found] = labels._Ridge(features, targets.__getitem__).left_out(slice(None), 3.0)
    for at in (0, 17, 39):
        model = Ridge(3.0).fit(np.delete(features, at, 0), np.delete(targets, at, 0))
        np.testing.assert_allclose(found[at], model.predict(features[[at]])[0], atol=1e-3)


@given(st.integers(2, 30), st.integers(1, 6), st.integers(1, 200))
def test_the_neighbours_are_the_same_in_blocks_of_any_size(count, wanted, cells):
    features = np.random.default_rng(count).normal(size=(count, 5)).astype(np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_CELLS_AT_ONCE", cells)
        places, _ = neighbours.nearest(features, wanted)
    cosines = features @ features.T - np.diag([np.inf] * count)
    assert places.tolist() == np.argsort(-cosines)[:, : min(wanted, count - 1)].tolist()


def test_a_clean_set_has_no_finding_and_each_fault_is_found_with_its_remedy():
    true, features = clusters()
    assert audited(features.copy(), [(one,) for one in true]) == []
    classes, splits, digests = [(int(one),) for one in true], ["train"] * 300, list(range(300))
    classes[5], features[9] = (3,), np.random.default_rng(2).normal(0, 1.2, 64)
    for copy, original in ((13, 5), (20, 24), (30, 31)):  # With the wrong label again; a leak; with two labels.
        features[copy], digests[copy] = features[original], digests[original]
    classes[13], splits[24] = (3,), "validation"
    found = audited(features, classes, splits=splits, digests=digests)
    assert {(one.image, one.issue, one.suggested, one.other) for one in found if one.image != 9} == {
        (5, "label", (1,), None),
        (13, "label", (1,), None),
        (13, "duplicate", None, 5),
        (20, "leak", None, 24),
        (30, "label", (3,), None),
        (30, "duplicate", None, 31),
    }
    assert "outlier" in [one.issue for one in found if one.image == 9]
    assert [one.score for one in found] == sorted((one.score for one in found), reverse=True)


def test_a_missing_tag_is_suggested():
    random = np.random.default_rng(0)
    tags = random.random((300, 4)) < 0.4
    features = (tags @ random.normal(0, 1, (4, 64)) + random.normal(0, 0.4, (300, 64))).astype(np.float32)
    classes = [tuple(np.flatnonzero(row).tolist()) for row in tags]
    at = next(at for at, one in enumerate(classes) if len(one) == 2)
    whole, classes[at] = classes[at], classes[at][:1]
    found = audited(features, classes, helpers.resolved({"multi_label": True}).params.task)
    assert [(one.image, one.suggested) for one in found if one.issue == "label"] == [(at, whole)]


def test_resized_encoded_cropped_and_mirrored_copies_match_and_other_photographs_do_not(imagenet_sample):
    def small(image):
        side = min(image.size)
        return copies.thumbnail(np.asarray(ImageOps.fit(image, (side, side))))

    photos = [Image.open(path).convert("RGB") for path in sorted(imagenet_sample.rglob("*.[jJ][pP]*[gG]"))[:8]]
    for one, other in itertools.pairwise(photos):
        width, height = one.size
        cropped = one.crop((width // 10, height // 20, width, height))
        poor = Image.open(io.BytesIO(helpers.encoded(one.resize((width // 2, height // 2)), quality=30)))
        thumbnails = np.stack(list(map(small, (one, cropped, poor, ImageOps.mirror(one), other))))
        groups = copies.grouped(range(5), thumbnails, np.array([[4], [0], [0], [0], [1]]), np.ones((5, 1)))
        assert groups.members() == [[0, 1, 2, 3]]
