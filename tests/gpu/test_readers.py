"""Stock's CUDA kernels cost no copy of what they only read, and still set off the barrier of what they write."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
import standin
import torch
from support import ROOT, assert_same, growth, native

import safe_ops

pytestmark = pytest.mark.cuda

aten = torch.ops.aten
LIMIT = int(os.getenv("SAFE_OPS_SAMPLES", "0"))
HOPPER = {"STANDIN_HOPPER": "1"}


@pytest.mark.parametrize("gpu_model", [HOPPER, {}] if LIMIT and standin.IS_THE_GPU else [HOPPER])
def test_no_operator_copies_what_it_only_reads(gpu_model):
    """One that does belongs in csrc/intercept/readers.cpp. SAFE_OPS_SAMPLES adds PyTorch's samples, and an A100."""
    environment = {**os.environ, **gpu_model, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    # Where stock's kernels do nothing, fresh memory at least makes every index and count 0.
    environment |= {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if standin.IS_THE_GPU else {}
    command = [sys.executable, "-m", "support.gpu_sweep", str(LIMIT)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    own, pytorchs = json.loads(result.stdout.splitlines()[-1]).values()
    print(own, pytorchs)
    assert (own["copying"], pytorchs["copying"]) == ({}, {})
    assert own["ran"] >= 60 and pytorchs["ran"] >= 1000 * bool(LIMIT), (own, pytorchs)
    if standin.IS_THE_GPU and torch.__version__ >= "2.14":
        assert [error for error in own["failed"].values() if "compute capability" not in error] == []


def held_by_a_loop(layer, context, flattens=False):
    x = torch.ones(1, 2, layer.input_size, device="cuda")
    layer(x)  # this makes the dropout's state
    before, outputs = torch.cuda.memory_allocated(), []
    with context:
        for _ in range(40):
            if flattens:
                layer.flatten_parameters()
            outputs.append(layer(x)[0])
    assert outputs[-1].grad_fn.name() == "CudnnRnnBackward0"
    return torch.cuda.memory_allocated() - before


@pytest.mark.parametrize("dropout", [0, 0.5])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_an_rnn_that_is_called_in_a_loop_holds_what_stocks_does(kind, dropout):
    layer = kind(64, 64, num_layers=2, dropout=dropout).cuda()
    assert held_by_a_loop(layer, safe_ops.patch()) == held_by_a_loop(layer, contextlib.nullcontext())


@pytest.mark.skipif(torch.__version__ < "2.13", reason="before 2.13, moving a saved tensor with set_ copies it")
def test_an_rnn_that_is_flattened_before_each_call_holds_what_stocks_does():
    layer = torch.nn.LSTM(64, 64).cuda()
    assert held_by_a_loop(layer, safe_ops.patch(), True) == held_by_a_loop(layer, contextlib.nullcontext(), True)


def test_tracing_still_finds_pytorchs_own_decomposition_of_an_rnn():
    layer, x = torch.nn.LSTM(8, 8).cuda(), torch.ones(2, 2, 8, device="cuda")
    with safe_ops.guard():
        assert layer(x)[0].grad_fn.name() == "CudnnRnnBackward0"
    with torch._dispatch.python.enable_python_dispatcher():
        assert layer(x)[0].grad_fn.name() != "CudnnRnnBackward0"


def bytes_copied_by(function, *watched):
    with safe_ops.guard():
        _watches = [*map(safe_ops._torch.top_hooks()[0], watched)]
    with growth(native.bytes_copied) as copied:
        function()
    return copied()


def test_an_rnn_sets_off_the_barriers_of_its_dropouts_state_and_of_its_reserve():
    layer, x = torch.nn.GRU(8, 8, num_layers=2, dropout=0.5).cuda(), torch.ones(2, 2, 8, device="cuda")
    y = layer(x)[0]
    state, reserve = y.grad_fn._saved_dropout_state, y.grad_fn._saved_result3
    assert bytes_copied_by(lambda: layer(x), state, x, *layer.parameters()) == state.nbytes > 0
    assert bytes_copied_by(y.sum().backward, reserve, x, y, *layer.parameters()) == reserve.nbytes > 0


UPDATES = {
    "cuDNN": lambda x, weight, *running: aten.cudnn_batch_norm(x, weight, weight, *running, True, 0.1, 1e-5),
    "native": lambda x, weight, *running: aten.native_batch_norm(x, weight, weight, *running, True, 0.1, 1e-5),
    "marked": lambda x, weight, *running: aten._batch_norm_with_update(x, weight, weight, *running, 0.1, 1e-5),
    "gathered": lambda x, weight, *running: aten.batch_norm_gather_stats(
        x, weight[None], weight[None], *running, 0.1, 1e-5, 4
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_running_statistics_set_off_their_barrier_even_if_something_read_shares_it(name):
    x, weight, mean, variance = (torch.ones(shape, device="cuda") for shape in [(4, 8, 2, 2), 8, 8, 8])
    assert bytes_copied_by(lambda: UPDATES[name](x, weight, mean, variance), x, weight, mean) == mean.nbytes
    flat = torch.ones(3, 8, device="cuda")
    assert bytes_copied_by(lambda: UPDATES[name](x, *flat), flat[1]) == mean.nbytes


def test_an_out_argument_sets_off_its_barrier():
    a, out = torch.ones(32, 32, dtype=torch.int8, device="cuda"), torch.ones(32, 32, dtype=torch.int32, device="cuda")
    assert bytes_copied_by(lambda: torch._int_mm(a, a.T, out=out), a, out) == out.nbytes


def on_cpu(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


@pytest.mark.filterwarnings("ignore:safe_ops")
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_an_rnn_whose_optimizer_steps_before_backward_has_the_old_weights_in_every_saved_tensor(kind, flattens):
    """Backward computes with the flat buffer alone, which is an alias with a version counter of its own."""
    layer, x = kind(8, 8, num_layers=2), torch.ones(2, 2, 8, device="cuda")
    weights = [weight.clone() for weight in on_cpu(layer.parameters())]
    optimizer, outputs = torch.optim.SGD(layer.cuda().parameters(), lr=0.1), []
    with safe_ops.guard(parameters="allow"):
        for _ in range(3):
            if flattens:
                layer.flatten_parameters()
            outputs.append(layer(x)[0])
        (buffer,) = on_cpu([outputs[-1].grad_fn._saved_result4])
        for weight in layer.parameters():
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        for weight in layer.parameters():
            weight.detach().copy_(torch.zeros(weight.shape))  # a write that the stand-in carries out too
        outputs.append(layer(x)[0])  # a later save must not make the buffer's copy look needless
    assert_same(buffer.sort().values, torch.cat([weight.flatten() for weight in weights]).sort().values)
    for y in outputs[:-1]:
        assert_same(on_cpu(y.grad_fn._saved_weight), weights)
        assert_same(y.grad_fn._saved_result4.cpu(), buffer)
    assert not outputs[-1].grad_fn._saved_result4.cpu().any()
    if standin.IS_THE_GPU:
        with standin.trace() as works:
            outputs[0].backward(torch.ones_like(outputs[0]))
        (read,) = [work.addresses for work in works if work.name == "rnn_backward"]
        assert read != [layer.weight_ih_l0.data_ptr()]
