"""Holding play against the plain loop's: step by step, or by the distribution of episodes.

Each function gives the first thing that differed, in words, or None.
"""

from collections.abc import Iterator, Sequence

import numpy as np
lazy from scipy.special import stdtrit

from sverl_gym.features import Features
from sverl_gym.judging.plain_loop import Episode
from sverl_gym.rollouts.occupancy import Episodes
from sverl_gym.run import current_run
from sverl_gym.simulator import Fleet

_FALSE_ALARM = 1e-5
_MOST_COLUMNS = 24


def first_difference(fleet: Fleet, episodes: Sequence[Episode], features: Features) -> str | None:
    """Give each lane its episode's actions. Feeding them back, not choosing anew, keeps rounding from growing."""
    running, rows, step = list(episodes), fleet.rows, 0
    # Normalising in another order of operations rounds differently, by a share of each column's usual size.
    slack = 1e-5 * np.concatenate([episode.rows for episode in episodes]).std(axis=0, dtype=float)
    precision = 1e-12 if rows.dtype == np.float64 else 1e-6
    while running:
        current_run().check()
        expected, legal = np.array([episode.rows[step] for episode in running], float), fleet.legal()
        if not (close := np.abs(rows - expected) <= slack + precision * np.abs(expected)).all():
            lane, column = np.argwhere(~close)[0]
            return _differs(features.column_names[column], step, rows[lane, column], expected[lane, column])
        if legal is not None and not np.array_equal(legal, [episode.masks[step] for episode in running]):
            return f"the action mask differed at step {step}"
        rows, rewards, ended = fleet.step(np.array([episode.actions[step] for episode in running]))
        for episode, reward, over in zip(running, rewards.tolist(), ended.tolist(), strict=True):
            if abs(reward - episode.rewards[step]) > 1e-6 * abs(reward) + 1e-12:
                return _differs("the reward", step, reward, episode.rewards[step])
            if over != (episode.ended and step + 1 == len(episode)):
                return f"the episode {'ended' if over else 'went on'} at step {step}, where the plain loop's did not"
        step += 1
        if not (going := np.array([len(episode) > step for episode in running])).all():
            fleet.keep(going)
            running, rows = [episode for episode in running if len(episode) > step], rows[going]
    return None


def _differs(what: str, step: int, ours: float, theirs: float) -> str:
    return f"{what} was {ours:.15g} at step {step}, where the plain loop had {theirs:.15g}"


def as_episodes(played: Sequence[Episode]) -> Episodes:
    """The observations and rewards of the plain loop's episodes."""
    rows, lengths = np.concatenate([episode.rows for episode in played]), np.array([len(one) for one in played])
    rewards = np.concatenate([episode.rewards for episode in played])
    return Episodes(rows, np.zeros((len(rows), 0), bool), np.zeros(len(rows)), rewards, lengths * 0, lengths)


def differing_statistic(ours: Episodes, theirs: Episodes, features: Features) -> str | None:
    """A statistic of whole episodes whose mean differs by more than chance allows."""
    pooled = np.concatenate([ours.rows, theirs.rows]).astype(float)
    columns = np.flatnonzero(pooled.std(axis=0))
    columns = columns[:: len(columns) // _MOST_COLUMNS + 1]
    centre, scale = pooled[:, columns].mean(axis=0), pooled[:, columns].std(axis=0)
    labels = np.array(features.column_names)[columns]
    tables = [dict(_statistics(part, (part.rows[:, columns] - centre) / scale, labels)) for part in (ours, theirs)]
    names, one, other = list(tables[0]), list(tables[0].values()), list(tables[1].values())
    # Ranks keep a rare outcome that only the larger sample holds from passing for a difference.
    ranks = np.array([_ranks(np.concatenate(pair)) for pair in zip(one, other, strict=True)])
    sizes = len(ours.lengths), len(theirs.lengths)
    gaps = np.abs(ranks[:, : sizes[0]].mean(axis=1) - ranks[:, sizes[0] :].mean(axis=1))
    errors = ranks.std(axis=1) * np.sqrt(1 / sizes[0] + 1 / sizes[1])
    scores = gaps / np.maximum(errors, 1e-12)
    if scores.max() <= -stdtrit(10 * sum(sizes), _FALSE_ALARM / len(names)):
        return None
    worst = 0 if scores[0] > 4 else int(scores.argmax())
    return f"{names[worst]} averaged {np.mean(one[worst]):.4g} against {np.mean(other[worst]):.4g}"


def _statistics(episodes: Episodes, scores: np.ndarray, names: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    def by_episode(values: np.ndarray) -> np.ndarray:
        return np.round(np.add.reduceat(values, episodes.firsts) / episodes.lengths, 4)

    yield "the return", np.float32(episodes.returns)
    yield "the length of an episode", episodes.lengths
    changes = np.diff(scores, axis=0, prepend=scores[:1]) * (episodes.step_of > 0)[:, None]
    for place, name in enumerate(names):
        yield f"{name}, standardised,", by_episode(scores[:, place])
        yield f"the square of {name}, standardised,", by_episode(scores[:, place] ** 2)
        yield f"the squared change in {name}, standardised,", by_episode(changes[:, place] ** 2)
        for other in range(place):
            yield (
                f"the product of {names[other]} and {name}, standardised,",
                by_episode(scores[:, other] * scores[:, place]),
            )


def _ranks(values: np.ndarray) -> np.ndarray:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[inverse]
