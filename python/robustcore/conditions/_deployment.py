"""One entry point: what holds, what is broken and what is unknown for a whole deployment."""

from dataclasses import replace
from fractions import Fraction
from typing import Any

from robustcore._weights import Weights
from robustcore.conditions import _setting
from robustcore.conditions._counting import carries, count_report
from robustcore.conditions._defence import Defence, RuleLike, Steps
from robustcore.conditions._kappa import kappa_report
from robustcore.conditions._krum import krum
from robustcore.conditions._margins import median, trimmed_mean
from robustcore.conditions._numbers import (
    Estimate,
    Number,
    count,
    last_true,
    optional_count,
    optional_flag,
    optional_real,
    root,
    show,
)
from robustcore.conditions._report import Fact, Report
from robustcore.conditions._setting import Updates
from robustcore.rules import Bucketing, Rule

# The rules whose theorem is checked, each with the numbers that only it uses.
_THEOREM_ARGUMENTS = {
    "krum": ("sigma", "gradient_norm"),
    "median": ("records_per_worker", "l_hat", "diameter", "skewness", "epsilon"),
    "trimmed_mean": ("epsilon",),
}
_TEST_IT = "Test it against the attacks that you expect, with robustcore.evaluation."


def deployment(
    rule: RuleLike,
    *,
    n: int,
    f: int | None = None,
    pre: Steps = (),
    weights: Weights = None,
    local_epochs: Number | None = None,
    local_steps: int | None = None,
    iid: bool | None = None,
    updates: Updates | None = None,
    server_momentum: Number | None = None,
    secure_aggregation: bool | None = None,
    group_size: int | None = None,
    d: int | None = None,
    sigma: Number | None = None,
    gradient_norm: Number | None = None,
    records_per_worker: int | None = None,
    l_hat: Number | None = None,
    diameter: Number | None = None,
    skewness: Number | None = None,
    epsilon: Number | None = None,
) -> Report:
    """Say which guarantee a deployment has, and what holds, is broken or is unknown.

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
    local_epochs : float, optional
        The passes that a client makes over its data in a round.
    local_steps : int, optional
        The optimiser steps that a client takes in a round.
    iid : bool, optional
        Whether all honest clients draw their data from one distribution.
    updates : {"gradients", "deltas", "weights"}, optional
        What clients send.
    server_momentum : float, optional
        The momentum of the server's optimiser, if it has any.
    secure_aggregation : bool, optional
        Whether the server sees only sums: of all clients, or of groups.
    group_size : int, optional
        The size of the groups whose means the rule is given, as by a first step of bucketing.
    d : int, optional
        The coordinates in an update.
    sigma : float, optional
        The root-mean-square noise in one coordinate of an honest update.
    gradient_norm : float, optional
        The norm of the true gradient.
    records_per_worker : int, optional
        The records that each honest worker holds.
    l_hat : float, optional
        The root sum of squares of the coordinates' smoothness constants.
    diameter : float, optional
        The largest distance between two allowed parameter vectors.
    skewness : float, optional
        A bound on each coordinate's `E|X - EX|^3 / Var(X)^1.5`, for one record.
    epsilon : float, optional
        The slack below one half. Left out, any positive slack will do.

    Returns
    -------
    Report
        Its `guarantee` says which result applies, or that none does.

    Notes
    -----
    The conditions are those of `counts`; of `krum`, `median` or `trimmed_mean` for those rules
    alone; and their setting of IID data and plain gradient steps. The bound of `kappa` needs no
    such setting. A number or a declaration that is left out is unknown.

    References
    ----------
    Blanchard et al., "Machine Learning with Adversaries: Byzantine Tolerant Gradient Descent",
    NeurIPS 2017.

    Yin et al., "Byzantine-Robust Distributed Learning: Towards Optimal Statistical Rates", ICML
    2018.

    Allouah et al., "Fixing by Mixing: A Recipe for Optimal Byzantine ML under Heterogeneity",
    AISTATS 2023.

    Examples
    --------
    >>> report = deployment("krum", n=20, f=4, local_epochs=5, iid=False,
    ...                     updates="deltas", secure_aggregation=False)
    >>> report.met, report.broken, report.unknown
    (('count', 'visibility'), ('iid', 'local_training', 'gradients'), ('noise',))
    """
    whole, n = Defence.of(rule, pre, weights), count("n", n)
    if not isinstance(whole.stages[-1], Rule):
        raise ValueError(f"rule must end in a rule, but {whole.label} is a step")
    if group_size is not None and count("group_size", group_size, most=n) > 1:
        whole = whole.after(Bucketing(int(group_size)))
    counted = count_report(whole, n, f)
    if (carried := counted.values["f"]) is None:
        raise ValueError(f"f is needed: how many of the {n} clients in a round may be faulty?")

    # The theorems are applied to the groups' means, of which each faulty client may spoil one.
    inner, size, inputs = whole, 1, n
    if isinstance(first := whole.given[0], Bucketing):
        inner = replace(whole, given=whole.given[1:])
        size, inputs = min(first.size, n), whole.chain.rows(n)[1]
    rule_f = min(carried, inputs)
    faulty = rule_f if f is None else min(int(f), inputs)
    is_plain = len(inner.given) == 1 and not inner.is_weighted
    name = inner.built_in_name if is_plain else None
    numbers = {
        "sigma": sigma,
        "gradient_norm": gradient_norm,
        "records_per_worker": records_per_worker,
        "l_hat": l_hat,
        "diameter": diameter,
        "skewness": skewness,
        "epsilon": epsilon,
    }
    numbers = {argument: value for argument, value in numbers.items() if value is not None}
    for argument in numbers:
        if argument not in _THEOREM_ARGUMENTS.get(name or "", ()):
            raise ValueError(f"{argument} plays no part in the conditions for {inner.label}")
    theorem = _theorem(name, inputs, size, rule_f, faulty, optional_count("d", d), numbers)
    bounded = kappa_report(inner, inputs, faulty)
    has_bound = "bound" not in bounded.unknown
    bound = bounded.values["kappa"] if counted.holds else None

    setting = [
        _setting.same_distribution(optional_flag("iid", iid)),
        *_setting.local_work(local_epochs, local_steps, updates),
        *_setting.server_step(server_momentum),
    ]
    secure = optional_flag("secure_aggregation", secure_aggregation)
    visible = _setting.visibility(name == "mean", size, inputs, secure)
    # With steps, kappa is the only result, and it asks nothing of the data or the training.
    facts = [visible] if has_bound and not is_plain else [*setting, visible]
    if size > 1 and theorem is not None:
        facts.append(_setting.equal_groups(n, size))
    if name is None and not has_bound:
        facts.append(Fact("theorem", "a theorem covers this rule as given", None, "none is known"))

    mends = _setting.REMEDIES | {"iid": _non_iid_remedy(inner, inputs, faulty, bound)}
    if theorem is None:
        instead = "Rely on the kappa bound." if has_bound else _TEST_IT
        unhelped = f"No other setting brings {inner.label} under a training theorem here. {instead}"
        mends |= {fact.name: unhelped for fact in setting}
    remedies = [mends[fact.name] for fact in facts if fact.holds is False]
    notes = [*bounded.notes] if has_bound else []
    if theorem is None:
        notes.append(
            "No training theorem is checked. Those of Blanchard et al. and Yin et al. are for "
            "Krum's one pick, the median and the trimmed mean, each on its own."
        )
    notes.append(f"A broken condition does not mean that training will fail. {_TEST_IT}")
    values = {**counted.values, "kappa": bound, "kappa_floor": bounded.values["kappa_floor"]}
    if size > 1:
        values |= {"clients": n, "groups": inputs}
        notes += _group_notes(n, size, inputs)
        smaller = last_true(lambda s: carries(inner.after(Bucketing(s)), n, carried), 2, size)
        if smaller and "count" in counted.broken:
            regroup = f"With {n} clients, groups of {smaller} are small enough."
            counted = replace(counted, _remedies=(counted.remedies[0], regroup))

    parts = [counted]
    if theorem is not None:
        # The round's own counts stand for the theorem's, and must be mended first.
        own = tuple(each for each in theorem.inequalities if each.name != "count")
        theorem = theorem._over("groups" if size > 1 else "clients")
        advice = theorem._remedies if counted.holds else ()
        parts.append(replace(theorem, inequalities=own, facts=(), _remedies=advice))
    report = Report._build(
        f"A deployment of {whole.label}",
        *parts,
        values=values,
        facts=facts,
        remedies=remedies,
        notes=notes,
    )
    if counted.broken or visible.holds is False:
        return replace(report, guarantee="No guarantee applies to this round: see what is broken.")
    return replace(report, guarantee=_guarantee(inner, theorem, report))


def _theorem(
    name: str | None, n: int, size: int, f: int, faulty: int, d: int | None, numbers: dict[str, Any]
) -> Report | None:
    """The rule's own checker, for `n` inputs that are each the mean of `size` updates."""
    if name == "krum":
        if size > 1 and (spread := optional_real("sigma", numbers.get("sigma"))):
            kind = Estimate if isinstance(numbers["sigma"], Estimate) else Fraction
            numbers = numbers | {"sigma": kind(spread / root(size))}
        return krum(n=n, f=f, d=d, **numbers)
    if name == "trimmed_mean":
        return trimmed_mean(alpha=Fraction(faulty, n), beta=Fraction(f, n), **numbers)
    if name == "median" and faulty < n:
        if records := optional_count("records_per_worker", numbers.get("records_per_worker")):
            numbers = numbers | {"records_per_worker": records * size}
        return median(workers=n, d=d, alpha=Fraction(faulty, n), **numbers)
    return None


def _guarantee(defence: Defence, theorem: Report | None, report: Report) -> str:
    """The result that applies comes first."""
    said = []
    if (bound := report.values["kappa"]) is not None:
        said.append(f"The kappa bound applies to each round, on any data: kappa = {show(bound)}.")
    if defence.is_bounded_by_reference:
        said.append("FLTrust keeps each result within its trusted reference's length.")
    if theorem is not None:
        authors = "Blanchard et al." if defence.built_in_name == "krum" else "Yin et al."
        verdict = {True: "hold, given its assumptions", False: "are broken", None: "are undecided"}
        said.append(f"The conditions checked for the theorem of {authors} {verdict[report.holds]}.")
    elif "theorem" in report.unknown:
        kind = "" if defence.built_in_name else ", a rule in Python"
        weighted = " on unequal weights" if defence.is_weighted else ""
        said.append(f"No theorem known here covers {defence.label}{weighted}{kind}.")
    else:
        said.append(f"No training theorem is checked for {defence.label}.")
    return " ".join(said)


def _non_iid_remedy(defence: Defence, n: int, f: int, bound: float | None) -> str:
    if bound is None:
        return "On non-IID data, use a rule with a kappa bound (conditions.kappa)."
    remedy = "On non-IID data, rely on the kappa bound."
    mixed = kappa_report(defence.after("nnm"), n, f).values["kappa"]
    if mixed is not None and mixed < bound:
        remedy += f" NNM before the rule lowers it from {show(bound)} to {show(mixed)}."
    return remedy


def _group_notes(n: int, size: int, groups: int) -> list[str]:
    notes = [
        f"The rule's inputs are {groups} groups' means, and each faulty client may spoil a "
        "different one. So the noise, the margins and kappa are those of groups."
    ]
    if n % size == 1:
        notes.append("The last group has one client, whose update a secure sum does not hide.")
    return notes
