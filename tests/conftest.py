import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import isobatch
from support.batches import Workspace
from support.tables import TableJob
from support.tiny import write_model

# Triton reads this when it is imported. It also keeps `--device auto` on the CPU.
if not os.environ.get("ISOBATCH_TEST_GPU"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOBATCH_CACHE", str(folder))
        yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return {family: write_model(root / family, family) for family in ("granitemoe", "llama")}


@pytest.fixture(scope="session")
def tiny(tiny_models):
    return tiny_models["granitemoe"]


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
        pytest.skip("needs the data sets of docs/performance.md, in the folder that ISOBATCH_DATA names")
    return folder


@pytest.fixture
def job(tmp_path, tiny):
    return Workspace(tmp_path, tiny)


@pytest.fixture
def table(tmp_path, tiny):
    (tmp_path / "table").mkdir()
    return TableJob(tmp_path / "table", tiny)
