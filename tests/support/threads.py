import pytest
import torch


@pytest.fixture(autouse=True, scope="module")
def one_thread():
    """PyTorch's threads spin while they wait, which is slow beside another test."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("isobatch.machine.usable_cores", lambda: 1)
        yield
    torch.set_num_threads(threads)
