"""The log probability of continuations, for evaluation."""

import math
from collections.abc import Callable, Sequence

from isobatch.engine.engine import Engine
from isobatch.engine.request import Request
from isobatch.errors import IsobatchError


def score_continuations(
    engine: Engine, pairs: Sequence[tuple[list[int], list[int]]], done: Callable[[], object]
) -> list[tuple[float, bool]]:
    """For each context and continuation: its log probability, and whether greedy decoding would give it.

    They run in sorted order, so that contexts are computed once, and only the continuations reach the head.
    """
    results = [(0.0, True)] * len(pairs)

    def request(index: int) -> Request:
        context, tail = pairs[index]
        # The last token is only ever a target, so it is scored as a candidate and never computed.
        return Request(
            index,
            context + tail[:-1],
            0,
            logprobs=1,
            score_prompt=True,
            score_from=len(context),
            candidates=tail[-1:],
            planned=True,
        )

    order = sorted((i for i, (_, tail) in enumerate(pairs) if tail), key=pairs.__getitem__)
    for update in engine.run(map(request, order)):
        if update.finish != "complete" or not update.score:
            hint = "Raise kv_tokens." if update.finish == "out_of_pages" else "Its logits are not finite."
            raise IsobatchError(f"A continuation could not be scored. {hint}")
        assert isinstance(update.id, int)
        scores, tail = update.prompt_scores, pairs[update.id][1]
        total = math.fsum([*(score.logprob for score in scores), update.score.top_logprobs[0]])
        greedy = [score.top_tokens[0] for score in scores] + [update.token]
        results[update.id] = total, greedy == tail
        done()
    return results
