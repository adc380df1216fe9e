"""A budget on a GPU: it bounds the allocator's peak, and a failed allocation is tried again."""

import contextlib
import functools
import gc
import re

import pytest
import standin
import torch
from support import rebuilding
from support.budgets import UNMET, transformer, with_gradients
from support.deferring import counted
from torch.nn.attention import SDPBackend, sdpa_kernel

import safe_ops
from safe_ops._tools import measure, spending

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings(f"error:{UNMET}")]
GPU = torch.device("cuda", 0)
BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def model_and_step(dropout=0.0):
    model = with_gradients(transformer(12, 256, dropout).to(GPU))
    step = measure.training_step(torch.autocast("cuda")(model), torch.ones(32, 512, 256, device=GPU))
    step()  # cuBLAS allocates its workspaces
    return model, step


@contextlib.contextmanager
def capped_at(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(GPU)[1], GPU)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)


@pytest.mark.parametrize("back_end", BACK_ENDS, ids=lambda each: each.name)
def test_it_bounds_the_allocators_peak_and_leaves_the_generator_as_stock_does(back_end):
    with sdpa_kernel(back_end):
        model, step = model_and_step(dropout=0.1)
        torch.manual_seed(1)
        room, expected = measure.peak_memory(step, GPU) // 4, torch.cuda.get_rng_state()
        safe_ops.convert(model, budget=measure.held_by(model) + room)
        for _ in range(2):
            torch.manual_seed(1)
            with rebuilding(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                assert 0.9 * room < measure.peak_memory(step, GPU) <= room
            assert torch.equal(torch.cuda.get_rng_state(), expected)
    fused = [event for event in profile.events() if event.name.endswith(("flash_attention", "efficient_attention"))]
    assert back_end == SDPBackend.MATH or len(fused) > len(model)


def test_it_holds_for_a_resnet_from_the_first_step():
    with GPU:
        model = with_gradients(pytest.importorskip("torchvision.models").resnet50())
    step = measure.training_step(torch.autocast("cuda")(model), torch.ones(64, 3, 224, 224, device=GPU))
    step()
    room = 0.35 * measure.peak_memory(step, GPU)
    safe_ops.convert(model, budget=int(measure.held_by(model) + room))
    with rebuilding():
        assert measure.peak_memory(step, GPU) <= room


def test_cudnn_benchmarks_only_what_fits(monkeypatch):
    """On stock, its search takes the largest workspace that any algorithm asks for."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with GPU:
        blocks = [(torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.Tanh()) for _ in range(16)]
        model = with_gradients(torch.nn.Sequential(*(layer for block in blocks for layer in block)))
        x = torch.ones(33, 64, 63, 63)  # a shape that cuDNN has no plan for yet
    room = 10 * x.nbytes
    safe_ops.convert(model, budget=measure.held_by(model) + room)
    with standin.set_to(workspace=2**30) if standin.IS_THE_GPU else contextlib.nullcontext(), rebuilding():
        assert measure.peak_memory(measure.training_step(model, x), GPU) <= room


@pytest.mark.parametrize("budget", ["auto", "1TiB"])
def test_a_step_that_runs_out_of_memory_on_stock_finishes(budget):
    """A budget that is larger than the device learns of that only from failures."""
    model, step = model_and_step()
    with capped_at(measure.held_by(model) + measure.peak_memory(step, GPU) // 3):
        with pytest.raises(torch.OutOfMemoryError):
            step()
        safe_ops.convert(model, budget=budget)
        failures = [spending.totals()["failures"]]
        for _ in range(3):
            with rebuilding():
                step()
            failures.append(spending.totals()["failures"])
    print(failures)
    assert budget == "auto" or failures[1] > failures[0]


def test_what_can_never_fit_still_raises_and_leaves_the_model_usable():
    model, step = model_and_step()
    safe_ops.convert(model, budget="auto")
    with capped_at(measure.held_by(model) + 40 * 2**20), pytest.raises(torch.OutOfMemoryError, match="no more"):
        step()
    before = measure.held_by(model)
    step()
    assert measure.held_by(model) <= before


@pytest.mark.parametrize("way", ["convert", "patch"])
def test_the_out_of_memory_error_names_a_budget_that_fits(way):
    def turn_on(**options):
        return safe_ops.patch(**options) if way == "patch" else contextlib.nullcontext(convert(**options))

    model, step = model_and_step()
    convert = functools.partial(safe_ops.convert, model)
    room = measure.peak_memory(step, GPU) // 3
    with capped_at(measure.held_by(model) + room):
        with pytest.raises(torch.OutOfMemoryError) as stock:
            step()
        assert "safe_ops" not in str(stock.value)
        del stock
        with turn_on(), pytest.raises(torch.OutOfMemoryError, match=r'(?s)^CUDA out of.*try budget="auto"') as ours:
            step()
        assert room / 4 < int(re.search(r"(\d+) MiB of activations", str(ours.value))[1]) * 2**20 < room
        del ours
        with turn_on(budget="auto"), rebuilding():
            step()


@pytest.mark.slow
def test_a_llama_with_adapters_trains_on_8192_tokens_in_6_gib():
    """It has the shapes of Llama-3.2-1B, whose logits alone take 3.9 GiB in float32."""
    library, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    config = library.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with GPU:
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    tokens, outputs = torch.ones(2, 4096, dtype=torch.long, device=GPU), []

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            outputs[:] = [model(tokens, labels=tokens, use_cache=False)]
        outputs[0].loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    safe_ops.convert(model, budget="6GiB")
    for _ in range(2):
        with rebuilding(), counted() as counts:
            peak = torch.cuda.memory_allocated(GPU) + measure.peak_memory(step, GPU)
            print(f"{peak / 2**30:.2f} GiB", counts())
            assert peak <= 6 * 2**30 and counts()["tiles"] and not counts()["whole"]
