"""``robustcore history``: what each client did in each round of a run."""

import argparse
import json
from typing import Any

import robustcore as rc
from robustcore._text import as_json

_DESCRIPTION = """\
Show what each client did in each finished round of a Coordinator's run, even while it goes on.
The figures are evidence, not verdicts: large honest sites often stand out most."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "history",
        help="show what each client did in each round of a run",
        description=_DESCRIPTION,
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="FOLDER", help="the Coordinator's folder")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print the rows as JSON")
    forms.add_argument("--csv", action="store_true", help="print the rows as CSV")
    parser.add_argument("--plot", metavar="PATH", help="also draw clients by rounds in this file")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    history = rc.History.read(arguments.folder)
    if arguments.plot:
        history.plot(arguments.plot)
    if arguments.json:
        print(json.dumps(as_json(history._rows_with_text_ids()), indent=2))
    elif arguments.csv:
        print(history.to_csv(), end="")
    else:
        print(history)
    return 0
