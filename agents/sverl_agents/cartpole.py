"""A small PPO agent for CartPole-v1, shipped with the package so that examples need no download."""

from pathlib import Path

lazy from stable_baselines3 import PPO

from sverl_gym.randomness import private_globals

MODEL_FILE = Path(__file__).with_name("cartpole_ppo.zip")


def cartpole_ppo() -> PPO:
    """A new copy of the agent, which keeps the pole up for all 500 steps. `train_cartpole` is its recipe."""
    with private_globals(0):  # building a network draws its first weights from torch's global generator
        return PPO.load(MODEL_FILE, device="cpu", seed=None)
