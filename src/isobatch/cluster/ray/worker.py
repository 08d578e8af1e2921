"""One engine on a node of the cluster."""

import pickle
from typing import Any

from isobatch.cluster.recipe import Recipe
from isobatch.errors import IsobatchError, PlacementError, SetupError
from isobatch.jobs.executor import EngineInfo, LocalExecutor, work_so_far
from isobatch.jobs.packing.pack_processor import row_processor_for
from isobatch.jobs.rows import Task
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service


def probe(recipe: Recipe, task: Task) -> EngineInfo | str:
    """What the engine will be like, or why there can be none. An error is text, to spare a traceback."""
    try:
        return LocalExecutor(recipe.service()).prepare(task)
    except IsobatchError as error:
        return str(error)


class Worker:
    """Takes a pickled block of rows, and gives their pickled records with the work done, or an error."""

    def __init__(self, recipe: Recipe, task: Task, identity: Json) -> None:
        self._task = task
        self._service: Service | str
        try:
            self._service = service = recipe.service()
            if unlike := [name for name in identity if service.identity.get(name) != identity[name]]:
                raise SetupError(f"Its {', '.join(unlike)} are not those of the other workers.")
        except IsobatchError as error:
            self._service = str(error)

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        return pa.table({"data": [pickle.dumps(self._answer(data)) for data in batch["data"].to_pylist()]})

    def _answer(self, data: bytes) -> object:
        if isinstance(self._service, str):
            return self._service
        before = work_so_far(self._service)
        try:
            records = list(row_processor_for(self._service, self._task).answer(pickle.loads(data)))
        except PlacementError as error:
            return str(error)
        return records, work_so_far(self._service, before)
