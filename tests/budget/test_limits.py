"""A budget holds, from the first step, and changes no bit."""

import contextlib
import copy
import warnings
from functools import partial

import pytest
import torch
from support import CPU, assert_same, growth, held_bytes, native, python_in, rebuilding, state_and_gradients
from support.budgets import UNMET, spent, transformer, with_gradients
from support.families import FAMILIES, model_and_input
from torch import nn
from torch.utils.checkpoint import checkpoint

import safe_ops
from safe_ops._tools import measure

pytestmark = pytest.mark.filterwarnings(f"error:{UNMET}")
QUICK = ("llama", "lora", "vgg")
each_family = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FAMILIES]
)


def twin(model, **options):
    model = with_gradients(copy.deepcopy(model))
    return safe_ops.convert(model, **options) if options else model


def with_room(model, room):
    return twin(model, budget=int(measure.held_by(twin(model)) + room))


def peak_of(model, x):
    return measure.peak_memory(measure.training_step(model, x), CPU)


def least_of(model, x):
    with pytest.warns(RuntimeWarning, match=UNMET):
        return peak_of(twin(model, budget=1), x)


@each_family
def test_a_budget_near_the_least_holds_and_changes_no_bit(name, verified):
    model, x = model_and_input(name)
    if name in ("vit", "quick_gelu"):  # or the peak would be the first convolution's workspace
        x = x.repeat(4, 1, 1, 1)
    plain, results = twin(model, recompute=False), []
    most, least = peak_of(twin(model, recompute=False), x), least_of(model, x)
    room = least + (most - least) / 4
    for make, allowed in ((lambda: plain, 1.01 * most), (partial(with_room, model, room), room)):
        trained = make()
        torch.manual_seed(1)
        with growth(native.rebuilds) as rebuilds:
            assert max(peak_of(trained, x), peak_of(trained, x)) <= allowed
        results.append((state_and_gradients(trained), torch.get_rng_state()))
    assert rebuilds() > 0
    assert_same(*results)


@each_family
def test_with_room_nothing_is_rebuilt_and_no_more_is_held_than_on_stock(name):
    model, x = model_and_input(name)
    stock = peak_of(twin(model), x)
    with growth(native.bytes_copied) as copied:
        peak_of(twin(model, recompute=False), x)
    for_conflicts, ours = copied(), with_room(model, 2.5 * stock)
    with growth(native.rebuilds) as rebuilds, growth(native.bytes_copied) as copied:
        assert max(peak_of(ours, x), peak_of(ours, x)) <= 1.03 * stock
    assert rebuilds() == 0 and copied() == 2 * for_conflicts


def test_a_tighter_budget_costs_more_and_the_cheap_tensors_go_first():
    model, x, work = transformer(width=256, depth=4), torch.randn(4, 128, 256), []
    stock = peak_of(twin(model), x)
    for share in (0.8, 0.5, 0.35):
        ours = with_room(model, share * stock)
        with spent() as cost, torch.profiler.profile() as profile:
            measure.training_step(ours, x)()
        products = sum(event.name == "aten::addmm" for event in profile.events()) - 4 * len(model)
        work.append((cost()["extra_work"], products))
    assert work == sorted(work) and work[0][0] > 0 and work[0][1] == 0 and work[-1][1] > 0


def train(model, batches, autocast=False, accumulate=1, retain=False):
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    for index, shape in enumerate(batches):
        with torch.autocast("cpu", enabled=autocast):
            loss = model(torch.randn(*shape, 64)).float().square().mean()
        if retain:
            loss.backward(retain_graph=True)
        loss.backward()
        if (index + 1) % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()


class Wandering(nn.Module):
    """It takes another way through its layers each time."""

    def __init__(self):
        super().__init__()
        self.layers = transformer(dropout=0.1)

    def forward(self, x):
        for index in torch.randint(len(self.layers), (int(torch.randint(6, 12, ())),)):
            x = self.layers[index](x)
        return x


class PartlyCheckpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.layers, self.reentrant = transformer(12), reentrant

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = checkpoint(layer, x, use_reentrant=self.reentrant) if index % 4 == 2 else layer(x)
        return x


TRAININGS = {
    "shapes that change": (transformer, {}),
    "control flow and dropout": (Wandering, {}),
    "autocast": (transformer, {"autocast": True}),
    "accumulation": (transformer, {"accumulate": 2}),
    "retain_graph": (transformer, {"retain": True}),
    "checkpoints": (partial(PartlyCheckpointed, False), {}),
    "reentrant checkpoints": (partial(PartlyCheckpointed, True), {}),
}


@pytest.mark.parametrize("way", ["convert", "patch"])
@pytest.mark.parametrize("training", TRAININGS)
def test_a_whole_training_stays_within_it(training, way):
    """The optimizer's state appears after the first step, and the gradients come and go."""
    make, options = TRAININGS[training]

    def run(**settings):
        model = make()
        older = measure.held_by(model) if way == "convert" else 0
        if way == "convert":
            safe_ops.convert(model, **settings)
        torch.manual_seed(1)
        with safe_ops.patch(**settings) if way == "patch" else contextlib.nullcontext():
            steps = partial(train, model, [(8, 128), (2, 64), (12, 128), (7, 200)], **options)
            return older + measure.peak_memory(steps, CPU), model.state_dict()

    most, expected = run(recompute=False)
    with rebuilding():
        peak, state = run(budget=most // 2)
    assert 0.45 * most < peak <= most // 2
    assert_same(state, expected)


def test_a_budget_that_cannot_be_met_warns_once_and_goes_on_at_its_least():
    model, x = transformer(16), torch.randn(8, 128, 64)
    stock, ours = peak_of(twin(model), x), twin(model, budget="1KiB")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peaks = [peak_of(ours, x) for _ in range(3)]
    (message,) = [str(each.message) for each in caught if "safe_ops" in str(each.message)]
    assert f"The least that this step reached is {(measure.held_by(ours) + peaks[0]) / 2**20:.1f} MiB" in message
    assert "budget of 1.0 KiB on cpu" in message and "kept for backward" in message
    assert max(peaks) < 0.2 * stock


@pytest.mark.parametrize("layers_of_room", [0, 2.5])
def test_the_extra_work_is_linear_in_the_depth(layers_of_room):
    warnings.filterwarnings("ignore", UNMET)
    x, work = torch.randn(2, 64, 64), {}
    for depth in (24, 240):
        model = transformer(depth)
        ours = with_room(model, layers_of_room * peak_of(twin(model[:1]), x))
        with spent() as cost:
            assert peak_of(ours, x) < 0.2 * peak_of(twin(model), x)
        work[depth] = cost()["extra_work"]
    print(work)
    assert 0.5 < work[24] < 3 and work[240] < 3


def test_a_chain_may_be_deeper_than_the_stack():
    def gradient():
        x = y = nn.Parameter(torch.ones(1024))
        for _ in range(60_000):
            y = y * 1.00001
        loss = y.sin().sum()
        del y
        return torch.autograd.grad(loss + torch.ones(1 << 20).sum(), x)

    expected = gradient()
    with safe_ops.patch(budget=1), pytest.warns(RuntimeWarning, match=UNMET), growth(native.rebuilds) as rebuilds:
        assert_same(gradient(), expected)
    assert rebuilds() >= 60_000


def test_a_branch_that_is_only_logged_makes_the_optimizer_copy_nothing():
    model, x = transformer(), torch.randn(8, 128, 64)

    def step(model):
        middle = model[:4](x)
        logged = (middle * 2).sin().mean()
        loss = model[4:](middle).square().mean()
        del middle
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return logged

    stock = held_bytes(partial(step, twin(model)))
    ours = with_room(model, 0.25 * peak_of(twin(model), x))
    with growth(native.bytes_copied) as copied, rebuilding():
        assert held_bytes(partial(step, ours)) <= stock
    assert copied() == 0


def test_a_residual_stream_that_is_written_in_place():
    class InPlace(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = transformer(12)

        def forward(self, x):
            x = x * 1
            for layer in self.layers:
                x += layer.mlp(layer.norms[0](x))
            return x

    model, x = InPlace(), torch.randn(8, 128, 64)
    plain = twin(model, recompute=False)
    room = 0.25 * peak_of(plain, x)
    ours = with_room(model, room)
    assert peak_of(ours, x) <= room
    assert_same(state_and_gradients(ours), state_and_gradients(plain))


def test_two_graphs_at_once():
    model, batches, results = transformer(), torch.randn(2, 8, 128, 64), []
    room = 0.5 * peak_of(twin(model), batches[0])

    def steps(model):
        for loss in [model(x).square().mean() for x in batches]:
            loss.backward()

    for make in (partial(twin, model, recompute=False), partial(with_room, model, room)):
        peak = measure.peak_memory(partial(steps, trained := make()), CPU)
        results.append(state_and_gradients(trained))
    assert peak <= room
    assert_same(*results)


def test_with_no_graph_nothing_is_held():
    model, x = transformer().requires_grad_(False), torch.randn(8, 128, 64)
    stock = measure.peak_memory(partial(model, x), CPU)
    with safe_ops.patch(budget=2 * stock):
        assert measure.peak_memory(partial(model, x), CPU) <= 1.03 * stock


RESIDENT = r"""
import re, torch, safe_ops
from torch import nn
status = lambda field: int(re.search(field + r":\s+(\d+)", open("/proc/self/status").read())[1]) // 1024
model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(24)))
safe_ops.convert(model, budget="256MiB")
model(torch.randn(1024, 64)).sum().backward()
before = status("VmRSS")
for _ in range(3):
    model(torch.randn(49152, 64)).square().mean().backward()
print(status("VmHWM") - before)
"""


@pytest.mark.slow
def test_the_process_is_as_small_as_its_budget(tmp_path):
    """Holes in malloc's heap would let it grow by several times as much."""
    result = python_in(tmp_path, "-c", RESIDENT)
    assert result.returncode == 0, result.stderr
    assert 200 < int(result.stdout) < 1.25 * 256
