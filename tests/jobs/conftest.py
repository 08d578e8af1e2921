import pytest

import isobatch
from support.batches import write_rows


class Workspace:
    def __init__(self, folder, model):
        self.input, self.output, self.model = folder / "in.jsonl", folder / "out.jsonl", model
        self.manifest = folder / "out.jsonl.manifest.json"
        self.arguments = ["run", self.input, "-o", self.output, "--model", model]

    def run(self, rows=None, **options):
        if rows is not None:
            write_rows(self.input, rows)
        return isobatch.run(self.input, self.output, **{"model": self.model, "progress": False} | options)


@pytest.fixture
def job(tmp_path, tiny):
    return Workspace(tmp_path, tiny)
