"""AutoGluon's side of time_limit.py. It imports nothing of the trainer, so it can have an environment of its own.

python autogluon_peer.py DATA_DIR SECONDS MODEL_DIR

It trains on DATA_DIR/train, and its last line of output is the accuracy on DATA_DIR/test.
"""

import pathlib
import sys

import pandas
from autogluon.multimodal import MultiModalPredictor


def _table(folder: pathlib.Path) -> pandas.DataFrame:
    paths = sorted(folder.resolve().glob("*/*"))
    return pandas.DataFrame({"image": list(map(str, paths)), "label": [path.parent.name for path in paths]})


def main(data_dir: str, seconds: str, model_dir: str) -> None:
    predictor = MultiModalPredictor(label="label", path=model_dir, presets="medium_quality")
    predictor.fit(_table(pathlib.Path(data_dir, "train")), time_limit=int(seconds))
    print(predictor.evaluate(_table(pathlib.Path(data_dir, "test")), metrics=["accuracy"])["accuracy"])


if __name__ == "__main__":
    main(*sys.argv[1:])
