"""The plain loop as the judge of every shortcut: copies, replays, batches and translated networks."""

from sverl_gym.judging.examining import examine
from sverl_gym.judging.subject import Subject

__all__ = ["Subject", "examine"]
