"""What the paper's domains share: a Gymnasium env that plays by its own transition model."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from sverl_gym.errors import InputError

type State = tuple[int, ...]
type Outcome = tuple[State, float, bool]
"""The next observation, the reward, and whether the episode is over."""
type Transition = tuple[float, State, float, bool]
"""A probability and its outcome."""

_CELL_PIXELS = 40
_FILLS = {".": "white", "#": "dimgray", "?": "silver", "G": "palegreen", "A": "gold"}


class TabularEnv(gym.Env):
    """An env whose observation is a tuple of whole numbers, with the model that exact mode reads."""

    metadata = {"render_modes": ["ansi", "rgb_array"], "render_fps": 2}  # noqa: RUF012
    state: State

    def __init__(self, render_mode: str | None) -> None:
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise InputError(f"render_mode must be 'ansi', 'rgb_array' or None; got {render_mode!r}.")
        self.render_mode = render_mode

    def initial_states(self) -> Sequence[tuple[float, State]]:
        """Each first observation, after its probability."""
        raise NotImplementedError

    def transitions(self, observation: Any, action: int) -> Sequence[Transition]:
        """All that can follow the action."""
        raise NotImplementedError

    def symbols(self, state: State) -> list[list[str]]:
        """A state as a grid of short texts, top row first."""
        raise NotImplementedError

    def start_from(self, observation: Any) -> None:
        """Carry on from a state that shows this observation, drawing whatever it leaves hidden."""
        state = as_state(observation)
        if not self.observation_space.contains(np.array(state)) or not self._enter(state):
            raise InputError(f"{type(self).__name__} cannot start from {state}: it is terminal or impossible.")
        self.state = state

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state = self._draw(self.initial_states())[1]
        self._enter(self.state)
        return np.array(self.state), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        if not 0 <= action < self.action_space.n:  # type: ignore[attr-defined]
            raise InputError(f"The action {action} is not in {self.action_space}.")
        self.state, reward, terminated = self._play(int(action))
        return np.array(self.state), reward, terminated, False, {}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        symbols = self.symbols(self.state)
        return "\n".join(map(" ".join, symbols)) if self.render_mode == "ansi" else _picture(symbols)

    def _enter(self, state: State) -> bool:
        """Draw the hidden part of a state, if there is one. False if the agent can never be in that state."""
        raise NotImplementedError

    def _play(self, action: int) -> Outcome:
        return self._draw(self.transitions(self.state, action))[1:]

    def _draw[Option: tuple](self, options: Sequence[Option]) -> Option:
        """One of the options, each of which starts with its probability."""
        left = self.np_random.random() if len(options) > 1 else 0
        for option in options:
            left -= option[0]
            if left < 0:
                break
        return option


class BoardEnv(TabularEnv):
    """A game whose features are the cells of a board, by rows, and whose actions pick a free cell."""

    board_shape: tuple[int, int]
    free: int
    """The value of a cell that can still be picked."""

    @property
    def feature_names(self) -> list[str]:
        return [f"row{row}_col{column}" for row, column in np.ndindex(self.board_shape)]

    action_names = feature_names

    def legal_actions(self, observation: Any) -> np.ndarray:
        return np.asarray(observation) == self.free

    def action_masks(self) -> np.ndarray:
        return self.legal_actions(self.state)


def as_state(observation: Any) -> State:
    return observation if isinstance(observation, tuple) else tuple(np.asarray(observation).tolist())


def require_counts(**counts: int) -> None:
    """Refuse a size that is not a positive whole number."""
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise InputError(f"{name} must be a whole number from 1 up; got {count!r}.")


def _picture(symbols: list[list[str]]) -> np.ndarray:
    from PIL import Image, ImageDraw

    side = _CELL_PIXELS
    image = Image.new("RGB", (side * len(symbols[0]) + 1, side * len(symbols) + 1))
    pen = ImageDraw.Draw(image)
    for (row, column), symbol in np.ndenumerate(np.array(symbols)):
        left, top = column * side, row * side
        pen.rectangle((left, top, left + side, top + side), _FILLS.get(symbol, "white"), "gray")
        if symbol.isalnum():
            pen.text((left + side / 2, top + side / 2), symbol, "black", anchor="mm", font_size=0.6 * side)
    return np.array(image)
