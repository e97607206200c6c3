import re

import numpy as np
from matplotlib.image import imread

from sverl_gym.cli import paper

# Exact local SVERL-P of the optimal agent, from a separate solver.
MINESWEEPER = """
 0.1050  0.9497  0.5244 -0.2484  0.3144  0.1125  0.5077 -0.0847
 0.2593  0.5084  0.4451  4.2340  0.2368  0.5359  0.0497  0.0674
-0.4939  0.1774 -0.0371  0.9826 -0.4364 -0.4340  0.5243 -0.2840
-0.3687  0.2526 -0.3777  8.3937 -0.2573 -0.4411  0.0367 -0.4809
"""
# The noise in the authors' Monte Carlo estimates, for each figure whose agent can be rebuilt.
GAPS = {2: 0, 3: 0.002, 4: 0.008, 6: 0.008, 7: 0.12, 8: 0.008}


def test_the_figures_are_drawn_and_match_the_published_values(tmp_path, capsys):
    paper.run(tmp_path / "paper")
    sections = dict(enumerate(re.split(r"\nFigure \d", capsys.readouterr().out)[1:], start=2))

    for number, allowed in GAPS.items():
        gaps = [float(gap) for gap in re.findall(r"largest gap (\S+)", sections[number])]
        assert len(gaps) == 2 and max(gaps) <= allowed
    ours = "".join(line.split("|")[0] for line in sections[5].splitlines() if "|" in line)
    assert re.findall(r"-?\d\.\d{4}", ours)[:32] == MINESWEEPER.split()
    assert re.search(r"0\.8571 +0\.3571 +\| +1\.4300", sections[4])
    assert "the hypothesis holds" in sections[9]
    assert all(np.ptp(imread(tmp_path / "paper" / f"figure-{number}.png")) > 0.5 for number in range(2, 10))
