"""Calls of the CUDA operators, and of the paths through them, that PyTorch's own samples leave out."""

import functools

import torch
import torch.nn.functional as TF
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence

aten = torch.ops.aten
HALF, BF16, FP8 = torch.float16, torch.bfloat16, torch.float8_e4m3fn


def fixed(*shape, dtype=torch.float32):
    """It is filled on the CPU, since the stand-in carries out copies but runs no stock kernel."""
    return torch.ones(shape).to(dtype).cuda()


def trained(*shape, dtype=torch.float32):
    return fixed(*shape, dtype=dtype).requires_grad_()


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype).cuda()


def on_backend(backend, *arguments):
    with sdpa_kernel(backend):
        return TF.scaled_dot_product_attention(*arguments, dropout_p=0.1)


def attention(backend, *others):
    return functools.partial(on_backend, backend), *(trained(2, 4, 16, 64, dtype=HALF) for _ in range(3)), *others


def module(layer, *inputs, call=lambda layer, *inputs: layer(*inputs)):
    """The parameters are arguments only so that they are watched."""
    layer = layer.cuda()
    return lambda inputs, _: call(layer, *inputs), inputs, list(layer.parameters())


def packed(layer, x):
    return layer(pack_padded_sequence(x, [5, 3]))[0].data


def inferring(layer, *inputs):
    with torch.inference_mode():
        return layer.eval()(*inputs)


def recurrent(kind, **options):
    return kind(8, 16, num_layers=2, bidirectional=True, **options), trained(5, 2, 8)


def float8(*shape):
    return fixed(*shape, dtype=FP8)


def scaled_mm_v2(a, b, scale_a, scale_b):
    return TF.scaled_mm(a, b, scale_a, TF.ScalingType.RowWise, scale_b, TF.ScalingType.RowWise)


def scaled_grouped_mm_v2(a, b, scale_a, scale_b, offsets):
    return TF.scaled_grouped_mm(a, b, scale_a, TF.ScalingType.RowWise, scale_b, TF.ScalingType.RowWise, offs=offsets)


def experts():
    return float8(32, 64), float8(2, 32, 64).mT, fixed(32), fixed(2, 32), integers(16, 32)


def image(*, new=trained, dtype=torch.float32):
    return new(2, 8, 6, 6, dtype=dtype)


def by_channel(count):
    return [fixed(8) for _ in range(count)]


def convolution(*between):
    return image(new=fixed), fixed(8, 8, 3, 3), *between, [1, 1], [1, 1], [1, 1], 1


def square(dtype=HALF):
    return fixed(128, 128, dtype=dtype)


def pruned():
    return fixed(128, 64, dtype=HALF), fixed(128, 8, dtype=torch.int16)


def sparse_product(layout):
    matrix = torch.eye(8).to_sparse(layout=layout).cuda()
    return lambda x: torch.sparse.mm(matrix, x), trained(8, 4)


def ctc(lengths):
    return (
        functools.partial(TF.ctc_loss, reduction="sum"),
        trained(6, 2, 5),
        lengths(1, 2, 3, 4),
        lengths(6, 6),
        lengths(2, 2),
    )


def fake_quantize(x, *state):
    return torch.fused_moving_avg_obs_fake_quant(x, *(each.clone() for each in state), 0.01, 0, 255, 0)


# Each gives a function and then its arguments. One whose name this torch lacks raises AttributeError.
SAMPLES = {
    "flash attention": lambda: attention(SDPBackend.FLASH_ATTENTION),
    "efficient attention": lambda: attention(SDPBackend.EFFICIENT_ATTENTION, trained(2, 4, 16, 16, dtype=HALF)),
    "multi-head attention": lambda: module(
        torch.nn.MultiheadAttention(32, 4, batch_first=True),
        fixed(2, 8, 32),
        call=lambda layer, x: inferring(layer, x, x, x),
    ),
    "encoder layer": lambda: module(
        torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), fixed(2, 8, 32), call=inferring
    ),
    "LSTM": lambda: module(*recurrent(torch.nn.LSTM)),
    "LSTM with projections": lambda: module(*recurrent(torch.nn.LSTM, proj_size=4, bias=False, batch_first=True)),
    "LSTM in inference mode": lambda: module(*recurrent(torch.nn.LSTM), call=inferring),
    "GRU": lambda: module(*recurrent(torch.nn.GRU)),
    "tanh RNN": lambda: module(*recurrent(torch.nn.RNN)),
    "ReLU RNN": lambda: module(*recurrent(torch.nn.RNN, nonlinearity="relu")),
    "packed LSTM": lambda: module(*recurrent(torch.nn.LSTM), call=packed),
    "packed GRU": lambda: module(*recurrent(torch.nn.GRU), call=packed),
    "LSTM cell": lambda: module(torch.nn.LSTMCell(8, 16), trained(2, 8), (trained(2, 16), trained(2, 16))),
    "GRU cell": lambda: module(torch.nn.GRUCell(8, 16), trained(2, 8), trained(2, 16)),
    "grouped product": lambda: (
        aten._grouped_mm,
        trained(32, 64, dtype=BF16),
        trained(2, 32, 64, dtype=BF16).mT,
        integers(16, 32),
    ),
    "scaled product": lambda: (
        functools.partial(aten._scaled_mm, out_dtype=BF16),
        *(float8(32, 64), float8(32, 64).T, fixed(), fixed(), fixed(32, dtype=BF16)),
    ),
    "product scaled by rows": lambda: (
        functools.partial(aten._scaled_mm, out_dtype=BF16),
        *(float8(32, 64), float8(32, 64).T, fixed(32, 1), fixed(1, 32)),
    ),
    "scaled product, v2": lambda: (scaled_mm_v2, float8(32, 64), float8(32, 64).T, fixed(32, 1), fixed(1, 32)),
    "scaled grouped product": lambda: (functools.partial(aten._scaled_grouped_mm, out_dtype=BF16), *experts()),
    "scaled grouped product, v2": lambda: (scaled_grouped_mm_v2, *experts()),
    "int8 product": lambda: (aten._int_mm, fixed(32, 64, dtype=torch.int8), fixed(32, 64, dtype=torch.int8).T),
    "int8 weights": lambda: (aten._weight_int8pack_mm, fixed(4, 64), fixed(32, 64, dtype=torch.int8), fixed(32)),
    "int4 weights": lambda: (
        lambda x, weight, scales: aten._weight_int4pack_mm(x, aten._convert_weight_to_int4pack(weight, 2), 32, scales),
        *(fixed(4, 64, dtype=BF16), fixed(32, 32, dtype=torch.uint8), fixed(2, 32, 2, dtype=BF16)),
    ),
    "wide product": lambda: (aten.mm.dtype, fixed(8, 8, dtype=BF16), fixed(8, 8, dtype=BF16), torch.float32),
    "product with GELU": lambda: (aten._addmm_activation, fixed(8), fixed(8, 8), fixed(8, 8)),
    "COO product": lambda: sparse_product(torch.sparse_coo),
    "CSR product": lambda: sparse_product(torch.sparse_csr),
    "convolution": lambda: (TF.conv2d, image(dtype=HALF), trained(8, 8, 3, 3, dtype=HALF)),
    "transposed convolution": lambda: (TF.conv_transpose2d, image(), trained(8, 8, 2, 2)),
    "depthwise convolution": lambda: (TF.conv2d, image(), trained(8, 1, 3, 3), trained(8), 1, 0, 1, 8),
    "cuDNN's convolution": lambda: (aten.cudnn_convolution, *convolution(), True, False, True),
    "convolution and ReLU": lambda: (aten.cudnn_convolution_relu, *convolution(fixed(8))),
    "convolution, add and ReLU": lambda: (aten.cudnn_convolution_add_relu, *convolution(image(new=fixed), 1, fixed(8))),
    "affine grid": lambda: (aten.cudnn_affine_grid_generator, trained(2, 2, 3), 2, 8, 6, 6),
    "grid sampler": lambda: (aten.cudnn_grid_sampler, image(), trained(2, 4, 4, 2)),
    "cuDNN's CTC loss": lambda: ctc(lambda *values: integers(*values).cpu()),
    "CTC loss with lengths on the GPU": lambda: ctc(integers),
    "CTC loss": lambda: ctc(functools.partial(integers, dtype=torch.int64)),
    "NLL loss": lambda: (TF.nll_loss, trained(2, 8), integers(0, 1, dtype=torch.int64), fixed(8)),
    "NLL loss on images": lambda: (TF.nll_loss, image(), fixed(2, 6, 6, dtype=torch.int64)),
    "BatchNorm": lambda: (TF.batch_norm, image(), None, None, trained(8), trained(8), True),
    "frozen BatchNorm": lambda: (TF.batch_norm, image(), *by_channel(2), trained(8), trained(8)),
    "SyncBatchNorm's statistics": lambda: (aten.batch_norm_stats, image(new=fixed), 1e-5),
    "SyncBatchNorm's gathering": lambda: (
        aten.batch_norm_gather_stats_with_counts,
        *(image(new=fixed), fixed(2, 8), fixed(2, 8), None, None, 0.1, 1e-5, fixed(2)),
    ),
    "SyncBatchNorm's output": lambda: (aten.batch_norm_elemt, image(new=fixed), *by_channel(4), 1e-5),
    "SyncBatchNorm's sums": lambda: (
        aten.batch_norm_backward_reduce,
        *(image(new=fixed), image(new=fixed), *by_channel(3), True, True, True),
    ),
    "SyncBatchNorm's gradient": lambda: (
        aten.batch_norm_backward_elemt,
        *(image(new=fixed), image(new=fixed), *by_channel(5), integers(72, 72)),
    ),
    "RMSNorm": lambda: (TF.rms_norm, image(), [6], trained(6)),
    "weight norm": lambda: (torch._weight_norm, trained(8, 4), trained(8, 1)),
    "fused dropout": lambda: (aten._fused_dropout, image(), 0.5),
    "masked softmax": lambda: (aten._masked_softmax, trained(4, 8), fixed(4, 8, dtype=torch.bool), 1, 2),
    "fake quantization": lambda: (torch.fake_quantize_per_tensor_affine, image(), fixed(1), integers(0), 0, 255),
    "fake quantization by channel": lambda: (
        torch.fake_quantize_per_channel_affine,
        *(image(), fixed(2), integers(0, 0), 0, 0, 255),
    ),
    "observed fake quantization": lambda: (
        fake_quantize,
        *(image(), integers(1, dtype=torch.int64), integers(1, dtype=torch.int64), *(fixed(1) for _ in range(3))),
        integers(0),
    ),
    "learnable fake quantization": lambda: (
        aten._fake_quantize_learnable_per_tensor_affine,
        *(image(), trained(1), trained(1), 0, 255),
    ),
    "learnable fake quantization by channel": lambda: (
        aten._fake_quantize_learnable_per_channel_affine,
        *(image(), trained(2), trained(2), 0, 0, 255),
    ),
    "quantization": lambda: (torch.quantize_per_tensor, image(new=fixed), 0.1, 0, torch.quint8),
    "quantization by channel": lambda: (
        torch.quantize_per_channel,
        *(image(new=fixed), fixed(2), integers(0, 0, dtype=torch.int64), 0, torch.quint8),
    ),
    "dynamic quantization": lambda: (torch.quantize_per_tensor_dynamic, image(new=fixed), torch.quint8, False),
    "gamma distribution": lambda: (torch._standard_gamma, trained(8)),
    "Dirichlet distribution": lambda: (lambda x: torch.distributions.Dirichlet(x, False).rsample(), trained(8)),
    "Poisson distribution": lambda: (torch.poisson, fixed(8)),
    "binomial distribution": lambda: (torch.binomial, fixed(8), fixed(8)),
    "antialiased resizing": lambda: (lambda x: TF.interpolate(x, 3, mode="bicubic", antialias=True), image()),
    "unique rows": lambda: (lambda x: x.unique(dim=0), fixed(8, 4)),
    "padding of jagged rows": lambda: (
        aten._jagged_to_padded_dense_forward,
        *(fixed(6, 4), [integers(0, 2, 6, dtype=torch.int64)], [4]),
    ),
    "jagged rows of a padded tensor": lambda: (
        aten._padded_dense_to_jagged_forward,
        *(fixed(2, 4, 4), [integers(0, 2, 6, dtype=torch.int64)], 6),
    ),
    # These have other kernels for large inputs.
    "large embedding": lambda: (TF.embedding, fixed(4096, dtype=torch.int64), trained(8, 4)),
    "large index": lambda: (lambda x, index: x[index], trained(8, 4), fixed(4096, dtype=torch.int64)),
    "large sort": lambda: (torch.sort, trained(2, 8192)),
    "large top k": lambda: (torch.topk, trained(2, 100000), 4),
    "large softmax": lambda: (torch.log_softmax, trained(2, 8192), 1),
    "large scan": lambda: (torch.cumsum, trained(8192), 0),
    "large LU solve": lambda: (torch.linalg.solve, trained(16, 16), trained(16, 2)),
    "2:4 product": lambda: (
        lambda weight, x: aten._cslt_sparse_mm(aten._cslt_compress(weight), x),
        *(square(), square()),
    ),
    "2:4 pruning": lambda: (aten._sparse_semi_structured_tile, square()),
    "2:4 product by CUTLASS": lambda: (aten._sparse_semi_structured_mm, *pruned(), square()),
    "2:4 product and bias by CUTLASS": lambda: (
        aten._sparse_semi_structured_addmm,
        *(fixed(128, dtype=HALF), *pruned(), square()),
    ),
    "mixed product": lambda: (aten._mixed_dtypes_linear, square(), square(torch.uint8), fixed(128, dtype=HALF)),
    "FSDP's concatenation": lambda: (aten._chunk_cat, [fixed(4, 4), fixed(6)], 0, 2),
    "norms of a list": lambda: (torch._foreach_norm, [trained(8), trained(4)]),
}
