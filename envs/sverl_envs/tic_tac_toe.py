"""Tic-Tac-Toe against a minimax opponent."""

from functools import cache
from typing import Any

import numpy as np
from gymnasium import spaces

from sverl_envs.tabular_env import BoardEnv, State, Transition, as_state

EMPTY, AGENT, OPPONENT = 0, 1, 2
_LINES = ((0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6))
_BLANK = (EMPTY,) * 9


class TicTacToe(BoardEnv):
    """Nine cells by rows: 0 empty, 1 the agent (X), 2 the opponent (O). A win pays 1, a draw 0 and a loss -1.

    Each side starts half of the games. The opponent is uniform over its minimax-optimal moves. Picking a taken
    cell, which `action_masks` rules out, loses the game.
    """

    board_shape = (3, 3)
    free = EMPTY

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.observation_space = spaces.MultiDiscrete([3] * 9)
        self.action_space = spaces.Discrete(9)

    def initial_states(self) -> list[tuple[float, State]]:
        openings = _best_replies(_BLANK)
        return [(0.5, _BLANK), *((0.5 / len(openings), board) for board in openings)]

    def transitions(self, observation: Any, action: int) -> list[Transition]:
        return _transitions(as_state(observation), int(action))

    def symbols(self, state: State) -> list[list[str]]:
        return np.array([".", "X", "O"])[np.reshape(state, self.board_shape)].tolist()

    def _enter(self, state: State) -> bool:
        return _result(state) is None and state.count(OPPONENT) - state.count(AGENT) in (0, 1)


@cache
def _transitions(board: State, cell: int) -> list[Transition]:
    if board[cell] != EMPTY:
        return [(1.0, board, -1.0, True)]
    board = _mark(board, cell, AGENT)
    boards = _best_replies(board) if _result(board) is None else [board]
    return [(1 / len(boards), after, _result(after) or 0.0, _result(after) is not None) for after in boards]


@cache
def _best_replies(board: State) -> list[State]:
    return [after for after in _moves(board, OPPONENT) if _minimax(after, AGENT) == _minimax(board, OPPONENT)]


@cache
def _minimax(board: State, player: int) -> float:
    """The agent's reward when `player` is to move and both sides play perfectly."""
    if (result := _result(board)) is not None:
        return result
    best, other = (max, OPPONENT) if player == AGENT else (min, AGENT)
    return best(_minimax(after, other) for after in _moves(board, player))


@cache
def _result(board: State) -> float | None:
    """The agent's reward if the game is over."""
    for a, b, c in _LINES:
        if board[a] == board[b] == board[c] != EMPTY:
            return 1.0 if board[a] == AGENT else -1.0
    return None if EMPTY in board else 0.0


def _moves(board: State, player: int) -> list[State]:
    return [_mark(board, cell, player) for cell in range(9) if board[cell] == EMPTY]


def _mark(board: State, cell: int, player: int) -> State:
    return (*board[:cell], player, *board[cell + 1 :])
