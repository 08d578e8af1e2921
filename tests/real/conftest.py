import re

import pytest

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}
THOROUGH = (
    r"test_against_transformers.py::test_(f32|bf16).*\[granite",
    r"test_same_bits.py::test_(budgets|variants).*\[granite-bf16",
    r"test_experts.py::.*('expert_ranks': 4|'off')",
)


def pytest_itemcollected(item):
    """Every run has each of these checks on a smaller model or placement, and Granite's golden digest."""
    if any(re.match(pattern, item.nodeid.rpartition("/")[2]) for pattern in THOROUGH):
        item.add_marker(pytest.mark.thorough)


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return MODELS[request.param]
