"""How many faulty clients a rule can carry. The core says what it accepts."""

from fractions import Fraction

from robustcore._weights import Weights
from robustcore.conditions._defence import Defence, RuleLike, Steps
from robustcore.conditions._numbers import MAX_COUNT, count, faults, first_true, last_true, real
from robustcore.conditions._report import Fact, Inequality, Report, compare
from robustcore.rules import Rule, TrimmedMean

PER_ROUND = "At most f of each round's n clients are faulty: f is per round, not per fleet."
NO_PROMISE = (
    "Nothing here shows that a selected update is honest, or that the model has no backdoor."
)
_TRUSTED_REFERENCE = (
    "FLTrust needs no f. It rests on its reference: made afresh each round, on clean data that "
    "resemble the honest clients'."
)
_WITHIN_REFERENCE = " The result is never further from the origin than that is."
_IN_PYTHON = "The rule is written in Python and has no theorem here: its count is its own claim."
# The core's limits leave a window of round sizes. Probes grow by one part in this many to find it.
_PROBE_FINENESS = 256


def max_faults(rule: RuleLike, n: int, *, pre: Steps = ()) -> int:
    """The largest f that a rule can be run with on `n` clients.

    Parameters
    ----------
    rule : str, Rule or list
        A rule's name or value, or a list of steps that ends in one.
    n : int
        The clients in a round.
    pre : list of str or Step, optional
        Steps before the rule.

    Returns
    -------
    int
        The largest f. If there is none, a `ValueError` says why.

    Notes
    -----
    A value's own `f` or `beta` is the thing asked for, so it is ignored. Other settings and the
    limits on work are honoured. The core supplies each condition, and each rule's docstring names
    its source.

    Examples
    --------
    >>> max_faults("trimmed_mean", 20), max_faults("krum", 20), max_faults("mda", 100)
    (9, 8, 32)
    """
    defence, n = Defence.of(rule, pre), count("n", n)
    if (largest := largest_f(defence, n)) is None:
        raise ValueError(f"no f suits n={n}: {defence.refusal(n, 0) or 'the clients are too few'}")
    return largest


def min_clients(rule: RuleLike, f: int, *, pre: Steps = ()) -> int:
    """The fewest clients with which a rule carries `f` faults.

    Parameters
    ----------
    rule : str, Rule or list
        A rule's name or value, or a list of steps that ends in one.
    f : int
        How many clients may be faulty.
    pre : list of str or Step, optional
        Steps before the rule.

    Returns
    -------
    int
        The smallest n. If there is none, a `ValueError` says why.

    Notes
    -----
    This is the inverse of `max_faults`. The core supplies each condition, and each rule's docstring
    names its source.

    Examples
    --------
    >>> min_clients("bulyan", 6)
    27
    """
    defence, f = Defence.of(rule, pre), count("f", f, least=0)
    if (fewest := _fewest_clients(defence, f)) is None:
        enough = _enough_to_count(defence, f)
        why = defence.refusal(enough, f) if enough else "its count condition is never met"
        raise ValueError(f"no number of clients lets {defence.label} carry f={f}: {why}")
    return fewest


def breakdown_point(rule: RuleLike, *, pre: Steps = ()) -> float:
    """The hostile share that a rule's count condition approaches as clients are added.

    Parameters
    ----------
    rule : str, Rule or list
        A rule's name or value, or a list of steps that ends in one.
    pre : list of str or Step, optional
        Steps before the rule.

    Returns
    -------
    float
        The share for the weakest stage.

    Notes
    -----
    The condition `n >= a * f + b` gives `1 / a`, and a trimmed mean with a fixed `beta` gives
    `beta`. Bucketing divides it by the groups' size. A round reaches only `max_faults(rule, n) /
    n`. The core supplies each condition, and each rule's docstring names its source.

    Examples
    --------
    >>> breakdown_point("median"), breakdown_point("bulyan"), breakdown_point("mean")
    (0.5, 0.25, 0.0)
    """
    return _breakdown_point(Defence.of(rule, pre))


def counts(
    rule: RuleLike, *, n: int, f: int | None = None, pre: Steps = (), weights: Weights = None
) -> Report:
    """Check a rule's count condition, and that the core accepts the round.

    Parameters
    ----------
    rule : str, Rule or list
        A rule's name or value, or a list of steps that ends in one.
    n : int
        The clients in a round.
    f : int, optional
        How many of them may be faulty; by default, what the values are set for.
    pre : list of str or Step, optional
        Steps before the rule.
    weights : sequence or mapping of numbers, optional
        The clients' weights, as given to `aggregate`.

    Returns
    -------
    Report
        With `max_faults`, `min_clients` and `breakdown_point` among its values.

    Notes
    -----
    Each stage needs `a * f + b <= n`, where `n` counts groups after bucketing, and must be set for
    at least `f`. Under weights, the `f` heaviest clients must hold less than `1 / a` of the total.
    The core supplies each condition, and each rule's docstring names its source.

    Examples
    --------
    >>> counts("bulyan", n=20, f=6).remedies
    ('For f=6, bulyan needs at least 27 clients, 7 more.', 'The largest f for 20 clients is 4.')
    """
    return count_report(Defence.of(rule, pre, weights), n, f)


def count_report(defence: Defence, n: int, f: int | None) -> Report:
    n = count("n", n)
    own, is_fltrust = defence.own_f(n), defence.built_in_name == "fltrust"
    given = None if f is None else faults(f, n)
    expected = next((each for each in (given, own) if each is not None), 0 if is_fltrust else None)
    f = None if expected is None else max(expected, own or 0)
    tightest = _count_condition(defence, n, expected, defence.settings(n))
    largest = largest_f(defence, n)
    needed = None if f is None else _fewest_clients(defence, f)

    inequalities, facts, remedies = [tightest], [], []
    if tightest.holds is False:
        remedies.append(_count_remedy(defence, n, f or 0, needed))
    elif refusal := defence.refusal(n, expected or 0, names_only=True):
        facts.append(Fact("limits", "the core accepts the round", False, refusal))
        remedies.append(f"{refusal}.")
    if remedies and largest is not None and largest < (f or 0):
        remedies.append(f"The largest f for {n} clients is {largest}.")
    if own is not None and given is not None:
        inequalities.append(compare("setting", "f <= the rule's own f", given, "<=", own))
        if given > own:
            remedies.append(f"Run the rule with f={given}; it is set for {own}.")
    if (condition := defence.chain.rule._profile.condition) and defence.weights and f is not None:
        ordered = sorted((real("weights", weight) for weight in defence.weights), reverse=True)
        share, limit = Fraction(sum(ordered[:f]), sum(ordered) or 1), Fraction(1, condition[0] or 1)
        statement = f"the f heaviest clients' share of the weight < {limit}"
        inequalities.append(compare("weight", statement, share, "<", limit))
        if share >= limit:
            remedies.append("Even out the weights, as robustcore.cap_weights does.")

    assumed = _TRUSTED_REFERENCE if is_fltrust else PER_ROUND
    if defence.is_bounded_by_reference:
        assumed += _WITHIN_REFERENCE
    return Report._build(
        f"Counts for {defence.label}",
        values={
            "n": n,
            "f": f,
            "max_faults": largest,
            "min_clients": needed,
            "breakdown_point": _breakdown_point(defence),
        },
        inequalities=inequalities,
        facts=facts,
        remedies=remedies,
        assumptions=[assumed],
        notes=[NO_PROMISE] if defence.built_in_name else [_IN_PYTHON, NO_PROMISE],
    )


def largest_f(defence: Defence, n: int) -> int | None:
    return last_true(lambda f: carries(defence, n, f), 0, n + 1)


def carries(defence: Defence, n: int, f: int) -> bool:
    # The core runs a median on any round, so acceptance alone would not do.
    return bool(_count_condition(defence, n, f).holds) and defence.refusal(n, f) is None


def _count_condition(
    defence: Defence, n: int, f: int | None, settings: list[int | None] | None = None
) -> Inequality:
    """That of the stage with the least room. Each carries `f`, or its setting if that is more."""
    found = []
    for index, (stage, rows) in enumerate(zip(defence.stages, defence.chain.rows(n), strict=False)):
        carried = None if f is None else max(f, (settings and settings[index]) or 0)
        if condition := stage._profile.condition:
            per_fault, spare = condition
            needed = None if carried is None else per_fault * carried + spare
            statement = f"{per_fault}f + {spare} <= {'n' if rows == n else 'groups'}"
            if len(defence.given) > 1:
                statement += f", for {stage.name}"
            found.append(compare("count", statement, needed, "<=", rows, ("f",)))
        elif isinstance(stage, Rule):
            found.append(compare("count", "f <= 0", carried, "<=", 0, ("f",)))
    return min(found, key=lambda each: each.slack or 0)


def _enough_to_count(defence: Defence, f: int) -> int | None:
    return first_true(lambda n: bool(_count_condition(defence, n, f).holds), 1)


def _fewest_clients(defence: Defence, f: int) -> int | None:
    if defence.weights:
        return len(defence.weights) if carries(defence, len(defence.weights), f) else None
    if (low := _enough_to_count(defence, f)) is None:
        return None
    try:
        chain = defence.with_f(f).chain
    except ValueError:  # A limit on f itself.
        return None
    probe = low
    while chain.refusal(probe):
        probe += 1 + probe // _PROBE_FINENESS
        if probe > MAX_COUNT:
            return None
    return first_true(lambda n: chain.refusal(n) is None, low, probe + 1)


def _count_remedy(defence: Defence, n: int, f: int, needed: int | None) -> str:
    if defence.built_in_name == "mean" and f:
        return "Use a robust rule: the mean outvotes no one."
    if needed is None:
        return f"No number of clients lets {defence.label}, as given, carry f={f}."
    if needed <= n:
        return f"Set every stage for f={f}: one is set for more than {n} clients can carry."
    groups = defence.chain.rows(needed)[-1]
    least = f"{needed} clients" if groups == needed else f"{groups} groups: {needed} clients"
    return f"For f={f}, {defence.label} needs at least {least}, {needed - n} more."


def _breakdown_point(defence: Defence) -> float:
    shares = []
    for stage, rows in zip(defence.stages, defence.chain.rows(MAX_COUNT), strict=False):
        rows_per_client = Fraction(rows, MAX_COUNT)
        if isinstance(stage, TrimmedMean) and stage.beta is not None:
            shares.append(real("beta", stage.beta) * rows_per_client)
        elif condition := stage._profile.condition:
            shares.append(rows_per_client / (condition[0] or 1))
        elif isinstance(stage, Rule):
            return 0.0
    return float(min(shares))
