"""Guessed tokens save steps and change no bit."""

from dataclasses import replace

import pytest
from tokenizers import Tokenizer

import isobatch
from isobatch.engine.request import Request, Sampling
from isobatch.engine.sequence import Sequence
from isobatch.engine.speculative import Speculation, propose
from isobatch.errors import SetupError
from support.engines import engine_of, run_requests
from support.families import model_of
from support.tiny import POISON

# With so few likely tokens, some guesses are right and some wrong.
FEW = Sampling(temperature=1, frequency_penalty=0.05, logit_bias={1: 12, 2: 11})
BATCH = [Request(i, [3, 1, 2] * (i + 2), 40, replace(FEW, seed=i), logprobs=1) for i in range(4)]


def speculating(model, each=4, most=1000, **sizes):
    return engine_of(model, speculation=Speculation(each, most), **sizes)


@pytest.mark.parametrize(
    ("tokens", "most", "expected"),
    [
        ([1, 2, 3, 4, 9, 2], 4, []),
        ([1, 2, 3, 4, 9, 1, 2], 4, [3]),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], 4, [4, 5]),
        ([1, 2, 3, 4, 5, 6, 9, 1, 2, 3], 1, [4]),
        ([1, 2, 3, 4, 5, 2, 3, 7, 1, 2, 3], 4, [4, 5]),
        ([1, 2, 3, 1, 2, 4, 1, 2], 4, [4]),
        ([7, 8] * 6, 4, [7, 8, 7, 8]),
        ([7, 7], 4, []),
        ([2_000_000, 0xD800, 5, 2_000_000, 0xD800], 4, [5]),
    ],
)
def test_a_draft_follows_the_latest_of_the_longest_matches(tokens, most, expected):
    assert propose(Sequence(Request(0, tokens, 99), tokens), most) == expected


@pytest.mark.parametrize("family", ["granitemoe", "gemma3_text", "deepseek_v3", "isobatch_stack", "mamba2"])
@pytest.mark.parametrize("pages", [5, 200])
def test_right_and_wrong_drafts_change_no_bit(family, pages):
    model = model_of(family, "bf16")
    plain, engine = engine_of(model, pages, window_pages=0), speculating(model, pages=pages, window_pages=0)
    assert run_requests(engine, BATCH) == run_requests(plain, BATCH)
    if engine._scheduler.cache.slots:
        assert engine.counters == plain.counters
    else:
        assert engine.counters.steps < plain.counters.steps
        assert pages < 200 or engine.counters.tokens > plain.counters.tokens
    # The cache holds no row of a wrong guess.
    answers = run_requests(plain, BATCH)
    longer = [
        replace(r, prompt=[*r.prompt, *(u[0] for u in answers[r.id][:30])], max_tokens=9) for r in BATCH
    ]
    assert run_requests(engine, longer) == run_requests(plain, longer)


def test_the_control_that_keeps_wrong_drafts_fails(monkeypatch):
    def believe(sequence):
        sequence.computed, sequence.draft = sequence.computed + bool(sequence.draft), sequence.draft[1:]

    model = model_of("granitemoe", "bf16")
    expected = run_requests(engine_of(model), BATCH)
    monkeypatch.setattr(Sequence, "check_draft", believe)
    assert run_requests(speculating(model), BATCH) != expected


def test_a_wrong_draft_that_is_not_finite_spoils_nothing(monkeypatch):
    model = model_of("granitemoe", "bf16")
    expected = run_requests(engine_of(model), BATCH)
    monkeypatch.setattr(
        "isobatch.engine.scheduler.scheduler.propose", lambda s, _: [POISON] * (s.generated < 30)
    )
    assert run_requests(speculating(model), BATCH) == expected


def test_drafts_stay_within_their_share_of_a_step():
    engine, sizes = speculating(model_of("llama", "bf16"), most=6), []
    for request in BATCH:
        engine.add(request)
    while engine.busy:
        before = engine.counters.tokens
        engine.step()
        sizes.append(engine.counters.tokens - before)
    assert max(sizes[1:]) == 6


def test_each_update_has_the_load_up_to_its_own_token():
    def loads(engine):
        return [update.load.tolist() for update in engine.variant(counts_load=True).run(BATCH[:1])]

    model = model_of("granitemoe", "bf16")
    assert loads(speculating(model)) == loads(engine_of(model))


def test_a_stop_string_ends_an_answer_inside_a_burst(tiny):
    letter = Tokenizer.from_file(str(tiny / "tokenizer.json")).token_to_id("a")
    fields = {"max_tokens": 40, "stop": "a" * 12, "logit_bias": {letter: 100}}
    plain, quick = (isobatch.LLM(tiny, draft_tokens=n).generate(["b"], **fields)[0] for n in (0, 7))
    assert (plain.body["choices"][0]["finish_reason"], plain.body["usage"]["completion_tokens"]) == (
        "stop",
        12,
    )
    assert quick.body | {"created": 0} == plain.body | {"created": 0}


@pytest.mark.parametrize("count", [-1, 16, True])
def test_a_bad_count_is_refused(tiny, count):
    with pytest.raises(SetupError, match="--draft-tokens is"):
        isobatch.LLM(tiny, draft_tokens=count)
