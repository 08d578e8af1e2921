"""Mean delays when requests run in batches that nobody joins midway, after the same paper as `clipping`.

A padded batch takes prefill + (k3 * size + k4) * its longest decode, and all leave together. In an elastic
one each request leaves when it is done. The paper bounds the wait, or replaces a batch's time by its mean.
The exact means here come from Markov chains over the arrivals during a batch.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isobatch.errors import count_of
from isobatch.planning.arrays import Reals, each_of, number_of, reals_of, shares_of

# A chain is doubled until its upper half is this unlikely.
STATES, NEGLIGIBLE = (32, 64, 128, 256, 512, 1024), 1e-6
MOST_SIZE = 256


class Delay(NamedTuple):
    """Infinite if the queue grows without end, and NaN if it is finite and too long to work out."""

    wait: float
    total: float


class Batching:
    """Requests by their `decodes`, which are the answer's length less one, and a batch's costs in seconds.

    k1 is a request's prefill, and may have a value for each. k2 is what a batch adds to the prefill,
    k3 a request's share of a decode step, and k4 the rest of that step. `weights` are frequencies.
    """

    def __init__(
        self,
        decodes: ArrayLike,
        k1: ArrayLike,
        k2: float,
        k3: float,
        k4: float,
        weights: ArrayLike | None = None,
    ) -> None:
        self.decodes = reals_of("decodes", decodes, least=0)
        self.shares, self.k1 = shares_of(weights, len(self.decodes)), each_of("k1", k1, len(self.decodes))
        self.k2, self.k3, self.k4 = number_of("k2", k2), number_of("k3", k3), number_of("k4", k4)
        self._levels, self._level_of = np.unique(self.decodes, return_inverse=True)
        self._below = np.bincount(self._level_of, self.shares).cumsum()

    def exits(self, members: ArrayLike, elastic: bool = False) -> Reals:
        """When each of a batch of these requests leaves, from its start."""
        d = self.decodes[np.asarray(members)]
        prefill = self.k1[np.asarray(members)].sum() + self.k2
        if not elastic:
            return np.full(len(d), prefill + (self.k3 * len(d) + self.k4) * d.max())
        ordered = np.sort(d)
        shorter = np.searchsorted(ordered, d)
        steps = np.append(0, ordered.cumsum())[shorter] + d * (len(d) - shorter)
        return np.asarray(prefill + self.k3 * steps + self.k4 * d)

    def mean_time(self, size: int) -> float:
        """Of a padded batch."""
        longest = np.diff(self._below**size, prepend=0) @ self._levels
        return float(size * (self.shares @ self.k1) + self.k2 + (self.k3 * size + self.k4) * longest)

    def dynamic(self, rate: float, elastic: bool = False) -> Delay:
        """The server takes all that wait whenever it is free."""
        rate = number_of("rate", rate, 1e-100)
        length = self.shares @ self.decodes if elastic else self.decodes[self.shares > 0].max()
        if rate * (self.shares @ self.k1 + self.k3 * length) >= 1:
            return Delay(math.inf, math.inf)
        for states in STATES:
            sizes = np.arange(1, states)
            if rate * self._stay(states // 2, elastic) > states / 2 and not elastic:
                continue
            arrivals = np.array(list(islice(self._arrivals(rate, elastic, states), len(sizes))))
            arrivals[:, 1] += arrivals[:, 0]  # An idle server starts with the next to come.
            chances = _stationary(arrivals[:, 1:])
            if chances[states // 2 :].sum() < NEGLIGIBLE:
                served = chances * sizes / (chances @ sizes)
                wait = float(served @ (sizes - 1)) / (2 * rate)
                return Delay(
                    wait, wait + float(np.dot(served, [self._stay(size, elastic) for size in sizes.tolist()]))
                )
        return Delay(math.nan, math.nan)

    def bound(self, rate: float) -> float:
        """The paper's upper bound on `dynamic`'s wait, from the longest that a batch can take."""
        rate, longest = number_of("rate", rate, 1e-100), float(self.decodes.max())
        a, b = float(self.k1.max()) + self.k3 * longest, self.k2 + self.k4 * longest
        top = min(rate * (a + b) ** 2, rate * a * (a + b) + b)
        return top / (2 * (1 - (rate * a) ** 2)) if rate * a < 1 else math.inf

    def fixed(self, rate: float, size: int) -> Delay:
        """The server waits for exactly `size` requests, and pads them."""
        rate, time = number_of("rate", rate, 1e-100), self.mean_time(count_of("size", size, 1, MOST_SIZE))
        if rate * time >= size:
            return Delay(math.inf, math.inf)
        for states in (states for states in STATES if states >= 4 * size):
            counts = np.arange(states)
            arrivals = next(self._arrivals(rate, False, states, size))
            left = (counts - size).clip(0)  # Of those present when a batch ends, as the next one starts.
            gained = counts - left[:, None]
            chances = _stationary(np.where(gained >= 0, arrivals[gained], 0))
            if chances[states // 2 :].sum() < NEGLIGIBLE:
                filling = (size * (size - 1) - counts * (counts - 1)).clip(0) / (2 * rate)
                during = left * time + arrivals @ (counts * (counts - 1)) / (2 * rate)
                wait = float(chances @ (filling + during)) / size
                return Delay(wait, wait + time)
        return Delay(math.nan, math.nan)

    def fixed_at_mean(self, rate: float, size: int) -> float:
        """The wait by the paper's equation 25, which takes every batch to last `mean_time`. It is too low."""
        rate, time = number_of("rate", rate, 1e-100), self.mean_time(count_of("size", size, 1, MOST_SIZE))
        if (x := rate * time) >= size:
            return math.inf
        turns, roots = np.exp(2j * np.pi * np.arange(1, size) / size), np.zeros(size - 1, complex)
        for _ in range(100_000):
            before, roots = roots, turns * np.exp(x * (roots - 1) / size)
            if np.abs(roots - before).max(initial=0) < 1e-14:
                break
        # The equation counts the service, and not the time that a batch takes to fill.
        stay = ((size - (size - x) ** 2) / (2 * (size - x)) + (1 / (1 - roots)).sum().real) / rate
        return float(stay - time + (size - 1) / (2 * rate))

    def _stay(self, size: int, elastic: bool) -> float:
        """A request's mean time in a batch."""
        if not elastic:
            return self.mean_time(size)
        shorter_of_two = -np.diff((1 - self._below) ** 2, prepend=1) @ self._levels
        decoding = (self.k3 + self.k4) * (self.shares @ self.decodes) + self.k3 * (size - 1) * shorter_of_two
        return float(size * (self.shares @ self.k1) + self.k2 + decoding)

    def _arrivals(self, rate: float, elastic: bool, states: int, size: int = 1) -> Iterator[Reals]:
        """The chance of each count of arrivals during a batch, for each size from `size` on.

        Given the longest decode, a batch's time is a sum over its requests, so the generating function is a
        power. It is taken just inside the unit circle, which damps the counts that would wrap around.
        """
        damping = 1e-6 ** (np.arange(states) / states)
        s = rate * (damping[1] * np.exp(-2j * np.pi * np.arange(states // 2 + 1) / states) - 1)
        own = self.k1 + self.k3 * self.decodes * elastic
        each: NDArray[np.complex128] = np.zeros((len(self._levels), len(s)), complex)
        for part in np.array_split(np.arange(len(own)), -(-len(own) // 4096)):
            np.add.at(each, self._level_of[part], self.shares[part, None] * np.exp(own[part, None] * s))
        up_to, padding = each.cumsum(axis=0), np.exp(self.k3 * (not elastic) * self._levels[:, None] * s)
        power = up_to**size
        common = np.exp((self.k2 + self.k4 * self._levels[:, None]) * s) * padding**size
        while True:
            function = (common * np.diff(power, axis=0, prepend=0)).sum(axis=0)
            chances = np.fft.irfft(function, states)
            yield np.where(chances > 1e-15, chances, 0) / damping
            power *= up_to
            common *= padding


def _stationary(moves: Reals) -> Reals:
    """What a row lacks of 1 has left the chain, and is put in its last state."""
    moves = moves.copy()
    moves[:, -1] += 1 - moves.sum(axis=1)
    equations = moves.T - np.eye(len(moves))
    equations[-1] = 1
    chances = np.linalg.lstsq(equations, np.eye(len(moves))[-1])[0]
    return np.where(chances > 1e-13, chances, 0)  # Less is rounding, which a low rate would magnify.
