"""Words and numbers that the tables and the plots share."""

import math
import textwrap

from robustcore._text import printable
from robustcore.evaluation._defence import Outcome

UNIT = "distance from the honest mean, in honest spreads"


def error_text(outcome: Outcome, unbounded: str = "inf") -> str:
    if outcome.unbounded:
        return unbounded
    if math.isnan(outcome.error):
        return "refused"
    return f"{outcome.error:.2f}" if outcome.error < 99.995 else f"{outcome.error:.3g}"


def heading(label: str, width: int) -> str:
    """An attack's label on short lines."""
    words = printable(label).replace("_", " ").replace("(", " (")
    return textwrap.fill(words, width, break_long_words=False)


def tuning(retuned: bool) -> str:
    if retuned:
        return "Each rule's f is the number of attackers, or the most that the rule accepts."
    return "Each rule keeps its own f."
