"""Opening a saved Stable-Baselines3 agent with its env. Its files hold pickles, which can run code when loaded."""

from sverl_gym.loading.agents import load

__all__ = ["load"]
