import gc
import os
import re
import shutil
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

import isobatch
from support.batches import Workspace
from support.tables import TableJob
from support.tiny import edit_json, write_model

# Triton reads this when it is imported. It also keeps `--device auto` on the CPU.
if not os.environ.get("ISOBATCH_TEST_GPU"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Each of these has a near relation among the other families, and its golden bits are always checked.
LIKE_ANOTHER = (
    "mistral|qwen3|qwen2_moe|olmoe|deepseek_v2|granite|smollm3|ministral|glm4_moe|minimax_m2|qwen3_5_text"
)
# The usual run has no time for these. It keeps Granite's golden digest, and most of them on a smaller case.
THOROUGH = (
    r"real/test_against_transformers.py::test_(f32|bf16).*\[granite",
    r"real/test_same_bits.py::.*\[granite",
    r"real/test_(experts|guide).py",
    r"real/test_tables.py::.*boolq",
    r"real/test_search.py::test_embeddings\[(?!ibm-granite)",
    r"real/test_images.py::.*auto",
    r"real/test_cases.py::test_orders",
    r"real/test_harness.py::test_the_example_task",
    r"test_timing.py::test_the_command_ranks_a_given_model",
    r"test_ray.py::test_without_an_address",
    r"test_soak.py",
    r"test_bench.py::test_the_built_in_workloads_beside",
    r"gpu/test_invariance.py::test_in_bf16_other.*isobatch_stack",
    r"gpu/test_jobs.py::test_every_family.*-(int8|f32)\]",
    rf"gpu/test_jobs.py::test_every_family.*\[({LIKE_ANOTHER})-",
    r"gpu/test_offload.py::test_shared_attention.*hybrid",
    r"gpu/test_compiled.py::.*\[80\]",
    r"engine/test_invariance.py::test_batch_chunks.*every_pair",
    rf"engine/test_invariance.py::test_a_row_depends.*\[({LIKE_ANOTHER})\]",
    rf"audit/test_isolation.py::test_every_family.*\[({LIKE_ANOTHER})\]",
    r"jobs/test_failures.py::test_the_benchmark_of_kills",
)
# A process takes a file at a time. These go first, or one would run alone at the end.
LONGEST = (
    "gpu/test_jobs.py",
    "gpu/test_invariance.py",
    "real/test_newcomer.py",
    "kernels/test_variants.py",
    "gpu/test_compiled.py",
)


def pytest_itemcollected(item):
    if any(re.search(pattern, item.nodeid) for pattern in THOROUGH):
        item.add_marker(pytest.mark.thorough)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not str(item.path).endswith(LONGEST))


def pytest_collection_finish():
    # PyTorch and transformers are imported by now, and every full collection would walk through them.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Or nanobind reports what was frozen as leaked.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOBATCH_CACHE", str(folder))
        yield
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def distinct_timestamps(monkeypatch):
    """A test that compares two responses' times then always fails, and not only across a second's end."""
    monkeypatch.setattr("isobatch.protocol.service.time", SimpleNamespace(time=count(time.time()).__next__))


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: write_model(root / family, family) for family in ("granitemoe", "llama")}


@pytest.fixture(scope="session")
def tiny(tiny_models):
    return tiny_models["granitemoe"]


@pytest.fixture(scope="session")
def roomy(tiny_models, tmp_path_factory):
    """With a context that holds a schema too."""
    folder = Path(shutil.copytree(tiny_models["granitemoe"], tmp_path_factory.mktemp("roomy") / "model"))
    edit_json(folder / "config.json", max_position_embeddings=2000)
    return folder


@pytest.fixture(scope="session")
def cases():
    """Small inputs, each of which stands for a kind of file or request that is easily got wrong."""
    return Path(__file__).with_name("cases")


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


@pytest.fixture(scope="session")
def llm(tiny):
    return isobatch.LLM(tiny, precision="bf16")


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("ISOBATCH_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip(
            "needs the data sets of docs/reference/performance.md, in the folder that ISOBATCH_DATA names"
        )
    return folder


@pytest.fixture
def job(tmp_path, tiny):
    return Workspace(tmp_path, tiny)


@pytest.fixture
def table(tmp_path, tiny):
    (tmp_path / "table").mkdir()
    return TableJob(tmp_path / "table", tiny)


@pytest.fixture
def width_first(monkeypatch):
    """Pillow resizes as it did before version 13, and as torchvision does."""
    from PIL.Image import Image

    resize = Image.resize

    def in_two(self, size, *given, **options):
        return resize(resize(self, (size[0], self.height), *given, **options), size, *given, **options)

    monkeypatch.setattr(Image, "resize", in_two)
