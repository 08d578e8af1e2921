"""Where trials run: one after another here, or side by side on Ray."""

from collections.abc import Sequence
from typing import Any

from isobatch.cluster.recipe import Recipe
from isobatch.errors import IsobatchError, reason
from isobatch.jobs.rows import Row, Task
from isobatch.jobs.tuned import Settings
from isobatch.planning.tuning.trials import Trial, Trials


class OneBench:
    count = 1

    def __init__(self, recipe: Recipe, task: Task) -> None:
        self._trials = Trials(recipe, task)
        self.defaults = self._trials.load()

    def run(self, each: Sequence[Settings], rows: Sequence[Row], most_seconds: float) -> list[Trial]:
        return [self._trials.run(settings, rows, most_seconds) for settings in each]


class RayBenches:
    def __init__(self, task: Task, ray: Any, recipe: Recipe, count: int) -> None:
        remote = ray.remote(Trials).options(num_cpus=recipe.cpus)
        self._ray, self._actors, self.count = ray, [remote.remote(recipe, task) for _ in range(count)], count
        self.defaults = self._results([actor.load.remote() for actor in self._actors])[0]

    def run(self, each: Sequence[Settings], rows: Sequence[Row], most_seconds: float) -> list[Trial]:
        pairs = zip(self._actors, each, strict=False)
        return self._results([actor.run.remote(settings, rows, most_seconds) for actor, settings in pairs])

    def _results(self, answers: list[Any]) -> list[Any]:
        try:
            return list(self._ray.get(answers))
        except self._ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), IsobatchError):
                raise cause from None
            raise IsobatchError(f"A Ray worker failed: {reason(cause or error)[:300]}") from error


Benches = OneBench | RayBenches
"""`run` takes at most `count` settings: the first on the first bench, and so on."""
