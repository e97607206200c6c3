"""Small envs and agents whose explanations can be worked out by hand."""

import gymnasium as gym
import numpy as np


class Signals(gym.Env):
    """Each step shows fresh, independent numbers, and pays 1 for naming the sign of the first.

    An agent that reads the sign earns `steps`, and half of that without it. `copies` makes further columns equal
    to the first, and the last `constants` columns never change.
    """

    def __init__(self, width=3, steps=5, copies=0, constants=0):
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (width,), np.float32)
        self.action_space = gym.spaces.Discrete(2)
        self.steps, self.copies, self.constants = steps, copies, constants

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._draw(), {}

    def step(self, action):
        reward = float(action == (self.state[0] > 0))
        self.t += 1
        return self._draw(), reward, False, self.t >= self.steps, {}

    def noise(self, size):
        return self.np_random.standard_normal(size)

    def _draw(self):
        self.state = self.noise(self.observation_space.shape).astype(np.float32)
        self.state[1 : 1 + self.copies] = self.state[0]
        self.state[len(self.state) - self.constants :] = 7
        return self.state.copy()


def sign(observation):
    return int(observation[0] > 0)


def plain_return(agent, env, episodes):
    """The mean return of a function, by a loop that shares no code with the library."""
    total = 0.0
    for seed in range(episodes):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observation, reward, terminated, truncated, _ = env.step(agent(observation))
            total, over = total + reward, terminated or truncated
    return total / episodes


class SignReader:
    def action_probs(self, observations):
        return np.eye(2)[(np.asarray(observations)[:, 0] > 0).astype(int)]


class Balancer:
    """A linear CartPole controller that holds the pole for the whole episode."""

    def action_probs(self, observations):
        return np.eye(2)[(np.asarray(observations) @ [0.1, 0.5, 10, 2] > 0).astype(int)]


def assert_near(result, values, base=None, full=None, slack=1e-9):
    """Within 4.5 standard errors, which 15 degrees of freedom miss by chance once in 2,400 times."""
    pairs = [(result.values, result.stderr, values)]
    pairs += [] if base is None else [(result.base_value, result.base_stderr, base)]
    pairs += [] if full is None else [(result.full_value, result.full_stderr, full)]
    for found, stderr, truth in pairs:
        assert np.all(np.abs(found - np.asarray(truth)) <= 4.5 * stderr + slack), (found, stderr, truth)
    np.testing.assert_allclose(result.values.sum(0), result.full_value - result.base_value, atol=1e-6)
