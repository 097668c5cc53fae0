"""``robustcore evaluate``: try rules against attacks on a round of honest checkpoint files."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from robustcore import aggregate, attacks, rules
from robustcore._cli import stages
from robustcore._cli.messages import name_rejected
from robustcore._cli.options import add_reading_options
from robustcore._extras import needs_extra
from robustcore._outcomes import Rejection
from robustcore._text import printable

if TYPE_CHECKING:
    from robustcore.evaluation import Breakdown, Evaluation

_DESCRIPTION = """\
Add attackers to a round of updates that you trust, search each attack's strength
for the most harm, and report how far each rule ends up from the honest mean.
The files are read into memory. An unusable one is named and left out."""

_EPILOG = f"""\
examples:
  robustcore evaluate -f 4 --plots report honest/*.safetensors
  robustcore evaluate -f 2 --rule fltrust:reference=own.npz --recorded bad.npz honest/*.npz
  robustcore evaluate -f 2 --origin global.npz --rule median --rule nnm+krum \\
      --attack sign-flip --attack gaussian:strength=0.1 --json honest/*.npz

Write settings as NAME:KEY=VALUE,KEY=VALUE. Those in brackets are optional, and f
comes from -f.

rules:
{stages.list_stages(rules.RULES)}

steps:
{stages.list_stages(rules.STEPS)}

attacks (a strength, direction or client that is left out is searched):
{stages.list_stages(attacks.ATTACKS)}

exit status: 0 the evaluation ran, whatever it found; 2 an error; 130 interrupted."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="try rules against attacks on your own honest updates",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="one for each honest client, as for aggregate")
    add("-f", type=int, required=True, help="attackers to add to the honest clients")
    add(
        "--rule",
        action="append",
        metavar="[STEP+]RULE",
        help="a rule to try, after any steps; repeat it for more (default: the mean, the six "
        "classic rules, nnm+trimmed-mean and tempered-mean)",
    )
    add("--attack", action="append", help="an attack; repeat it for more (default: each kind)")
    add(
        "--recorded",
        action="append",
        metavar="PATH",
        help="a hostile update of your own; repeat it for more. Together they are one attack",
    )
    add("--origin", metavar="PATH", help="the global model, if the files hold full weights")
    add_reading_options(parser)
    add("--seed", type=int, default=0, help="for random attacks (default: %(default)s)")
    add(
        "--breakdown",
        action="store_true",
        help="also try hostile shares from 0 to 55%%, which takes several times as long",
    )
    add(
        "--plots",
        type=Path,
        metavar="DIR",
        help="save attacks.png and breakdown.png in this folder; implies --breakdown",
    )
    add("--json", action="store_true", help="print the results as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from robustcore import evaluation
    from robustcore._files import open_updates

    f, folder = arguments.f, arguments.plots
    # Whatever would fail at the end of a long run fails now.
    with needs_extra("evaluation"):
        if not arguments.json:
            import_module("rich")
        if folder:
            import_module("matplotlib")

    with ExitStack() as files:

        def read(path: str) -> Any:
            (update,) = files.enter_context(open_updates([path], arguments.key)).values()
            if isinstance(update, Rejection):
                raise ValueError(f"{path} is unusable: {update}")
            return update

        chosen = [_attack(text) for text in arguments.attack or ()]
        if arguments.recorded:
            chosen.append(attacks.Recorded(map(read, arguments.recorded)))
        options = {
            "rules": arguments.rule and [_chain(text, f, read) for text in arguments.rule],
            "attacks": chosen or None,
            "origin": None if arguments.origin is None else read(arguments.origin),
            "statistics": arguments.statistics,
            "seed": arguments.seed,
        }
        updates = files.enter_context(open_updates(arguments.paths, arguments.key))
        if folder:
            folder.mkdir(parents=True, exist_ok=True)
        # The cheapest rule finds the files that any rule would reject.
        rejected = aggregate(updates, rules.Mean(), statistics=arguments.statistics).rejected
        name_rejected(rejected)
        honest = {path: update for path, update in updates.items() if path not in rejected}

        found, swept = evaluation.evaluate(honest, f, **options), None
        if not arguments.json:
            print(found, flush=True)
        if folder:
            found.plot(folder / "attacks.png")
        if folder or arguments.breakdown:
            swept = evaluation.breakdown(honest, **options)

    if swept and folder:
        swept.plot(folder / "breakdown.png")
        print(f"Saved attacks.png and breakdown.png in {printable(str(folder))}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(_document(found, swept, rejected), indent=2, allow_nan=False))
    elif swept:
        print(f"\n{swept}")
    return 0


def _chain(text: str, f: int, read: Callable[[str], Any]) -> list[rules.Step | rules.Rule]:
    *steps, last = stages.BETWEEN_STAGES.split(text)
    rule = stages.parse_rule(last, f)
    rule = rule._with_points({name: read(path) for name, path in rule._points().items()})
    return [*(stages.parse_step(step, f) for step in steps), rule]


def _attack(text: str) -> attacks.Attack:
    return stages.parse(text, None, attacks.ATTACKS, "attack")


def _document(
    found: Evaluation, swept: Breakdown | None, rejected: dict[Any, Rejection]
) -> dict[str, Any]:
    return {
        "clients": found.clients,
        "rejected": {
            path: {"kind": why.kind, "reason": str(why)} for path, why in rejected.items()
        },
        "f": found.f,
        "d": found.d,
        "spread": found.spread,
        "skipped": found.skipped,
        "rows": found.rows(),
        "client_rows": found.client_rows(),
        "breakdown": None if swept is None else swept.rows(),
    }
