"""Results that are measured returns rather than Shapley values."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from sverl_gym.results.base import Result
from sverl_gym.results.summary import Summary, amount, count, listing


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
