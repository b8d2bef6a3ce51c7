"""The served ops that no sample of PyTorch's OpInfo database reaches, with samples of our own."""

import pytest
import torch
from torch.nn import functional

import teletensor
from sweep import DEVICES, Sweep, all_ops

all_ops()  # It makes PyTorch's test classes importable.
from torch.testing._internal.opinfo.core import OpInfo, SampleInput  # noqa: E402

aten = torch.ops.aten
NATIVE = DEVICES.partition(":")[0]
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
ATTENTION = [(2, 3, 4), (12, 4), (12,), (4, 4), (4,)]


def attend(x, *weights, **options):
    return aten._native_multi_head_attention(x, x, x, 4, 2, *weights, **options)


def encode(x, *w):
    return aten._transformer_encoder_layer_fwd(x, 4, 2, *w[:4], False, False, 1e-5, *w[4:])


def zero_points(scale):
    return torch.zeros(scale.shape, dtype=torch.int32, device=scale.device)


def observe(x, per_row):
    on = torch.ones(1, dtype=torch.int64, device=x.device)
    lowest = x.new_full([0] if per_row else [], torch.inf, dtype=torch.float32)
    state = [lowest, -lowest, x.new_ones(1, dtype=torch.float32), zero_points(on)]
    quantized = torch.fused_moving_avg_obs_fake_quant(x, on, on, *state, 0.1, 0, 255, 0, per_row)
    return quantized, state


def upsample(mode, **options):
    return lambda x: functional.interpolate(x, scale_factor=1.5, mode=mode, **options)


# A function, and the shapes of its float arguments.
CASES = {
    "add_relu": (aten._add_relu, [(3, 4), (4,)]),
    "addmm_activation": (aten._addmm_activation, [(4,), (3, 2), (2, 4)]),
    "aminmax": (aten._aminmax, [(3, 4)]),
    "linear_combination": (aten._compute_linear_combination, [(3, 4), (2, 3)]),
    "dirichlet": (lambda x: torch.distributions.Dirichlet(x.abs() + 1).rsample(), [(2, 3)]),
    "gamma": (lambda x: torch.distributions.Gamma(x.abs() + 1, 1).rsample(), [(2, 3)]),
    "binomial": (lambda n, p: torch.binomial(n.abs().round(), p.sigmoid()), [(3,), (3,)]),
    "poisson": (lambda x: torch.poisson(x.abs()), [(3,)]),
    "dropout": (lambda x: aten.native_dropout(x, 0.5, True), [(3, 4)]),
    "dropout_off": (lambda x: aten.native_dropout(x, 0.5, False), [(3, 4)]),
    "euclidean": (aten._euclidean_dist, [(3, 4), (2, 4)]),
    "quantize": (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7), [(3, 4)]),
    "quantize_by_tensor": (
        lambda x, s: torch.fake_quantize_per_tensor_affine(x, s.abs(), zero_points(s), -8, 7),
        [(3, 4), (1,)],
    ),
    "quantize_channels": (
        lambda x, s: torch.fake_quantize_per_channel_affine(x, s.abs(), zero_points(s), 0, -8, 7),
        [(3, 4), (3,)],
    ),
    "quantize_learnably": (
        lambda x, s, z: aten._fake_quantize_learnable_per_tensor_affine(x, s.abs(), z, -8, 7),
        [(3, 4), (1,), (1,)],
    ),
    "quantize_channels_learnably": (
        lambda x, s, z: aten._fake_quantize_learnable_per_channel_affine(x, s.abs(), z, 0, -8, 7),
        [(3, 4), (3,), (3,)],
    ),
    "observe": (lambda x: observe(x, per_row=False), [(3, 4)]),
    "observe_rows": (lambda x: observe(x, per_row=True), [(3, 4)]),
    "masked_softmax": (lambda x, m: aten._masked_softmax(x, m > 9, 1, 2), [(3, 4), (3, 4)]),
    "attention": (attend, ATTENTION),
    "attention_alone": (lambda *xs: attend(*xs, need_weights=False), ATTENTION),
    "attention_by_head": (lambda *xs: attend(*xs, average_attn_weights=False), ATTENTION),
    "encoder": (encode, [*ATTENTION, *[(4,)] * 4, (6, 4), (6,), (4, 6), (4,)]),
    "rescale_qkv": (lambda x, b: aten._transform_bias_rescale_qkv(x, b, 2), [(2, 3, 12), (12,)]),
    "bicubic_antialias": (upsample("bicubic", antialias=True), [(1, 2, 4, 4)]),
    "nearest_3d": (upsample("nearest"), [(1, 2, 2, 2, 2)]),
    "nearest_exact_3d": (upsample("nearest-exact"), [(1, 2, 2, 2, 2)]),
    "reflect_3d": (lambda x: functional.pad(x, [1] * 6, "reflect"), [(1, 2, 3, 3, 3)]),
    "replicate_3d": (lambda x: functional.pad(x, [1] * 6, "replicate"), [(1, 2, 3, 3, 3)]),
    "weight_norm": (lambda v, g: aten._weight_norm_interface(v, g, 0), [(3, 4), (3, 1)]),
    "weight_norm_last": (lambda v, g: torch._weight_norm(v, g, 2), [(2, 3, 4), (1, 1, 4)]),
    "int8_weights": (
        lambda x, w, s: aten._weight_int8pack_mm(x, w.to(torch.int8), s),
        [(2, 16), (8, 16), (8,)],
    ),
    "affine_grid": (lambda x: functional.affine_grid(x, [2, 1, 3, 3], False), [(2, 2, 3)]),
    "conv_tbc": (torch.conv_tbc, [(5, 2, 3), (2, 3, 4), (4,)]),
    "shuffle": (lambda x: aten.native_channel_shuffle(x, 2), [(1, 4, 2, 2)]),
    "unique_rows": (lambda x: x.detach().round().unique(dim=0, return_counts=True), [(4, 2)]),
    "huber": (functional.huber_loss, [(3,), (3,)]),
    "unbatched_margin": (
        lambda x: functional.multi_margin_loss(x, x.argmax(), reduction="none"),
        [(3,)],
    ),
    "unbatched_multilabel": (
        lambda x: functional.multilabel_margin_loss(x, x.argsort(), reduction="none"),
        [(3,)],
    ),
    **{
        f"{loss.__name__}_each": (lambda x, y, f=loss: f(x, y, reduction="none"), [(3,), (3,)])
        for loss in (functional.mse_loss, functional.smooth_l1_loss, functional.soft_margin_loss)
    },
}
# PyTorch's own kernels don't check those, and read one dtype's bytes as another's.
MISREAD_MIXED_DTYPES = {"linear_combination", "rescale_qkv"}


@pytest.fixture(scope="module")
def device():
    with teletensor.local_server(DEVICES) as server:
        yield teletensor.connect(server.link)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CASES)
def test_it_matches_native_pytorch(device, name):
    function, shapes = CASES[name]

    def samples(op, place, dtype, requires_grad):
        yield SampleInput(
            *(torch.randn(each, dtype=dtype, requires_grad=requires_grad) for each in shapes)
        )

    count = 0
    for with_grad in (False, True):
        op = OpInfo(
            name,
            op=function,
            dtypes=FLOATS,
            sample_inputs_func=samples,
            supports_autograd=with_grad,
        )
        for dtype in FLOATS:
            sweep = Sweep(
                device, dtype, tolerance=2**-6 if dtype.itemsize == 2 else None, native=NATIVE
            )
            count += sweep.values(op) + (0 if name in MISREAD_MIXED_DTYPES else sweep.mixed(op))
    assert count > 0
