"""Copies of the caller's env: freezing, recording, restoring, and stepping many at once."""

from sverl_gym.simulator.proving import prove
from sverl_gym.simulator.recorder import Recorder, Snapshot, snapshot
from sverl_gym.simulator.replay import Replay
from sverl_gym.simulator.simulator import Simulator, Start

__all__ = ["Recorder", "Replay", "Simulator", "Snapshot", "Start", "prove", "snapshot"]
