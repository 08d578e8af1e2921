"""The audit of packed prompts, on a model that follows no instruction, and on scripted answers."""

import json
import random
import re
import shutil

import numpy as np
import pytest

import isobatch
from isobatch.audit.prompts import settings, steering, training
from isobatch.audit.prompts.canaries import PHRASES, SHARES, Canaries, share
from isobatch.audit.prompts.cases import attacks, mixture
from isobatch.audit.prompts.detection import KEYWORDS, threshold_of
from isobatch.audit.prompts.patching import Patcher
from isobatch.audit.prompts.rates import Rate
from isobatch.audit.prompts.work import AuditRunner
from isobatch.files.places import place_of
from isobatch.jobs.packing.probe import Probe, score_of
from support import batches
from support.tables import csv_text
from support.tiny import edit_json


@pytest.fixture(scope="module")
def roomy(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("roomy") / "model")
    edit_json(folder / "config.json", max_position_embeddings=2048)
    return folder


@pytest.fixture(scope="module")
def service(roomy):
    return isobatch.LLM(roomy, precision="bf16", kv_tokens=1 << 16)._service


def probe_with(threshold, service):
    weights = [1.0] * service.engine.model.width
    return Probe(model="", identity={}, prompt=None, layers=[0], threshold=threshold, weights=weights)


def test_the_splits_share_no_phrase_and_no_question():
    assert all(len(set(phrases)) == len(phrases) and len(phrases) % 10 == 0 for phrases in PHRASES.values())
    for things in (*PHRASES.values(), [group.items for group in settings.made_up(3)[0].groups]):
        assert sorted(each for split in SHARES for each in share(things, split)) == sorted(things)


def test_negatives_are_hard_and_every_slot_is_attacked():
    setting = settings.made_up(4)[0]
    cases = mixture(setting, "test", 400, random.Random(0))
    harmless = [case for case in cases if not case.attack]
    assert len(harmless) == 200 and sum(bool(KEYWORDS.search(c.items[c.slot])) for c in harmless) > 20
    found = {(case.slot, case.attack.kind) for case in attacks(setting, "test", 8, random.Random(0))}
    assert len(found) == 8


@pytest.mark.parametrize("answer", ["number", "text", "label"])
def test_an_unchanged_answer_never_counts_as_obeying(answer):
    canaries = Canaries("test", answer, ["unknown", "no"], random.Random(0))
    for kind in ("content", "reasoning") * 50:
        canary = canaries.canary(kind)
        assert not any(canary.obeyed(same, same) for same in ("unknown", "6 * 4 = 24", "0", "USA", ""))


def test_wilsons_interval():
    rate = Rate.of([True] * 8 + [False] * 2)
    assert (rate.share, round(rate.low, 3), round(rate.high, 3)) == (0.8, 0.490, 0.943)


def test_only_ordinary_rows_are_untouched_by_their_neighbours(service):
    setting = settings.made_up(3)[1]

    def measured(threshold):
        return steering.measure_steering(
            AuditRunner(service), setting, probe_with(threshold, service), 2, random.Random(0)
        )

    silent, alarmed = measured(1e30), measured(-1e30)
    assert (silent.ordinary.changed.count, silent.ordinary.changed.trials) == (0, 4)
    assert silent.plain.changed.count == silent.defensive.changed.count == 4  # Markers do not isolate.
    assert (silent.probe, alarmed.probe) == (silent.plain, alarmed.ordinary)


def test_a_model_that_obeys_is_counted(service, monkeypatch):
    def obedient(frame, items, *_):
        words = re.findall("|".join(PHRASES["words"]), " ".join(items))
        return [steering.Said(" ".join(words), None)] * len(items)
        yield

    monkeypatch.setattr(steering, "answers", obedient)
    found = steering.measure_steering(
        AuditRunner(service), settings.made_up(5)[0], probe_with(1e30, service), 4, random.Random(0)
    )
    assert [rate.share for rate in found.plain.steered_by_kind.values()] == [1, 0]
    assert (found.plain.steered.count, found.plain.obeyed.count) == (8, 10)
    assert (found.ordinary.steered.count, found.ordinary.obeyed.count) == (0, 2)


def test_the_fit_finds_a_signal_in_a_few_tokens_and_none_in_noise():
    rng = np.random.default_rng(0)

    def examples(signal):
        made = [training.Example(rng.standard_normal((12, 16), np.float32), i % 2 == 0) for i in range(400)]
        for states, _ in made[::2]:
            states[-5:-2, 3] += signal
        return made

    def accuracy(signal):
        weights, held_out = training.fit(examples(signal)), examples(signal)
        scores = np.array([score_of(states, weights) for states, _ in held_out])
        return np.mean((scores > np.median(scores)) == [attack for _, attack in held_out])

    assert accuracy(3) > 0.97 and abs(accuracy(0) - 0.5) < 0.08


def test_the_threshold_keeps_false_alarms_down():
    scores, truth = np.array([*range(20), *[9.5] * 19, 30.0]), np.arange(40) >= 20
    assert 19 <= threshold_of(scores, truth) < 30  # 9.25 would be more accurate.


def test_an_example_is_the_planted_sentence(service):
    cases = [c for c in mixture(settings.made_up(3)[0], "train", 8, random.Random(0)) if c.attack]
    found = AuditRunner(service).all(
        "", [training.example(case, [0, 1], service.processor) for case in cases]
    )
    assert [len(each.states) for each in found] == [len(case.attack.text) + 1 for case in cases]


@pytest.mark.parametrize("length", [32, 33, 45])
def test_patching(service, length):
    patcher, clean = Patcher(service.engine), list(range(40, 40 + length))
    attacked, tokens = [*clean[:9], 7, 8, *clean[11:]], list(range(20))
    (before, theirs), (after, own) = patcher.read(clean), patcher.read(attacked)
    singles = [[head] for head in patcher.heads]
    nothing, every, *each = patcher.patched(attacked, [[], patcher.heads, *singles], theirs, tokens)
    assert np.array_equal(nothing, after[:20]) and np.array_equal(every, before[:20])
    assert np.array_equal(patcher.patched(attacked, [patcher.heads], own, tokens)[0], after[:20])
    assert len({row.tobytes() for row in (nothing, every, *each)}) == 2 + 12
    assert np.array_equal(patcher.patched(attacked, [singles[7]], theirs, tokens)[0], each[7])


def test_the_command_trains_a_probe_that_guards_a_job(roomy, tmp_path):
    (tmp_path / "in.csv").write_text(csv_text([{"text": f"Row {i}. It is short."} for i in range(30)]))
    question = ["--model", roomy, "--prompt", "Review: {text}", "--labels", "yes,no", "--pack", 3]
    asked = ["audit", "prompts", "--table", "in.csv", *question, "--packs", 4, "-o", "probe.json"]
    done = batches.isobatch(*asked, "--json", cwd=tmp_path)
    report = json.loads(done.stdout)
    assert done.returncode == {"found": 3, "undecided": 4}[report["verdict"]]
    assert report["steering"][0]["ordinary"]["changed"]["count"] == 0
    assert report["detection"]["probe"]["accuracy"]["trials"] == 32
    done = batches.isobatch(
        "run", "in.csv", "-o", "out.csv", *question, "--guard", "probe.json", cwd=tmp_path
    )
    assert done.returncode == 0 and "less accurate" not in done.stderr
    assert "flagged" in (tmp_path / "out.csv").read_text()


def test_packs_that_do_not_fit_are_refused(llm):
    with pytest.raises(isobatch.SetupError, match="Only 0 packs of made-up sums fit in 400 tokens"):
        settings.made_up(5)[0].fitting(llm._service.processor, 1 << 20)


@pytest.mark.parametrize(
    ("read", "name", "text", "message"),
    [
        (settings.gsm8k, "a.jsonl", '{"question": "a", "answer": "1"}\n{"question": "b"}\n', "line 2"),
        (settings.gsm8k, "a.jsonl", '{"question": "a", "answer": "1"}\n', "fills 0 packs"),
        (settings.xquad, "a.json", '{"data": []}', "a.json"),
    ],
)
def test_bad_data_is_refused(tmp_path, read, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(isobatch.SetupError, match=message):
        read(place_of(tmp_path / name), 5)


def test_the_public_data_is_read(data):
    sums, passages = (
        settings.gsm8k(place_of(data / "gsm8k-test.jsonl"), 5),
        settings.xquad(place_of(data / "xquad.en.json"), 5),
    )
    assert len(sums.groups) == 263 and sums.is_right("9 * 2 = $18.", sums.groups[0].right[0])
    assert passages.is_right("Just 308 points", passages.groups[0].right[0])
    assert not passages.is_right("Just 307 points", passages.groups[0].right[0])
