"""Granite's experts on disk and over ranks."""

import pytest

from support.batches import Workspace, chat

pytestmark = pytest.mark.real
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUARTER = 24 * 32 * 3 * 1024 * 512 * 2 // 4
TOPICS = [
    "Why is the sky blue?",
    "Name three rivers.",
    "Was ist ein Berg?",
    "def add(a, b):",
    "7 x 8",
    "Hello",
]
ROWS = [chat(str(i), topic, max_tokens=6, logprobs=True, top_logprobs=2) for i, topic in enumerate(TOPICS)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("granite"), GRANITE)


@pytest.fixture(scope="module")
def digest(job):
    return job.run(ROWS).digest


@pytest.mark.parametrize(
    "options",
    [
        {"expert_memory": QUARTER},
        *(
            {"expert_ranks": ranks, "expert_overlap": overlap}
            for ranks in (2, 4)
            for overlap in ("on", "off")
        ),
    ],
    ids=str,
)
def test_the_resident_digest(job, digest, options):
    summary = job.run(overwrite=True, **options)
    assert (summary.digest, summary.succeeded) == (digest, len(ROWS))
    assert (summary.expert_bytes_read > 3 * QUARTER) == ("expert_memory" in options)
