import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_agents import OptimalAgent
from tests.toys import Balancer, Signals, SignReader

QUICK = {"seed": 0, "n_jobs": 1, "progress": False, "n_states": 4_000}


class HighStakes(Signals):
    """Naming the sign pays 20 when the last column is above 1."""

    def step(self, action):
        stake = 20 if self.state[-1] > 1 else 1
        observation, reward, *rest = super().step(action)
        return observation, stake * reward, *rest


def test_the_steps_where_the_action_mattered_are_found():
    explainer = sv.Explainer(SignReader(), HighStakes(steps=12), **QUICK)
    high = [step for step, state in enumerate(explainer.record(2)) if state.observation[-1] > 1]
    episode = explainer.explain_episode(seed=2, key_steps=len(high), budget=1_000)
    assert high and list(episode.key_steps) == high
    assert episode.stakes == pytest.approx([20 if step in high else 1 for step in range(12)])
    assert episode.values.shape == (12, 3, 2)


class Fault(gym.ObservationWrapper):
    steps = 0

    def observation(self, observation):
        self.steps += 1
        return observation + np.float32([0, 3 * (self.steps > 6), 0, 0])


def test_a_faulty_sensor_shows_in_a_recorded_episode():
    recorder = sv.Recorder(Fault(Signals(4, steps=12, copies=2)))
    observation, _ = recorder.reset(seed=0)
    for _ in range(12):
        observation = recorder.step(int(observation[0] > 0))[0]
    explainer = sv.Explainer(SignReader(), Signals(4, steps=12, copies=2), **QUICK)
    surprise = np.abs(explainer.explain_episode(recorder, budget=1_000).surprise)
    assert surprise[:6].max() < 5
    assert (surprise[6:].argmax(axis=1) == 1).all()


def test_an_exact_episode():
    env = gym.make("sverl/GridworldA-v0")
    episode = sv.Explainer(OptimalAgent(env), env).explain_episode(seed=0, kind="performance")
    assert episode.explanation.method == "exact"
    assert episode.stakes == pytest.approx([1, 2])  # a wasted step, and then a step back


def test_key_steps_come_with_frames():
    class Wobbly(Balancer):
        def action_probs(self, observations):
            return 0.5 * super().action_probs(observations) + 0.25

    episode = sv.Explainer(Wobbly(), "CartPole-v1", horizon=60, **QUICK).explain_episode(seed=1, budget=500)
    assert episode.key_steps and set(episode.frames) == set(episode.key_steps)
    assert all(frame.shape == (400, 600, 3) and frame.std() > 0 for frame in episode.frames.values())
