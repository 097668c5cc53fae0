"""The ``robustcore`` command. Each subcommand is a module with ``add_parser``."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from robustcore import __version__
from robustcore._cli import aggregate, check, demo, evaluate, history
from robustcore._cli.messages import tell

_FAILED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return the exit status."""
    parser = argparse.ArgumentParser(
        prog="robustcore", description="Byzantine-robust aggregation for federated learning."
    )
    parser.add_argument("--version", action="version", version=f"robustcore {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (demo, aggregate, history, evaluate, check):
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that the terminal's encoding lacks must not fail a command that has worked.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again on flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (ValueError, TypeError, OSError, ImportError, MemoryError) as error:
        tell(f"error: {str(error) or repr(error)}")
        return _FAILED
    except KeyboardInterrupt:
        tell("interrupted")
        return _INTERRUPTED
