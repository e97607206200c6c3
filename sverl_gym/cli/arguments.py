"""The commands' options and help. An option that is not given stays None, and the library's default applies."""

import argparse
import ast
import re
from collections.abc import Sequence
from typing import Any

PICKLE_WARNING = (
    "Stable-Baselines3 model and VecNormalize files hold pickles, which can run code when loaded. "
    "Open only files that you trust."
)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_PART_OF_A_STATE = re.compile(r"(?!--|-[a-z]$)[-+.,;\[\]()\s\deE]+")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="sverl",
        description="Find out which observation features a reinforcement-learning agent depends on.",
        epilog=f"Start with `sverl demo`. {PICKLE_WARNING}",
        suggest_on_error=True,
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str, epilog: str | None = None) -> argparse.ArgumentParser:
        usage = f"sverl {name} (FOLDER | MODEL.zip --env ID) [options]" if epilog else None
        sub = commands.add_parser(
            name, help=purpose, description=purpose, usage=usage, epilog=epilog, suggest_on_error=True
        )
        sub.add_argument("--traceback", action="store_true", help="show where an error came from")
        return sub

    explain = command("explain", "Explain a saved Stable-Baselines3 agent.", PICKLE_WARNING)
    _add_agent(explain)
    _add_question(explain)
    _add_method(explain)
    _add_output(explain, ".json, .html, .png, .svg or .pdf")
    compare = command("compare", "Show what one saved agent relies on that another does not.", PICKLE_WARNING)
    compare.usage = "sverl compare A B [C ...] [--env ID] [options]"
    _add_agent(compare, "+")
    _add_question(compare, one_agent=False)
    _add_method(compare)
    _add_output(compare, ".json, .html, .png, .svg or .pdf")
    check = command("check", "Show what is detected about an agent and its env, in seconds.", PICKLE_WARNING)
    _add_agent(check)
    _add_output(check, ".json or .html")
    command("demo", "Explain a bundled CartPole agent, and write sverl-demo.png and sverl-demo.html here.")
    paper = command("paper", "Redraw the SVERL paper's figures, and print our values beside the published ones.")
    paper.add_argument("-o", "--output", default="sverl-paper", metavar="FOLDER", help="default: %(default)s")
    return parser.parse_args(_with_state_joined(argv))


def _add_agent(parser: argparse.ArgumentParser, count: str | None = None) -> None:
    add = parser.add_argument_group("the agent and its env").add_argument
    add("model", metavar="PATH", nargs=count, help="an RL Zoo folder, or a zip file that model.save wrote")
    add("--env", metavar="ID", help="a Gymnasium id, such as CartPole-v1; an RL Zoo folder names its own")
    add("--env-arg", action="append", default=[], type=_pair, metavar="KEY=VALUE", help="for gym.make; may repeat")
    add("--vecnormalize", metavar="FILE", help="the VecNormalize statistics of training, if the folder lacks them")
    add(
        "--import",
        action="append",
        default=[],
        dest="modules",
        metavar="MODULE",
        help="a module or .py file that registers your env, found from the current folder; may repeat",
    )
    add("--algo", help="such as ppo or tqc; needed only if the file does not tell")
    add(
        "--stochastic",
        action="store_const",
        const=False,
        dest="deterministic",
        help="use the agent's stochastic policy, not its deterministic one",
    )
    add("--seed", type=_count, metavar="N", help="seeds the run, and the episode of --step and --episode")


def _add_question(parser: argparse.ArgumentParser, one_agent: bool = True) -> None:
    group = parser.add_argument_group("the question (by default: what is each feature worth overall?)")
    one = group.add_mutually_exclusive_group().add_argument
    one("--state", help="an observation in the sensor's units, such as 0,0,0.1,0.5, or a .npy or .json file with one")
    if one_agent:
        one(
            "--step", type=_count, metavar="N", help="the state at this step of the episode from --seed; the first is 0"
        )
        one("--episode", action="store_true", help="every step of the episode from --seed")
        one(
            "--select",
            type=float,
            nargs="?",
            const=0.95,
            metavar="KEEP",
            help="find the fewest features that keep this share of the gain in return (default: %(const)s)",
        )
        group.add_argument(
            "--fill",
            choices=["learned", "drawn"],
            help="what stands in for the features that --select drops (default: learned)",
        )
    add = group.add_argument
    add(
        "--kind",
        choices=["performance", "policy", "value", "q"],
        help="what to explain (default: performance, or policy for an episode)",
    )
    add("--scope", type=_scope, help="hide features at the state (local), everywhere (global) or for this many steps")
    add("--start", choices=["occupancy", "initial"], help="without a state, where returns start (default: occupancy)")
    add("--effects", action="store_const", const=True, help="also hide and show each feature alone, and test pairs")


def _add_method(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("method and cost").add_argument
    add("--method", choices=["auto", "exact", "sampled"], help="default: auto")
    add(
        "--conditional",
        metavar="NAME",
        help="auto (default), empirical, mixture, neighbours, vae, surrogate or marginal",
    )
    add("--estimator", metavar="NAME", help="auto (default), enumerate, permutation, template, regression or kernel")
    add("--features", type=_features, help="keys, rows, a list of names such as a,b,c, or {'group': [0, 1], ...}")
    add("--budget", type=_count, metavar="N", help="most env steps in rollouts, or evaluations for other kinds")
    add("--tolerance", type=float, metavar="SHARE", help="stop at this standard error, as a share of the top value")
    add("--max-seconds", type=float, metavar="S", help="stop then with the answer so far (default: 300; inf for none)")
    add("--n-states", type=_count, metavar="N", help="how many visited states to collect")
    add("--gamma", type=float, help="the discount (default: 1)")
    add("--horizon", type=_count, metavar="N", help="most steps counted in a return (default: the env's time limit)")
    add("--n-jobs", type=int, metavar="N", help="processes (default: all cores, once that pays)")
    add("--max-envs", type=_count, metavar="N", help="most envs open at once, for heavy simulators")
    add("--device", help="where networks run, such as cuda (default: cpu)")
    add("--no-progress", action="store_const", const=False, dest="progress", help="show no progress bars")


def _add_output(parser: argparse.ArgumentParser, endings: str) -> None:
    purpose = f"also write the result to a file that ends in {endings}; may repeat"
    parser.add_argument("-o", "--output", action="append", default=[], metavar="FILE", help=purpose)


def _with_state_joined(argv: Sequence[str]) -> list[str]:
    """`--state -1 0.5` as one argument, since argparse takes "-1,0.5" for an option and the shell splits at spaces."""
    joined: list[str] = []
    for word in argv:
        last = joined[-1] if joined else ""
        if last == "--state" and not word.startswith("--"):
            joined[-1] += f"={word}"
        elif last.startswith("--state=") and _PART_OF_A_STATE.fullmatch(word):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _literal(text: str) -> Any:
    """A Python value if the text is one, and otherwise the text."""
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError:
        return _WORDS.get(text.lower(), text)


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not key.isidentifier():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as is_slippery=False")
    return key, _literal(value)


def _count(text: str) -> int:
    number = _literal(text)
    if type(number) not in (int, float) or number < 0 or number % 1 != 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up, such as 20000 or 2e4")
    return int(number)


def _scope(text: str) -> str | int:
    if text not in ("local", "global") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not local, global or a number of steps")
    return int(text) if text.isdecimal() else text


def _features(text: str) -> Any:
    value = _literal(text)
    return [name.strip() for name in text.split(",")] if isinstance(value, str) and "," in text else value
