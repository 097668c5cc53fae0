"""The rest of the field's rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from robustcore._text import quote
from robustcore.rules._base import Rule, WithPoints, point


@dataclass(frozen=True)
class TemperedMean(Rule):
    """A weighted mean that shortens far updates, and discounts those that pull together.

    It is the :class:`robustcore.Coordinator`'s default.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. A score is the share of its pull that an update lost, from 0 to 1.

    References
    ----------
    The rule is this library's own, and has no convergence theorem. ``docs/rules.md`` defines it,
    and ``docs/evaluation.md`` has the training runs that chose it.
    """

    name = "tempered_mean"
    f: int


@dataclass(frozen=True, eq=False)
class CenteredClipping(WithPoints):
    """Repeats ``v += mean((x - v) * min(1, radius / |x - v|))``, from a center.

    Parameters
    ----------
    radius : float
        The furthest that one iteration can move.
    center : update, optional
        Where to start, which should be the last round's result. By default, the origin.
    iterations : int, optional
        How often to repeat.

    Notes
    -----
    Needs ``2f < n``.

    References
    ----------
    Karimireddy, He and Jaggi, "Learning from History for Byzantine Robust Optimization", ICML 2021.
    """

    name = "centered_clipping"
    radius: float
    center: Any = point(default=None)
    iterations: int = 1


@dataclass(frozen=True, eq=False)
class FLTrust(WithPoints):
    """The mean of the updates, each rescaled to a trusted one's length and weighted by agreement.

    Parameters
    ----------
    reference : update
        What the coordinator made of this round's model on its own trusted data, in the clients'
        form. Like theirs, it is measured from the origin.
    trim : int, optional
        If positive, each coordinate of the result is then held within the clients' values, less
        this many at each end. Pass the number of attackers, against backdoors. Needs
        ``2 * trim < n``. The paper has no such step.

    Notes
    -----
    An update's weight is ``max(0, cosine)`` with the reference; with no positive cosine, the result
    is the origin. Scores are ``1 - cosine``. Without ``trim``, the result is never further from the
    origin than the reference is. It is only as good as the trusted data.

    References
    ----------
    Cao, Fang, Liu and Gong, "FLTrust: Byzantine-robust Federated Learning via Trust Bootstrapping",
    NDSS 2021.
    """

    name = "fltrust"
    reference: Any = point()
    trim: int = 0

    def __post_init__(self) -> None:
        if self.reference is None:
            raise TypeError("reference must be the coordinator's own update, got None")
        super().__post_init__()


@dataclass(frozen=True)
class MeanAroundMedian(Rule):
    """Each coordinate's mean of the ``n - f`` values nearest its median.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. A tie keeps the lower value.

    References
    ----------
    Xie, Koyejo and Gupta, "Generalized Byzantine-tolerant SGD", 2018.
    """

    name = "mean_around_median"
    f: int


@dataclass(frozen=True)
class Aksel(Rule):
    """The mean of the ``n - f`` updates nearest the coordinate median.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``.

    References
    ----------
    Boussetta et al., "AKSEL: Fast Byzantine SGD", OPODIS 2020.
    """

    name = "aksel"
    f: int


@dataclass(frozen=True)
class CGE(Rule):
    """Comparative gradient elimination: the mean of the ``n - f`` updates with the smallest norms.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. For full weights, pass the global model as ``origin``.

    References
    ----------
    Gupta, Liu and Vaidya, "Byzantine Fault-Tolerant Distributed Machine Learning Using Stochastic
    Gradient Descent (SGD) and Norm-Based Comparative Gradient Elimination (CGE)", 2020.
    """

    name = "cge"
    f: int


@dataclass(frozen=True)
class MoNNA(Rule):
    """The mean of the ``n - f`` updates nearest a trusted client's.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.
    trusted : client id
        The client whose update is known to be honest.

    Notes
    -----
    Needs ``2f < n``.

    References
    ----------
    Farhadkhani et al., "Robust Collaborative Learning with Linear Gradient Overhead", ICML 2023.
    """

    name = "monna"
    f: int
    trusted: Hashable

    def _parameters(self, ids: Sequence[Any] | None) -> dict[str, Any]:
        if ids is not None and self.trusted not in ids:
            raise ValueError(f"trusted={quote(self.trusted)} is not one of the {len(ids)} clients")
        return {"f": self.f, "trusted": 0 if ids is None else ids.index(self.trusted)}

    def _with_client_ids(self, rename: Callable[[Any], Any]) -> Self:
        return self._replace(trusted=rename(self.trusted))


@dataclass(frozen=True)
class Medoid(Rule):
    """The update with the least summed distance to the others.

    Notes
    -----
    It withstands any minority: ``2f < n``.

    References
    ----------
    Blanchard, El Mhamdi, Guerraoui and Stainer, "Machine Learning with Adversaries: Byzantine
    Tolerant Gradient Descent", NeurIPS 2017.
    """

    name = "medoid"


@dataclass(frozen=True)
class MDA(Rule):
    """Minimum-diameter averaging: the mean of the ``n - f`` updates that lie closest together.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. The search is exponential in ``f``, whose limit is 32. Ties go to the
    lexicographically first subset.

    References
    ----------
    El Mhamdi, Guerraoui and Rouault, "The Hidden Vulnerability of Distributed Learning in
    Byzantium", ICML 2018.
    """

    name = "mda"
    f: int


@dataclass(frozen=True)
class SMEA(Rule):
    """The mean of the ``n - f`` updates whose covariance has the smallest top eigenvalue.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. It tries every subset, so its limit is ``comb(n, f) * n**2 <= 1e8``.

    References
    ----------
    Allouah et al., "On the Privacy-Robustness-Utility Trilemma in Distributed Learning", ICML 2023.
    """

    name = "smea"
    f: int


@dataclass(frozen=True)
class CAF(Rule):
    """The covariance-bound agnostic filter: SMEA's aim without its search.

    Parameters
    ----------
    f : int
        How many clients may send anything at all.

    Notes
    -----
    Needs ``2f < n``. While its weights sum to more than ``n - 2f``, it lowers those of the updates
    that stand out along the top eigenvector, as measured against the furthest that still has
    weight. It returns the weighted mean that had the smallest top eigenvalue.

    References
    ----------
    Allouah, Guerraoui and Stephan, "Towards Trustworthy Federated Learning with Untrusted
    Participants", ICML 2025.
    """

    name = "caf"
    f: int
