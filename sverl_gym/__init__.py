"""Shapley values for explaining reinforcement learning."""
