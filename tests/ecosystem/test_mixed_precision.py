"""Autocast, GradScaler and channels_last."""

import pytest
import torch
from support import assert_same_strides, held_bytes, name_of
from support.ways import Block, build, each_way, images, on_kernels, step

each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=name_of)
each_format = pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=name_of)


def smooth(library):
    """With no kink, rounding moves a gradient only a little."""
    return library.Sequential(
        *[
            layer
            for _ in range(2)
            for layer in (library.Conv2d(3, 3, 1, bias=False), library.BatchNorm2d(3), library.SiLU())
        ]
    )


def autocast(model, dtype):
    return torch.autocast("cpu", dtype)(lambda x: model(x).float())


@each_way
@each_half
@each_format
def test_dtypes_and_strides_are_stocks(way, dtype, memory_format):
    def run(way):
        model, seen = build(way, dtype=torch.float32).to(memory_format=memory_format), []
        for module in model.modules():
            if isinstance(module, torch.nn.Conv2d | Block):  # hooks on these leave fusion on
                module.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
        x = images(dtype=torch.float32).contiguous(memory_format=memory_format)
        with on_kernels(way):
            return [*step(model, x, autocast(model, dtype)).values(), *seen]

    for actual, expected in zip(run(way), run("stock"), strict=True):
        assert actual.dtype == expected.dtype
        assert_same_strides(actual, expected)


@each_way
@each_half
@each_format
def test_results_are_about_as_accurate_as_stocks(way, dtype, memory_format):
    x = images(8, 16, torch.float32).contiguous(memory_format=memory_format)
    exact = step(build("stock", smooth), x.double())

    def errors(way):
        model = build(way, smooth, torch.float32)
        with on_kernels(way):
            results = step(model, x, autocast(model, dtype))
        return torch.stack([(results[name] - exact[name]).norm() for name in ("output", "input.grad")])

    assert (errors(way) <= 1.25 * errors("stock")).all()


@each_half
@each_format
@pytest.mark.parametrize("way", ["converted", "patched"])
def test_the_saving_is_kept(way, dtype, memory_format):
    x = images(4, 32, torch.float32).contiguous(memory_format=memory_format)

    def held(way):
        model = build(way, dtype=torch.float32, depth=3).to(memory_format=memory_format)
        with on_kernels(way):
            return held_bytes(lambda: autocast(model, dtype)(x))

    assert held(way) < 0.6 * held("stock")


@each_way
def test_grad_scaler_skips_the_steps_that_stock_skips(way):
    def scales(way):
        model, history = build(way, dtype=torch.float32), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-16)
        with on_kernels(way):
            for _ in range(4):
                optimizer.zero_grad()
                scaler.scale(autocast(model, torch.float16)(images(dtype=torch.float32)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
                history.append(scaler.get_scale())
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return history

    assert scales(way) == scales("stock") == [2.0**24, 2.0**8, 2.0**8, 2.0**8]
