"""Scopes end cleanly, however and wherever they end."""

import asyncio
import gc
import itertools
import os
import signal
import sys
import threading

import pytest
import torch
from support import CONFLICT, leaf

import safe_ops
from safe_ops import guard, patch, unpatch

STOCK_PUSH = torch._C._autograd._push_saved_tensors_default_hooks


def is_patched():
    return leaf(2).relu().grad_fn.name() == "SafeReluBackward"


def is_guarded():
    try:
        leaf(2).exp().mul_(2).sum().backward()
    except RuntimeError as error:
        assert CONFLICT in str(error)
        return False
    return True


def is_stock():
    return not (is_patched() or is_guarded()) and torch._C._autograd._push_saved_tensors_default_hooks is STOCK_PUSH


def test_blocks_that_overlap_in_asyncio_tasks():
    async def task(entered, may_leave):
        with patch():
            entered.set()
            await may_leave.wait()
            return is_patched()

    async def main():
        first_in, second_in, first_out = (asyncio.Event() for _ in range(3))
        first = asyncio.create_task(task(first_in, second_in))
        await first_in.wait()
        second = asyncio.create_task(task(second_in, first_out))
        inside = await first
        first_out.set()
        return inside, await second

    assert asyncio.run(main()) == (True, True) and is_stock()


def inside(make):
    with make():
        yield


@pytest.mark.parametrize("order", itertools.permutations(range(3)), ids=str)
def test_generators_may_end_in_any_order(order):
    blocks = [inside(patch), inside(guard), inside(lambda: patch(recompute=False))]
    for block in blocks:
        next(block)
    for done, index in enumerate(order, 1):
        blocks[index].close()
        assert (is_patched(), is_guarded()) == (bool({0, 2} - set(order[:done])), done < 3)
    assert is_stock()


def test_a_block_undoes_the_plain_calls_inside_it():
    with patch():
        patch()
        unpatch()
        assert not is_patched()
        patch()
    assert is_stock()
    patch()
    with patch():
        unpatch()
    assert is_patched()


@pytest.mark.parametrize("first_check", [is_patched, is_guarded])
@pytest.mark.parametrize("make", [patch, guard])
def test_a_block_that_ends_in_another_thread(make, first_check):
    block, seen = inside(make), []
    next(block)
    thread = threading.Thread(target=lambda: (block.close(), seen.extend([is_patched(), is_guarded()])))
    thread.start()
    thread.join()
    assert seen == [False, False] and not first_check() and is_stock()


def interrupt_at(step, function):
    """Raises KeyboardInterrupt where Python would: as a function of ours begins, or a call of its returns."""
    steps, package = itertools.count(), os.path.dirname(safe_ops.__file__)

    def profile(frame, event, argument):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(package) and next(steps) == step:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def in_a_guard():
    with guard():
        pass


def in_a_patch():
    block = patch()
    try:  # until the block begins, it is a plain call, which lasts
        block.__enter__()
    except KeyboardInterrupt:
        unpatch()
        raise
    block.__exit__(None, None, None)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("what", ["converted", "guard", "patch"])
def test_ctrl_c_at_any_moment(what):
    model, x = safe_ops.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid())), torch.randn(2, 4)
    function = {"converted": lambda: model(x), "guard": in_a_guard, "patch": in_a_patch}[what]
    theirs = torch.clone, torch.neg
    function()
    for step in itertools.count():
        with torch.autograd.graph.saved_tensors_hooks(*theirs):
            interrupted = interrupt_at(step, function)
            gc.collect(1)
            assert safe_ops._torch.top_hooks() == theirs, step
        assert is_stock(), step
        model(x).mul_(2).sum().backward()
        if not interrupted and step > 20:
            break


def test_real_interrupts_of_a_converted_model():
    model, x = safe_ops.convert(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Sigmoid())), torch.randn(2, 4)
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(300):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 2e-4 + attempt * 1e-6, 0.05)  # again, if a finalizer swallows it
                while True:
                    model(x)
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert is_stock()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("threads", [1], indirect=True)
def test_a_child_that_is_forked_during_a_copy_can_use_the_guard(threads):
    stop = threading.Event()

    def train():
        x = torch.randn(2_000_000, requires_grad=True)
        while not stop.is_set():
            with guard():
                x.sigmoid().mul_(2)

    thread = threading.Thread(target=train)
    thread.start()
    try:
        for _ in range(15):
            if (child := os.fork()) == 0:
                signal.alarm(60)  # which ends a child that hangs
                with guard():
                    y = torch.ones(3, requires_grad=True).exp().mul_(2)
                os._exit(int(not torch.allclose(y.grad_fn.next_functions[0][0]._saved_result, y / 2)))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        stop.set()
        thread.join()


def test_no_kernel_of_ours_displaces_another():
    """PyTorch would warn of that, at a user's first step."""
    with safe_ops.patch(recompute="more"):
        tables = [torch._C._dispatch_dump(name) for name in torch._C._dispatch_get_all_op_names()]
    ours = [line for table in tables for line in table.splitlines() if "csrc/intercept/" in line]
    assert len(ours) > 1000 and [line for line in ours if "(inactive)" in line] == []
