"""The kernel interface in plain float64 NumPy: what each kernel means, for tests to measure them against.

It is slow, rounds nothing to bf16 and promises nothing about bits.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from isobatch.kernels.interface import Array, Draw, Floats, GatedWeights, Matrix, Precision, Weights
from isobatch.step import PAGE_TOKENS, Ints, Step

Doubles = NDArray[np.float64]


class ReferenceKernels:
    device = "reference"
    isa = "numpy"
    precision: Precision = "f32"
    numerics_version = 0
    max_head_dim = 1 << 16

    def vector(self, values: Floats) -> Doubles:
        return values.astype(np.float64)

    def floats(self, x: Doubles) -> Floats:
        return x.astype(np.float32)

    def ints(self, x: Ints) -> Ints:
        return x

    def matrix(self, *parts: Weights, exact: bool = False) -> Matrix:
        weight = np.vstack([part.weight.floats() for part in parts])
        biases = [part.bias.floats().ravel() if part.bias else np.zeros(part.weight.height) for part in parts]
        return weight.astype(np.float64), np.concatenate(biases)

    def table(self, weights: Weights, tied: bool) -> tuple[Matrix, Matrix | None]:
        table = self.matrix(weights)
        return table, table if tied else None

    def expert_set(self, experts: Sequence[GatedWeights]) -> list[list[Matrix]]:
        return [[self.matrix(part) for part in expert] for expert in experts]

    def page_bytes(self, heads: int, head_dim: int) -> int:
        return PAGE_TOKENS * 2 * heads * head_dim * 8

    def pages(self, count: int, heads: int, head_dim: int) -> Doubles:
        return np.zeros((count, PAGE_TOKENS, 2, heads, head_dim))

    def batch(self, step: Step) -> Step:
        return step

    def embed(self, table: Matrix, tokens: Ints, scale: float) -> Array:
        return table[0][tokens] * scale

    def take(self, x: Doubles, rows: Ints) -> Doubles:
        return x[rows]

    def linear(self, x: Doubles, matrix: Matrix) -> Array:
        return x @ matrix[0].T + matrix[1]

    def mlp(self, x: Doubles, up: Matrix, down: Matrix) -> Array:
        hidden = self.linear(x, up)
        return self.linear(hidden * np.vectorize(math.erfc)(-hidden / math.sqrt(2)) / 2, down)

    def add_scaled(self, x: Doubles, y: Doubles, scale: float) -> None:
        x += y * scale

    def divide(self, x: Doubles, divisor: float) -> None:
        x /= divisor

    def rms_norm(self, x: Doubles, weight: Doubles, eps: float) -> Array:
        return x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + eps) * weight

    def layer_norm(self, x: Doubles, weight: Doubles, bias: Doubles, eps: float) -> Array:
        return self.rms_norm(x - x.mean(axis=1, keepdims=True), weight, eps) + bias

    def mean_rows(self, x: Doubles, starts: Ints) -> Array:
        return np.array([rows.mean(axis=0) for rows in np.split(x, starts[1:-1])])

    def unit_length(self, x: Doubles) -> Array:
        return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)

    def rotary_frequencies(self, base: float, head_dim: int) -> Floats:
        return (base ** -(np.arange(0, head_dim, 2) / head_dim)).astype(np.float32)

    def rotary_table(self, positions: Ints, frequencies: Floats) -> Doubles:
        # Checkpoints were trained on angles rounded to f32, so that rounding is part of the meaning.
        angles = np.outer(positions.astype(np.float32), frequencies).astype(np.float64)
        return np.hstack([np.cos(angles), np.sin(angles)])

    def rotate(self, x: Doubles, table: Doubles, heads: int) -> None:
        size = table.shape[1]
        cos, sin = np.split(table[:, None], 2, axis=2)
        a, b = np.split(x[:, : heads * size].reshape(len(x), heads, size), 2, axis=2)
        x[:, : heads * size] = np.concatenate([a * cos - b * sin, b * cos + a * sin], 2).reshape(len(x), -1)

    def attention(self, qkv: Doubles, heads: int, cache: Doubles, batch: Step, scale: float) -> Doubles:
        kv_heads, size = cache.shape[3:]
        queries = qkv[:, : heads * size].reshape(-1, heads, size)
        new = qkv[:, heads * size :].reshape(-1, 2, kv_heads, size)
        tables = np.split(batch.pages, batch.page_starts[1:-1])
        spans = np.split(np.arange(len(qkv)), batch.starts[1:-1])
        for table, rows in zip(tables, spans, strict=True):
            page, slot = np.divmod(batch.positions[rows], PAGE_TOKENS)
            cache[table[page], slot] = new[rows]
        for source, target, tokens in batch.copies:
            cache[target, :tokens] = cache[source, :tokens]
        out = np.empty(queries.shape)
        for table, rows, causal in zip(tables, spans, batch.causal, strict=True):
            known = cache[table].reshape(-1, 2, kv_heads, size).repeat(heads // kv_heads, axis=2)
            for row in rows:
                keys, values = known[: batch.positions[row if causal else rows[-1]] + 1].swapaxes(0, 1)
                weights = np.exp(log_softmax(np.einsum("hd,thd->ht", queries[row], keys) * scale))
                out[row] = np.einsum("ht,thd->hd", weights, values)
        return out.reshape(len(qkv), -1)

    def route(self, logits: Doubles, slots: int) -> tuple[Array, Array]:
        choices = np.argsort(-logits, kind="stable")[:, :slots]
        return choices, np.exp(log_softmax(np.take_along_axis(logits, choices, 1)))

    def experts(self, x: Doubles, choices: Ints | None, experts: list[list[Matrix]]) -> Array:
        outputs = []
        for gate, up, down in experts:
            opening = self.linear(x, gate)
            outputs.append(self.linear(opening * (1 + np.tanh(opening / 2)) / 2 * self.linear(x, up), down))
        return outputs[0] if choices is None else np.array(outputs)[choices, np.arange(len(x))[:, None]]

    def combine(self, outputs: Doubles, weights: Doubles) -> Array:
        return np.einsum("rsw,rs->rw", outputs, weights)

    def score(self, logits: Doubles, rows: Ints, tokens: Ints, top: int) -> tuple[Array, Array, Array]:
        logprobs = log_softmax(logits[rows])
        best = np.argsort(-logprobs, kind="stable")[:, :top]
        return logprobs[np.arange(len(rows)), tokens], best, np.take_along_axis(logprobs, best, 1)

    def sample(self, logits: Doubles, rows: Ints, draws: list[Draw]) -> Ints:
        tokens = []
        for row, draw in zip(rows, draws, strict=True):
            uniform = _mix(_mix(_mix(draw.seed) + draw.choice) + draw.position) / 2**64
            tokens.append(np.searchsorted(np.cumsum(distribution(logits[row], draw)), uniform, side="right"))
        return np.array(tokens, np.int32)


def log_softmax(x: Doubles) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def distribution(logits: Doubles, draw: Draw) -> Array:
    """The probability with which each token is drawn."""
    logits = logits.astype(np.float64)
    logits[list(draw.bias_tokens)] += draw.bias_values
    for token in {*draw.prompt, *draw.generated}:
        logits[token] *= 1 / draw.repetition if logits[token] > 0 else draw.repetition
    for token, count in Counter(draw.generated).items():
        logits[token] -= count * draw.frequency + draw.presence
    if draw.allowed:
        bits = np.unpackbits(np.frombuffer(draw.allowed, np.uint8), count=len(logits), bitorder="little")
        logits[bits == 0] = -np.inf
    order = np.argsort(-logits, kind="stable")[: 1 if draw.temperature == 0 else draw.top_k or None]
    shares = np.exp(log_softmax(logits[order] / (draw.temperature or 1)))
    kept = (np.cumsum(shares) - shares < draw.top_p) & (shares >= draw.min_p * shares[0])
    kept[0] = True
    result = np.zeros(len(logits))
    result[order[kept]] = shares[kept] / shares[kept].sum()
    return result


def _mix(x: int) -> int:
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31
