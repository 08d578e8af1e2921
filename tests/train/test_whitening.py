"""IterNorm, the units and folding."""

import functools

import pytest
import torch
from torch import nn

from isobatch.errors import SetupError
from isobatch.train import IterNorm, ResNet, Unit, fold
from isobatch.train.units import Shift


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mixed(rows, channels, spread=0.3):
    mixing = torch.eye(channels) + spread * torch.randn(channels, channels)
    return (torch.randn(rows, channels) @ mixing + torch.randn(channels)).double()


def whitening_of(x, **given):
    (layer := IterNorm(x.shape[1], momentum=1, **given).to(x.dtype))(x)
    return layer.running_whitening[0], x.double().T.cov(correction=0) + 1e-5 * torch.eye(x.shape[1]).double()


def test_the_spectrum_is_newtons_and_not_that_of_an_exact_root():
    whitening, covariance = whitening_of(mixed(500, 16))
    values = torch.linalg.eigvalsh(covariance) / covariance.trace()
    for _ in range(5):
        values = values * (3 - values) ** 2 / 4
    torch.testing.assert_close(
        torch.linalg.eigvalsh(whitening @ covariance @ whitening), values, atol=1e-8, rtol=0
    )
    for other in (covariance.diag().rsqrt().diag(), torch.linalg.cholesky(covariance).inverse()):
        assert (torch.linalg.eigvalsh(other @ covariance @ other.T) - values).abs().max() > 0.1


@pytest.mark.parametrize(
    ("size", "iterations", "variance"), [(16, 5, 0.9657), (64, 5, 0.5864), (64, 7, 0.9832)]
)
def test_white_input_comes_out_smaller(size, iterations, variance):
    x = size**0.5 * torch.cat([torch.eye(size), -torch.eye(size)])
    assert IterNorm(size, iterations=iterations)(x).square().mean().item() == pytest.approx(
        variance, abs=1e-4
    )


@pytest.mark.parametrize(
    ("spread", "iterations", "kind", "within"), [(0.1, 10, torch.float64, 1e-6), (1, 60, torch.float32, 0.02)]
)
def test_it_converges_to_the_symmetric_root_and_stays_there(spread, iterations, kind, within):
    whitening, covariance = whitening_of(mixed(500, 8, spread).to(kind), iterations=iterations)
    values, vectors = torch.linalg.eigh(covariance)
    exact = vectors * values.rsqrt() @ vectors.T
    assert (whitening - exact).norm() < within * exact.norm()


def test_gradients_pass_through_the_whitening(monkeypatch):
    layer, x = IterNorm(4, group_size=2).double(), mixed(12, 4).requires_grad_()
    assert torch.autograd.gradcheck(layer, x)
    monkeypatch.setattr(layer, "_learnt", lambda *given, own=layer._learnt: own(*given).detach())
    assert not torch.autograd.gradcheck(layer, x, raise_exception=False)


def test_evaluation_repeats_the_last_batch_and_keeps_examples_apart():
    layer = IterNorm(12, momentum=1, group_size=8)
    x = (mixed(90, 12) * torch.arange(1, 13)).float().view(10, 3, 3, 12).movedim(3, 1)
    nn.init.normal_(layer.weight), nn.init.normal_(layer.bias)
    assert layer.group_size == 4 and not torch.allclose(layer(x[:2]), layer(x)[:2], atol=0.1)
    trained = layer(x)
    torch.testing.assert_close(layer.eval()(x), trained)
    torch.testing.assert_close(layer(x[:1]), trained[:1])
    assert not layer.running_whitening[0].equal(layer.running_whitening[1])


def test_few_rows_dead_channels_and_half_precision():
    x = torch.randn(3, 16) * (torch.arange(16) % 2)
    (y := IterNorm(16)(x.requires_grad_())).square().sum().backward()
    assert y.isfinite().all() and x.grad.isfinite().all() and not y[:, ::2].any()
    with torch.autocast("cpu", torch.bfloat16):
        assert IterNorm(16)(x).equal(y) and IterNorm(16)(x.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(SetupError, match=r"has 8 channels, and got the shape \(3, 16\)"):
        IterNorm(8)(x)


def test_only_whitening_first_gives_a_convolution_uncorrelated_channels():
    x = mixed(2048, 16).float().view(32, 8, 8, 16).movedim(3, 1)
    norm, seen = functools.partial(IterNorm, iterations=12), {}
    for form in ("old", "new"):
        first, second = Unit(16, 16, form=form, norm=norm), Unit(16, 16, form=form, norm=norm)
        inputs = second[0](first(x).relu()) if form == "new" else first(x).relu()
        seen[form] = (inputs.transpose(0, 1).flatten(1).corrcoef() - torch.eye(16)).abs().mean()
    assert seen["new"] < 0.1 * seen["old"]
    widened = Unit(16, 64, 1, form="old", norm=norm)(x).transpose(0, 1).flatten(1)
    assert (torch.linalg.eigvalsh(widened.cov()) > 0.01).sum() == 16


def test_a_shift_has_all_nine_offsets():
    (x := torch.zeros(1, 18, 5, 5))[:, :, 2, 2] = 1
    assert Shift(18, 1)(x).sum((0, 1)).equal(nn.functional.pad(torch.full((3, 3), 2.0), (1, 1, 1, 1)))
    assert Shift(18, 2)(x).equal(Shift(18, 1)(x)[:, :, ::2, ::2])


@pytest.mark.parametrize("form", ["new", "shift", "old"])
@pytest.mark.parametrize("norm", [functools.partial(IterNorm, group_size=4), nn.BatchNorm2d])
def test_folding_is_exact_at_any_size_and_leaves_only_the_classifiers_norm(form, norm):
    model = ResNet(3, 5, (8, 12), form=form, norm=norm).double()
    for parameter in model.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    model(torch.rand(8, 3, 9, 9).double())
    folded = fold(model)
    assert model.training and sum(hasattr(each, "running_mean") for each in folded.modules()) == (
        form != "old"
    )
    for x in (torch.rand(2, 3, 9, 9).double(), torch.rand(1, 3, 6, 11).double()):
        torch.testing.assert_close(folded(x), model.eval()(x), atol=1e-10, rtol=0)


def test_one_bias_for_the_whole_image_would_be_wrong_at_its_edge():
    unit, x = Unit(4, 4), torch.rand(8, 4, 6, 6)
    unit(x)
    bordered = fold(unit)[1]
    errors = (bordered.convolution(x) + bordered.offsets.sum((1, 2, 3))[:, None, None] - unit.eval()(x)).abs()
    assert errors[:, :, 1:-1, 1:-1].max() < 1e-5 and errors.max() > 1e-3


def test_one_row_is_refused_in_training_and_a_resnet_can_be_sliced():
    with pytest.raises(SetupError, match="two values a channel"):
        IterNorm(4)(torch.ones(1, 4))
    assert IterNorm(4).eval()(torch.ones(1, 4)).equal(torch.ones(1, 4))
    assert ResNet(1, 3, (2, 4))[:-1](torch.randn(2, 1, 8, 8)).shape == (2, 4)
