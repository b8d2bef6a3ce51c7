"""What programs use of a device beside its ops."""

import copy
import io
import itertools
import time

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import teletensor
from harness import ON_GPU, cost_of, run_script, through_relay

CLOSE = {"rtol": 1e-2, "atol": 1e-2} if ON_GPU else {"rtol": 1e-4, "atol": 1e-5}


def same_as_on_the_cpu(device, program):
    """The program takes a device, and returns tensors. The server must run its ops."""
    results = []
    for where in ("cpu", device):
        torch.manual_seed(0)
        cost = cost_of(device, lambda where=where: results.append(program(where)))
    assert cost.ops > 0
    assert_close(results[1], results[0], check_device=False, **CLOSE)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_as_on_cuda(device, dtype):
    x, weight = torch.randn(2, 8, 8).unbind()
    ours = weight.to(device).requires_grad_()
    with torch.autocast("remote", dtype):
        y = functional.linear(x.to(device), ours)
        results = [y, y.relu(), y.softmax(1), y.sum(), y.exp(), y.norm(), y.sum(dtype=dtype)]
        results += [y.addcmul(y, y), y.addcmul(y, ours), ours.double() @ ours.double()]
        with torch.autocast("remote", enabled=False):
            results.append(ours @ ours)
    full = torch.float32
    wanted = [dtype, dtype, full, full, full, full, dtype, dtype, full, torch.float64, full]
    assert [each.dtype for each in results] == wanted
    assert_close(y.cpu(), functional.linear(x.to(dtype), weight.to(dtype)))
    y.sum().backward()
    assert_close(ours.grad.cpu(), x.to(dtype).sum(0).expand(8, 8).float())


@pytest.mark.parametrize("fused", [False, True])
def test_the_scaler_skips_an_overflow_and_backs_off(device, fused):
    def program(where):
        model, x = nn.Linear(4, 1).to(where), torch.randn(8, 4).to(where)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(torch.device(where).type, init_scale=1024, growth_interval=2)
        seen = []
        for factor in (1, float("inf"), 1, 1):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            seen += [model.weight.detach().clone(), torch.tensor(scaler.get_scale())]
        assert [scale.item() for scale in seen[1::2]] == [1024, 512, 512, 1024]
        return seen

    same_as_on_the_cpu(device, program)


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "SGD"])
def test_fused_optimizers_and_clipping_never_wait(device, kind):
    def program(where):
        model, x = nn.Linear(4, 3).to(where), torch.randn(8, 4).to(where)
        optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.1, fused=True)
        before = teletensor.stats(device).round_trips
        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            nn.utils.clip_grad_value_(model.parameters(), 0.2)
            optimizer.step()
        assert teletensor.stats(device).round_trips == before
        return [norm, *model.parameters()]

    same_as_on_the_cpu(device, program)


def test_a_generator_keeps_its_own_state(device):
    generator = torch.Generator(device).manual_seed(3)
    state, default = generator.get_state(), torch.remote.get_rng_state(device)
    first, second = (torch.rand(9, device=device, generator=generator) for _ in range(2))
    twin = copy.deepcopy(generator.set_state(state))
    assert torch.rand(9, device=device, generator=twin).equal(first)
    assert not first.equal(second)
    assert torch.remote.get_rng_state(device).equal(default)
    with torch.random.fork_rng([device], device_type="remote"):
        inside = torch.rand(9, device=device)
    assert torch.rand(9, device=device).equal(inside)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("bias", [True, False])
def test_recurrent_layers_on_packed_sequences(device, kind, bias):
    def program(where):
        model = kind(3, 5, num_layers=2, bidirectional=True, bias=bias).to(where)
        x = torch.randn(6, 3, 3).to(where)
        packed = nn.utils.rnn.pack_padded_sequence(x, [4, 6, 2], enforce_sorted=False)
        output, state = model(packed)
        padded, _ = nn.utils.rnn.pad_packed_sequence(output)
        padded.square().sum().backward()
        with torch.inference_mode():
            plain, _ = model(x)
        return [padded, state, plain, gradients(model)]

    same_as_on_the_cpu(device, program)


@pytest.mark.parametrize("has_norm", [False, True])
@pytest.mark.parametrize("pads_left", [False, True])
@pytest.mark.parametrize("has_grad", [False, True])
def test_a_transformer_encoder_takes_a_padded_batch(device, has_norm, pads_left, has_grad):
    """Its fast path gives zeros for the padding, so those positions count too."""

    def program(where):
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        norm = nn.Linear(16, 16) if has_norm else None
        model = nn.TransformerEncoder(layer, 2, norm).eval().to(where)
        padding = torch.arange(5) >= torch.tensor([[5], [3]])
        padding = padding.flip(1) if pads_left else padding
        with torch.set_grad_enabled(has_grad):
            return model(torch.randn(2, 5, 16).to(where), src_key_padding_mask=padding.to(where))

    same_as_on_the_cpu(device, program)


def test_channels_last_lasts(device):
    def program(where):
        layers = [nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.ReflectionPad2d(1)]
        layers += [nn.MaxPool2d(2), nn.GroupNorm(2, 8), nn.PixelShuffle(2), nn.Conv2d(2, 2, 3)]
        model = nn.Sequential(*layers).to(where, memory_format=torch.channels_last)
        x = torch.randn(2, 4, 8, 8).to(where, memory_format=torch.channels_last)
        outputs = list(itertools.accumulate(model, lambda y, layer: layer(y), initial=x))
        outputs[-1].square().mean().backward()
        assert all(y.is_contiguous(memory_format=torch.channels_last) for y in outputs)
        return [outputs, gradients(model)]

    same_as_on_the_cpu(device, program)


def test_complex_tensors_and_their_lazy_conjugates(device):
    def program(where):
        z = torch.randn(4, 4, dtype=torch.complex64).to(where).requires_grad_()
        y = torch.fft.fft2(z.mH @ z) + z.conj().imag
        y.abs().sum().backward()
        return [y, z.grad, torch.tensor(z.conj()[1, 2].item())]

    same_as_on_the_cpu(device, program)


def test_saving_and_copying_keep_shared_weights_shared(device, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    expected = copy.deepcopy(model.state_dict())
    twin = copy.deepcopy(model.to(device))
    assert twin[0].weight is twin[1].weight
    assert twin[0].weight.data_ptr() != model[0].weight.data_ptr()
    torch.save(twin.state_dict(), file := io.BytesIO())
    for place, kind in [(None, "remote"), ("cpu", "cpu"), ({str(device): "cpu"}, "cpu")]:
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=place)
        assert {each.device.type for each in loaded.values()} == {kind}
        assert loaded["0.weight"].data_ptr() == loaded["1.weight"].data_ptr()
        assert_close(loaded, expected, check_device=False)
    safetensors.torch.save_model(model, tmp_path / "model")
    assert len(safetensors.torch.load_file(tmp_path / "model")) == 3
    nn.init.zeros_(twin[0].weight)
    safetensors.torch.load_model(twin, tmp_path / "model")
    assert_close(twin.state_dict(), expected, check_device=False)


def test_the_accelerator_module_counts_memory(device):
    assert torch.accelerator.current_accelerator().type == "remote"
    torch.accelerator.reset_peak_memory_stats(device)
    before = torch.accelerator.memory_allocated(device)
    torch.ones(1000, device=device)
    torch.accelerator.empty_cache()
    assert torch.accelerator.max_memory_allocated(device) == before + 4000
    assert torch.remote.memory_stats(device)["allocated_bytes.all.current"] == before
    free, total = torch.accelerator.get_memory_info(device)
    assert 0 < free <= total == torch.remote.get_device_properties(device).total_memory


def test_events_time_the_servers_work(device):
    start, middle, end = (torch.remote.Event(enable_timing=True) for _ in range(3))
    stream, began = torch.remote.current_stream(device), time.perf_counter()

    def record():
        start.record(stream)
        torch.ones(500, 500, device=device).matrix_power(5)
        middle.record(stream)
        end.record(stream)

    assert cost_of(device, record).round_trips == 0
    end.synchronize()
    assert start.query()
    assert 0 < start.elapsed_time(middle) < start.elapsed_time(end)
    assert start.elapsed_time(end) < 1000 * (time.perf_counter() - began)


def test_non_blocking_reads_go_on_behind_the_program(server):
    _relay, link = through_relay(server.link, rtt_ms=500)
    device = teletensor.connect(link)
    x = torch.arange(6.0, device=device).view(2, 3)
    before = teletensor.stats(device).round_trips
    copies = [each.to("cpu", non_blocking=True) for each in (x, x.T, x[:, 1])]
    x.zero_().to("cpu", non_blocking=True)  # Its target is freed at once.
    event = torch.remote.current_stream(device).record_event()
    assert teletensor.stats(device).round_trips == before
    assert (copies[0].isnan().all(), event.query()) == (True, False)
    event.synchronize()
    assert teletensor.stats(device).round_trips == before + 1
    expected = torch.arange(6.0).view(2, 3)
    assert_close(copies, [expected, expected.T, expected[:, 1]])


def test_a_non_blocking_read_is_in_order_with_an_upload_and_reports_its_failure(device):
    x = torch.arange(1 << 20, device=device)
    assert x.to("cpu", non_blocking=True).to(device, non_blocking=True).equal(x)
    pageable = torch.empty(1 << 20, dtype=torch.int64).copy_(x, non_blocking=True)
    assert pageable[-1] == (1 << 20) - 1
    if not ON_GPU:
        x[x + 1].to("cpu", non_blocking=True)
        with pytest.raises(IndexError):
            torch.remote.synchronize(device)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_data_loader_with_workers_and_pinning(device, start):
    data = torch.utils.data.TensorDataset(torch.arange(100.0))
    loader = torch.utils.data.DataLoader(
        data, 10, num_workers=1, pin_memory=True, multiprocessing_context=start
    )
    total = torch.zeros((), device=device)
    for (batch,) in loader:
        assert batch.is_pinned()
        total += batch.to(device, non_blocking=True).sum()
    assert total.item() == 4950


def test_what_is_unsupported_names_itself_and_the_way_around(device):
    x = torch.ones(2, 2, device=device)
    for action, words in [
        (lambda: torch.sparse.softmax(x.to_sparse(), 0), "softmax.*to_dense.*CPU"),
        (lambda: x.to_sparse() @ x.to_sparse(), "to_dense"),
        (lambda: x.to_sparse_bsr((1, 1)), "CPU"),
        (lambda: torch.nested.nested_tensor([x, x[:1]]).relu(), "nested.*CPU|CPU.*nested"),
        (lambda: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "QInt8; convert"),
    ]:
        with pytest.raises(NotImplementedError, match=f"(?s){words}"):
            action()
    assert x.sum().item() == 4


@pytest.mark.skipif(ON_GPU, reason="there a bad index ends the session")
@pytest.mark.parametrize(("typed", "line"), [("0", 6), (" True", 5)])
def test_blocking_raises_an_error_at_its_own_line(shared_server, monkeypatch, typed, line):
    monkeypatch.setenv("TELETENSOR_BLOCKING", typed)
    script = """
        import torch, teletensor
        x = torch.arange(3, device=teletensor.connect())
        try:
            y = x[x + 1]
            y.cpu()
        except IndexError as error:
            print(error.__traceback__.tb_lineno)
    """
    assert run_script(script, shared_server.link) == str(line)
    monkeypatch.setenv("TELETENSOR_BLOCKING", "maybe")
    with pytest.raises(ValueError, match="TELETENSOR_BLOCKING is 'maybe'"):
        teletensor.connect(shared_server.link)
