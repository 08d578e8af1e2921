import pytest


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """A saved cost or profile would steer the other tests' engines."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOBATCH_CACHE", str(folder := tmp_path_factory.mktemp("planning")))
        yield folder
