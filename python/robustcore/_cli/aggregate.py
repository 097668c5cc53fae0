"""``robustcore aggregate``: one round over clients' checkpoint files."""

import argparse
import json
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import robustcore as rc
from robustcore._cli.messages import name_rejected, tell
from robustcore._cli.options import add_reading_options
from robustcore._cli.stages import convert, list_stages, parse_rule, parse_step
from robustcore._outcomes import describe_rejections
from robustcore._text import printable
from robustcore._weights import Weights

_DESCRIPTION = """\
Combine clients' checkpoints by a robust rule, without loading them into memory.
A file that cannot be used is a rejected client: it is named on standard error,
and the rule runs on the others."""

_EPILOG = """\
rules, with their settings ([optional]):
{rules}

steps:
{steps}

examples:
  robustcore aggregate --rule bulyan -f 2 -o global.safetensors client*.safetensors
  robustcore aggregate --rule tempered_mean -f 3 --like last.pt -o global.pt round7/*
  robustcore aggregate --rule multi-krum:m=5 -f 2 --json -o global.npz *.pt
  robustcore aggregate --rule fltrust:reference=own.pt --origin last.pt -o new.pt site*.pt

exit status: 0 the output was written, even if clients were rejected;
2 an error, with any earlier output left whole; 130 interrupted."""


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "aggregate",
        help="combine clients' checkpoint files by a robust rule",
        description=_DESCRIPTION,
        epilog=_EPILOG.format(rules=list_stages(rc.rules.RULES), steps=list_stages(rc.rules.STEPS)),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "paths",
        nargs="+",
        metavar="PATH",
        help="one for each client: .safetensors, .npy, .npz, .pt, .pth, .bin, .ckpt, or a folder "
        "from save_pretrained; formats may be mixed",
    )
    add("--rule", required=True, help="NAME or NAME:KEY=VALUE,... from the list below")
    add("-f", type=int, help="how many clients may be faulty, for the rule and each step")
    add(
        "-o",
        "--out",
        "--output",
        required=True,
        metavar="PATH",
        help="where to write the result; its extension names the format, or a final slash a folder "
        "for from_pretrained",
    )
    add(
        "--pre",
        action="append",
        default=[],
        metavar="STEP",
        help="a step before the rule, written as a rule is; may be repeated",
    )
    add("--like", metavar="PATH", help="a model that the clients must fit (default: the majority)")
    add("--origin", metavar="PATH", help="the model from which norms are measured (default: zero)")
    add("--weights", metavar="W,W,...", help="the clients' weights, in the order of their paths")
    add(
        "--invalid",
        choices=rc._core.POLICIES,
        default="reject",
        help="go on without an unusable file, fail, or put zeros in its place "
        "(default: %(default)s)",
    )
    add_reading_options(parser)
    add("--json", action="store_true", help="print the summary as JSON")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    rule = parse_rule(arguments.rule, arguments.f)
    steps = [parse_step(text, arguments.f) for text in arguments.pre]
    typed = arguments.weights
    weights = None if typed is None else convert("--weights", Weights, typed)
    start = time.perf_counter()
    try:
        with (
            _stopping_cleanly(),
            _progress_bar() as progress,
            warnings.catch_warnings(record=True) as caught,
        ):
            result = rc.aggregate_files(
                arguments.paths,
                rule,
                arguments.out,
                pre=steps,
                like=arguments.like,
                origin=arguments.origin,
                weights=weights,
                invalid=arguments.invalid,
                statistics=arguments.statistics,
                key=arguments.key,
                progress=progress,
            )
    except rc.TooManyFaultsError as error:
        # Its own message names only the first few, and all on one line.
        name_rejected(error.rejected)
        named = f" ({describe_rejections(error.rejected)})"
        raise ValueError(str(error).removesuffix(named)) from None
    seconds = time.perf_counter() - start
    name_rejected(result.rejected)
    for warning in caught:
        tell(f"warning: {warning.message}")
    if result.converged is False:
        tell(f"warning: {result.caveat}")
    summary = {
        "output": arguments.out,
        **(outcome := result.to_dict()),
        "parameters": outcome["rule"]["parameters"],
        "rule": rule.name,
        "pre": [step.name for step in steps],
        "clients": arguments.paths,
        "seconds": round(seconds, 3),
    }
    print(json.dumps(summary, indent=2) if arguments.json else _as_text(summary))
    return 0


def _as_text(summary: dict[str, Any]) -> str:
    """Who was selected, best first, who was left out, and who was rejected."""
    rejected, selected, scores = summary["rejected"], summary["selected"], summary["scores"] or {}
    accepted = [path for path in summary["clients"] if path not in rejected]
    if selected is None:
        groups = {"used": accepted}
    else:
        kept = set(selected)
        groups = {"selected": selected, "left out": [p for p in accepted if p not in kept]}
    groups["rejected"] = list(rejected)
    pipeline = " then ".join([*summary["pre"], summary["rule"]])
    counts = ", ".join(f"{name}={summary[name]}" for name in "nf" if summary[name] is not None)
    lines = [f"Wrote {summary['output']} by {pipeline} ({counts}) in {summary['seconds']:.2f} s."]
    for title, paths in groups.items():
        if paths:
            lines.append(f"{len(paths)} {title}:")
        for path in paths:
            score = math.inf if scores.get(path) is None else scores[path]
            lines.append(f"  {path}  (score {score:.6g})" if path in scores else f"  {path}")
    return "\n".join(map(printable, lines))


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Treat a scheduler's SIGTERM as Ctrl-C, so that scratch files are removed."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    if not (sys.stderr.isatty() and find_spec("rich")):
        yield None
        return
    from rich import console, progress

    columns = progress.TextColumn("{task.description}"), progress.BarColumn()
    with progress.Progress(
        *columns,
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
    ) as bars:
        tasks: dict[str, progress.TaskID] = {}

        def show(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                for task in tasks.values():
                    bars.update(task, total=1, completed=1)
                # A stage of one step has no fraction to show, so its bar pulses.
                tasks[stage] = bars.add_task(stage, total=total if total > 1 else None)
            bars.update(tasks[stage], completed=done)

        yield show
