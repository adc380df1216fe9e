"""What a training step asks of a GPU, counted on the stand-in, and the time that this models for an H100.

Each kernel takes a launch, and the longer of its bytes' time and its flops' time. The speeds are the policy's own.
"""

import dataclasses
import functools
import json
import sys

import standin
import torch
from standin.counting import counting

from safe_ops._native import gpu
from safe_ops._native.loader import extension
from safe_ops._tools.bench import race, variants

GPU, CPU, BYTES_A_SECOND = torch.device("cuda", 0), torch.device("cpu"), 3.35e12


@dataclasses.dataclass
class Counts:
    case: str
    contender: str
    peak: int  # with the weights and the optimizer's state
    launches: int
    moved: int
    flops: float
    modelled: float  # in seconds, as is the host's time
    host: float = 0


def language(model, shape):
    tokens = torch.zeros(shape, dtype=torch.long)
    return model, lambda model: model(tokens, labels=tokens).loss


def llama(dtype, lora=False):
    """The shapes of Llama 3.2 1B."""
    import peft
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128_256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True, use_cache=False)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_dropout=0.05)
    return language(peft.get_peft_model(model, adapters) if lora else model, (2, 1024))


def gpt2():
    import transformers

    return language(transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)), (8, 1024))


def vision(name, batch):
    import torchvision

    images = torch.empty(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    labels = torch.zeros(batch, dtype=torch.long)
    model = torchvision.models.get_model(name).to(memory_format=torch.channels_last)
    return model, lambda model: torch.nn.functional.cross_entropy(model(images), labels)


JOBS = {
    "Llama, bfloat16": functools.partial(llama, torch.bfloat16),
    "Llama with LoRA, bfloat16": functools.partial(llama, torch.bfloat16, lora=True),
    "Llama, autocast": functools.partial(llama, torch.float32),
    "GPT-2, autocast": gpt2,
    "ViT-B/16, autocast": functools.partial(vision, "vit_b_16", 64),
    "ResNet-50, autocast": functools.partial(vision, "resnet50", 128),
}


def step_of(case, contender):
    with GPU:
        model, loss_of = JOBS[case]()
    model = variants.VARIANTS[contender](model.train())
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], fused=True)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled="autocast" in case):
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step


def counted(case, contender):
    before = torch.cuda.memory_allocated()
    step = step_of(case, contender)
    torch.cuda.reset_peak_memory_stats()
    with standin.trace() as launches:
        step()
    peak, ours = torch.cuda.max_memory_allocated() - before, extension.bytes_moved()
    with counting() as works:
        step()
    works.append((extension.bytes_moved() - ours, 0))
    flops_a_byte, launch = extension.gpu_speeds()
    time = len(launches) * launch + sum(max(moved, flops / flops_a_byte) for moved, flops in works)
    return step, Counts(
        case, contender, peak, len(launches), *map(sum, zip(*works, strict=True)), time / BYTES_A_SECOND
    )


def main(case):
    torch.cuda.init()
    gpu.prepare_unchecked(GPU)
    standin.controls().most_blocks = standin.NO_BLOCKS
    found = {contender: counted(case, contender) for contender in (race.STOCK, race.OURS, variants.MORE)}
    results = race.timed(case, {name: step for name, (step, _) in found.items()}, CPU, rounds=21, most_rounds=201)
    for result in results:
        found[result.contender][1].host = results[0].seconds / result.speedup
    print(json.dumps([dataclasses.asdict(counts) for _, counts in found.values()]))


if __name__ == "__main__":
    main(sys.argv[1])
