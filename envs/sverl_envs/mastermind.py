"""Mastermind, as in FastSVERL (Beechey and Şimşek, 2025). A set of codes is a Python integer, one bit for each."""

from collections import defaultdict
from functools import cache, lru_cache
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_envs.tabular_env import Outcome, State, TabularEnv, Transition, as_state, require_counts
from sverl_gym.errors import TooLargeError

UNUSED = -1
_MOST_CODES = 4_096


class Mastermind(TabularEnv):
    """Find a secret code of `length` pegs, in colours 1 to `colours`, within `guesses` guesses.

    The observation has a row for each guess: the number of misplaced pegs, the colours guessed, and the number of
    exact pegs. Unused cells hold -1. An action, written in base `colours` with the lowest digit first, is the guess
    less one in each peg. A guess pays -1, and the right one `guesses` more. There may be at most 4,096 codes.
    """

    hidden_state = True
    code: int
    """The secret, numbered as the action that guesses it."""

    def __init__(self, length: int = 2, guesses: int = 2, colours: int = 2, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        require_counts(length=length, guesses=guesses, colours=colours)
        self.length, self.guesses, self.colours = int(length), int(guesses), int(colours)
        if self.colours**self.length > _MOST_CODES:
            raise TooLargeError(
                f"{length} pegs in {colours} colours make over {_MOST_CODES:,} codes. Use fewer pegs or colours."
            )
        self.board_shape = (self.guesses, self.length + 2)
        self.observation_space = spaces.Box(UNUSED, max(length, colours), (guesses * (length + 2),), np.int64)
        self.action_space = spaces.Discrete(colours**length)

    @property
    def feature_names(self) -> list[str]:
        parts = ["misplaced", *(f"peg{peg + 1}" for peg in range(self.length)), "exact"]
        return [f"guess{turn + 1}_{part}" for turn in range(self.guesses) for part in parts]

    @property
    def action_names(self) -> list[str]:
        return ["-".join(map(str, pegs)) for pegs in _codes(self.length, self.colours)]

    def initial_states(self) -> list[tuple[float, State]]:
        return [(1.0, (UNUSED,) * (self.guesses * (self.length + 2)))]

    def transitions(self, observation: Any, action: int) -> list[Transition]:
        board = as_state(observation)
        fitting = _fitting(self.length, self.colours, board)
        return [
            ((codes & fitting).bit_count() / fitting.bit_count(), *self._add_row(board, row))
            for row, codes in _replies(self.length, self.colours, int(action)).items()
            if codes & fitting
        ]

    def fitting_codes(self, observation: Any) -> list[int]:
        """The codes that agree with all the clues on a board, as actions. There are none if it is impossible."""
        fitting, codes = _fitting(self.length, self.colours, as_state(observation)), []
        while fitting:
            codes.append(fitting.bit_length() - 1)
            fitting ^= 1 << codes[-1]
        return codes[::-1]

    def symbols(self, state: State) -> list[list[str]]:
        board = np.reshape(state, self.board_shape)
        return np.where(board == UNUSED, ".", board.astype(str)).tolist()

    def _enter(self, state: State) -> bool:
        codes, used = self.fitting_codes(state), len(state) - state.count(UNUSED)
        won = self.length in state[self.length + 1 :: self.length + 2]
        if not codes or won or used == len(state) or UNUSED in state[:used]:
            return False
        self.code = codes[self.np_random.integers(len(codes))]
        return True

    def _play(self, action: int) -> Outcome:
        replies = _replies(self.length, self.colours, action)
        return self._add_row(self.state, next(row for row, codes in replies.items() if codes >> self.code & 1))

    def _add_row(self, board: State, row: State) -> Outcome:
        start = board.index(UNUSED)
        won, rest = row[-1] == self.length, board[start + len(row) :]
        return board[:start] + row + rest, self.guesses - 1.0 if won else -1.0, won or not rest


@cache
def _codes(length: int, colours: int) -> dict[State, int]:
    """The pegs of each code, with its action."""
    return {pegs[::-1]: action for action, pegs in enumerate(product(range(1, colours + 1), repeat=length))}


@cache
def _replies(length: int, colours: int, action: int) -> dict[State, int]:
    """The rules: each row that a guess can add to the board, with the secret codes that lead to it."""
    codes = np.array(list(_codes(length, colours)))
    exact = (codes == codes[action]).sum(1)
    counts = (codes[:, :, None] == np.unique(codes[action])).sum(1)
    misplaced = np.minimum(counts, counts[action]).sum(1) - exact
    pegs = codes[action].tolist()
    replies: dict[State, int] = defaultdict(int)
    for code, (near, hit) in enumerate(zip(misplaced.tolist(), exact.tolist(), strict=True)):
        replies[(near, *pegs, hit)] |= 1 << code
    return dict(replies)


@lru_cache(maxsize=2**12)
def _fitting(length: int, colours: int, board: State) -> int:
    actions, fitting = _codes(length, colours), 2**colours**length - 1
    for start in range(0, len(board), length + 2):
        row = board[start : start + length + 2]
        if row.count(UNUSED) < len(row):
            action = actions.get(row[1:-1])
            fitting &= 0 if action is None else _replies(length, colours, action).get(row, 0)
    return fitting
