"""Minesweeper of any size. A set of cells is a Python integer, with one bit for each cell."""

from collections import Counter
from functools import cache, lru_cache
from itertools import combinations
from math import comb
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_envs.tabular_env import BoardEnv, Outcome, State, Transition, as_state, require_counts
from sverl_gym.errors import InputError, TooLargeError

type Shape = tuple[int, int]
UNOPENED = -1
_MINE_REWARD = -20.0
_MOST_LAYOUTS = 2_000
_MOST_BORDER_LAYOUTS = 200_000


class Minesweeper(BoardEnv):
    """Cells by rows: -1 if unopened, else the number of mines around. Opening a 0 opens its neighbours too.

    The only reward is -20 for opening a mine, which ends the game, as does opening the last safe cell. Picking an
    open cell, which `action_masks` rules out, counts as a mine. The model needs at most 2,000 ways to lay the mines.
    """

    free = UNOPENED
    hidden_state = True
    layout: int
    """The cells that hold the mines."""

    def __init__(self, height: int = 4, width: int = 4, mines: int = 2, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        require_counts(height=height, width=width, mines=mines)
        if mines >= height * width:
            raise InputError(f"A {height}x{width} board has room for {height * width - 1} mines; got {mines}.")
        self.board_shape, self.mines = (int(height), int(width)), int(mines)
        self.observation_space = spaces.Box(UNOPENED, min(mines, 8), (height * width,), np.int64)
        self.action_space = spaces.Discrete(height * width)

    def initial_states(self) -> list[tuple[float, State]]:
        return [(1.0, (UNOPENED,) * (self.board_shape[0] * self.board_shape[1]))]

    def transitions(self, observation: Any, action: int) -> list[Transition]:
        board = as_state(observation)
        layouts = _layouts(self.board_shape, self.mines, board)
        counts = Counter([_open(self.board_shape, layout, board, int(action)) for layout in layouts])
        return [(count / len(layouts), *outcome) for outcome, count in counts.items()]

    def symbols(self, state: State) -> list[list[str]]:
        board = np.reshape(state, self.board_shape)
        return np.where(board == UNOPENED, "?", board.astype(str)).tolist()

    def _enter(self, state: State) -> bool:
        borders, inner = _border_layouts(self.board_shape, self.mines, state)
        if not borders or state.count(UNOPENED) <= self.mines:
            return False
        ways = [comb(inner.bit_count(), self.mines - border.bit_count()) for border in borders]
        total = sum(ways)
        _, border = self._draw([(count / total, border) for count, border in zip(ways, borders, strict=True)])
        others = self.np_random.permutation(_cells(inner))[: self.mines - border.bit_count()]
        self.layout = border + sum(1 << int(cell) for cell in others)
        return True

    def _play(self, action: int) -> Outcome:
        return _open(self.board_shape, self.layout, self.state, action)


def _open(shape: Shape, layout: int, board: State, cell: int) -> Outcome:
    """The rules: what follows from opening a cell when the mines lie at `layout`."""
    if layout >> cell & 1 or board[cell] != UNOPENED:
        return board, _MINE_REWARD, True
    after = list(board)
    for opened, count in _revealed(shape, layout, cell):
        after[opened] = count
    return tuple(after), 0.0, after.count(UNOPENED) == layout.bit_count()


@lru_cache(maxsize=2**15)
def _revealed(shape: Shape, layout: int, cell: int) -> list[tuple[int, int]]:
    """The cells that open along with a safe cell, each with its count."""
    around, counts, waiting = _neighbours(shape), {}, [cell]
    while waiting:
        if (cell := waiting.pop()) not in counts:
            counts[cell] = (around[cell] & layout).bit_count()
            waiting += _cells(around[cell]) if counts[cell] == 0 else ()
    return list(counts.items())


@lru_cache(maxsize=256)
def _layouts(shape: Shape, mines: int, board: State) -> list[int]:
    """Every way to lay the mines that fits the board. They are equally likely."""
    if (count := comb(len(board), mines)) > _MOST_LAYOUTS:
        raise TooLargeError(
            f"{mines} mines can lie on {len(board)} cells in {count:,} ways, and Minesweeper's model handles "
            f"{_MOST_LAYOUTS:,}. Use a smaller board, or method='sampled'."
        )
    borders, inner = _border_layouts(shape, mines, board)
    return [border | others for border in borders for others in _subsets(inner, mines - border.bit_count())]


@lru_cache(maxsize=256)
def _border_layouts(shape: Shape, mines: int, board: State) -> tuple[list[int], int]:
    """The ways to lay mines beside the open cells that fit their counts, and the unopened cells beside none."""
    inner = sum(1 << cell for cell, count in enumerate(board) if count == UNOPENED)
    borders = [0]
    for around, count in zip(_neighbours(shape), board, strict=True):
        if count == UNOPENED:
            continue
        undecided, inner = around & inner, inner & ~around
        borders = [
            border | added
            for border in borders
            if 0 <= (missing := count - (border & around).bit_count()) <= mines - border.bit_count()
            for added in _subsets(undecided, missing)
        ]
        if len(borders) > _MOST_BORDER_LAYOUTS:
            raise TooLargeError(
                f"The open cells of this board leave over {_MOST_BORDER_LAYOUTS:,} ways to lay the mines beside them. "
                "Explain a snapshot of it from sv.Recorder."
            )
    return [border for border in borders if mines - border.bit_count() <= inner.bit_count()], inner


@lru_cache(maxsize=2**14)
def _subsets(cells: int, size: int) -> list[int]:
    return [sum(1 << cell for cell in chosen) for chosen in combinations(_cells(cells), size)]


@lru_cache(maxsize=2**12)
def _cells(cells: int) -> tuple[int, ...]:
    return tuple(cell for cell in range(cells.bit_length()) if cells >> cell & 1)


@cache
def _neighbours(shape: Shape) -> list[int]:
    height, width = shape
    return [
        sum(
            1 << (r * width + c)
            for r in range(max(row - 1, 0), min(row + 2, height))
            for c in range(max(column - 1, 0), min(column + 2, width))
            if (r, c) != (row, column)
        )
        for row, column in np.ndindex(shape)
    ]
