"""transformers' `generate` on padded batches sorted by length, which is the careful way to use it."""

from collections.abc import Sequence

from isobatch.errors import SetupError, first_line, need_extra


def check_installed() -> None:
    need_extra("Comparing with transformers", "bench", "torch", "transformers")


class TransformersPeer:
    def __init__(
        self, model: str, revision: str | None, precision: str, threads: int, device: str = "cpu"
    ) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        dtype = torch.float32 if precision == "f32" else torch.bfloat16
        try:
            self._model = AutoModelForCausalLM.from_pretrained(model, revision=revision, dtype=dtype)
        except (ValueError, ImportError, OSError) as error:
            raise SetupError(f"transformers cannot load {model}: {first_line(error)}") from error
        self._model, self._device = self._model.to(device), device
        self.generate([([1, 2, 3], 4)] * 4)  # The first call sets up its kernels.

    def generate(self, rows: Sequence[tuple[list[int], int]], batch: int = 32) -> list[list[int]]:
        """Greedy answers of exactly the given length, for each (prompt, length)."""
        import torch

        order = sorted(range(len(rows)), key=lambda i: (rows[i][1], len(rows[i][0])))
        answers: list[list[int]] = [[] for _ in rows]
        for start in range(0, len(order), batch):
            group = order[start : start + batch]
            prompts = [rows[i][0] for i in group]
            width, count = max(map(len, prompts)), max(1, *(rows[i][1] for i in group))
            output = self._model.generate(
                input_ids=torch.tensor([[0] * (width - len(p)) + p for p in prompts]).to(self._device),
                attention_mask=torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts]).to(
                    self._device
                ),
                do_sample=False,
                max_new_tokens=count,
                min_new_tokens=count,
                pad_token_id=0,
            )
            for i, tokens in zip(group, output[:, width:].tolist(), strict=True):
                answers[i] = tokens[: rows[i][1]]
        return answers
