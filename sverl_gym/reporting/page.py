"""Filling in the report's template."""

import base64
import io
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

lazy from jinja2 import Environment, StrictUndefined

from sverl_gym.errors import InputError
from sverl_gym.files import replacing
from sverl_gym.results import EpisodeExplanation, Explanation, Result
from sverl_gym.results.summary import prose
lazy from sverl_gym import plots

DOTS_PER_INCH = 120


def report(path: str | os.PathLike[str], *results: Result, title: str = "What does the agent depend on?") -> Path:
    """Write the results' answers, plots, errors and settings as one self-contained page, and return its path."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"The path comes first, as in report('report.html', result); got {type(path).__name__}.")
    if not results or not all(isinstance(result, Result) for result in results):
        got = ", ".join(type(result).__name__ for result in results) or "none"
        raise InputError(f"Pass one or more results after the path, as in report(path, *results); got {got}.")
    source = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    with replacing(path) as file:
        file.write(template.render(title=title, sections=[_section(result) for result in results]).encode())
    return Path(path).expanduser()


def _section(result: Result) -> dict[str, Any]:
    pictures = {}
    for kind in plots.suited_kinds(result):
        png = io.BytesIO()
        plots.figure(result, kind).savefig(png, format="png", dpi=DOTS_PER_INCH)
        pictures[kind] = base64.b64encode(png.getvalue()).decode()
    return {"summary": result.summary(), "pictures": pictures, "records": _records(result)}


def _records(result: Result) -> dict[str, dict[str, str]]:
    """An explanation's settings, cost and diagnostics, as escaped HTML."""
    result = result.explanation if isinstance(result, EpisodeExplanation) else result
    if not isinstance(result, Explanation):
        return {}
    records = {"Settings": result.settings, "Cost": result.cost, "Diagnostics": result.diagnostics}
    return {
        name: {key: prose(_text(value), result.feature_names) for key, value in record.items()}
        for name, record in records.items()
        if record
    }


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_text(item)}" for key, item in value.items())
    return f"{value:.6g}" if isinstance(value, float) else str(value)
