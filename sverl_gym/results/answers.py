"""Results that are measured returns rather than Shapley values."""

from collections.abc import Mapping
from dataclasses import dataclass, field

lazy import pandas

from sverl_gym.results.base import Result
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.summary import NumberFormat, Summary, Table, amount, count, listing

MOST_POINTS = 16


@dataclass(frozen=True, repr=False)
class Evaluation(Result, tag="Evaluation"):
    """The mean return of whole episodes, played with the `hidden` features filled in at every step."""

    mean: float
    stderr: float
    hidden: tuple[str, ...]
    episodes: int | None
    method: str
    notes: tuple[str, ...] = ()

    def summary(self) -> Summary:
        played = f", {count(self.episodes, 'episode')}" if self.episodes else ""
        return Summary(
            f"What does the agent earn with {listing(self.hidden)} hidden?",
            [f"The mean return of an episode is {amount(self.mean, self.stderr)}."],
            [("Method", f"{self.method}{played}."), *(("Note", note) for note in self.notes)],
        )


@dataclass(frozen=True)
class CurvePoint(Frozen):
    """The mean return when only the `kept` features are observed."""

    kept: tuple[str, ...]
    mean: float
    stderr: float


@dataclass(frozen=True, repr=False)
class Selection(Result, tag="Selection"):
    """The smallest set of features found that keeps the share `keep` of the gain over seeing nothing.

    `mean` and `stderr` are the return with only `kept` observed, `target` is the return that it had to reach, and
    `curve` has the best set found at each size.
    """

    kept: tuple[str, ...]
    hidden: tuple[str, ...]
    mean: float
    stderr: float
    keep: float
    target: float
    base_value: float
    full_value: float
    curve: tuple[CurvePoint, ...]
    notes: tuple[str, ...] = ()

    def summary(self) -> Summary:
        write = NumberFormat(self.base_value, self.full_value, self.mean)
        total = len(self.kept) + len(self.hidden)
        verdict = f"Keep {len(self.kept)} of {total}: {listing(self.kept, 30)}. Drop {listing(self.hidden, 30)}."
        earned = (
            f"The agent then earns {write(self.mean, self.stderr)} an episode. It earns {write(self.full_value)} with "
            f"every feature and {write(self.base_value)} with none, so {100 * self.keep:g}% of the gain means "
            f"{write(self.target)}."
        )
        points = sorted(self.curve, key=lambda point: len(point.kept))
        nearest = sorted(range(len(points)), key=lambda index: abs(len(points[index].kept) - len(self.kept)))
        rows = [
            (
                _change(points[i - 1] if i else None, points[i]),
                str(len(points[i].kept)),
                write(points[i].mean, points[i].stderr),
            )
            for i in sorted(nearest[:MOST_POINTS])
        ]
        caveat = (
            "The agent is not retrained. A dropped feature is filled in from the kept ones at every step, as "
            "`masked_env(hidden)` does, so deploy the agent with that fill-in."
        )
        table = [Table(("features", "kept", "return"), rows)] if rows else []
        return Summary(
            "Which features can be dropped?",
            [verdict, earned, *table],
            [("Note", note) for note in (caveat, *self.notes)],
        )

    def to_frame(self) -> pandas.DataFrame:
        """The curve, with a row for each number of features kept."""
        rows = [(len(point.kept), point.kept, point.mean, point.stderr) for point in self.curve]
        return pandas.DataFrame(rows, columns=["size", "kept", "mean", "stderr"]).set_index("size")


def _change(before: CurvePoint | None, point: CurvePoint) -> str:
    """How a set differs from the one before it on the curve."""
    if before is None:
        return listing(point.kept, 3)
    added = [name for name in point.kept if name not in before.kept]
    removed = [name for name in before.kept if name not in point.kept]
    return f"+ {listing(added, 2)}" + (f", without {listing(removed, 2)}" if removed else "")


@dataclass(frozen=True, repr=False)
class CheckReport(Result, tag="CheckReport"):
    """What the library detected about an agent and its env."""

    agent: str
    env: str
    feature_names: tuple[str, ...]
    action_names: tuple[str, ...]
    restore: str | None
    restore_microseconds: float | None
    step_microseconds: float | None
    method: str
    method_reason: str | None
    mean_return: float | None
    return_stderr: float | None
    episodes: int | None
    notes: tuple[str, ...] = ()
    findings: Mapping[str, str] = field(default_factory=dict)
    """What holding the shortcuts against the plain loop showed."""

    def summary(self) -> Summary:
        details = [
            (f"Features ({len(self.feature_names)})", listing(self.feature_names, 20)),
            (f"Actions ({len(self.action_names)})", listing(self.action_names, 20)),
            ("Method", f"{self.method}. {self.method_reason or ''}".strip()),
        ]
        if self.restore:
            cost = f" ({self.restore_microseconds:,.0f} microseconds)" if self.restore_microseconds else ""
            details.append(("Restoring a state", self.restore + cost))
        if self.step_microseconds:
            details.append(("One step", f"{self.step_microseconds:,.0f} microseconds"))
        details += self.findings.items()
        blocks = []
        if self.mean_return is not None:
            played = f" over {count(self.episodes, 'episode')}" if self.episodes else ""
            blocks.append(
                f"The agent's mean return is {amount(self.mean_return, self.return_stderr or 0.0)}{played}. If that is "
                "not what it earned after training, the env or its wrappers differ from those it was trained on."
            )
        return Summary(f"{self.agent} on {self.env}", blocks, details + [("Note", note) for note in self.notes])
