import gymnasium as gym
import numpy as np
import pytest

import sverl_gym as sv
from sverl_agents import OptimalAgent
from sverl_gym.explainer import trying
from tests.toys import Balancer, Signals, SignReader, sign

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
    episode = explainer.explain_episode(recorder, budget=1_000)
    surprise = np.abs(episode.surprise)
    assert "obs_1 reads" in episode.env_difference and "at step 6" in episode.env_difference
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
    assert episode.key_steps and set(episode.frames) >= {*episode.key_steps, len(episode)}
    assert all(frame.shape == (400, 600, 3) and frame.std() > 0 for frame in episode.frames.values())


class Steering(gym.Env):
    """Each step shows a fresh target and a reading of noise, and pays for being near the target. Rewards are noisy."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.state = 0, self.np_random.uniform(-1, 1, 2).astype("f")
        return self.state.copy(), {}

    def step(self, action):
        reward = self.np_random.normal(-abs(float(action[0] - self.state[0])), 0.3)
        self.t, self.state = self.t + 1, self.np_random.uniform(-1, 1, 2).astype("f")
        return self.state.copy(), reward, False, self.t >= 8, {}


def recorded(env, agent, seed, planted):
    """An episode in which `planted` maps a step to a function that replaces the agent there."""
    env, over, step = sv.Recorder(env), False, 0
    observation, _ = env.reset(seed=seed)
    while not over:
        observation, _, terminated, truncated, _ = env.step(planted.get(step, agent)(observation))
        over, step = terminated or truncated, step + 1
    return env


def test_a_planted_discrete_action_is_the_only_mistake_and_is_put_down_to_choice():
    recorder = recorded(Signals(steps=8), sign, 3, {5: lambda seen: 1 - sign(seen)})
    episode = sv.Explainer(SignReader(), Signals(steps=8), **QUICK).explain_episode(recorder, budget=1_000)
    (mistake,) = episode.mistakes
    assert (mistake.step, mistake.regret, mistake.own) == (5, 1, False)
    assert (mistake.action, mistake.better_action) == (episode.actions[5], 1 - episode.actions[5])
    assert episode.expected_returns.tolist() == [8] * 6 + [7] * 2 and episode.env_difference is None
    assert episode.tried_returns[5].tolist() == [2, 3]
    outcome = episode.outcome
    assert (outcome.typical, outcome.start, outcome.choices, outcome.luck) == (8, 0, -1, 0)


def test_a_planted_continuous_action_is_found_and_an_optimal_agent_makes_no_mistake(tmp_path):
    explainer = sv.Explainer(lambda seen: seen[:1], Steering(), **QUICK)
    recorder = recorded(Steering(), lambda seen: seen[:1], 0, {2: lambda seen: -np.sign(seen[:1])})
    episode = explainer.explain_episode(recorder, budget=1_000)
    (mistake,), target = episode.mistakes, recorder.tapes[0].observations[2][0]
    assert (mistake.step, mistake.better_action[0], mistake.regret) == pytest.approx((2, target, 1 + abs(target)))
    assert sum(vars(episode.outcome)[part] for part in ("typical", "start", "choices", "luck")) == pytest.approx(
        episode.rewards.sum()
    )
    episode.save(tmp_path / "episode.json")
    assert repr(sv.EpisodeExplanation.load(tmp_path / "episode.json")) == repr(episode)
    assert not explainer.explain_episode(seed=1, budget=1_000).mistakes


def test_the_reading_that_misleads_an_agent_is_named():
    def distracted(seen):
        return sign(seen) ^ int(seen[2] > 1.2)

    explainer = sv.Explainer(distracted, Signals(steps=12), **QUICK)
    misled = [step for step, state in enumerate(explainer.record(2)) if state.observation[2] > 1.2]
    episode = explainer.explain_episode(seed=2, budget=2_000)
    assert misled and sorted(mistake.step for mistake in episode.mistakes) == misled
    assert all(mistake.pushed_by(episode.feature_names) == ["obs_2"] for mistake in episode.mistakes)
    assert "obs_2" in repr(episode).partition("pushed to it by")[2].partition("\n\n")[0]


def test_exact_mistakes():
    env = gym.make("Taxi-v4")
    explainer = sv.Explainer(agent := OptimalAgent(env, 0.99), env)
    assert not explainer.explain_episode(seed=0).mistakes
    recorder = recorded(gym.make("Taxi-v4"), lambda seen: agent.action_probs([seen]).argmax(), 0, {1: lambda seen: 5})
    episode = explainer.explain_episode(recorder)
    assert [(one.step, one.regret, one.stderr) for one in episode.mistakes] == [(1, pytest.approx(10), 0)]
    assert (episode.outcome.choices, episode.outcome.luck) == pytest.approx((-10, 0))


def test_an_unfinished_recording_has_no_outcome():
    recorder = sv.Recorder(Signals())
    recorder.step(sign(recorder.reset(seed=0)[0]))
    episode = sv.Explainer(SignReader(), Signals(), **QUICK).explain_episode(recorder, budget=1_000)
    assert episode.outcome is None and "stops before" in repr(episode) and episode.expected_returns.tolist() == [5]


def test_choices_at_steps_that_were_not_tried_are_not_luck(monkeypatch):
    monkeypatch.setattr(trying, "_SCREENING", 1e4)
    recorder = recorded(Signals(steps=40), lambda seen: 1 - sign(seen), 0, {})
    episode = sv.Explainer(SignReader(), Signals(steps=40), **QUICK).explain_episode(recorder, budget=500)
    assert len(episode.stakes) < 20 and (episode.outcome.choices, episode.outcome.luck) == pytest.approx((-40, 0))


def test_a_regret_past_the_time_limit_is_shown_beside_what_the_episode_had_left():
    def balance(seen):
        return int(seen @ [0.01, 0.1, 1, 0.5] > 0)

    env = sv.Recorder(gym.make("CartPole-v1", max_episode_steps=60))
    seen, earned = env.reset(seed=0)[0], 0
    for step in range(60):
        seen, reward, *_ = env.step(0 if step >= 53 else balance(seen))
        earned += reward
    episode = sv.Explainer(balance, env, n_states=2000, seed=0, n_jobs=1).explain_episode(budget=500)
    assert earned == 60 and episode.mistakes[0].regret > 7
    assert [mistake.regret_in_episode for mistake in episode.mistakes] == [0] * len(episode.mistakes)
    text = " ".join(str(episode).split())
    assert "in this episode pushed" in text and "acted as it always does" not in text
