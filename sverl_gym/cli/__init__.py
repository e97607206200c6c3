"""The `sverl` command. Nothing heavy is imported until the arguments have been read."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from sverl_gym.cli.arguments import parse
from sverl_gym.errors import SverlError
lazy from sverl_gym.cli import commands

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 0, or 1 after an error, 2 after wrong usage and 130 after Ctrl-C."""
    arguments = parse(sys.argv[1:] if argv is None else argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print("sverl: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:  # a user's env or agent can raise anything
        if arguments.traceback:
            raise
        unexpected = f"{type(error).__name__}: {error} (Add --traceback to see where.)"
        print(f"sverl: error: {error if isinstance(error, SverlError | OSError) else unexpected}", file=sys.stderr)
        return 1
    return 0


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"sverl: warning: {message}", file=sys.stderr)
