"""A call for each row of the table of rules. Each takes a tensor of shape (2, 4, H, W), with H and W even."""

import torch
import torch.nn.attention
import torch.nn.functional as F


def weights(x, *shape):
    """They are the same each time, and are a Parameter, so that keeping them is free."""
    values = torch.linspace(-1, 1.5, torch.Size(shape).numel(), dtype=x.dtype, device=x.device)
    return torch.nn.Parameter(values.view(shape))


def places(x, *shape):
    return (torch.arange(torch.Size(shape).numel(), device=x.device) * 3 % 4).view(shape).clone()


def at_rank(x, rank):
    return {1: lambda: x.flatten(2), 2: lambda: x, 3: lambda: x.unflatten(1, (2, 2))}[rank]()


def padded(mode, rank):
    return lambda x: F.pad(at_rank(x, rank), (1, 0) * rank, mode)


def upsampled(mode, rank):
    return lambda x: F.interpolate(at_rank(x, rank), scale_factor=2, mode=mode)


def matrix(x):
    return x.flatten(0, -2)


CHEAP = {
    "pointwise": lambda x: torch.where(x > 0.3, F.gelu(x), x.erf()),
    "add": lambda x: torch.add(x, weights(x, 4, 1, 1), alpha=2),
    "sub": lambda x: x - 1,
    "rsub": lambda x: 2 - x,
    "mul": lambda x: x * x[:, :1],
    "div": lambda x: x / 3,
    "neg": torch.neg,
    "pow": lambda x: x**3,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "masked_fill": lambda x: x.masked_fill(x[0, 0] > 0, 0.5),
    "hardswish": F.hardswish,
    "_prelu_kernel": lambda x: F.prelu(x, weights(x, 4)),
    "glu": lambda x: F.glu(x, 1),
    "log_sigmoid_forward": F.logsigmoid,
    "_to_copy": lambda x: x.to(memory_format=torch.channels_last, copy=True),
    "clone": lambda x: x.transpose(1, 3).clone(memory_format=torch.contiguous_format),
    "cat": lambda x: torch.cat([x, x[:, 1:3]], 1),
    "stack": lambda x: torch.stack([x[0], x[1], x[0]]),
    "repeat": lambda x: x.repeat(1, 1, 2, 1),
    "roll": lambda x: x.roll((1, -1), (2, 3)),
    "flip": lambda x: x.flip(1, 3),
    "tril": torch.tril,
    "triu": torch.triu,
    "im2col": lambda x: F.unfold(x, 2),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "index_select": lambda x: x.index_select(1, places(x, 6)),
    "index": lambda x: x[:, places(x, 3), :, places(x, 5, 1)],
    "gather": lambda x: x.gather(1, places(x, 5, 1, 1).expand(2, 5, *x.shape[2:])),
    "embedding": lambda x: F.embedding(places(x, 20), weights(x, 4, 16)),
    "grid_sampler_2d": lambda x: F.grid_sample(x, weights(x, 2, 7, 5, 2), align_corners=False),
    "grid_sampler_3d": lambda x: F.grid_sample(at_rank(x, 3), weights(x, 2, 3, 4, 5, 3), align_corners=False),
    "native_layer_norm": lambda x: F.layer_norm(x, x.shape[-1:], weights(x, x.shape[-1]), eps=0.1),
    "native_group_norm": lambda x: F.group_norm(x, 2, weights(x, 4), weights(x, 4), eps=0.1),
    "native_batch_norm": lambda x: torch.native_batch_norm(x, weights(x, 4), weights(x, 4), None, None, True, 0.1, 0.1)[
        0
    ],
    "_softmax": lambda x: x.softmax(1),
    "_safe_softmax": lambda x: torch.ops.aten._safe_softmax(x, -1),
    "_log_softmax": lambda x: x.log_softmax(-1),
    "constant_pad_nd": lambda x: F.pad(x, (1, 0, 0, 2), value=0.5),
    **{f"reflection_pad{rank}d": padded("reflect", rank) for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": padded("replicate", rank) for rank in (1, 2, 3)},
    **{f"upsample_nearest{rank}d": upsampled("nearest", rank) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": upsampled("nearest-exact", rank) for rank in (1, 2, 3)},
    "upsample_linear1d": upsampled("linear", 1),
    "upsample_bilinear2d": upsampled("bilinear", 2),
    "upsample_trilinear3d": upsampled("trilinear", 3),
    "upsample_bicubic2d": upsampled("bicubic", 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 2),
    "avg_pool3d": lambda x: F.avg_pool3d(at_rank(x, 3), (1, 2, 2)),
    "_adaptive_avg_pool2d": lambda x: F.adaptive_avg_pool2d(x, (None, x.shape[-1] - 1)),
    "_adaptive_avg_pool3d": lambda x: F.adaptive_avg_pool3d(at_rank(x, 3), (1, None, None)),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2),
    "max_pool3d_with_indices": lambda x: F.max_pool3d(at_rank(x, 3), (2, 1, 2)),
    "bernoulli": lambda x: x * torch.empty_like(x).bernoulli_(0.7).div_(0.7),
    "native_dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
}

PRODUCTS = {
    "convolution": lambda x: F.conv2d(x, weights(x, 12, 2, 3, 3) / 4, padding=1, groups=2),
    "mm": lambda x: matrix(x) @ weights(x, x.shape[-1], 5),
    "addmm": lambda x: F.linear(matrix(x), weights(x, 5, x.shape[-1]), weights(x, 5)),
    "bmm": lambda x: x[0] @ x[1].mT,
    "baddbmm": lambda x: torch.baddbmm(weights(x, 1), x[0].mT, x[1]),
}

# Only a budget rebuilds these.
BUDGETED = {
    "_scaled_dot_product_flash_attention_for_cpu": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean((0, 2)),
    "amax": lambda x: x.amax(-1),
    "amin": lambda x: x.amin(-2),
    "var": lambda x: x.var(1),
    "linalg_vector_norm": lambda x: torch.linalg.vector_norm(x, dim=-1),
}
GPU_ATTENTION = {
    f"_scaled_dot_product_{name}_attention": getattr(torch.nn.attention.SDPBackend, f"{name.upper()}_ATTENTION")
    for name in ("flash", "efficient", "cudnn")
}

# Only a GPU has kernels for these. Elsewhere the same calls come to other rows.
ON_GPU = {
    "cudnn_batch_norm": lambda x: torch.cudnn_batch_norm(x, weights(x, 4), weights(x, 4), None, None, True, 0.1, 0.1)[
        0
    ],
    "miopen_batch_norm": lambda x: torch.miopen_batch_norm(x, *[weights(x, 4)] * 2, None, None, True, 0.1, 0.1)[0],
    "cudnn_grid_sampler": lambda x: torch.cudnn_grid_sampler(x, weights(x, 2, 7, 5, 2)),
    "_fused_rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], weights(x, x.shape[-1])),
}
