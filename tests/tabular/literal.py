"""Small random MDPs, and Equations 1 to 14 of Beechey et al. (2023) read literally: loops and dense matrices."""

import itertools
from math import factorial

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class RandomMDP(gym.Env):
    """`table[s][a]` lists (probability, next state, reward, terminated). State s shows `points[s]`."""

    def __init__(self, rng, n_features, n_states, n_actions, ending):
        grid = list(itertools.product(range(3), repeat=n_features))
        self.points = [grid[i] for i in rng.permutation(len(grid))[:n_states]]
        n_states = len(self.points)
        self.observation_space = spaces.MultiDiscrete([3] * n_features)
        self.action_space = spaces.Discrete(n_actions)
        self.legal = np.ones((n_states, n_actions), bool)
        self.start = sparse_distribution(rng, np.ones(n_states, bool), 0.2)
        self.table = [[self._outcomes(rng, ending) for _ in range(n_actions)] for _ in range(n_states)]

    def _outcomes(self, rng, ending):
        probs = rng.dirichlet(np.ones(rng.integers(1, 3))) * (1 - ending)
        moves = [(p, rng.integers(len(self.points)), rng.normal(), rng.random() < 0.1) for p in probs]
        return [*moves, (ending, 0, rng.normal(), True)]

    def index(self, observation):
        return self.points.index(tuple(observation))

    def initial_states(self):
        return list(zip(self.start, self.points, strict=True))

    def transitions(self, observation, action):
        return [(p, self.points[s], reward, done) for p, s, reward, done in self.table[self.index(observation)][action]]


class MaskedMDP(RandomMDP):
    def __init__(self, rng, *sizes):
        super().__init__(rng, *sizes)
        self.legal = np.array([sparse_distribution(rng, row, 0.6) > 0 for row in self.legal])

    def legal_actions(self, observation):
        return self.legal[self.index(observation)]

    def action_masks(self):
        raise NotImplementedError("the model is used unchecked")


class RandomAgent:
    def __init__(self, rng, env):
        self.places = {point: place for place, point in enumerate(env.points)}
        self.probs = np.array([sparse_distribution(rng, legal, 0.35) for legal in env.legal])

    def action_probs(self, observations):
        return self.probs[[self.places.get(tuple(observation), 0) for observation in observations]]


def sparse_distribution(rng, allowed, density):
    weights = rng.random(len(allowed)) * (rng.random(len(allowed)) < density) * allowed
    weights[rng.choice(np.flatnonzero(allowed))] += 0.3
    return weights / weights.sum()


class Literal:
    def __init__(self, env, policy, gamma, horizon, time_limit):
        self.env, self.policy, self.gamma = env, policy, gamma
        self.horizon = min(filter(None, [horizon, time_limit]), default=None)
        size, n_actions = policy.shape
        self.p, self.r = np.zeros((size, n_actions, size)), np.zeros((size, n_actions))
        for s, a in np.ndindex(policy.shape):
            for probability, after, reward, done in env.table[s][a]:
                self.r[s, a] += probability * reward
                self.p[s, a, after] += 0 if done else probability
        moves = np.einsum("sa,sat->st", policy, self.p)
        counts, now = np.zeros(size), env.start
        for _ in range(time_limit or 400):
            counts, now = counts + now, now @ moves
        self.occupancy = counts / counts.sum()
        links = np.eye(size) + np.einsum("sa,sat->st", env.legal, self.p)
        self.reachable = env.start @ np.linalg.matrix_power(links, size) > 0

    def conditional(self, s, coalition, among=True):
        """Equation 14, with equal weights on the reachable states if no visited one agrees."""
        fits = among & np.array([all(o[i] == self.env.points[s][i] for i in coalition) for o in self.env.points])
        weights = self.occupancy * fits if (self.occupancy * fits).any() else self.reachable * fits
        return weights / weights.sum()

    def masked_policy(self, s, coalition):
        """Equations 9 and 11."""
        probs = self.conditional(s, coalition) @ self.policy * self.env.legal[s]
        return probs / probs.sum() if probs.any() else self.env.legal[s] / self.env.legal[s].sum()

    def returns(self, policy, horizon, final=0):
        moves, rewards = self.gamma * np.einsum("sa,sat->st", policy, self.p), (policy * self.r).sum(1)
        if horizon is None:
            return np.linalg.solve(np.eye(len(moves)) - moves, rewards)
        values = np.zeros(len(moves)) + final
        for _ in range(horizon):
            values = rewards + moves @ values
        return values

    def worth(self, s, coalition, kind, scope):
        if kind == "policy":
            return self.masked_policy(s, coalition)
        if kind == "value":  # Equation 6
            return self.conditional(s, coalition) @ self.returns(self.policy, self.horizon)
        if kind == "q":  # Equation 7
            q = self.r + self.gamma * self.p @ self.returns(self.policy, self.horizon and self.horizon - 1)
            columns = enumerate(self.env.legal.T)
            return np.array(
                [self.conditional(s, coalition, legal) @ q[:, a] if legal[s] else 0 for a, legal in columns]
            )
        masked = self.policy.copy()
        for state in [s] if scope == "local" else np.flatnonzero(self.reachable):  # Equations 10 and 12
            masked[state] = self.masked_policy(state, coalition)
        if isinstance(scope, str):
            return self.returns(masked, self.horizon)[s]
        blind = min(scope, self.horizon or scope)
        return self.returns(masked, blind, self.returns(self.policy, self.horizon and self.horizon - blind))[s]

    def explain(self, s, kind, scope):
        """Equation 1: the rows are the Shapley values, then v(none) and v(all)."""
        n = len(self.env.points[0])
        subsets = [frozenset(c) for size in range(n + 1) for c in itertools.combinations(range(n), size)]
        v = {c: np.atleast_1d(self.worth(s, c, kind, scope)) for c in subsets}
        values = [
            sum(factorial(len(c)) * factorial(n - len(c) - 1) * (v[c | {i}] - v[c]) for c in subsets if i not in c)
            for i in range(n)
        ]
        return np.array([*np.divide(values, factorial(n)), v[subsets[0]], v[subsets[-1]]])
