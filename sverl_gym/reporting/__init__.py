"""One HTML page, which works offline, from any mix of results."""

from sverl_gym.reporting.page import report

__all__ = ["report"]
