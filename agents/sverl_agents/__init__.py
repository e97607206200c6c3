"""Reference agents."""

from sverl_agents.cartpole import cartpole_ppo
from sverl_agents.consistent import ConsistentAgent
from sverl_agents.q_table import OptimalAgent, QLearningAgent

__all__ = ["ConsistentAgent", "OptimalAgent", "QLearningAgent", "cartpole_ppo"]
