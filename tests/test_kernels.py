"""Each kernel's outputs and gradients against its definition in float64, and the check of kernels at first use."""

import importlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from conftest import make_tiny_config, relative_error
from hypothesis import given
from hypothesis import strategies as st

import ops.conv
import ops.delta_rule
import ops.linear_attention
import ops.scan
from data.tokens import get_vocab_size
from extra_layers import mamba2, mamba3
from extra_layers.mamba2 import chunked_ssd, plain_ssd, ssd
from extra_layers.mamba3 import plain_trapezoid, trapezoid
from layers import RMSNorm
from model import Model
from ops import loss, verify
from ops.attention import apply_rotary_embedding, causal_attention, compute_rope_angles
from ops.conv import causal_conv1d, plain_conv
from ops.delta_rule import chunked_delta_rule, delta_rule, plain_delta_rule
from ops.layout import upcast_to_float32
from ops.linear_attention import linear_attention, plain_linear_attention
from ops.scan import plain_scan, selective_scan
from ops.verify import run_once
from trainer import build_model, verify_fused_loss
from training.resolve import start_training

# Each definition's module, the function that verifies its fast form, and the settings of a model that uses it.
OPERATIONS = {
    "plain_scan": (ops.scan, "verify_kernel", {"arch": "M"}),
    "plain_conv": (ops.conv, "verify_kernel", {"arch": "M"}),
    "plain_delta_rule": (ops.delta_rule, "verify_implementation", {"arch": "D"}),
    "plain_linear_attention": (ops.linear_attention, "verify_chunked_form", {"arch": "G"}),
    "plain_ssd": (mamba2, "verify_implementation", {"arch": "N"}),
    "plain_trapezoid": (mamba3, "verify_trapezoid", {"arch": "M", "mamba": 3}),
}
UNCACHED_VERIFIERS = {(module, name): getattr(module, name).__wrapped__ for module, name, _ in OPERATIONS.values()}

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
# The interpreter warns of overflows that the kernels rely on, such as exp2 of a large number.
INTERPRETER = pytest.param(
    "interpreter", marks=[pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
)
parametrize_devices = pytest.mark.parametrize("device", ["cpu", CUDA])


@pytest.fixture(params=["cpu", INTERPRETER, CUDA])
def device(request, monkeypatch):
    if request.param == "interpreter":
        if torch.cuda.is_available():
            pytest.skip("Triton runs on the GPU here")
        monkeypatch.setattr("ops.scan.import_kernels", lambda x: importlib.import_module("scan"))
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def bypass_verification(monkeypatch):
    """Always run the kernel. Verification would replace a faulty one by its definition, and the tests would pass."""
    for module, name in UNCACHED_VERIFIERS:
        monkeypatch.setattr(module, name, lambda *arguments: True)


@pytest.fixture
def quarter_tolerances(monkeypatch):
    """A correct kernel must pass with a margin of 4."""
    monkeypatch.setattr(verify, "KERNEL_TOLERANCE", verify.KERNEL_TOLERANCE / 4)
    monkeypatch.setattr(verify, "EDIT_TOLERANCES", {key: x / 4 for key, x in verify.EDIT_TOLERANCES.items()})


def enable_verification(monkeypatch):
    """Restore the verifiers with empty caches, so that no result outlives the test."""
    for (module, name), verifier in UNCACHED_VERIFIERS.items():
        monkeypatch.setattr(module, name, run_once(verifier))


def make_scan_inputs(device, batch=1, length=19, channels=5, state_size=2, dtype=torch.float32):
    u, dt, z = torch.randn(3, batch, length, channels, device=device).to(dtype)
    B, C = torch.randn(2, batch, length, state_size, device=device).to(dtype)
    D, dt_bias = torch.randn(2, channels, device=device)
    return [u, dt, -torch.randn(channels, state_size, device=device).exp(), B, C, D, z, dt_bias - 2]


def make_conv_inputs(device, batch=2, length=19, channels=5, taps=4, dtype=torch.float32):
    return [
        torch.randn(batch, length, channels).to(device, dtype),
        torch.randn(channels, taps).to(device),
        torch.randn(channels).to(device),
    ]


def make_linear_attention_inputs(device, length=70, gate_size=3, decay_scale=1.0):
    q, k = torch.randn(2, 2, length, 2, 3, device=device)
    v = torch.randn(2, length, 2, 5, device=device)
    g = -decay_scale * torch.rand(2, length, 2, gate_size, device=device) ** 8
    return [q, k, v, g]


def compute_output_and_gradients(function, inputs, dy=None):
    leaves = [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*leaves)
    y = y[0] if isinstance(y, tuple) else y
    dy = torch.randn_like(y) if dy is None else dy.to(y.dtype)
    differentiable = [x for x in leaves if x is not None and x.requires_grad]
    return dy, [y, *torch.autograd.grad(y, differentiable, dy, materialize_grads=True)]


def assert_matches(function, definition, inputs, dy=None, tolerance=1e-4):
    dy, actual = compute_output_and_gradients(function, inputs, dy)
    float64_inputs = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    _, expected = compute_output_and_gradients(definition, float64_inputs, dy)
    errors = [relative_error(a, b) for a, b in zip(actual, expected, strict=True)]
    assert all(error < tolerance for error in errors), errors


def assert_scan_matches(inputs, zoh=False, **options):
    assert_matches(partial(selective_scan, zoh=zoh), partial(plain_scan, zoh=zoh), inputs, **options)


def test_definitions_match_closed_forms_and_torch():
    u, dt, A, B, C, *_ = (x.double() for x in make_scan_inputs("cpu"))
    delta = F.softplus(dt)
    delta_sum = delta.cumsum(1)[:, :, None] - delta.cumsum(1)[:, None]  # (batch, t, s, channels)
    decay = (delta_sum[..., None] * A).exp() * torch.ones(19, 19).tril()[:, :, None, None]
    for zoh, step_factor in (False, delta[..., None]), (True, (delta[..., None] * A).expm1() / A):
        expected = torch.einsum("btn,btsdn,bsdn->btd", C, decay, step_factor * B[:, :, None] * u[..., None])
        assert relative_error(plain_scan(u, dt, A, B, C, zoh=zoh)[0], expected) < 1e-12
    x, weight, bias = (x.double() for x in make_conv_inputs("cpu"))
    expected = F.silu(F.conv1d(F.pad(x.mT, (3, 0)), weight[:, None], bias, groups=5)).mT
    assert relative_error(plain_conv(x, weight, bias)[0], expected) < 1e-12


@pytest.mark.parametrize(
    "batch, length, channels, state_size, zoh",
    [
        (1, 1, 1, 1, False),
        (2, 2, 3, 2, True),
        (1, 15, 65, 1, False),
        (1, 16, 64, 3, True),
        (2, 17, 5, 2, False),
        (1, 113, 3, 2, False),
        (1, 65, 3, 2, True),
    ],
)
def test_scan_at_tile_boundaries(device, batch, length, channels, state_size, zoh):
    assert_scan_matches(make_scan_inputs(device, batch, length, channels, state_size), zoh)


@pytest.mark.slow
@parametrize_devices
@pytest.mark.parametrize("sizes", [(3, 200, 130, 16), (1, 2049, 64, 17), (2, 40, 64, 256), (300, 33, 128, 16)])
@pytest.mark.parametrize("zoh", [False, True])
def test_scan_at_larger_sizes(device, sizes, zoh):
    assert_scan_matches(make_scan_inputs(device, *sizes), zoh)


@given(
    st.integers(1, 3),
    st.integers(1, 50),
    st.integers(1, 140),
    st.integers(1, 20),
    st.booleans(),
    st.sets(st.integers(5, 7)),
)
def test_scan_at_any_size_with_any_optional_inputs(batch, length, channels, state_size, zoh, omitted_indices):
    torch.manual_seed(length)
    inputs = make_scan_inputs("cpu", batch, length, channels, state_size)
    assert_scan_matches([None if i in omitted_indices else x for i, x in enumerate(inputs)], zoh)


@pytest.mark.parametrize("zoh", [False, True])
def test_scan_with_decay_shared_across_states(zoh):
    inputs = make_scan_inputs("cpu", 2, 40, 192, 5)
    inputs[2][:127] = inputs[2][:127, :1]  # all channels of the first tile, and all but one of the second
    assert_scan_matches(inputs, zoh)


def test_scan_without_skip_gate_or_bias(device):
    assert_scan_matches(make_scan_inputs(device, length=64)[:5])


@pytest.mark.parametrize(
    "length, channels, taps", [(1, 1, 4), (2, 3, 4), (15, 65, 4), (32, 64, 4), (33, 3, 2), (9, 3, 6)]
)
def test_conv_at_tile_boundaries(device, length, channels, taps):
    assert_matches(causal_conv1d, plain_conv, make_conv_inputs(device, 2, length, channels, taps))


def make_strided(x):
    return torch.stack([x.transpose(0, -1)] * 2, -1)[..., 1].transpose(0, -1)


@pytest.mark.parametrize("dy_layout", ["strided", "stride 0"])
def test_strided_inputs_and_gradients(device, dy_layout):
    dy = make_strided(torch.randn(1, 16, 64, device=device))
    if dy_layout == "stride 0":
        dy = torch.ones((), device=device).expand(1, 16, 64)
    assert_scan_matches([make_strided(x) for x in make_scan_inputs(device, 1, 16, 64)], dy=dy)
    assert_matches(causal_conv1d, plain_conv, [make_strided(x) for x in make_conv_inputs(device, 1, 16, 64)], dy)


@pytest.mark.parametrize("zoh", [False, True])
@pytest.mark.parametrize("case", ["strong decay", "no decay", "large dt", "tiny dt", "large gate"])
def test_scan_at_extreme_values(device, case, zoh, request):
    length = 16 if request.node.get_closest_marker("triton") else 19  # the interpreter takes a second per chunk
    u, dt, A, B, C, D, z, dt_bias = make_scan_inputs(device, length=length)
    if case == "strong decay":
        A[:, 0] = -1e6
    if case == "no decay":
        A[:, 0], A[:, 1] = 0, -1e-7
    dt = {"large dt": dt * 200, "tiny dt": dt - 12}.get(case, dt)
    assert_scan_matches([u, dt, A, B, C, None, z * 300 if case == "large gate" else z, dt_bias], zoh)


def test_nan_inputs_propagate(device):
    for function, make_inputs in (selective_scan, make_scan_inputs), (causal_conv1d, make_conv_inputs):
        for index in range(len(make_inputs(device))):
            inputs = make_inputs(device, length=3)
            inputs[index].view(-1)[0] = torch.nan
            assert function(*inputs).isnan().any(), (function, index)
    logits = torch.randn(2, 128, device=device)
    logits[1, 70] = torch.nan
    assert loss.softmax_(logits).isnan().tolist() == [False, True]


def test_operations_are_causal(device):
    cases = [
        (selective_scan, make_scan_inputs),
        (causal_conv1d, make_conv_inputs),
        (linear_attention, make_linear_attention_inputs),
    ]
    for function, make_inputs in [*cases, (linear_attention, partial(make_linear_attention_inputs, gate_size=1))]:
        original, replacement = make_inputs(device, length=70), make_inputs(device, length=70)
        modified = [
            torch.cat([x[:, :41], y[:, 41:]], 1) if x.ndim > 2 else x
            for x, y in zip(original, replacement, strict=True)
        ]
        first = function(*original)
        second = function(*modified)
        assert torch.equal(first[:, :41], second[:, :41]) and not torch.equal(first[:, 41], second[:, 41])


@parametrize_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_with_float32_parameters(device, dtype):
    inputs = make_scan_inputs(device, 2, 128, 128, 16, dtype)
    assert selective_scan(*inputs).dtype == dtype
    assert_scan_matches(inputs, tolerance=4e-3)
    assert_matches(causal_conv1d, plain_conv, make_conv_inputs(device, 2, 128, 128, dtype=dtype), tolerance=4e-3)


@parametrize_devices
def test_kernels_are_deterministic(device):
    for function, inputs in (
        (selective_scan, make_scan_inputs(device, 4, 512, 256, 16)),
        (causal_conv1d, make_conv_inputs(device, 4, 512, 256)),
    ):
        dy, first = compute_output_and_gradients(function, inputs)
        _, second = compute_output_and_gradients(function, inputs, dy)
        assert all(map(torch.equal, first, second))


@parametrize_devices
def test_operators_pass_opcheck(device):
    u, dt, z = (torch.randn(1, 16, 64, device=device, requires_grad=True) for _ in range(3))
    BC, weights = (-torch.rand(shape, device=device).requires_grad_() for shape in ((1, 1, 3, 2, 16), (5, 64)))
    registered = torch.ops.nanohybrid
    cases = [(registered.scan, (u, dt, z, BC, weights, False)), (registered.conv, (u, weights))]
    if device == "cpu":
        cases.append((registered.delta_rule, make_delta_rule_inputs(device, size=64)))
    for op, inputs in cases:
        leaves = [x.detach().requires_grad_() if torch.is_tensor(x) else x for x in inputs]
        assert set(torch.library.opcheck(op.default, leaves).values()) == {"SUCCESS"}


def test_shape_mismatch_raises_value_error():
    inputs = make_scan_inputs("cpu")
    inputs[3] = inputs[3][:, :-1]
    with pytest.raises(ValueError, match=r"B is \(1, 18, 2\)"):
        selective_scan(*inputs)


@pytest.mark.gpu
@pytest.mark.large_memory
def test_offsets_above_int32_and_grids_above_65535():
    if torch.cuda.mem_get_info()[0] < 56 * 2**30:
        pytest.skip("needs 56 GiB of GPU memory")
    for function, make_inputs in (
        (selective_scan, partial(make_scan_inputs, state_size=2)),
        (causal_conv1d, make_conv_inputs),
    ):
        single_row = make_inputs("cuda", batch=1, length=32, channels=1024, dtype=torch.bfloat16)
        dy, small = compute_output_and_gradients(function, single_row)
        row_count = 2**16 + 1  # the last row starts at element 2³¹
        repeated = [x.expand(row_count, -1, -1) if x.ndim == 3 else x for x in single_row]
        _, large = compute_output_and_gradients(function, repeated, dy.expand(row_count, -1, -1))
        errors = [relative_error(a[-1], b[0].double()) for a, b in zip(large, small, strict=True) if a.ndim == 3]
        assert all(error < 1e-3 for error in errors), errors
        del large
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_non_current_gpu():
    assert_scan_matches(make_scan_inputs("cuda:1"))
    assert_matches(causal_conv1d, plain_conv, make_conv_inputs("cuda:1"))


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-5), (torch.bfloat16, 4e-3)])
def test_rms_norm_matches_its_formula(scale, dtype, tolerance):
    def apply_layer(x, weight):
        return torch.func.functional_call(RMSNorm(17), {"weight": weight}, x)

    def compute_reference(x, weight):
        return weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    x = (scale * torch.randn(2, 9, 17)).to(dtype)
    assert_matches(apply_layer, compute_reference, [x, torch.randn(17)], tolerance=tolerance)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(1, 40), st.booleans())
def test_rope_matches_complex_multiplication(length, heads, pair_count, is_sliced):
    angles = compute_rope_angles(torch.arange(5.0, 5 + length), 2 * pair_count)

    def compute_reference(x):
        frequencies = 10000 ** (-torch.arange(pair_count, dtype=torch.float64) / pair_count)
        expected_angles = torch.arange(5, 5 + length)[:, None, None] * frequencies
        rotated = torch.complex(x[..., :pair_count], x[..., pair_count:]) * (1j * expected_angles).exp()
        return torch.cat([rotated.real, rotated.imag], 3)

    for dtype, tolerance in (torch.float32, 1e-5), (torch.bfloat16, 8e-3):
        x = torch.randn(2, length, 3 * heads, 2 * pair_count).to(dtype)[:, :, heads : 2 * heads]
        apply_rope = partial(apply_rotary_embedding, cos=angles.cos(), sin=angles.sin())
        assert_matches(apply_rope, compute_reference, [x if is_sliced else make_strided(x)], tolerance=tolerance)


def test_attention_supports_values_wider_than_keys():
    q, k = torch.randn(2, 1, 5, 2, 8)
    v = torch.randn(1, 5, 2, 16)
    assert_matches(partial(causal_attention, scale=0.3, window=5), compute_reference_attention, [q, k, v])


def compute_reference_attention(q, k, v, scale=0.3, window=10**6):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    key_count = k.shape[1]
    distance = (torch.arange(key_count - q.shape[1], key_count)[:, None] - torch.arange(key_count)).to(q.device)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    weights = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf).softmax(3)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


@parametrize_devices
@pytest.mark.parametrize(
    "query_count, key_count, window", [(300, 300, 300), (1030, 1030, 1030), (300, 300, 7), (3, 20, 8)]
)
def test_attention_on_each_dispatch_path(device, query_count, key_count, window):
    inputs = [
        torch.randn(2, length, heads, 8, device=device)
        for length, heads in ((query_count, 4), (key_count, 2), (key_count, 2))
    ]
    attention = partial(causal_attention, scale=0.3, window=window)
    assert_matches(attention, partial(compute_reference_attention, window=window), inputs)


@given(st.integers(2, 70), st.integers(1, 2), st.integers(1, 3), st.integers(2, 80), st.sampled_from([0.3, 3.0]))
def test_attention_at_any_size_from_one_projection(length, kv_heads, group_size, head_dim, scale):
    torch.manual_seed(length)
    if length < 16:  # if every row's softmax saturates, the true gradient is below the rounding error
        scale = 0.3
    heads = [kv_heads * group_size, kv_heads, kv_heads]
    for dtype, tolerance in (torch.float32, 1e-4), (torch.bfloat16, 3e-2):
        inputs = torch.randn(2, length, sum(heads), head_dim).to(dtype).split(heads, 2)
        attention = partial(causal_attention, scale=scale, window=length)
        assert_matches(attention, partial(compute_reference_attention, scale=scale), inputs, tolerance=tolerance)


def test_attention_is_causal_and_propagates_nan():
    original, replacement = torch.randn(2, 3, 1, 70, 2, 8)
    modified = torch.cat([original[:, :, :41], replacement[:, :, 41:]], 2)
    first = causal_attention(*original, 0.3, 70)
    second = causal_attention(*modified, 0.3, 70)
    assert torch.equal(first[:, :41], second[:, :41]) and not torch.equal(first[:, 41], second[:, 41])
    for index in range(3):
        inputs = original.clone()
        inputs[index, 0, 20, 0, 0] = torch.nan
        assert causal_attention(*inputs, 0.3, 70)[0, 20].isnan().any(), index


def compute_reference_loss(hidden, weight, targets):
    return F.cross_entropy(hidden.flatten(0, 1) @ weight.T, targets.flatten())


@pytest.mark.parametrize("vocab_size, token_count, scale", [(2, 1, 1), (256, 7, 1), (321, 7, 30), (40000, 3, 1)])
def test_linear_cross_entropy_over_multiple_chunks(device, monkeypatch, vocab_size, token_count, scale):
    monkeypatch.setattr(loss, "get_max_chunk_logits", lambda *_: 4 * vocab_size)
    inputs = [
        torch.randn(2, token_count, 8) * scale,
        torch.randn(vocab_size, 8),
        torch.randint(vocab_size, (2, token_count)),
    ]
    inputs = [x.to(device) for x in inputs]
    assert_matches(loss.linear_cross_entropy, compute_reference_loss, inputs)
    with torch.no_grad():
        assert loss.linear_cross_entropy(*inputs).item() == pytest.approx(
            compute_reference_loss(*inputs).item(), rel=1e-5
        )


@parametrize_devices
def test_linear_cross_entropy_in_bfloat16(device):
    inputs = [torch.randn(4, 64, 32).bfloat16(), torch.randn(100277, 32) / 6, torch.randint(100277, (4, 64))]
    assert_matches(loss.linear_cross_entropy, compute_reference_loss, [x.to(device) for x in inputs], tolerance=1e-2)


@parametrize_devices
@pytest.mark.parametrize("length", [1, 2, 31, 33, 64, 129])
@pytest.mark.parametrize("gate_size", [1, 3])
@pytest.mark.parametrize("decay_scale", [0.0, 1.0, 1e4])
def test_chunked_linear_attention_matches_its_recurrence(device, length, gate_size, decay_scale):
    inputs = [make_strided(x) for x in make_linear_attention_inputs(device, length, gate_size, decay_scale)]
    dy = torch.ones((), device=device).expand(inputs[2].shape) if length == 33 else None
    assert_matches(linear_attention, plain_linear_attention, [x.double() for x in inputs], dy, tolerance=1e-10)
    assert_matches(linear_attention, plain_linear_attention, inputs, dy)


@parametrize_devices
@pytest.mark.parametrize("function", [ssd, chunked_ssd])
@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_ssd_is_the_scan_with_one_decay_per_head(device, function, dtype, tolerance):
    def scan_each_head(u, dt, A, B, C, D, z, dt_bias):
        head = torch.arange(24, device=device) // 8  # of each channel
        return plain_scan(u, dt[..., head], A[head, None].expand(-1, 5), B, C, D[head], z, dt_bias[head])

    u, dt, A, B, C, D, z, dt_bias = make_scan_inputs(device, 2, 70, 24, 5, dtype)
    inputs = [u, dt[..., :3], A[:3, 0], B, C, D[:3], z, dt_bias[:3]]
    assert_matches(function, scan_each_head, inputs, tolerance=tolerance)
    assert_matches(plain_ssd, scan_each_head, inputs, tolerance=tolerance)
    u[0, 0, 0] = torch.nan
    assert function(*inputs).isnan().any()


def make_delta_rule_inputs(device, batch=2, length=70, heads=2, size=5, decay_scale=1.0, dtype=torch.float32):
    q, k, v = torch.randn(3, batch, length, heads, size, device=device).to(dtype)
    g, beta = torch.rand(2, batch, length, heads, device=device)
    return [q, k, v, -decay_scale * g**8, beta]


def make_trapezoid_inputs(device, batch=2, length=70, heads=2, size=5, decay_scale=1.0, dtype=torch.float32):
    q, k = torch.randn(2, batch, length, heads, 4, device=device)
    u = torch.randn(batch, length, heads, size, device=device).to(dtype)
    delta, rate, blend = torch.rand(3, batch, length, heads, device=device)
    return [q, k, u, delta, -decay_scale * rate**8, blend, torch.randn(heads, device=device)]


parametrize_recurrences = pytest.mark.parametrize(
    "function, definition, make_inputs",
    [
        (delta_rule, plain_delta_rule, make_delta_rule_inputs),
        (chunked_delta_rule, plain_delta_rule, make_delta_rule_inputs),
        (trapezoid, plain_trapezoid, make_trapezoid_inputs),
    ],
    ids=["delta rule", "chunked delta rule", "Mamba-3"],
)


@parametrize_devices
@parametrize_recurrences
@pytest.mark.parametrize("batch, length, size", [(1, 1, 1), (2, 2, 3), (1, 31, 65), (2, 33, 16), (1, 129, 64)])
@pytest.mark.parametrize("decay_scale", [0.0, 1.0, 1e4])
def test_delta_rule_and_trapezoid_at_chunk_boundaries(
    device, function, definition, make_inputs, batch, length, size, decay_scale
):
    inputs = make_inputs(device, batch, length, 2, max(2, size), decay_scale)
    dy = torch.ones((), device=device).expand(inputs[2].shape) if length == 33 else None
    assert_matches(function, definition, [make_strided(x) for x in inputs], dy, tolerance=2e-4)


@parametrize_devices
@parametrize_recurrences
def test_delta_rule_and_trapezoid_are_causal_deterministic_and_propagate_nan(device, function, definition, make_inputs):
    original, replacement = make_inputs(device), make_inputs(device)
    modified = [
        torch.cat([x[:, :41], y[:, 41:]], 1) if x.ndim > 2 else x for x, y in zip(original, replacement, strict=True)
    ]
    first = function(*original)
    second = function(*modified)
    assert torch.equal(first[:, :41], second[:, :41]) and not torch.equal(first[:, 41], second[:, 41])
    dy, first_results = compute_output_and_gradients(function, original)
    assert all(map(torch.equal, first_results, compute_output_and_gradients(function, original, dy)[1]))
    for index in range(len(original)):
        inputs = make_inputs(device, length=3)
        inputs[index].view(-1)[0] = torch.nan
        assert function(*inputs).isnan().any(), index
    bfloat16_inputs = make_inputs(device, size=64, dtype=torch.bfloat16)
    assert function(*bfloat16_inputs).dtype == torch.bfloat16
    assert_matches(function, definition, bfloat16_inputs, tolerance=3e-2)


def compute_loss_and_gradients(mode="eager", **overrides):
    """The loss and the flattened gradients of a one-block model on a fixed batch."""
    config = make_tiny_config(depth=1, seq_len=3, scheme="sp", recompute=mode == "recompute", **overrides)
    model, _ = start_training(config)
    if mode == "compile":
        torch.compiler.reset()
        model.blocks[0].compile(fullgraph=True, dynamic=False, backend="aot_eager")
    batch = torch.arange(8).view(2, 4)
    model_loss = model(batch[:, :-1], batch[:, 1:])
    model_loss.backward()
    return model_loss, torch.cat([tensor.grad.flatten() for tensor in model.parameters()])


def assert_edit_takes_effect(actual, expected, unedited):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert relative_error(actual_value, expected_value) < 1e-5
    assert relative_error(actual[1], unedited[1]) > 1e-3


@pytest.mark.parametrize("mode", ["eager", "recompute", "compile"])
@pytest.mark.parametrize("definition_name", OPERATIONS)
def test_edited_definition_replaces_kernel(definition_name, mode, monkeypatch, capsys):
    module, verifier_name, overrides = OPERATIONS[definition_name]
    definition = getattr(module, definition_name)

    def edited_definition(*inputs, **options):
        result = definition(*inputs, **options)
        return (result[0].tanh() + 0.1, result[1]) if isinstance(result, tuple) else result.tanh() + 0.1

    unedited = compute_loss_and_gradients(**overrides)
    monkeypatch.setattr(module, definition_name, edited_definition)
    monkeypatch.setattr(module, verifier_name, lambda *arguments: False)
    expected = compute_loss_and_gradients(**overrides)
    enable_verification(monkeypatch)
    assert_edit_takes_effect(compute_loss_and_gradients(mode, **overrides), expected, unedited)
    assert capsys.readouterr().err.count("was edited") == 1


def compute_soft_capped_logits(model, hidden):
    return 5 * (model.head(hidden) / 5).tanh()


def compute_smoothed_loss(model, hidden, targets, context=None):
    """`Model.compute_loss` with label smoothing added to its definition, but not to its fused branch."""
    if model.use_fused_loss:
        return loss.linear_cross_entropy(hidden, model.head.weight, targets)
    return F.cross_entropy(model.compute_logits(hidden).flatten(0, -2), targets.flatten(), label_smoothing=0.1)


@pytest.mark.parametrize("mode", ["eager", "recompute", "compile"])
@pytest.mark.parametrize(
    "method_name, edited_method",
    [("compute_logits", compute_soft_capped_logits), ("compute_loss", compute_smoothed_loss)],
)
def test_edited_head_or_loss_replaces_fused_loss(method_name, edited_method, mode, monkeypatch):
    unedited = compute_loss_and_gradients(arch="F")
    monkeypatch.setattr(Model, method_name, edited_method)
    actual = compute_loss_and_gradients(mode, arch="F")
    monkeypatch.setattr("trainer.verify_fused_loss", lambda model, device: False)
    assert_edit_takes_effect(actual, compute_loss_and_gradients(arch="F"), unedited)


@parametrize_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("is_grad_enabled", [True, False])
def test_unedited_operations_pass_verification(device, dtype, is_grad_enabled, monkeypatch, quarter_tolerances):
    enable_verification(monkeypatch)
    device = torch.device(device)
    is_cpu = device.type == "cpu"
    # A GPU compiles the kernels for each channel count.
    channel_counts = [64, 128, 192, 256, 512, 1024, 4096] if is_cpu else [64, 256]
    with torch.set_grad_enabled(is_grad_enabled):
        for channels in channel_counts:
            assert ops.scan.verify_kernel(device, dtype, channels, False), channels
            assert ops.scan.verify_kernel(device, dtype, channels, True), channels
            assert ops.conv.verify_kernel(device, dtype, channels), channels
        for has_scalar_decay in False, True:
            assert ops.linear_attention.verify_chunked_form(has_scalar_decay)
        assert mamba3.verify_trapezoid()
        assert mamba2.verify_implementation(False) and mamba2.verify_implementation(True)
        assert ops.delta_rule.verify_implementation(torch.float64, False)
        assert ops.delta_rule.verify_implementation(dtype, True)


@pytest.mark.parametrize("device", [INTERPRETER], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_unedited_triton_kernels_pass_verification(device, dtype, monkeypatch, quarter_tolerances):
    scan = importlib.import_module("scan")

    def launch_in_float32(kernel, program_count, *arguments, launch_kernel=scan.launch_kernel):
        """The interpreter truncates to bfloat16, whereas a GPU rounds to nearest, as `copy_` does here."""
        copies = [x.float() if torch.is_tensor(x) else x for x in arguments]
        launch_kernel(kernel, program_count, *copies)
        for x, copy in zip(arguments, copies, strict=True):
            if x is not copy:
                x.data.copy_(copy)

    monkeypatch.setattr(scan, "launch_kernel", launch_in_float32)
    enable_verification(monkeypatch)
    assert ops.scan.verify_kernel(torch.device(device), dtype, 32, False)
    assert ops.conv.verify_kernel(torch.device(device), dtype, 32)


@parametrize_devices
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("overrides", [{}, {"tie": True}, {"tokenizer": "gpt2"}], ids=str)
def test_unedited_model_uses_fused_loss(device, dtype, overrides, quarter_tolerances):
    for seed in range(2):
        config = make_tiny_config(arch="F", depth=1, device=device, dtype=dtype, seed=seed, **overrides)
        model, _ = start_training(config)
        assert model.use_fused_loss, seed


def add_z_loss(logits, targets):
    return F.cross_entropy(logits, targets) + 1e-6 * logits.logsumexp(1).square().mean()


LOSS_EDITS = {
    "z-loss": add_z_loss,
    "scale": lambda logits, targets: F.cross_entropy(logits, targets) * (1 + 1e-6),
    "smoothing": partial(F.cross_entropy, label_smoothing=1e-5),
    "masked end of text": lambda logits, targets: F.cross_entropy(logits, targets.masked_fill(targets == 0, -100)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("edit", LOSS_EDITS)
def test_small_edit_to_the_loss_changes_the_result(edit, dtype, monkeypatch, capsys):
    def compute_loss(model, hidden, targets, context=None):
        if model.use_fused_loss:
            return loss.linear_cross_entropy(hidden, model.head.weight, targets)
        logits = upcast_to_float32(model.compute_logits(hidden)).flatten(0, -2)
        return LOSS_EDITS[edit](logits, targets.flatten())

    monkeypatch.setattr(Model, "compute_loss", compute_loss)
    model, _ = start_training(make_tiny_config(arch="F", depth=1, scheme="sp", dtype=dtype))
    assert capsys.readouterr().err.count("the definition of the loss was edited") == 1
    tokens = torch.arange(8).view(2, 4)
    logits = model.logits(tokens).float().flatten(0, 1)
    assert model(tokens, tokens) == LOSS_EDITS[edit](logits, tokens.flatten())
    assert model(tokens, tokens) != F.cross_entropy(logits, tokens.flatten())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("definition_name", OPERATIONS)
def test_small_edit_to_a_definition_is_detected_in_every_dtype(definition_name, dtype, monkeypatch, capsys):
    module, _, overrides = OPERATIONS[definition_name]
    definition = getattr(module, definition_name)

    def edited_definition(*inputs, **options):
        result = definition(*inputs, **options)
        return (result[0] * (1 + 2e-5), result[1]) if isinstance(result, tuple) else result * (1 + 2e-5)

    monkeypatch.setattr(module, definition_name, edited_definition)
    enable_verification(monkeypatch)
    compute_loss_and_gradients(dtype=dtype, **overrides)
    assert capsys.readouterr().err.count("was edited") == 1


def test_kernel_that_is_wrong_in_one_dtype_has_its_own_message(monkeypatch, capsys):
    def run_wrong_kernel(x, *weights, run_kernel=ops.conv.run_kernel):
        return run_kernel(x, *weights) * (1.1 if x.dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(ops.conv, "run_kernel", run_wrong_kernel)
    enable_verification(monkeypatch)
    inputs = make_conv_inputs("cpu", dtype=torch.bfloat16)
    assert torch.equal(causal_conv1d(*inputs), plain_conv(*inputs)[0])
    error = capsys.readouterr().err
    assert "kernel of causal_conv1d is wrong on cpu in torch.bfloat16" in error and "edited" not in error


@pytest.mark.parametrize("split_count", [2, 16])
@pytest.mark.parametrize("tokenizer", ["bytes", "cl100k_base"])
def test_fused_loss_passes_with_split_k_rounding(tokenizer, split_count, monkeypatch, quarter_tolerances):
    def multiply_in_parts(a, b, out):
        """As cuBLAS may do in bfloat16: each part's product is rounded, and so is each partial sum."""
        parts = zip(a.chunk(split_count, 1), b.chunk(split_count), strict=True)
        return out.copy_(sum(x @ y for x, y in parts))

    monkeypatch.setattr(torch, "mm", multiply_in_parts)
    model = build_model(make_tiny_config(arch="F", depth=1, dtype="bfloat16"), get_vocab_size(tokenizer))
    assert verify_fused_loss(model, "cpu")


@parametrize_devices
@pytest.mark.parametrize("ignored_count", [1, 9, 17])
def test_linear_cross_entropy_ignores_masked_targets(device, ignored_count, monkeypatch):
    monkeypatch.setattr(loss, "get_max_chunk_logits", lambda *_: 4 * 128)
    inputs = [torch.randn(2, 9, 8), torch.randn(100, 8), torch.randint(100, (2, 9))]
    inputs[2].view(-1)[torch.randperm(18)[:ignored_count]] = -100
    assert_matches(loss.linear_cross_entropy, compute_reference_loss, [x.to(device) for x in inputs])


def test_linear_cross_entropy_with_no_target_is_nan_with_zero_gradients():
    inputs = [torch.randn(1, 3, 8), torch.randn(100, 8), torch.full((1, 3), -100)]
    _, (value, *gradients) = compute_output_and_gradients(loss.linear_cross_entropy, inputs)
    assert value.isnan() and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("target", [-1, 100, 127, 128])
def test_linear_cross_entropy_rejects_an_invalid_target(target):
    with pytest.raises(RuntimeError, match=f"index {target} is out of bounds"):
        loss.linear_cross_entropy(torch.randn(1, 2, 8), torch.randn(100, 8), torch.tensor([[3, target]]))
