"""Comparing agents: the same question, with the same seeds, for each."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from sverl_gym.errors import InputError
from sverl_gym.explainer.explainer import Explainer, split_options
from sverl_gym.explainer.options import AllOptions, Options
from sverl_gym.explainer.typical_states import require_sizes
from sverl_gym.results import Comparison
from sverl_gym.run import Run


def compare(agents: Mapping[str, Any], env: Any = None, state: Any = None, **options: Unpack[AllOptions]) -> Comparison:
    """What each of several agents relies on, and how that differs. It takes the options of `explain`.

    Args:
        agents: by name. An agent that needs its own env, as one with a normaliser does, comes as `(agent, env)`.
        options: `budget` is for each agent, and `max_seconds` for them all.
    """
    if not isinstance(agents, Mapping) or len(agents) < 2 or not all(isinstance(name, str | int) for name in agents):
        got = (
            f"{len(agents)} under {list(agents)!r:.80}" if isinstance(agents, Mapping) else f"a {type(agents).__name__}"
        )
        raise InputError(f'compare takes two or more agents by name, as in {{"old": a, "new": b}}; got {got}.')
    fixed, asked = split_options(options, state is not None, "compare")
    checked = Options.read(fixed)
    explainers = {}
    for name, given in agents.items():
        agent, own = given if isinstance(given, tuple) and len(given) == 2 else (given, env)
        if own is None:
            raise InputError(f"{name!r} has no env. Pass one after the agents, or give it as (agent, env).")
        explainers[name] = Explainer(agent, own, **{**fixed, "seed": checked.seed})
    (first, names), *others = ((name, one.feature_names) for name, one in explainers.items())
    if (odd := next((name for name, theirs in others if theirs != names), None)) is not None:
        raise InputError(
            f"{first!r} and {odd!r} see different features ({len(names)} and {len(explainers[odd].feature_names)}), so "
            "their values cannot be set side by side. Name or group them alike with features=."
        )
    units = [np.array([one._problem.units.scale, one._problem.units.offset]) for one in explainers.values()]
    if (state is not None or checked.states is not None) and not all(np.array_equal(one, units[0]) for one in units):
        raise InputError(
            "The agents' envs normalise differently, so the same observation would be a different state to each. "
            "Leave out the state and states=, to compare them overall."
        )
    results = []
    with Run(checked.seconds(asked)).active() as run:
        for name in agents:
            seconds, run.parts_left = max(run.seconds_left / len(explainers), 1e-9), len(explainers) - 1
            results.append(explainers.pop(name).explain(state, **{**asked, "max_seconds": seconds}))
            require_sizes(results[-1])
    return Comparison(tuple(agents), tuple(results))
