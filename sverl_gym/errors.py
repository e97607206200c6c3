"""The library's errors. Each message says what arrived and what to do about it."""


class SverlError(Exception):
    """Base of every error that the library raises on purpose."""


class InputError(SverlError, ValueError):
    """An argument, agent, env or file that cannot be used as given."""


class RestoreError(SverlError):
    """The env cannot be put into the state that the question needs."""


class ModelError(SverlError):
    """The env has no transition model, or its model disagrees with the env itself."""


class TooLargeError(SverlError):
    """The job is past a stated limit of size."""


class EndlessError(SverlError):
    """An episode never ends, or a return diverges."""


class BudgetError(InputError):
    """A budget too small to give any answer."""
