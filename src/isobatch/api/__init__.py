"""The Python API: a function for each command."""

import datetime
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from isobatch.api.llm import LLM
from isobatch.arguments import (
    ENGINE,
    JOB,
    MAX_WORKERS,
    PathLike,
    date_of,
    engine_options,
    job_of,
    path_of,
    take,
)
from isobatch.backends import executor_of, open_service
from isobatch.cluster.recipe import Recipe
from isobatch.errors import SetupError, count_of, need_extra
from isobatch.jobs.comparison import Comparison, jobs_to_compare, output_for
from isobatch.jobs.executor import Executor
from isobatch.jobs.inputs.table_spec import read_prompt
from isobatch.jobs.job import run_job
from isobatch.jobs.partial import Exported, export_finished
from isobatch.jobs.preview import Preview, preview_job
from isobatch.jobs.summary import Summary
from isobatch.jobs.tuned import with_profile
from isobatch.jobs.verify import Verdict, verify_job
from isobatch.loading.devices import on_cpu
from isobatch.loading.numerics import as_begun
from isobatch.protocol.responses import Json
from isobatch.protocol.service import Service
from isobatch.server.settings import RANGES, Settings, owners_of

log = logging.getLogger(__name__)

SERVER = ("host", "port", "allow_no_keys", "pace_prompt", "privacy_horizon", *RANGES)


def run(
    input: PathLike,
    output: PathLike,
    *,
    model: PathLike | None = None,
    revision: str | None = None,
    date: datetime.date | str | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    **options: Any,
) -> Summary:
    """Does what `isobatch run` does, with the same options. Running it again resumes."""
    asked = take(options, JOB)
    engine, day = engine_options(options), date_of(date)
    job = job_of(input, model, revision, asked, engine)
    on_ray = workers is not None or ray_address is not None
    if workers is not None and engine.ranks > 1:
        raise SetupError(
            "Give --workers for engines that each hold the whole model, or --expert-ranks, not both."
        )
    if on_ray:
        from isobatch.cluster.ray.connection import check_installed
        from isobatch.cluster.ray.executor import RayExecutor, ray_workers

        count_of("workers", 1 if workers is None else workers, most=MAX_WORKERS)
        if engine.ranks > 1:
            engine = on_cpu(engine, "A job with its ranks on Ray")
        check_installed()

    with ExitStack() as stack:

        def open_executor(name: str, commit: str | None, parts: Json) -> Executor:
            log.info("Loading %s", name)
            tuned = with_profile(name, as_begun(engine, parts, on_ray), on_ray)
            if on_ray and engine.ranks == 1:
                recipe = Recipe.of(name, commit, tuned, day, 1)
                return RayExecutor(*stack.enter_context(ray_workers(recipe, workers, ray_address)))
            return executor_of(
                stack.enter_context(closing(open_service(name, commit, tuned, day, ray_address)))
            )

        return run_job(job, path_of(output), open_executor).summary


def compare(
    input: PathLike,
    output: PathLike,
    *,
    prompt_file: Sequence[PathLike],
    model: PathLike | None = None,
    revision: str | None = None,
    date: datetime.date | str | None = None,
    **options: Any,
) -> Comparison:
    """Does what `isobatch run` does with several prompt files. Each prompt is called as its file is."""
    if any(take(options, ("workers", "ray_address")).values()):
        raise SetupError("Prompts are compared on this machine, without --workers or --ray-address.")
    asked, files = (
        take(options, JOB),
        [prompt_file] if isinstance(prompt_file, str | os.PathLike) else prompt_file,
    )
    prompts, engine = {Path(file).stem: read_prompt(file) for file in files}, engine_options(options)
    if len(prompts) < len(files):
        raise SetupError("Each --prompt-file needs a name of its own, since its results are named after it.")
    jobs_to_compare(
        path_of(input), prompts, asked, lambda rows, own: job_of(rows, model, revision, own, engine)
    )
    for name in prompts:
        output_for(path_of(output), name)
    assert model is not None
    log.info("Loading %s", model)
    return LLM(model, revision=revision, date=date, **options).compare(input, prompts, output, **asked)


def export(
    input: PathLike, output: PathLike, *, to: PathLike, overwrite: bool = False, encoding: str | None = None
) -> Exported:
    """Does what `isobatch export` does."""
    return export_finished(path_of(input), path_of(output), path_of(to), overwrite, {"encoding": encoding})


def preview(
    input: PathLike,
    *,
    model: PathLike | None = None,
    revision: str | None = None,
    date: datetime.date | str | None = None,
    **options: Any,
) -> Preview:
    """Does what `isobatch run --dry-run` does. It takes `run`'s options, and needs no weights."""
    take(options, ("workers", "ray_address"))
    engine = engine_options(take(options, ENGINE))
    return preview_job(job_of(input, model, revision, options, engine), date_of(date))


def verify(
    input: PathLike,
    output: PathLike,
    *,
    sample: int = 20,
    model: PathLike | None = None,
    revision: str | None = None,
    encoding: str | None = None,
    image_folder: PathLike | None = None,
    **options: Any,
) -> Verdict:
    """Does what `isobatch verify` does. `options` are the engine's. The rest comes from the manifest."""
    engine_options(options)

    def load(name: str, commit: str | None, adapters: dict[str, str], parts: Json) -> Service:
        options["adapter"] = adapters | engine_options(options).adapters()
        if options.get("precision", "auto") == "auto":
            options["precision"] = parts.get("precision")
        if model is not None and os.fspath(model) != name:
            name, commit = os.fspath(model), None
        log.info("Loading %s", name)
        engine = as_begun(engine_options(options), parts)
        service = open_service(name, revision or commit, engine, date_of(parts.get("date")))
        return stack.enter_context(closing(service))

    with ExitStack() as stack:
        return verify_job(
            path_of(input),
            path_of(output),
            count_of("sample", sample, least=0),
            {"encoding": encoding, "image_folder": image_folder},
            load,
        )


def serve(
    model: PathLike,
    *,
    revision: str | None = None,
    date: datetime.date | str | None = None,
    data: PathLike = Settings.data,
    tenants: PathLike | None = None,
    also: PathLike | Iterable[PathLike] | None = None,
    alias: str | Iterable[str] | None = None,
    adapter_tenant: Mapping[str, str] | Iterable[str] | None = None,
    **options: Any,
) -> None:
    """Does what `isobatch serve` does, with the same options, until SIGTERM or SIGINT."""
    settings = Settings(
        model=os.fspath(model),
        revision=revision,
        date=date_of(date),
        data=Path(data),
        tenants=None if tenants is None else Path(tenants),
        aliases=(alias,) if isinstance(alias, str) else tuple(alias or ()),
        others=tuple(map(str, [also] if isinstance(also, str | os.PathLike) else also or ())),
        adapter_tenants=owners_of(adapter_tenant),
        **take(options, SERVER),
        engine=engine_options(options),
    )
    need_extra("The server", "server", "fastapi", "prometheus_client", "python_multipart", "uvicorn")
    from isobatch.server.serving import run_server

    run_server(settings, open_service)
