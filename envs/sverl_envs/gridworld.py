"""Shortest-path gridworlds from a text layout."""

from functools import lru_cache
from typing import Any

import numpy as np
from gymnasium import spaces
lazy from scipy.ndimage import label

from sverl_envs.tabular_env import State, TabularEnv, Transition, as_state, require_counts
from sverl_gym.errors import InputError

PAPER_LAYOUTS = {
    "A": "GG .. SS",
    "B": "GG .. #. SS",
    "C": "G# .. #. SS",
    # The paper drew this one at random. It is the instance behind the authors' published values.
    "D": """
        SSSS#S#SS#
        SSSSSSSSSS
        S#SSSSSSSS
        SS#SS#SSSS
        #SG#SSS#S#
        ##SSSSSSSS
        SSS#SSSSSS
        SSSSSSSSSS
        S##SS#SS##
        SS#S#SSSSS
    """,
}
_MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Gridworld(TabularEnv):
    """The observation is (x, y) from 0, with y upward. A step pays -1, and entering a goal 10 more.

    `layout` has the rows of the grid, top first, as a list or separated by white space: `S` is a start, `G` a goal,
    `#` a block and `.` an empty square. A move into a block or off the grid changes nothing.
    """

    feature_names = ("x", "y")
    action_names = ("north", "east", "south", "west")

    def __init__(self, layout: str | list[str] = PAPER_LAYOUTS["B"], render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.rows = tuple(layout.split() if isinstance(layout, str) else layout)
        if len(set(map(len, self.rows))) != 1 or not set("SG") <= set("".join(self.rows)) <= set("SG#."):
            raise InputError(
                f"A layout needs rows of equal length, made of S, G, # and ., with an S and a G; got {layout!r}."
            )
        self.observation_space = spaces.MultiDiscrete([len(self.rows[0]), len(self.rows)])
        self.action_space = spaces.Discrete(len(_MOVES))

    def initial_states(self) -> list[tuple[float, State]]:
        return _starts(self.rows)

    def transitions(self, observation: Any, action: int) -> list[Transition]:
        (x, y), (right, up) = as_state(observation), _MOVES[action]
        square = self._square(x + right, y + up)
        state = (x, y) if square == "#" else (x + right, y + up)
        return [(1.0, state, 9.0 if square == "G" else -1.0, square == "G")]

    def symbols(self, state: State) -> list[list[str]]:
        grid = [list(row.replace("S", ".")) for row in self.rows]
        grid[-1 - state[1]][state[0]] = "A"
        return grid

    def _enter(self, state: State) -> bool:
        return self._square(*state) in "S."

    def _square(self, x: int, y: int) -> str:
        return self.rows[-1 - y][x] if 0 <= y < len(self.rows) and 0 <= x < len(self.rows[0]) else "#"


def random_layout(width: int = 10, height: int = 10, blocks: int = 20, seed: int | None = None) -> str:
    """Random blocks and one random goal, as in Gridworld-D. Every square with a path to the goal is a start."""
    require_counts(width=width, height=height)
    if not 0 <= blocks <= width * height - 2:
        raise InputError(f"A {width}x{height} grid has room for 0 to {width * height - 2} blocks; got {blocks}.")
    rng = np.random.default_rng(seed)
    free = rng.permutation(width * height).reshape(height, width) >= blocks
    areas = label(free)[0]
    largest = areas == np.bincount(areas[free]).argmax()
    if largest.sum() < 2:
        raise InputError(f"{blocks} blocks left no two free squares side by side. Use fewer, or another seed.")
    grid = np.where(largest, "S", np.where(free, ".", "#"))
    grid.flat[rng.choice(np.flatnonzero(largest))] = "G"
    return "\n".join(map("".join, grid))


@lru_cache(maxsize=64)
def _starts(rows: tuple[str, ...]) -> list[tuple[float, State]]:
    starts = [(x, y) for y, row in enumerate(reversed(rows)) for x, square in enumerate(row) if square == "S"]
    return [(1 / len(starts), start) for start in starts]
