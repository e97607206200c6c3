"""What every benchmark uses: its settings, the pretrained agents, a stopwatch, tables and plots."""

import json
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy from matplotlib.figure import Figure

import sverl_gym as sv

type Curves = Mapping[str, tuple[Sequence[float], Sequence[float]]]


@dataclass(frozen=True)
class Settings:
    quick: bool
    agents: Path | None
    out: Path
    against: Path | None = None

    def table(self, title: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
        """Print a Markdown table, and keep it in the output folder."""
        lines = [header, ["---"] * len(header), *([_cell(value) for value in row] for row in rows)]
        text = f"{title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)
        print(text, flush=True)
        self._path(title, ".md").write_text(text, "utf-8")

    def plot(self, title: str, panels: Mapping[str, Curves], *, cost: str, error: str) -> None:
        """Draw error against cost on logarithmic axes: a panel per problem, a `(costs, errors)` curve per method."""
        columns = min(len(panels), 4)
        rows = -(-len(panels) // columns)
        figure = Figure(figsize=(max(4 * columns, 6), 4.2 * rows + 0.3), layout="constrained")
        figure.suptitle(title)
        for place, (name, curves) in enumerate(panels.items(), start=1):
            ax = figure.add_subplot(rows, columns, place, title=name, xlabel=cost, ylabel=error)
            for label, (costs, errors) in curves.items():
                ax.loglog(costs, errors, marker="o", label=label)
            ax.tick_params(axis="x", which="minor", labelbottom=False)
            ax.legend(fontsize=7, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
        figure.savefig(self._path(title, ".png"), dpi=100)

    def _path(self, title: str, suffix: str) -> Path:
        return self.out / (re.sub(r"\W+", "-", title.lower()).strip("-")[:60] + suffix)


@dataclass(frozen=True)
class Pretrained:
    name: str
    agent: Any
    env: Any
    mean_return: float


def shared_agents(settings: Settings, *names: str) -> Iterator[Pretrained]:
    """The agents of `--agents` whose folder starts with one of `names` (all, without names), each with its env."""
    if settings.agents is None:
        print("Pretrained agents are left out: pass --agents to include them.")
        return
    for entry in json.loads((settings.agents / "index.json").read_text("utf-8")):
        if entry["folder"].startswith(names or ""):
            folder = settings.agents / entry["folder"]
            agent, env = sv.load(
                folder / "model.zip",
                entry["env_id"],
                env_kwargs=entry["env_kwargs"],
                algo=entry["algo"],
                vecnormalize=folder / "vecnormalize.pkl" if entry["needs_vecnormalize"] else None,
            )
            yield Pretrained(entry["folder"], agent, env, entry["mean_return"])


def timed[T](function: Callable[..., T], *args: Any, **kwargs: Any) -> tuple[T, float]:
    """The function's result, and the seconds that it took by the wall clock."""
    began = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - began


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if type(value) is int else str(value)
