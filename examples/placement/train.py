#!/usr/bin/env python3
"""Does it matter where a stack's mixers are? Trains each arrangement on a text, and saves it for isobatch."""

import argparse
import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from stack import Stack
from tokenizers import Tokenizer
from torch import Tensor

ARRANGEMENTS, MIXERS = ("latin", "periodic", "banded", "alike"), "full,sliding,differential,ssm"
LAYERS, HEAD_SIZE, WINDOW = 16, 16, 16
ROWS, LENGTH, RATE, WARM_UP = 8, 64, 5e-3, 0.1
# One line in so many is for validation.
HELD_OUT, VALIDATION_ROWS = 20, 512


def lines_of(path: Path, field: str | None) -> list[str]:
    """Each once, or the validation would have been seen."""
    try:
        lines = filter(str.strip, path.read_text("utf-8-sig").split("\n"))
        return list(dict.fromkeys(str(json.loads(line)[field]) if field else line for line in lines))
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Cannot read the text of {path}: {type(error).__name__}: {error}")


def fresh_stack(folder: Path, arrangement: str, width: int, seed: int) -> Stack:
    """With a state of half the width, Mamba-2 has about as many weights as attention."""
    heads = width // HEAD_SIZE
    fields = {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": HEAD_SIZE}
    fields |= {"intermediate_size": 2 * width, "state_size": width // 2, "sliding_window": WINDOW}
    options = ["--mixers", MIXERS, "--arrangement", arrangement, "--layers", LAYERS, "--width", width]
    options += [f"--set={name}={value}" for name, value in fields.items()]
    command = [sys.executable, "-m", "isobatch", "stack", str(folder), *map(str, options)]
    if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
        sys.exit(2)
    weights = load_file(folder / "model.safetensors")
    torch.manual_seed(seed)
    for name, tensor in weights.items():
        weights[name] = first_values(name, tensor.float().clone()).requires_grad_()
    return Stack(json.loads((folder / "config.json").read_text()), weights)


def first_values(name: str, tensor: Tensor) -> Tensor:
    if name.endswith("A_log"):
        return tensor.uniform_(1, 16).log_()
    if name.endswith("dt_bias"):
        return tensor.uniform_(math.log(1e-3), math.log(0.1))
    if tensor.ndim == 1:
        return tensor.fill_(0.5 if name.endswith("lambda") else 0 if name.endswith("bias") else 1)
    if name.endswith("embed_tokens.weight"):
        return tensor.normal_()
    into_residual = name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight"))
    return tensor.normal_(0, (tensor.shape[-1] * (2 * LAYERS if into_residual else 1)) ** -0.5)


def loss_of(stack: Stack, rows: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(stack(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())


def trained_loss(stack: Stack, folder: Path, lines: list[str], steps: int, seed: int) -> float:
    """In nats a byte. A seed gives every arrangement the same batches."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    parts = [line for n, line in enumerate(lines) if n % HELD_OUT], lines[::HELD_OUT]
    learning, validation = (torch.tensor(tokenizer.encode("\n".join(part)).ids) for part in parts)
    optimizer = torch.optim.AdamW(stack.weights.values(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    rows, generator = learning.unfold(0, LENGTH + 1, 1), torch.Generator().manual_seed(seed)
    for step in range(steps):
        done = (step + 0.5) / steps
        optimizer.param_groups[0]["lr"] = RATE * min(done / WARM_UP, (1 - done) / (1 - WARM_UP))
        optimizer.zero_grad()
        (loss := loss_of(stack, rows[torch.randint(len(rows), (ROWS,), generator=generator)])).backward()
        torch.nn.utils.clip_grad_norm_(stack.weights.values(), 1)
        optimizer.step()
        if step % 100 == 0:
            print(f"{folder.name}: step {step} of {steps}, loss {loss.item():.3f}", file=sys.stderr)
    save_file(dict(stack.weights), folder / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        rows = validation.unfold(0, LENGTH + 1, max(len(validation) // VALIDATION_ROWS, LENGTH))
        return sum(float(loss_of(stack, part)) * len(part) for part in rows.split(32)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A document on each line.")
    parser.add_argument("--field", help="The lines are JSON, with the text in this field.")
    parser.add_argument("-o", "--output", type=Path, required=True, help="Gets a checkpoint for each run.")
    parser.add_argument("--arrangements", nargs="+", choices=ARRANGEMENTS, default=ARRANGEMENTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument(
        "--width", type=int, default=48, choices=range(HEAD_SIZE, 1025, HEAD_SIZE), metavar="N"
    )
    given = parser.parse_args()
    lines = lines_of(given.text, given.field)
    if (
        given.seeds < 1
        or len(lines) < HELD_OUT
        or min(sum(map(len, lines[n::HELD_OUT])) for n in (0, 1)) <= LENGTH
    ):
        parser.error(
            f"it needs a seed, and at least {HELD_OUT} different lines of about {2 * LENGTH} letters"
        )
    for arrangement in given.arrangements:
        losses = []
        for seed in range(given.seeds):
            stack = fresh_stack(
                folder := given.output / f"{arrangement}-{seed}", arrangement, given.width, seed
            )
            losses.append(trained_loss(stack, folder, lines, given.steps, seed))
        spread = statistics.stdev(losses) if given.seeds > 1 else None
        weights = sum(each.numel() for each in stack.weights.values())
        found = {"weights": weights, "loss": statistics.mean(losses), "deviation": spread, "losses": losses}
        print(json.dumps({"arrangement": arrangement} | found), flush=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
