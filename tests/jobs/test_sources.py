"""A job's rows need not come from a file."""

import json

from isobatch.files.places import place_of
from isobatch.jobs.executor import LocalExecutor
from isobatch.jobs.inputs.batch_file import BatchTask, parse_line
from isobatch.jobs.journal.ledger import Ledger
from isobatch.jobs.journal.store import local_store
from support.batches import choices_by_id, completion

ROWS = [completion(f"r{i}", f"Row {i}") for i in range(5)]


class InMemory:
    name, is_table, constrained = "the list", False, False

    def rows(self):
        return (parse_line(i, f"item {i}", json.dumps(row).encode())[0] for i, row in enumerate(ROWS, 1))

    def share_read(self):
        return 1.0

    def changed(self):
        return False


def test_a_list_gives_what_a_file_gives(job, llm, tmp_path):
    job.run(ROWS, precision="bf16")
    store = local_store(place_of(output := tmp_path / "list.jsonl"), False)
    with Ledger(InMemory(), store) as ledger:
        ledger.begin()
        LocalExecutor(llm._service).run(ledger, BatchTask(0, None), None)
        ledger.finish()
    assert choices_by_id(output) == choices_by_id(job.output) and len(choices_by_id(output)) == len(ROWS)
