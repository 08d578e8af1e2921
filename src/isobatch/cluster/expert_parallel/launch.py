"""Starting the other ranks: as processes here, or as Ray actors. Ray carries none of their traffic."""

import contextlib
import os
import pickle
import secrets
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from isobatch.cluster.expert_parallel.rank import RankArguments, follow
from isobatch.cluster.ray.connection import connected
from isobatch.cluster.recipe import Recipe
from isobatch.errors import PlacementError, SetupError, first_line
from isobatch.experts.exchange import QUEUES
from isobatch.loading.placement import RankInfo
from isobatch.transport.rendezvous import Listener, Mesh, gather


class Launched(NamedTuple):
    """Rank 0's connections, memory and CPUs."""

    mesh: Mesh
    rank_info: RankInfo
    cpus: int


def launch_here(recipe: Recipe, stack: ExitStack) -> Launched:
    """The ranks share `recipe.cpus`. They end with `stack`, or with this process."""
    ranks = recipe.options.ranks
    recipe = replace(recipe, cpus=max(recipe.cpus // ranks, 1))
    listener = stack.enter_context(contextlib.closing(Listener()))
    secret = secrets.token_bytes(32)
    processes = {}
    # They inherit the mask, so that Ctrl-C reaches this process alone.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        for rank in range(1, ranks):
            processes[rank] = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "isobatch.cluster.expert_parallel.follower"],
                bufsize=0,
                stdin=subprocess.PIPE,
                env={"OPENBLAS_NUM_THREADS": "1"} | os.environ,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            assert process.stdin
            pickle.dump(RankArguments(recipe, rank, ranks, listener.address, secret), process.stdin)
    except OSError as error:
        raise SetupError(f"Cannot start {ranks} ranks: {error.strerror}.") from error
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def check() -> None:
        for rank, process in processes.items():
            if process.poll() is not None:
                raise PlacementError(f"Rank {rank} ended before it had connected.")

    return _connect(listener, recipe, ranks, secret, check)


class RankActor:
    def follow(self, arguments: RankArguments) -> None:
        follow(arguments)


def launch_on_ray(recipe: Recipe, address: str, stack: ExitStack) -> Launched:
    """Rank 0 is this process. The others go round the nodes, beginning with the next."""
    ray, ranks = stack.enter_context(connected(address, recipe.cpus)), recipe.options.ranks
    home = ray.get_runtime_context().get_node_id()
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
    nodes = sorted((node for node in cpus if cpus[node]), key=lambda node: node == home)
    if not nodes:
        raise SetupError("The Ray cluster has no CPUs for the ranks.")
    places = [home, *(nodes[i % len(nodes)] for i in range(ranks - 1))]
    sharers, secret, calls = Counter(places), secrets.token_bytes(32), {}
    listener = stack.enter_context(contextlib.closing(Listener(ray.util.get_node_ip_address())))
    recipes = {node: replace(recipe, cpus=max(int(cpus[node]) // sharers[node], 1)) for node in sharers}
    for rank, node in enumerate(places[1:], 1):
        needs = min(recipes[node].cpus, cpus[node] / sharers[node])
        actor = (
            ray.remote(RankActor).options(num_cpus=needs, label_selector={"ray.io/node-id": node}).remote()
        )
        stack.callback(_kill, ray, actor)
        calls[rank] = actor.follow.remote(
            RankArguments(recipes[node], rank, sharers[node], listener.address, secret)
        )

    def check() -> None:
        for rank, call in calls.items():
            if ray.wait([call], timeout=0)[0]:
                try:
                    ray.get(call)
                except ray.exceptions.RayError as error:
                    raise PlacementError(f"Rank {rank} cannot start: {first_line(error)}") from error
                raise PlacementError(f"Rank {rank} cannot reach the others over TCP.")

    return _connect(listener, recipes[home], sharers[home], secret, check)


def _connect(
    listener: Listener, recipe: Recipe, sharers: int, secret: bytes, check: Callable[[], None]
) -> Launched:
    rank_info = RankInfo.here(0, recipe.options.ranks, sharers)
    return Launched(gather(listener, rank_info.ranks, QUEUES, secret, check), rank_info, recipe.cpus)


def _kill(ray: Any, actor: object) -> None:
    if ray.is_initialized():  # Or it would start a cluster.
        ray.kill(actor)
