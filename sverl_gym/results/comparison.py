"""Several agents' explanations of one question, side by side."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import pandas

from sverl_gym.errors import InputError
from sverl_gym.results import wording
from sverl_gym.results.base import Result
from sverl_gym.results.explanation import QUANTITIES, Explanation
from sverl_gym.results.summary import NumberFormat, Summary, Table, listing
from sverl_gym.shapley.estimates import standard_error

type Name = str | int
_MOST_COLUMNS = 5


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result, tag="Comparison"):
    """What `sv.compare` gives, by the agents' names, and what `ExplainCallback` keeps, by training step."""

    names: tuple[str | int, ...]
    explanations: tuple[Explanation, ...]
    over_training: bool = False
    """Whether the names are training steps."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.names) != len(self.explanations) or len({one.feature_names for one in self.explanations}) > 1:
            raise InputError("A comparison takes one explanation for each name, all of the same features.")

    def __len__(self) -> int:
        return len(self.names)

    @property
    def feature_names(self) -> tuple[str, ...]:
        return self.explanations[0].feature_names if self.explanations else ()

    @property
    def results(self) -> Mapping[Any, Explanation]:
        return frozendict(zip(self.names, self.explanations, strict=True))

    @property
    def shares(self) -> Mapping[Any, np.ndarray]:
        """For each name, each feature's part `(n_features,)` of the total size of the values. They add up to 1."""
        return frozendict({name: self.share(name).values for name in self.names})

    def worth(self, name: Name) -> Explanation:
        """One number for each feature: its value or, where there are several or they cancel, their mean size."""
        result = self._result(name)
        if result.at_states is None and result.output_names is None:
            return result
        result = result.at_states or result
        axes = (*[-result.values.ndim] * result.many, *[-1] * (result.output_names is not None))
        title = f"How large are the values of {self.label(name)}?"
        return _mapped(result, lambda values: np.abs(values).mean(axis=axes), title)

    def share(self, name: Name) -> Explanation:
        """`shares[name]`, with its errors."""

        def shares(values: np.ndarray) -> np.ndarray:
            total = np.abs(values).sum(axis=-1, keepdims=True)
            return np.abs(values) / np.where(total > 0, total, 1)

        return _mapped(self.worth(name), shares, f"What is each feature's share for {self.label(name)}?")

    def difference(self, name: Name, other: Name, *, shares: bool = False) -> Explanation:
        """The values of `name` less those of `other`, or the same for shares. The luck they share has cancelled."""
        first, second = (
            self.share(one) if shares else self.worth(one) if self._result(one).at_states else self._result(one)
            for one in (name, other)
        )
        fields: dict[str, Any] = {"model_shift": first.model_shift - second.model_shift}
        for value, error, deviations in QUANTITIES:
            ours, theirs = getattr(first, deviations), getattr(second, deviations)
            parts = [part for part in (ours, None if theirs is None else -theirs) if part is not None]
            paired = (
                len(parts) == 2 and ours.shape == theirs.shape and first.settings["seed"] == second.settings["seed"]
            )
            joined = parts[0] + parts[1] if paired else np.concatenate(parts) if parts else None
            fields |= {value: getattr(first, value) - getattr(second, value), deviations: joined}
            fields[error] = (
                np.hypot(getattr(first, error), getattr(second, error)) if joined is None else standard_error(joined)
            )
        label = f"How do the features' {'shares' if shares else 'values'} differ: {name} minus {other}?"
        settings = {key: value for key, value in first.settings.items() if second.settings.get(key) == value}
        method = "exact" if first.method == second.method == "exact" else "sampled"
        fields |= {"effects": None, "wider": None, "action": None, "cost": {}, "diagnostics": {}, "notes": ()}
        return replace(first, method=method, settings={**settings, "title": label}, **fields)

    def to_frame(self) -> pandas.DataFrame:
        """A row for each name and feature."""
        rows = [
            (name, *row)
            for name, worth, share in zip(
                self.names, map(self.worth, self.names), map(self.share, self.names), strict=True
            )
            for row in zip(self.feature_names, worth.values, worth.error, share.values, share.error, strict=True)
        ]
        key = "step" if self.over_training else "agent"
        return pandas.DataFrame(rows, columns=[key, "feature", "value", "error", "share", "share_error"]).set_index(
            [key, "feature"]
        )

    def leading(self, most: int) -> np.ndarray:
        """The features with the largest share under any name."""
        return np.argsort(-np.max(list(self.shares.values()), axis=0), kind="stable")[:most]

    def summary(self) -> Summary:
        if not self.names:
            return Summary("What does the agent rely on as it learns?", ["No checkpoint has been explained yet."])
        shown = [
            self.names[place] for place in np.unique(np.linspace(0, len(self) - 1, _MOST_COLUMNS).round()).astype(int)
        ]
        worths, shares = [self.worth(name) for name in shown], [self.share(name).values for name in shown]
        write = NumberFormat(*(one.values for one in worths), digits=3)
        rows = [
            (
                self.feature_names[i],
                *(f"{write(w.values[i], w.error[i])} ({s[i]:.0%})" for w, s in zip(worths, shares, strict=True)),
            )
            for i in self.leading(wording.MOST_ROWS)
        ]
        if (first := self.explanations[0]).kind == "performance":
            write = NumberFormat([one.full_value for one in worths])
            rows.append(("(return with all)", *(write(one.full_value, one.full_stderr) for one in worths)))
        labels = [self.label(name) for name in shown]
        size = "value" if worths[0] is first else "mean |value|"
        blocks: list[str | Table] = [
            f"Each feature's {size} in {wording.quantity(first)}, with both errors, and its share of the total:",
            Table(("feature", *labels), rows),
            *(self._changes(name, self.names[0]) for name in (shown[1:][-1:] if self.over_training else shown[1:])),
        ]
        title = (
            "What does the agent rely on as it learns?" if self.over_training else f"What do {listing(labels)} rely on?"
        )
        notes = dict.fromkeys(note for one in self.explanations for note in one.notes)
        methods = [(self.label(name), dict(wording.details(self._result(name)))["Method"]) for name in shown]
        return Summary(title, blocks, [*methods, *(("Note", note) for note in notes)])

    def label(self, name: Name) -> str:
        return f"step {name:,}" if self.over_training else str(name)

    def _changes(self, name: Name, other: Name) -> str:
        shares, names = self.difference(name, other, shares=True), self.feature_names
        values = replace(self, explanations=tuple(map(self.worth, self.names))).difference(name, other)

        def moved(change: Explanation, unit: str) -> str:
            write, sure = (
                NumberFormat(change.values * (100 if unit else 1), digits=2 + (not unit)),
                change.significant(),
            )
            order = [index for index in np.argsort(-np.abs(change.values)) if sure[index]]
            factor = 100 if unit else 1
            return listing(
                [
                    f"{names[i]} by {write(factor * change.values[i], factor * change.error[i], '+')}{unit}"
                    for i in order
                ],
                4,
            )

        opening = f"From {self.label(other)} to {self.label(name)}"
        if not values.significant().any() and not shares.significant().any():
            return f"{opening}, no value or share differs."
        in_values = f"these values move: {moved(values, '')}" if values.significant().any() else "no value moves"
        in_shares = f"These shares move: {moved(shares, ' points')}" if shares.significant().any() else "No share moves"
        return f"{opening}, {in_values}. {in_shares}."

    def _result(self, name: Name) -> Explanation:
        if name not in self.names:
            raise InputError(
                f"There is no {name!r} in this comparison. It holds {listing(list(map(repr, self.names)))}."
            )
        return self.explanations[self.names.index(name)]


def _mapped(result: Explanation, function: Callable[[np.ndarray], np.ndarray], title: str) -> Explanation:
    """`function` of the values, from their shape (and any leading axes) to one number for each feature, with errors."""
    values = function(result.values)
    deviations = None if result.deviations is None else _through(function, result.values, result.deviations)
    return Explanation(
        values=values,
        stderr=0.0 * values if deviations is None else standard_error(deviations),
        deviations=deviations,
        model_shift=function(result.values + result.model_shift) - values,
        base_value=0.0,
        full_value=values.sum(),
        feature_names=result.feature_names,
        method=result.method,
        kind="game",
        settings={**result.settings, "title": title},
    )


def _through(function: Callable[[np.ndarray], np.ndarray], values: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """How each deviation moves the function. It is linear only very near the values, so a small step is scaled up."""
    return (function(values + 1e-3 * deviations) - function(values)) / 1e-3
