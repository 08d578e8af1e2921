import math

import pytest
from opacus.accountants import PRVAccountant
from opacus.accountants.analysis.gdp import eps_from_mu

from isobatch.errors import SetupError
from isobatch.train import epsilon_of, noise_for


def test_the_known_values():
    assert [epsilon_of(noise, 1) for noise in (2, 1, 0.5)] == pytest.approx([1.993, 4.377, 9.997], abs=1e-3)
    assert epsilon_of(2, 1, layers=4) == epsilon_of(2, 4) == epsilon_of(1, 1)
    assert (epsilon_of(1, 0), epsilon_of(0, 1), epsilon_of(1e9, 1)) == (0, math.inf, 0)
    # The paper's noise, for one epoch.
    assert epsilon_of(0.01875, 1, 62) == pytest.approx(420**2 / 2, rel=0.03)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("noise", "epochs", "layers"), [(1.5, 5, 1), (9, 3, 8)])
def test_it_agrees_with_numerical_composition_and_not_with_poisson_sampling(noise, epochs, layers):
    def theirs(rate):
        accountant = PRVAccountant()
        accountant.history = [(noise, rate, round(epochs * layers / rate))]
        return accountant.get_epsilon(1e-5, eps_error=0.02)

    ours = epsilon_of(noise, epochs, layers)
    assert ours <= theirs(1) <= ours + 0.05 and theirs(0.1) < ours / 2
    assert ours == pytest.approx(eps_from_mu(mu=math.sqrt(epochs * layers) / noise, delta=1e-5))


@pytest.mark.parametrize("epsilon", [0.01, 8, 1e6])
def test_the_noise_is_the_least_that_is_enough(epsilon):
    noise = noise_for(epsilon, 7, 3, 1e-7)
    assert epsilon_of(noise, 7, 3, 1e-7) <= epsilon < epsilon_of(noise * 0.9999, 7, 3, 1e-7)


@pytest.mark.parametrize("given", [(0, 1), (math.nan, 1), (8, 0), (8, 1, 0), (8, 1, 1, 1)])
def test_nonsense_is_refused(given):
    with pytest.raises(SetupError, match="must be from"):
        noise_for(*given)
