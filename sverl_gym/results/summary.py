"""Sentences and tables, laid out for a console or as HTML."""

import math
import re
import sys
import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

WIDTH = 100


@dataclass(frozen=True)
class Table:
    """Rows of text. The first column holds names, and the others numbers."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def text(self) -> str:
        lines = [[printable(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

        def padded(place: int, cell: str) -> str:
            gap = " " * (widths[place] - _width(cell))
            return gap + cell if place else cell + gap

        return "\n".join("  " + "   ".join(padded(*cell) for cell in enumerate(line)).rstrip() for line in lines)

    def html(self) -> str:
        head = "".join(_tag("th", cell) for cell in self.header)
        body = "".join("<tr>" + "".join(_tag("td", cell) for cell in row) + "</tr>" for row in self.rows)
        return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


@dataclass(frozen=True)
class Summary:
    """A question, its answer in paragraphs and tables, and labelled details."""

    title: str
    blocks: Sequence[str | Table]
    details: Sequence[tuple[str, str]] = field(default=())

    def text(self) -> str:
        parts = [_wrap(block) if isinstance(block, str) else block.text() for block in (self.title, *self.blocks)]
        details = "\n".join(_wrap(f"{label}: {text}", indent="  ") for label, text in self.details)
        return "\n\n".join(filter(None, [*parts, details]))

    def html(self, heading: str = "h3") -> str:
        """A fragment of HTML, in which all text is escaped."""
        tables = [block for block in self.blocks if isinstance(block, Table)]
        names = [cell for table in tables for row in (table.header, *table.rows) for cell in row]
        blocks = "".join(
            f"<p>{prose(part, names)}</p>" if isinstance(part, str) else part.html() for part in self.blocks
        )
        details = "".join(f"{_tag('dt', label)}<dd>{prose(text, names)}</dd>" for label, text in self.details)
        # The classes keep a notebook's MathJax away from names that contain "$".
        classes = "sverl tex2jax_ignore mathjax_ignore"
        return f'<div class="{classes}">{_tag(heading, self.title)}{blocks}<dl>{details}</dl></div>'


def prose(text: str, names: Sequence[str] = ()) -> str:
    """A sentence as escaped HTML, with what it has between backticks as code. Backticks in `names` stay as they are."""
    kept = [re.escape(name) for name in sorted(names, key=len, reverse=True) if "`" in name]
    pattern = "|".join([*kept, r"(?<![\w`])`(?P<code>[^`]+)`(?![\w`])", "[^`]"])
    html = re.sub(pattern, lambda match: _tag("code", match["code"]) if match["code"] else escape(match[0]), text)
    return html.replace(" +/- ", " &plusmn; ")


def printable(text: str) -> str:
    """`text` with an escape in place of each character that the console cannot show, or would act on."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class NumberFormat:
    """Writes numbers to the decimal place that gives the largest of `arrays` that many `digits`."""

    def __init__(self, *arrays: ArrayLike, digits: int = 4) -> None:
        sizes = np.abs(np.concatenate([np.ravel(array) for array in arrays]))
        largest = sizes[np.isfinite(sizes)].max(initial=0) or 1.0
        decimals = max(0, digits - 1 - math.floor(math.log10(largest)))
        fixed = 1e-4 <= largest < 1e9
        self._spec = f"z,.{decimals}f" if fixed else f"z.{digits - 1}e"
        self._last_place = 10.0**-decimals if fixed else 0.0

    def __call__(self, value: Any, error: Any = 0.0, sign: str = "") -> str:
        text = format(value, sign + self._spec)
        return f"{text} +/- {self.error(error)}" if error > 1e-6 * self._last_place else text

    def error(self, error: float) -> str:
        """A standard error. One that is too small for the last place is rounded up, so as not to read as exact."""
        return self(max(error, self._last_place) if error > 1e-6 * self._last_place else error)


def amount(value: float, error: float = 0.0) -> str:
    """One number, with its standard error if it has one."""
    return NumberFormat(value, error)(value, error)


def listing(names: Sequence[str], most: int = 12) -> str:
    """Names as a phrase, such as "a, b and c". Past `most`, the rest are counted."""
    names = [*names[:most], f"{len(names) - most} more"] if len(names) > most + 1 else list(names)
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names) or "nothing"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _width(text: str) -> int:
    """The columns that the text takes in a console, where Chinese, Japanese and Korean characters take two."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _wrap(text: str, indent: str = "") -> str:
    # No-break spaces keep a number and its error on one line.
    joined = printable(text).replace(" +/- ", "\xa0+/-\xa0")
    lines = textwrap.fill(joined, WIDTH, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return lines.replace("\xa0", " ")


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text).replace(' +/- ', ' &plusmn; ')}</{name}>"
