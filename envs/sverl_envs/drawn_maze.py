"""A gridworld that is seen as a noisy picture, and whose patches have exact Shapley values.

Each of the 5 by 5 squares is one of the default patches. The noise is fresh at every step and never hides what a square
holds, so conditioning on patches is conditioning on squares, which is a sum over a few dozen states.
"""

from functools import cache
from typing import Any

import gymnasium as gym
import numpy as np
lazy from scipy.sparse.csgraph import shortest_path

from sverl_gym.shapley import all_coalitions, exact_values

LAYOUT = ("G...G", "#.#.#", "#...#", "##.##", "#G..#")
"""`#` is a wall. Each episode has its goal at one `G`, and starts on any other open square."""
TIME_LIMIT = 20

_SIDE = len(LAYOUT)
_PIXELS = 6
_NOISE = 25
_FLOOR, _WALL, _WALKER, _GOAL = np.array([[90, 90, 90], [40, 40, 120], [220, 70, 70], [70, 200, 70]])
_SQUARES = np.array(list("".join(LAYOUT)))
_OPEN = np.flatnonzero(_SQUARES != "#")
_STATES = [(int(walker), int(goal)) for goal in np.flatnonzero(_SQUARES == "G") for walker in _OPEN if walker != goal]
_MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))


def _move(square: int, action: int) -> int:
    row, column = square // _SIDE + _MOVES[action][0], square % _SIDE + _MOVES[action][1]
    return row * _SIDE + column if 0 <= row < _SIDE and 0 <= column < _SIDE and LAYOUT[row][column] != "#" else square


def _read(pictures: Any) -> tuple[np.ndarray, np.ndarray]:
    """The walker's and the goal's square in each picture: the reddest and the greenest."""
    strips = np.reshape(pictures, (-1, _SIDE, _PIXELS, _SIDE * _PIXELS * 3)).sum(axis=2, dtype=np.uint16)
    colours = np.einsum("mspc->msc", strips.reshape(-1, _SIDE**2, _PIXELS, 3))
    return colours[..., 0].argmax(axis=1), colours[..., 1].argmax(axis=1)


@cache
def _best_actions() -> np.ndarray:
    """The first step of a shortest path, by the walker's square and the goal's."""
    after = np.array([[_move(square, action) for action in range(len(_MOVES))] for square in range(_SIDE**2)])
    links = (after[:, :, None] == np.arange(_SIDE**2)).any(axis=1)
    return shortest_path(links, unweighted=True)[after].argmin(axis=1)


class DrawnMaze(gym.Env):
    """Walk the red square to the green one. Each step pays -1."""

    action_names = ("north", "east", "south", "west")

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (_SIDE * _PIXELS, _SIDE * _PIXELS, 3), np.uint8)
        self.action_space = gym.spaces.Discrete(len(_MOVES))
        self._walker, self._goal = _STATES[0]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._walker, self._goal = _STATES[self.np_random.integers(len(_STATES))]
        return self._draw(), {}

    def start_from(self, observation: np.ndarray) -> None:
        self._walker, self._goal = (squares.item() for squares in _read(observation))

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._walker = _move(self._walker, int(action))
        return self._draw(), -1.0, self._walker == self._goal, False, {}

    def _draw(self) -> np.ndarray:
        colours = np.where(_SQUARES[:, None] == "#", _WALL, _FLOOR).astype(np.float32)
        colours[self._goal], colours[self._walker] = _GOAL, _WALKER
        picture = colours.reshape(_SIDE, _SIDE, 3).repeat(_PIXELS, axis=0).repeat(_PIXELS, axis=1)
        return (picture + _NOISE * self.np_random.standard_normal(picture.shape, np.float32)).clip(0, 255).astype("u1")


class MazeAgent:
    """Reads the picture, and takes a shortest path."""

    def action_probs(self, observations: np.ndarray) -> np.ndarray:
        return np.eye(len(_MOVES))[_best_actions()[_read(observations)]]


def policy_values(observations: np.ndarray) -> np.ndarray:
    """Shapley values `(m, 25, n_actions)` of the action probabilities at pictures `(m, 30, 30, 3)` (Eq. 9)."""
    states = [_STATES.index(state) for state in zip(*_read(observations), strict=True)]
    return np.array([_by_patch(exact_values(_masked_policies()[:, state])) for state in states])


def global_values() -> np.ndarray:
    """Global SVERL-P `(25,)` (Eq. 13), with the time limit counted from the explained state."""
    policies = _masked_policies()
    returns = np.zeros((len(policies), len(_STATES) + 1))
    for _ in range(TIME_LIMIT):
        returns[:, :-1] = (policies * returns[:, _successors()]).sum(axis=2) - 1
    return _by_patch(exact_values(returns[:, :-1] @ _occupancy()[:, None]))[:, 0]


def _by_patch(values: np.ndarray) -> np.ndarray:
    """The values of the open squares, with zero for each wall."""
    patches = np.zeros((_SIDE**2, values.shape[1]))
    patches[_OPEN] = values
    return patches


@cache
def _successors() -> np.ndarray:
    """The state `(S, A)` that each action leads to, where `S` stands for having reached the goal."""
    places = {state: place for place, state in enumerate(_STATES)}
    after = [[(_move(walker, action), goal) for action in range(len(_MOVES))] for walker, goal in _STATES]
    return np.array([[places.get(state, len(_STATES)) for state in row] for row in after])


def _policy() -> np.ndarray:
    return np.eye(len(_MOVES))[[_best_actions()[state] for state in _STATES]]


def _occupancy() -> np.ndarray:
    steps = np.einsum("sa,sat->ts", _policy(), np.eye(len(_STATES) + 1)[_successors(), :-1])
    visits = np.linalg.solve(np.eye(len(_STATES)) - steps, np.ones(len(_STATES)))
    return visits / visits.sum()


@cache
def _masked_policies() -> np.ndarray:
    """`(2**n, S, A)`: for each coalition of open squares, the mean policy of the states that look the same on it."""
    contents = np.array([(walker == _OPEN) + 2 * (goal == _OPEN) for walker, goal in _STATES])
    differ = (contents[:, None] != contents).reshape(-1, len(_OPEN))
    agree = (all_coalitions(len(_OPEN)).astype(np.float32) @ differ.T == 0).reshape(-1, len(_STATES), len(_STATES))
    sums = np.array([part @ (_occupancy()[:, None] * _policy()) for part in np.split(agree, 16)])
    sums = sums.reshape(len(agree), len(_STATES), -1)
    return sums / sums.sum(axis=2, keepdims=True)
