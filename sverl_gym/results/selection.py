"""Which features can be dropped, and what the agent then earns."""

from dataclasses import dataclass, field

import numpy as np
lazy import pandas

from sverl_gym.results.base import Result
from sverl_gym.results.filler import Filler
from sverl_gym.results.frozen import Frozen
from sverl_gym.results.storage import PACKED
from sverl_gym.results.summary import NumberFormat, Summary, Table, listing

MOST_POINTS = 16
CUT_SHORT = "`max_seconds` ended the search early, so a smaller set may do. With more time, the same call gets further."


@dataclass(frozen=True)
class CurvePoint(Frozen):
    """The mean return when only the `kept` features are observed."""

    kept: tuple[str, ...]
    mean: float
    stderr: float


@dataclass(frozen=True)
class Rejection(Frozen):
    """A smaller set that was turned down: its mean return, and by how much that cleared the target."""

    hidden: tuple[str, ...]
    mean: float
    margin: float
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
    filler: Filler | None = field(default=None, compare=False)
    """With `fill="learned"`, what stands in for the hidden features."""
    returns: np.ndarray | None = field(default=None, metadata=PACKED, compare=False)
    full_returns: np.ndarray | None = field(default=None, metadata=PACKED, compare=False)
    """The returns of fresh episodes with only `kept` observed, and of the same ones with everything."""
    constant_fill: CurvePoint | None = None
    """The return if the hidden features are simply held at their means."""
    rejected: tuple[Rejection, ...] = ()
    """The nearest in size comes first."""

    def summary(self) -> Summary:
        write = NumberFormat(self.base_value, self.full_value, self.mean)
        none = "all held at their means" if self.filler else "none"
        total = len(self.kept) + len(self.hidden)
        verdict = f"Keep {len(self.kept)} of {total}: {listing(self.kept, 30)}. Drop {listing(self.hidden, 30)}."
        hurried = [note for note in self.notes if note == CUT_SHORT]
        earned = (
            f"The agent then earns {write(self.mean, self.stderr)} an episode. It earns {write(self.full_value)} with "
            f"every feature and {write(self.base_value)} with {none}, so {100 * self.keep:g}% of the gain means "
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
        how = "`filler(observation)` or `filler.wrap(env)`" if self.filler else "`sv.MaskFeatures`"
        caveat = f"The agent is not retrained. To fill in the dropped features, deploy it behind {how}."
        caveat += " It goes after the normaliser." if self.filler and self.filler.reader.normalized else ""
        table = [Table(("features", "kept", "return"), rows)] if rows else []
        return Summary(
            "Which features can be dropped?",
            [" ".join([*hurried, verdict]), earned, *self._risks(write), *table],
            [("Note", note) for note in (caveat, *self.notes) if note not in hurried],
        )

    def _risks(self, write: NumberFormat) -> list[str]:
        risks = []
        if self.hidden and self.returns is not None and self.full_returns is not None:
            (low, worst), (full_low, full_worst) = (
                map(write, np.quantile(returns, [0.1, 0])) for returns in (self.returns, self.full_returns)
            )
            risks.append(
                f"The worst of {len(self.returns):,} episodes earned {worst}, and one in ten {low} or less. With "
                f"every feature, that is {full_worst} and {full_low}."
            )
        if self.hidden and (constant := self.constant_fill):
            risks.append(
                f"With the dropped features held at their means, it earns {write(constant.mean, constant.stderr)}."
            )
        for one in self.rejected[:1]:
            more = [name for name in one.hidden if name not in self.hidden]
            back = [name for name in self.hidden if name not in one.hidden]
            change = f"Dropping {listing(more, 6)}" + (f" in place of {listing(back, 6)}" if back else " as well")
            gap = write(abs(one.margin), one.stderr)
            why = f"misses the target by {gap}" if one.margin < 0 else f"clears the target by only {gap}"
            risks.append(f"{change} was turned down: it earns {write(one.mean)}, and in its trial {why}.")
        return [" ".join(risks)] if risks else []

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
