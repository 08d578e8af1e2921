import signal

import pytest

from support.servers import Server


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny):
    """One for many tests. A test that needs a clean slate adds a tenant."""
    started = Server(tmp_path_factory.mktemp("server"), tiny).start(
        "--precision", "bf16", "--alias", "other/name"
    )
    yield started
    assert started.stop() == 0
    assert len(started.log.splitlines()) == 4, started.log  # Whatever was sent, nothing of it is logged.


@pytest.fixture
def own_server(tmp_path, tiny):
    """Makes servers that are not yet started."""
    made = []

    def make(model=tiny, **options):
        (folder := tmp_path / f"server{len(made)}").mkdir()
        made.append(Server(folder, model, **options))
        return made[-1]

    yield make
    for each in made:
        if each.process:
            each.stop(signal.SIGKILL)
