"""The domains of the SVERL paper and of the benchmarks, as Gymnasium envs. Importing this registers their ids."""

from gymnasium import register

from sverl_envs import drawn_maze, linear_control, shapes
from sverl_envs.gridworld import PAPER_LAYOUTS, Gridworld, random_layout
from sverl_envs.mastermind import Mastermind
from sverl_envs.minesweeper import Minesweeper
from sverl_envs.tic_tac_toe import TicTacToe

__all__ = ["Gridworld", "Mastermind", "Minesweeper", "TicTacToe", "random_layout"]

register("sverl/Gridworld-v0", "sverl_envs:Gridworld")
for _letter, _layout in PAPER_LAYOUTS.items():
    register(f"sverl/Gridworld{_letter}-v0", "sverl_envs:Gridworld", kwargs={"layout": _layout})
register("sverl/TicTacToe-v0", "sverl_envs:TicTacToe")
register("sverl/Minesweeper-v0", "sverl_envs:Minesweeper")
register("sverl/Mastermind-v0", "sverl_envs:Mastermind")
register(
    "sverl/LinearControl-v0", "sverl_envs.linear_control:LinearControl", max_episode_steps=linear_control.TIME_LIMIT
)
register("sverl/Shapes-v0", "sverl_envs.shapes:Shapes", max_episode_steps=shapes.TIME_LIMIT)
register("sverl/DrawnMaze-v0", "sverl_envs.drawn_maze:DrawnMaze", max_episode_steps=drawn_maze.TIME_LIMIT)
