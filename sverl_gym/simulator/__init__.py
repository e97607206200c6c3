"""Stand-ins for the caller's env: freezing, recording, restoring, and stepping many at once."""

from sverl_gym.simulator.copies import Copies
from sverl_gym.simulator.fleet import Fleet, Replay, Simulator, Start
from sverl_gym.simulator.recorder import Recorder, Snapshot, snapshot

__all__ = ["Copies", "Fleet", "Recorder", "Replay", "Simulator", "Snapshot", "Start", "snapshot"]
