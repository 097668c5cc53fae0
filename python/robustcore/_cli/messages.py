"""What subcommands say on standard error."""

import sys
from typing import Any

from robustcore._outcomes import Rejection
from robustcore._text import printable


def tell(message: str) -> None:
    print(f"robustcore: {printable(message)}", file=sys.stderr)


def name_rejected(rejected: dict[Any, Rejection]) -> None:
    for path, why in rejected.items():
        tell(f"rejected {path}: {why}")
