"""What each command does, given its parsed arguments."""

import importlib
import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

import sverl_gym as sv
from sverl_gym.cli import outputs
from sverl_gym.cli.state_option import normalized, parse_state
from sverl_gym.errors import InputError, RestoreError, TooLargeError
from sverl_gym.explainer.options import ExplainerOptions, QuestionOptions
from sverl_gym.results import Result
lazy from sverl_agents import cartpole_ppo
lazy from sverl_gym.cli.paper import run

_EXPLAINER_OPTIONS = ExplainerOptions.__optional_keys__
_QUESTION_OPTIONS = QuestionOptions.__optional_keys__ - _EXPLAINER_OPTIONS
_NO_TIME = 1e-9

DEMO_STATE = (0.0, 0.0, 0.1, 0.26)
"""The pole leans right and is falling. The agent recovers from a push to the right, but not from one to the left."""


def explain(arguments: Namespace) -> None:
    paths, question = outputs.writable(arguments.output), _given(arguments, _QUESTION_OPTIONS)
    _refuse_unused(arguments, question)
    state = None if arguments.state is None else parse_state(arguments.state)
    agent, env = _agent_and_env(arguments)
    if state is not None:
        state = normalized(state, env)
    explainer = sv.Explainer(agent, env, **_given(arguments, _EXPLAINER_OPTIONS))
    if arguments.step is not None:
        states = explainer.record(arguments.seed)
        if arguments.step >= len(states):
            last = len(states) - 1
            raise InputError(f"--step is {arguments.step}, but the episode from this seed has steps 0 to {last}.")
        state = states[arguments.step]

    def ask(**limit: Any) -> Result:
        if arguments.episode:
            return explainer.explain_episode(seed=arguments.seed, **question, **limit)
        if arguments.select is not None:
            return explainer.select_features(keep=arguments.select, fill=arguments.fill or "learned", **limit)
        return explainer.explain(state, **question, **limit)

    try:
        result = ask()
    except RestoreError as error:
        advice = " On the command line, use --seed and --step in place of --state." if arguments.state else ""
        raise RestoreError(f"{error}{advice}") from error
    except KeyboardInterrupt:
        with suppress(TooLargeError):  # there is no answer yet
            so_far = ask(max_seconds=_NO_TIME)
            print("Interrupted. The answer so far:\n", file=sys.stderr)
            outputs.show(so_far, paths)
        raise
    outputs.show(result, paths)


def compare(arguments: Namespace) -> None:
    paths, files = outputs.writable(arguments.output), [Path(model) for model in arguments.model]
    if len(files) < 2:
        raise InputError("compare takes two or more agents, as in: sverl compare old.zip new.zip --env CartPole-v1")
    names = [file.stem if file.suffix == ".zip" else file.resolve().name for file in files]
    names = names if len(set(names)) == len(names) else list(map(str, files))
    names = names if len(set(names)) == len(names) else [f"{name} ({place})" for place, name in enumerate(names, 1)]
    agents = {name: _agent_and_env(arguments, model) for name, model in zip(names, arguments.model, strict=True)}
    state = None if arguments.state is None else normalized(parse_state(arguments.state), agents[names[0]][1])
    options = _given(arguments, _EXPLAINER_OPTIONS | _QUESTION_OPTIONS)
    outputs.show(sv.compare(agents, None, state, **options), paths)


def check(arguments: Namespace) -> None:
    paths = outputs.writable(arguments.output, outputs.DOCUMENTS)
    outputs.show(sv.check(*_agent_and_env(arguments), **_given(arguments, ("deterministic", "seed"))), paths)


def demo(_: Namespace) -> None:
    picture, page = outputs.writable(["sverl-demo.png", "sverl-demo.html"])
    print(
        "Explaining a PPO agent for CartPole: first overall, then at a rare state where the pole is falling.",
        flush=True,
    )
    explainer = sv.Explainer(cartpole_ppo(), "CartPole-v1", seed=0)
    figure, results = Figure(figsize=(11, 3), layout="constrained"), []
    for state, ax in zip((None, DEMO_STATE), figure.subplots(1, 2), strict=True):
        results.append(explainer.explain(state))
        print(f"\n{results[-1]}\n", flush=True)
        results[-1].plot(ax=ax)
    outputs.save_picture(figure, picture)
    sv.report(page, *results, title="What does a PPO agent for CartPole depend on?")
    outputs.announce([picture, page])


def paper(arguments: Namespace) -> None:
    run(Path(arguments.output).expanduser())


def _given(arguments: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name, None) is not None}


def _refuse_unused(arguments: Namespace, question: dict[str, Any]) -> None:
    if arguments.step is not None and arguments.seed is None:
        raise InputError("--step needs --seed, which says what episode the step belongs to.")
    if arguments.fill and arguments.select is None:
        raise InputError("--fill says what stands in for the features that --select drops. Add --select.")
    if arguments.select is not None and question:
        raise InputError(f"--{min(question)} has no meaning with --select. Leave one of them out.")


def _agent_and_env(arguments: Namespace, model: str | None = None) -> tuple[Any, Any]:
    importlib.import_module("sverl_envs")
    for name in arguments.modules:
        _import(name)
    options = _given(arguments, ("algo", "vecnormalize"))
    return sv.load(model or arguments.model, arguments.env, env_kwargs=dict(arguments.env_arg), **options)


def _import(name: str) -> None:
    """Import a module or file as a script in the current folder would. Workers inherit the path, and find it too."""
    folders, module = [Path.cwd()], name
    if name.endswith(".py") or "/" in name or os.sep in name:
        path = Path(name).expanduser().resolve()
        if not path.exists():
            raise InputError(f"--import names {path}, which does not exist.")
        folders, module = [path.parent, *folders], path.name.removesuffix(".py")
    sys.path[:0] = map(str, folders)
    try:
        importlib.import_module(module)
    except Exception as error:  # the user's module can raise anything
        raise InputError(f"--import {name} failed in {Path.cwd()}: {type(error).__name__}: {error}") from error
