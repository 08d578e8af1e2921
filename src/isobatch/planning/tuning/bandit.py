"""BBKB: a Gaussian process bandit whose time for each pull does not grow.

After Calandriello, Carratino, Lazaric, Valko and Rosasco, "Near-linear time Gaussian process optimization
with adaptive batching and resparsification" (ICML 2020).
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isobatch.errors import count_of
from isobatch.planning.arrays import Reals, number_of, reals_of, require

Arms = NDArray[np.intp]


class Bandit:
    """Looks for the arm with the highest reward. The prior's mean is 0, so centre and scale the rewards.

    `arms` is [arms, features], and `length` that of the Gaussian kernel on them. `noise` is the rewards'
    standard deviation, and its square the regulariser unless one is given. `norm` bounds the reward function.
    A higher `threshold` or the `local` rule gives longer batches, and `oversampling` a closer posterior.
    `exploration` scales the theory's confidence width.
    """

    def __init__(
        self,
        arms: ArrayLike,
        length: float = 1.0,
        noise: float = 1.0,
        *,
        regulariser: float | None = None,
        norm: float = 1.0,
        exploration: float = 1.0,
        threshold: float = 2.0,
        oversampling: float = 2.0,
        delta: float = 0.5,
        local: bool = False,
        seed: int = 0,
    ) -> None:
        points = reals_of("arms", arms, 2) / number_of("length", length, 1e-100)
        self._points = points - points.mean(axis=0)
        self._halves = (self._points**2).sum(axis=1) / 2
        self._noise, self._norm = number_of("noise", noise, 1e-6), number_of("norm", norm)
        self._lambda = noise**2 if regulariser is None else number_of("regulariser", regulariser, 1e-12)
        self._threshold, self._local = number_of("threshold", threshold, 1), local
        self._oversampling = number_of("oversampling", oversampling, 1e-3)
        self._delta = number_of("delta", delta, 1e-100, 1)
        self._exploration = number_of("exploration", exploration)
        self._rng = np.random.default_rng(count_of("seed", seed, 0))
        self._sums, self._information = np.zeros(len(points)), 0.0
        self.pulls = np.zeros(len(points), np.int64)
        self.dictionary: Arms = np.zeros(0, np.intp)
        self.mean = np.zeros(len(points))
        self._scaled: Reals = np.full(len(points), 1 / self._lambda)

    @property
    def variance(self) -> Reals:
        return np.asarray(self._lambda * self._scaled)

    @property
    def best(self) -> int:
        """The arm with the best mean among those that were pulled, and not the luckiest."""
        require(self.pulls.any(), "No arm has been pulled.")
        return int(np.where(self.pulls > 0, self.mean, -np.inf).argmax())

    @property
    def width(self) -> float:
        """The weight of an arm's scaled deviation in its score."""
        spread = self._threshold * self._information - math.log(self._delta)
        return self._exploration * (math.sqrt(self._lambda) * self._norm + self._noise * math.sqrt(spread))

    def ask(self, most: int, least: int = 1) -> list[int]:
        """The next batch, in which an arm may come twice. `least` keeps that many workers busy."""
        least = min(count_of("least", least), count_of("most", most))
        if not self.pulls.any():
            return [int(arm) for arm in self._rng.permutation(len(self.pulls))[:least]]
        width, picks, spent = self.width, list[int](), 1.0
        scores, local = self.mean + width * np.sqrt(self._scaled), np.ones(len(self.mean))
        # The embedding is whitened, so the inverse of V starts as the identity.
        inverse = np.eye(self._embedded.shape[1])

        def rescored(arms: Arms | slice) -> Reals:
            z = self._embedded[arms]
            deviations: Reals = np.sqrt(self._outside[arms] + ((z @ inverse) * z).sum(axis=1))
            return self.mean[arms] + width * deviations

        while True:
            picks.append(arm := int(scores.argmax()))
            spent += self._scaled[arm]
            if self._local:
                local += self._covariance(arm) ** 2 / self._scaled
            closed = spent > self._threshold and (not self._local or local.max() > self._threshold)
            if len(picks) == most or (len(picks) >= least and (closed or self._threshold == 1)):
                return picks
            turned = inverse @ self._embedded[arm]
            inverse -= np.outer(turned, turned / (1 + turned @ self._embedded[arm]))
            # Scores only fall, so an arm whose old one is below this arm's new one cannot be next.
            scores[arm] = rescored(slice(arm, arm + 1))[0]
            if len(rivals := np.flatnonzero(scores >= scores[arm])) > 1:
                scores[rivals] = rescored(rivals)

    def tell(self, arms: ArrayLike, rewards: ArrayLike) -> None:
        """Takes a whole batch's rewards, and draws the dictionary again."""
        given, rewards = reals_of("arms", arms, least=0), reals_of("rewards", rewards)
        require(len(given) == len(rewards), "Each arm needs one reward.")
        require(given.max() < len(self.pulls) and not (given % 1).any(), "arms must be rows of the bandit's.")
        picks, first = given.astype(np.intp), not self.pulls.any()
        np.add.at(self.pulls, picks, 1)
        np.add.at(self._sums, picks, rewards)
        pulled = np.flatnonzero(self.pulls)
        if first:
            self._fit(pulled, pulled)
            self._information = math.log(len(picks)) * float(self.pulls @ self._scaled)
            return
        self._information += float(np.log1p(self._scaled[picks]).sum())
        chances = self._oversampling * self.pulls[pulled] * self._scaled[pulled]
        drawn = pulled[self._rng.random(len(pulled)) < chances]
        self._fit(drawn if len(drawn) else pulled[[chances.argmax()]], pulled)

    def _kernel(self, arms: Arms | list[int]) -> Reals:
        """[all arms, these]."""
        exponents: Reals = self._points @ self._points[arms].T
        exponents -= self._halves[:, None]
        exponents -= self._halves[arms]
        return np.exp(exponents, out=exponents)

    def _fit(self, dictionary: Arms, pulled: Arms) -> None:
        self.dictionary, kernel = dictionary, self._kernel(dictionary)
        sizes, axes = np.linalg.eigh(kernel[dictionary])
        kept = sizes > sizes[-1] * len(dictionary) * np.finfo(float).eps
        root = axes[:, kept] / np.sqrt(sizes[kept])
        # Along V's own axes, both terms of the variance are weighted sums of one product's squares.
        z = kernel[pulled] @ root
        loads, axes = np.linalg.eigh(z.T * self.pulls[pulled] @ z)
        self._sizes: Reals = loads.clip(0) + self._lambda
        self._embedded: Reals = kernel @ (root @ axes / np.sqrt(self._sizes))
        squares = np.square(self._embedded, out=kernel[:, : len(loads)])
        self._outside = (1 - squares @ self._sizes).clip(0) / self._lambda
        self._scaled = self._outside + squares @ np.ones(len(loads))
        self.mean = self._embedded @ (self._sums[pulled] @ self._embedded[pulled])

    def _covariance(self, arm: int) -> Reals:
        z: Reals = self._embedded[arm]
        return self._kernel([arm])[:, 0] / self._lambda + self._embedded @ (
            z - z * self._sizes / self._lambda
        )
