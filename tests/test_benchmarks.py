"""That the benchmark runs. Its figures are not judged here."""

import re

from resnet.tools.benchmarks import compare
from tests import helpers


def test_ratios_pair_the_runs_of_each_round():
    assert "2.00 (1.00 to 3.00)" in compare.table({"ours": [2, 4, 9], "peer": [2, 2, 3]}, "images/s")


def test_the_training_benchmark_measures_the_real_loop(photos, capsys):
    compare.run(
        helpers.flags(images=photos, resnet_depth=18, image_size=16, batch_size=4, steps=2, rounds=1, peers=False)
    )
    assert float(re.search(r"\nours +([\d.]+)", capsys.readouterr().out).group(1)) > 0
