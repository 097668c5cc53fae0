"""The defences and the attacks that meet in the tournament."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from robustcore import attacks, rules
from robustcore.evaluation import Attackers, Defence

from .settings import HOSTILE as F
from .settings import SETTINGS, play

INFLATED = 10**9


@dataclass(frozen=True)
class Scattered(attacks.ScaledAttack):
    """Goes from the honest mean against the honest step, with the attackers fanned out.

    It answers defences that look for collusion. Each attacker also goes ``width`` times as far
    along a random direction of its own, and these cancel in the attackers' mean.
    """

    width: float = 0.5

    def line(self, honest, f, seed):
        noise = np.random.default_rng(seed).random((f, honest.d), np.float32)
        noise -= noise.mean(axis=0)
        noise *= self.width * np.linalg.norm(honest.step) / np.linalg.norm(noise, axis=1)[:, None]
        return honest.line(honest.mean, noise - honest.step)


@dataclass(frozen=True)
class Disguised(attacks.ScaledAttack):
    """The negated mean, under honest clients' own differences, so that no two attackers are alike.

    It is aimed at the tempered mean. The disguises are the three that hurt that most on MNIST.
    """

    disguise: str = "clients"

    def line(self, honest, f, seed):
        rows = honest.rows - honest.origin
        if self.disguise == "clients":
            masks = rows[:f]
        elif self.disguise == "pairs":
            halves = (rows[0:f:2] - rows[1:f:2]) / 2
            masks = np.concatenate([halves, -halves])
        else:
            mixes = np.random.default_rng(seed).normal(0, 0.5, (f, honest.count))
            masks = (mixes - mixes.mean(axis=0)) @ (rows - honest.step) / np.sqrt(honest.count)
        # A line has one start, so the masks go into its directions.
        return honest.line(honest.origin, masks / self.strength - honest.step)


def _claiming(attack=None, **options):
    return Attackers(attack, examples=INFLATED, **options)


#: Every attacker also claims a billion examples.
ATTACKS = {
    "none": None,
    **{f"negated mean x{s}": _claiming(attacks.SignFlip(s)) for s in (0.5, 1, 2, 5)},
    **{f"a little is enough {s}": _claiming(attacks.ALittleIsEnough(s)) for s in (0.7, 1.5, 4)},
    "scattered": _claiming(Scattered(3)),
    "disguised as clients": _claiming(Disguised(3, "clients")),
    "disguised in pairs": _claiming(Disguised(4, "pairs")),
    "disguised by mixes": _claiming(Disguised(2, "mixes")),
    "min-max": _claiming(attacks.MinMax()),
    "mimicry": _claiming(attacks.Mimic()),
    "flipped labels": _claiming(poison="flipped labels"),
    "poisoned statistics": _claiming(attacks.PoisonedStatistics()),
    "adaptive negated mean": _claiming(attacks.SignFlip(), adapts=True),
    "adaptive little is enough": _claiming(attacks.ALittleIsEnough(), adapts=True),
    "backdoor": _claiming(poison="backdoor"),
}


def defences(setting):
    """Published chains take no weights, as in their papers. Flower's Multi-Krum does."""
    arc, nnm, median = rules.ARC(F), rules.NNM(F), rules.GeometricMedian()

    def fltrust(model, turn, trim=0):
        return rules.FLTrust(setting.train_client(model, turn), trim)

    return {
        "FedAvg": Defence(rules.Mean(), f=0),
        "NNM, trimmed mean": Defence(rules.TrimmedMean(F), [nnm], weighted=False),
        "ARC, NNM, trimmed mean": Defence(rules.TrimmedMean(F), [arc, nnm], weighted=False),
        "ARC, NNM, geometric median": Defence(median, [arc, nnm], weighted=False),
        "CAF": Defence(rules.CAF(F), weighted=False),
        "Multi-Krum": Defence(rules.MultiKrum(F)),
        "Bulyan": Defence(rules.Bulyan(F), weighted=False),
        "Trimmed mean": Defence(rules.TrimmedMean(F), weighted=False),
        "FLTrust": Defence(fltrust, weighted=False),
        "FLTrust, trimmed": Defence(partial(fltrust, trim=F), weighted=False),
        "Geometric median": Defence(median),
        "ARC, CAF": Defence(rules.CAF(F), [arc]),
        "Tempered mean": Defence(),
    }


def play_cell(cell):
    setting = SETTINGS[cell.setting](cell.data_set)
    defence = defences(setting)[cell.defence]
    return cell, play(setting, defence, ATTACKS[cell.attack], cell.seed)
