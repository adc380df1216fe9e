"""Streams, graph capture, collectives and threads."""

import faulthandler
import threading

import pytest
import standin
import torch
import torch.distributed as dist
from support import growth, native, rebuilding
from torch import nn

import safe_ops

pytestmark = pytest.mark.cuda


def activations(*shape):
    return torch.randn(shape, device="cuda", requires_grad=True)


def on_side_stream(function, *tensors):
    """Calls `function` on a new stream, with all the care that stock PyTorch asks for."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    for tensor in tensors:
        tensor.record_stream(side)
    with torch.cuda.stream(side):
        result = function(*tensors)
    main.wait_stream(side)
    return result


@pytest.mark.traced
def test_each_reader_of_a_rebuilt_tensor_follows_its_rebuild(any_size):
    norm, convolutions = nn.BatchNorm2d(8).cuda(), [nn.Conv2d(8, 8, 1, bias=False).cuda() for _ in range(2)]
    with safe_ops.patch():
        y = norm(activations(4, 8, 16, 16)).relu_()
        total = on_side_stream(convolutions[0], y) + on_side_stream(convolutions[1], y)
    del y
    with standin.trace() as works:
        total.backward(torch.ones_like(total))
    # The output is the last address of a forward kernel's call.
    rebuilds = {work.addresses[-1]: place for place, work in enumerate(works) if "ForwardSweep" in work.name}
    reads = [
        (work, place)
        for at, work in enumerate(works)
        for address, place in rebuilds.items()
        if work.name == "cudnn" and address in work.addresses and at > place
    ]
    assert len({work.stream for work, _ in reads}) == 2
    assert all(place in work.after for work, place in reads)


@pytest.mark.traced
def test_backward_follows_the_copy_that_another_stream_made():
    x, convolution = activations(4, 8, 16, 16).clone(), nn.Conv2d(8, 8, 1, bias=False).cuda()
    writer = torch.cuda.Stream()
    with standin.trace() as works:
        with safe_ops.guard():
            y = convolution(x)
        writer.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(writer):
            x.detach().zero_()
        torch.autograd.grad(y, convolution.weight, torch.ones_like(y))
    ((place, copy),) = [(place, work) for place, work in enumerate(works) if work.name == "copy"]
    (reader,) = [work for work in works[place:] if work.name == "cudnn" and copy.addresses[0] in work.addresses]
    assert copy.stream == writer.cuda_stream != reader.stream and place in reader.after


@pytest.mark.traced
def test_record_stream_reaches_the_allocator_and_copies_nothing():
    x, side = activations(64).clone(), torch.cuda.Stream()
    with safe_ops.guard(), growth(native.bytes_copied) as copied:
        y = x.sin()
        x.record_stream(side)
    with standin.trace(events=True) as works:
        del x, y
    assert copied() == 0 and ("record", side.cuda_stream) in [work[:2] for work in works]


@pytest.fixture
def process_group():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.traced
def test_an_asynchronous_collective_follows_the_copy_of_what_it_overwrites(process_group):
    x = activations(4, 8, 16, 16).clone()
    _saver = safe_ops.functional.silu(x)
    with standin.trace() as works:
        dist.all_reduce(x.detach(), async_op=True).wait()
    (collective,) = [work for work in works if work.name == "all_reduce"]
    (place,) = [place for place, work in enumerate(works) if work.name == "copy"]
    assert collective.stream != works[place].stream and place in collective.after


class Conflict(nn.Module):
    def __init__(self, on_side):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Sigmoid())
        self.on_side = on_side

    def forward(self, x):
        y = self.layers(x)
        if self.on_side:
            on_side_stream(torch.Tensor.neg_, y.detach())
        return y.add_(x)


@pytest.mark.parametrize("on_side", [False, True], ids=["one_stream", "written_on_another"])
def test_forward_and_backward_can_be_captured_apart(on_side, any_size):
    x = activations(4, 8, 16, 16)
    with growth(native.bytes_copied) as copied, rebuilding():
        graphed = torch.cuda.make_graphed_callables(safe_ops.convert(Conflict(on_side).cuda()), (x,))
    graphed(x).sum().backward()
    assert copied() > 0 and x.grad is not None


def test_conflicts_in_two_threads_while_the_allocator_records_its_history():
    @safe_ops.guard()
    def work(index):
        x = torch.ones(64, device=f"cuda:{index % torch.cuda.device_count()}", requires_grad=True)
        for _ in range(3000):
            x.sigmoid().add_(1)

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100)
    faulthandler.dump_traceback_later(120, exit=True)  # a deadlock would hold the GIL
    try:
        with growth(native.bytes_copied) as copied:
            for action in (threading.Thread.start, threading.Thread.join):
                for thread in threads:
                    action(thread)
    finally:
        faulthandler.cancel_dump_traceback_later()
        torch.cuda.memory._record_memory_history(None)
    assert copied() == 2 * 3000 * 64 * 4
