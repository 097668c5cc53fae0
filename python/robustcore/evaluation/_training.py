"""Whole training runs, of each defence against each attack."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import deepcopy
from itertools import product
from typing import Any, TypeAlias

from robustcore._coordinator.settings import Sends
from robustcore._text import quote
from robustcore._updates import Statistics
from robustcore._weights import read_count
from robustcore.attacks._honest import check_count
from robustcore.evaluation._findings import Run
from robustcore.evaluation._lineup import (
    USUAL_ATTACKERS,
    USUAL_DEFENCES,
    AttackersGiven,
    DefencesGiven,
    name_attackers,
    name_defences,
)
from robustcore.evaluation._match import Match, Task
from robustcore.evaluation._progress import Progress, counting
from robustcore.evaluation._reports import Training
from robustcore.evaluation._sides import Turn
from robustcore.optimizers import Optimizer

Clients: TypeAlias = int | Iterable[Hashable] | Mapping[Any, float]

_POINTS_ON_A_CURVE = 20


def train(
    model: Any,
    train_client: Callable[[Any, Turn], Any],
    score: Callable[[Any], float | Mapping[str, float]],
    *,
    clients: Clients | Callable[[int], Clients],
    f: int,
    rounds: int,
    defences: DefencesGiven | None = None,
    attacks: AttackersGiven | None = None,
    baseline: bool = True,
    sends: Sends = "weights",
    optimizer: Optimizer | None = None,
    statistics: Statistics = True,
    seeds: int | Iterable[int] = 3,
    score_every: int | None = None,
    diverged: float = -math.inf,
    progress: Progress = None,
) -> Training:
    """Train through a :class:`robustcore.Coordinator`, with each defence against each attack.

    Parameters
    ----------
    model : update or callable
        The first global model, or a function that makes one from a seed.
    train_client : callable
        ``train_client(model, turn)`` gets its own copy of the global model and a :class:`Turn`,
        and returns that client's update.
    score : callable
        ``score(model)`` gives a number, higher being better; or a dict of numbers, whose first
        ranks the runs.
    clients : int, iterable, mapping or callable
        The honest clients: their number, their ids, or each id's count of examples. Or a function
        that gives one of those from a seed.
    f : int
        The number of attackers, who come on top of the honest clients and are fewer.
    rounds : int
        The length of each run.
    defences : Defence, Rule, list or dict, optional
        Each is a :class:`Defence`, a rule, or a list of steps that ends in one. A dict gives them
        your own labels. By default, FedAvg and the recommended defence.
    attacks : Attackers, Attack, list or dict, optional
        Each is an :class:`Attackers` or an attack; a dict gives them your own labels. By default,
        a few of different kinds and strengths. Runs with no attack are added, as ``"none"``.
    baseline : bool, optional
        ``False`` leaves out the runs with no attack.
    sends, optimizer, statistics
        As for :class:`robustcore.Coordinator`.
    seeds : int or iterable of int, optional
        How many times to repeat each run, or the seeds themselves.
    score_every : int, optional
        The rounds between scores. By default, a twentieth of the run.
    diverged : float, optional
        The score of a run from when its model, an honest update or its score stops being finite,
        or its rule refuses a round. For an accuracy, pass that of guessing.
    progress : bool or callable, optional
        As for :func:`evaluate`. It counts rounds.

    Returns
    -------
    Training
        Every run's scores.

    Examples
    --------
    >>> from robustcore import attacks
    >>> def halfway(model, turn):
    ...     return (model + turn.client) / 2
    >>> found = train(0.0, halfway, lambda model: -abs(model - 2), clients=5, f=1, rounds=20,
    ...               attacks=[attacks.SignFlip(10)], seeds=1)
    >>> [found.score(defence, found.worst(defence)) > -1.1 for defence in found.runs]
    [False, True]
    """
    f, rounds = check_count("f", f, least=1), check_count("rounds", rounds, least=1)
    if score_every is None:
        score_every = math.ceil(rounds / _POINTS_ON_A_CURVE)
    score_every = check_count("score_every", score_every, least=1)
    task = Task(train_client, score, f, rounds, score_every, sends, optimizer, statistics, diverged)
    named_defences = name_defences(USUAL_DEFENCES if defences is None else defences, f)
    named_attacks = name_attackers(USUAL_ATTACKERS if attacks is None else attacks, baseline)
    counts = {
        seed: _counts(clients(seed) if callable(clients) else clients, f) for seed in _seeds(seeds)
    }
    # A defence that cannot work should not come to light after hours of the others.
    for defence, honest in product(named_defences.values(), counts.values()):
        task.settings(defence).chain().check([*honest, *(object() for _ in range(f))])

    runs: dict[str, dict[str, list[Run]]] = {
        defence: {attack: [] for attack in named_attacks} for defence in named_defences
    }
    # Training may write to the caller's arrays, as it does to a PyTorch state_dict's.
    model = model if callable(model) else deepcopy(model)
    total = len(counts) * len(named_defences) * len(named_attacks) * rounds
    with counting(progress, "Training", total) as advance:
        for seed, honest in counts.items():
            first = deepcopy(model(seed)) if callable(model) else model
            for (label, defence), (name, attackers) in product(
                named_defences.items(), named_attacks.items()
            ):
                match = Match(task, first, honest, defence, attackers, seed)
                runs[label][name].append(match.play(advance))
    return Training(f, rounds, runs)


def _seeds(seeds: int | Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(check_count("seeds", seeds, least=1)))
    if not (listed := [check_count("each of seeds", seed) for seed in seeds]):
        raise ValueError("seeds is empty")
    return listed


def _counts(clients: Clients, f: int) -> dict[Any, float | None]:
    counts: dict[Any, float | None] = {}
    if isinstance(clients, Mapping):
        for client, examples in clients.items():
            if isinstance(count := read_count(examples), str):
                raise ValueError(f"client {quote(client)} {count}")
            counts[client] = count
    else:
        ids = clients if isinstance(clients, Iterable) else range(check_count("clients", clients))
        counts = dict.fromkeys(ids)
    if f >= len(counts):
        raise ValueError(f"f={f} needs more than {f} honest clients, got {len(counts)}")
    return counts
