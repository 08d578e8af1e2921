import pytest

MODELS = {
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
}


@pytest.fixture(scope="module", params=MODELS)
def model_name(request):
    return MODELS[request.param]
