import copy
import io

import pytest
import torch
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from isobatch.errors import IsobatchError, SetupError
from isobatch.train import IterNorm, PrivateTraining, epsilon_of, gradients


def examples(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randn(count, 1, 4, 4, generator=generator)
    return TensorDataset(images, torch.randint(3, (count,), generator=generator))


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, bias=False), norm(4), nn.Tanh(), nn.Flatten(), nn.Linear(16, 3))


def training(model, data=None, rate=1.0, loss=cross_entropy, momentum=0, **given):
    given = {"batch_size": 16, "group_size": 4, "noise": 0, "public": examples(8, 9)} | given
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum)
    return PrivateTraining(model, optimizer, loss, data or examples(), **given)


def epoch(private):
    for batch in private.batches():
        private.step(*batch)
    return private


def moves(model, private):
    before = [each.detach().clone() for each in model.parameters()]
    epoch(private)
    return [old - new.detach() for old, new in zip(before, model.parameters(), strict=True)]


@pytest.fixture(params=[0, 16], ids=["in turn", "side by side"])
def either_way(request, monkeypatch, caplog):
    monkeypatch.setattr(gradients, "LARGEST_MAPPED", request.param)
    yield
    assert not [each for each in caplog.get_records("call") if "in turn" in each.message]


@pytest.mark.parametrize(("norm", "group"), [(nn.BatchNorm2d, 16), (IterNorm, 16), (nn.Identity, 4)])
def test_without_noise_or_clipping_a_step_is_plain(either_way, norm, group):
    cross_entropy((plain := network(norm))(examples().tensors[0]), examples().tensors[1]).backward()
    wanted = [each.grad for each in plain.parameters()]
    free, clipped = (moves(m := network(norm), training(m, group_size=group, clip=c)) for c in (1e9, 0.01))
    torch.testing.assert_close(free, wanted)
    assert parameters_to_vector(clipped).norm() < 0.0101 < parameters_to_vector(wanted).norm()


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_individual_clipping_is_that_of_opacus(either_way):
    model = network(lambda width: nn.GroupNorm(2, width))
    theirs = GradSampleModule(copy.deepcopy(model))
    optimizer = DPOptimizer(
        torch.optim.SGD(theirs.parameters(), 1), noise_multiplier=0, max_grad_norm=3, expected_batch_size=16
    )
    cross_entropy(theirs(examples().tensors[0]), examples().tensors[1]).backward()
    norms = gradients.norms_of(optimizer.grad_samples).norm(dim=0)
    optimizer.step()
    epoch(training(model, group_size=1, clip=3))
    assert norms.min() < 3 < norms.max()
    torch.testing.assert_close(list(model.parameters()), list(theirs.parameters()))


@pytest.mark.parametrize(("group", "expected"), [(2, [1, 0]), (1, [0, 0])])
def test_the_mean_comes_before_the_clipping(either_way, group, expected):
    model, data = (
        nn.Linear(2, 1, bias=False),
        TensorDataset(torch.tensor([[3.0, 0], [-1, 0]]), torch.zeros(2)),
    )
    private = training(model, data, loss=lambda y, _: y.mean(), batch_size=2, group_size=group)
    assert moves(model, private)[0][0].tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, IterNorm])
@pytest.mark.parametrize("layerwise", [False, True])
@pytest.mark.parametrize("extreme", [1e3, 1e30, torch.nan])
def test_one_example_moves_a_sum_by_at_most_twice_its_constant(either_way, norm, layerwise, extreme):
    changed, found = examples(32), []
    changed.tensors[0][5] *= extreme
    for data in (examples(32), changed):
        model = network(norm)
        private = training(
            model, data, 16, batch_size=32, group_size=2, clip=0.1, layerwise=layerwise, insecure_seed=0
        )
        found.append(moves(model, private))
    gaps = torch.stack([(first - second).norm() for first, second in zip(*found, strict=True)])
    assert gaps.any() and ((gaps if layerwise else gaps.norm()) <= 2.001 * private.constants).all()


def test_statistics_that_groups_shared_would_break_that_bound():
    sums, images, labels = [], *examples(32).tensors
    for scale in (1, 1e3):
        logits = (model := network())(torch.cat([scale * images[:1], images[1:]]))
        losses = cross_entropy(logits, labels, reduction="none").view(16, 2).mean(1)
        each = torch.autograd.grad(losses, list(model.parameters()), torch.eye(16), is_grads_batched=True)
        sums.append(parameters_to_vector(gradients.clipped_sums(each, torch.tensor([0.1]))))
    assert (sums[0] - sums[1]).norm() > 0.2


@pytest.mark.parametrize("layerwise", [False, True])
def test_the_noise_has_its_size_and_is_fresh_whatever_torch_was_seeded_with(layerwise):
    def loss(outputs, _):
        return outputs.square().mean()

    found = []
    for _ in range(2):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
        model[1].weight.detach().mul_(3)
        data, public = (
            TensorDataset(x, torch.zeros(16)) for x in (torch.zeros(16, 100), torch.randn(16, 100))
        )
        private = training(model, data, 0, loss, public=public, layerwise=layerwise, clip=0.5, noise=3)
        for _ in range(2):
            epoch(private)
            deviations = torch.stack([each.grad.std() for each in model.parameters()])
            torch.testing.assert_close(deviations, 2 * private.constants.expand(2) * 3 / 4, rtol=0.05, atol=0)
            found.append(model[0].weight.grad.flatten())
    assert private.constants.max() == 0.5 and (private.constants.min() < 0.25) == layerwise
    assert (torch.stack(found).corrcoef() - torch.eye(4)).abs().max() < 0.07


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, IterNorm])
def test_constants_and_statistics_come_from_the_public_data_alone(either_way, norm):
    states = []
    for private, public in ((0, 9), (1, 9), (0, 8)):
        own = epoch(
            training(
                model := network(norm), examples(16, private), 0, public=examples(8, public), layerwise=True
            )
        )
        states.append([*model.state_dict().values(), own.constants])
    first, second, third = states
    assert all(map(torch.equal, first, second))
    assert not first[-1].equal(third[-1]) and not first[3].equal(third[3])


class Checkpointed(nn.BatchNorm2d):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def used_twice(width):
    return nn.Sequential(norm := nn.BatchNorm2d(width), nn.Tanh(), norm)


@pytest.mark.parametrize("norm", [Checkpointed, used_twice])
def test_a_step_leaves_the_buffers_of_awkward_models_alone(norm):
    private, before = training(model := network(norm), rate=0, batch_size=8), network(norm).state_dict()
    private.step(*(batch := next(private.batches())))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(type(each) is nn.Parameter for each in model.parameters())
    model(batch[0])
    assert not all(map(torch.equal, model.state_dict().values(), before.values()))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, IterNorm])
def test_logging_a_loss_within_the_loop_leaves_no_trace(norm):
    epoch(training(quiet := network(norm), rate=0, batch_size=8))
    for batch in (private := training(model := network(norm), rate=0, batch_size=8)).batches():
        private.step(*batch)
        model(batch[0])
        assert not model[1].running_mean.equal(quiet[1].running_mean)
    torch.testing.assert_close(model.state_dict(), quiet.state_dict(), rtol=0, atol=0)


def test_a_frozen_norm_stays_frozen_and_a_later_change_of_parameters_is_refused():
    (model := network())[1].eval().running_mean.fill_(5)
    private = epoch(training(model))
    assert (model[1].running_mean == 5).all()
    model[0].requires_grad_(False)
    with pytest.raises(SetupError, match="frozen or unfrozen"):
        epoch(private)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, IterNorm])
def test_groups_side_by_side_have_the_gradients_that_they_have_alone(norm, caplog):
    model, data = network(norm), examples().tensors
    (found,) = gradients.Gradients(model, cross_entropy, 4)(*data)
    (other,) = gradients.Gradients(model, cross_entropy, 8)(*data)
    for group, (images, labels) in enumerate(zip(*(each.split(4) for each in data), strict=True)):
        wanted = torch.autograd.grad(cross_entropy(model(images), labels), list(model.parameters()))
        torch.testing.assert_close([each[group] for each in found], list(wanted))
    assert not torch.allclose(found[0].mean(0), other[0].mean(0), atol=1e-3) and not caplog.text


def test_half_precision_is_rounded_only_after_the_sum():
    data, found = TensorDataset(torch.ones(1024, 64).bfloat16(), torch.zeros(1024)), []
    given = {"batch_size": 1024, "group_size": 32, "noise": 20, "insecure_seed": 0}
    for weight in (0, 1):
        model = nn.Linear(64, 64, bias=False).bfloat16()
        epoch(training(model, data, 0, lambda y, _, weight=weight: weight * y.sum(), **given))
        found.append(model.weight.grad.float().sum())
    assert found[1] - found[0] == pytest.approx(64, rel=0.05)


def test_going_back_to_an_earlier_state_gives_nothing_back():
    private = training(network(), batch_size=4, noise=2)
    private.step(*next(private.batches()))
    state = copy.deepcopy(private.state_dict())
    for epochs in (1, 2):
        epoch(private).load_state_dict(state)
        assert private.epsilon == pytest.approx(epsilon_of(2, epochs))


@pytest.mark.parametrize(
    ("model", "message"), [(nn.Embedding(4, 4, max_norm=1), "max_norm"), (nn.LazyLinear(2), "lazy")]
)
def test_models_that_cannot_be_used(model, message):
    with pytest.raises(SetupError, match=message):
        training(model)


def test_an_epoch_uses_no_example_twice_and_is_charged_at_its_start():
    data = [(torch.full((1, 4, 4), float(n)), 0) for n in range(18)]
    private, orders = training(network(), data, batch_size=4, noise=None, epsilon=3, epochs=2), []
    assert private.epsilon == 0
    for number in (1, 2):
        orders.append([])
        for inputs, _ in private.batches():
            assert private.epsilon == pytest.approx(epsilon_of(private.noise, number))
            orders[-1] += inputs[:, 0, 0, 0].tolist()
    assert [len(set(order)) for order in orders] == [16, 16] and orders[0] != orders[1]
    assert 2.999 < private.epsilon <= 3
    with pytest.raises(IsobatchError, match="past 3"):
        next(private.batches())


def test_each_step_needs_a_draw_of_its_own():
    private = training(network())
    with pytest.raises(IsobatchError, match="its own batch"):
        private.step(*examples().tensors)
    private.step(*(batch := next(private.batches())))
    with pytest.raises(IsobatchError, match="its own batch"):
        private.step(*batch)


def test_a_break_within_an_epoch_changes_neither_the_model_nor_epsilon():
    given = {
        "batch_size": 4,
        "noise": 2,
        "layerwise": True,
        "momentum": 0.9,
        "insecure_seed": 1,
        "rate": 0.01,
    }
    unbroken = epoch(epoch(training(whole := network(), **given)))
    first = training(model := network(), **given)
    first.step(*next(first.batches()))
    torch.save((model.state_dict(), first.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (model := network()).load_state_dict(weights)
    with pytest.raises(SetupError, match="The epoch began with"):
        training(model, **given | {"noise": 1}).load_state_dict(state)
    (second := training(model, **given)).load_state_dict(state)
    assert epoch(epoch(second)).epsilon == unbroken.epsilon and second.steps == 8
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_model_that_cannot_be_mapped_runs_in_turn_and_a_vast_epsilon_gets_a_warning(caplog):
    model = network(lambda width: nn.BatchNorm2d(width, momentum=None))
    model[4].bias.requires_grad_(False)
    assert [bool(each.any()) for each in moves(model, training(model, noise=0.01))] == [True] * 4 + [False]
    assert "run in turn" in caplog.text and "too large to promise" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"public": None}, "running statistics need public data"),
        ({"group_size": 5}, "not a multiple"),
        ({"batch_size": 32}, "batch_size is 32"),
        ({"epsilon": 8}, "either epsilon and epochs"),
        ({"noise": -1}, "noise is -1"),
        ({"public": DataLoader(examples())}, "a loader's .dataset"),
    ],
)
def test_settings_that_cannot_be_used(given, message):
    with pytest.raises(SetupError, match=message):
        training(network(), **given)
