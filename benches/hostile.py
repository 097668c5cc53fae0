"""Finite updates that are chosen to be slow, against a clean round."""

from functools import partial

import numpy as np

import robustcore as rc
from robustcore import rules

from . import resnet
from .timing import QUICK, best_seconds, faults, gaussian, slowdown

#: From the honest mean and unit-normal noise, a row for each attacker.
ATTACKS = {
    "copies of the mean": lambda mean, noise: mean,
    "near copies": lambda mean, noise: mean + 1e-4 * noise,
    "a clump that stalls": lambda mean, noise: mean + np.linspace(0.12, 0.13, len(noise))[:, None],
    "a far cluster": lambda mean, noise: 1e9 + 1e4 * noise,
    "huge": lambda mean, noise: 1e30 * (3 + noise),
    "denormal": lambda mean, noise: 1e-41 * noise,
}
CALLS = {
    "Krum": lambda x, f: rc.krum(x, f),
    "Bulyan": lambda x, f: rc.bulyan(x, f),
    "geometric median": lambda x, f: rc.aggregate(x, rules.GeometricMedian()),
    "NNM, geometric median": lambda x, f: rc.aggregate(
        x, rules.GeometricMedian(), pre=[rules.NNM(f)]
    ),
    "tempered mean": lambda x, f: rc.aggregate(x, rules.TemperedMean(f)),
    "CAF": lambda x, f: rc.aggregate(x, rules.CAF(f)),
}


class Hostile:
    """The worst of the attacks. CAF meets 40% of attackers, as it has a round for each."""

    params = (list(CALLS), [20] if QUICK else [20, 100, 1000])
    param_names = ("chain", "n")
    unit = "times a clean round"
    timeout = 600

    def track_slowdown(self, chain, n):
        updates, f = gaussian(n), (2 * n // 5 if chain == "CAF" else faults(n))
        # Spread evenly, so that they spoil any sample of rows that a kernel centres on.
        attackers = np.linspace(0, n - 1, f, dtype=int)
        mean, noise = np.delete(updates, attackers, axis=0).mean(axis=0), updates[attackers]
        rounds = [updates]
        for attack in ATTACKS.values():
            rounds.append(updates.copy())
            rounds[-1][attackers] = attack(mean, noise)
        clean, *attacked = best_seconds(*(partial(CALLS[chain], each, f) for each in rounds))
        return max(attacked) / clean


class Strided:
    """Of 20 ResNet-18 updates, ``f`` hold their convolution weights in Fortran order."""

    params = (["median", "multi_krum"],)
    param_names = ("rule",)
    unit = "times a clean round"
    timeout = 120

    def track_slowdown(self, rule):
        clean = resnet.state_dicts(7 if QUICK else 20)
        f = faults(len(clean))
        strided = [{key: np.array(a, order="F") for key, a in each.items()} for each in clean[:f]]
        call = rc.median if rule == "median" else partial(rc.multi_krum, f=f)
        return slowdown(partial(call, strided + clean[f:]), partial(call, clean))
