"""Walks the public names of `torch.cuda` on a server of two CPU devices with a quota of 64 MiB.

Each has a check here, or else must raise with its reason. This prints those that have neither.
"""

import functools
import os
import warnings

import pytest
import torch
from torch import cuda

import teletensor
from teletensor._cuda.refusals import REASONS

QUOTA = 64 << 20
teletensor.use_as_cuda()
warnings.simplefilter("ignore", FutureWarning)
x = torch.ones(1024, device="cuda")
checked = set()


def covers(names):
    def run(check):
        checked.update(names.split())
        check()

    return run


@covers("BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor")
def tensor_types():
    checked.update(("IntTensor", "LongTensor", "ShortTensor"))
    for name in (each for each in checked if each.endswith("Tensor")):
        made = getattr(cuda, name)([1, 0])
        assert (made.is_cuda, made.dtype, made.tolist()) == (
            True,
            getattr(torch, name).dtype,
            [1, 0],
        )
        assert made.type() == f"torch.cuda.{name}"
    torch.set_default_tensor_type(cuda.DoubleTensor)
    assert isinstance(torch.ones(1), cuda.DoubleTensor)
    torch.set_default_tensor_type(torch.FloatTensor)
    assert isinstance(torch.ones(1), torch.FloatTensor)


@covers("""init is_available is_initialized device_count current_device set_device device device_of
        can_device_access_peer synchronize""")
def devices():
    cuda.init()
    assert (cuda.is_available(), cuda.is_initialized(), cuda.device_count()) == (True, True, 2)
    cuda.set_device("cuda:1")
    with cuda.device(0):
        assert cuda.current_device() == 0
    with cuda.device_of(x):
        assert cuda.current_device() == 0
    assert torch.ones(1, device="cuda").device.index == 1
    cuda.set_device(0)
    assert (cuda.can_device_access_peer(0, 1), cuda.can_device_access_peer(0, 0)) == (True, False)
    x[x.long() << 20]
    with pytest.raises(IndexError):
        cuda.synchronize()


@covers("""get_device_name get_device_capability get_device_properties get_arch_list
        get_gencode_flags is_bf16_supported is_tf32_supported has_half has_magma""")
def properties():
    found = cuda.get_device_properties(0)
    assert (found.name, found.total_memory) == (cuda.get_device_name(), QUOTA)
    assert found.multi_processor_count == os.cpu_count()
    assert (cuda.get_device_capability(), cuda.get_arch_list()) == ((8, 0), ["sm_80"])
    assert "code=sm_80" in cuda.get_gencode_flags()
    assert (cuda.is_bf16_supported(), cuda.is_tf32_supported(), cuda.has_half) == (True,) * 3
    assert isinstance(cuda.has_magma, bool)


@covers("""utilization device_memory_used list_gpu_processes memory_usage temperature power_draw
        clock_rate""")
def monitoring():
    assert 0 <= cuda.utilization() <= 100
    assert cuda.device_memory_used() > x.nbytes
    assert str(os.getpid()) in cuda.list_gpu_processes()
    for figure in (cuda.memory_usage, cuda.temperature, cuda.power_draw, cuda.clock_rate):
        with pytest.raises(NotImplementedError, match="that takes a GPU"):
            figure()


@covers("""memory memory_allocated max_memory_allocated memory_reserved max_memory_reserved
        memory_cached max_memory_cached memory_stats memory_stats_as_nested_dict memory_summary
        memory_snapshot mem_get_info empty_cache ipc_collect get_allocator_backend
        reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached
        reset_accumulated_memory_stats host_memory_stats host_memory_stats_as_nested_dict
        reset_accumulated_host_memory_stats reset_peak_host_memory_stats""")
def memory():
    for reset in (
        cuda.reset_peak_memory_stats,
        cuda.reset_max_memory_allocated,
        cuda.reset_max_memory_cached,
    ):
        x.repeat(4)
        assert cuda.max_memory_allocated() >= 5 * x.nbytes
        reset()
        assert cuda.memory.max_memory_allocated() == cuda.memory_allocated() == x.nbytes
    for idle in (cuda.empty_cache, cuda.ipc_collect, cuda.reset_accumulated_memory_stats):
        idle()
    cuda.reset_accumulated_host_memory_stats(), cuda.reset_peak_host_memory_stats()
    assert cuda.host_memory_stats() == cuda.host_memory_stats_as_nested_dict() == {}
    assert cuda.max_memory_cached() == cuda.max_memory_reserved() >= x.nbytes
    assert cuda.memory_cached() == cuda.memory_reserved() >= x.nbytes
    assert cuda.memory_stats()["allocated_bytes.all.current"] == x.nbytes
    assert cuda.memory_stats_as_nested_dict()["allocated_bytes"]["all"]["current"] == x.nbytes
    assert [each["total_size"] for each in cuda.memory_snapshot()] == [x.nbytes]
    assert cuda.mem_get_info() == (QUOTA - x.nbytes, QUOTA)
    assert cuda.memory_summary()
    assert cuda.get_allocator_backend() == "native"


@covers("get_per_process_memory_fraction set_per_process_memory_fraction OutOfMemoryError")
def fraction():
    cuda.set_per_process_memory_fraction(0.25)
    assert cuda.get_per_process_memory_fraction() == 0.25
    with pytest.raises(cuda.OutOfMemoryError, match="CUDA out of memory"):
        x.new_empty(QUOTA // 8)
    cuda.set_per_process_memory_fraction(1.0)
    assert x.new_ones(QUOTA // 8).sum().item() == QUOTA // 8


@covers("""random manual_seed manual_seed_all seed seed_all initial_seed default_generators
        get_rng_state get_rng_state_all set_rng_state set_rng_state_all""")
def generators():
    for seed in (cuda.manual_seed, cuda.random.manual_seed_all):
        seed(7)
        assert cuda.initial_seed() == cuda.default_generators[0].initial_seed() == 7
    for seed in (cuda.seed, cuda.seed_all):
        cuda.manual_seed(7), seed()
        assert cuda.initial_seed() != 7
    for get, put in (
        (cuda.get_rng_state, cuda.set_rng_state),
        (cuda.get_rng_state_all, cuda.set_rng_state_all),
    ):
        torch.rand_like(x)
        state, drawn = get(), torch.rand_like(x)
        put(state)
        assert torch.rand_like(x).equal(drawn)
    # A real GPU's state is a seed and an offset, which must be a multiple of 4.
    assert cuda.get_rng_state().view(torch.int64)[1] % 4 == 0
    cuda.set_rng_state(torch.tensor([11, 40]).view(torch.uint8))
    assert (cuda.initial_seed(), cuda.get_rng_state().view(torch.int64).tolist()) == (11, [11, 40])


@covers("streams Stream StreamContext Event stream set_stream current_stream default_stream")
def streams():
    start, end, other = (
        cuda.Event(enable_timing=True),
        cuda.streams.Event(enable_timing=True),
        cuda.Stream(),
    )
    other.wait_stream(cuda.current_stream())
    with cuda.stream(other), cuda.StreamContext(other):
        start.record()
        doubled = x * 2
        end.record()
    cuda.set_stream(cuda.default_stream())
    end.synchronize()
    assert start.elapsed_time(end) > 0
    assert doubled[0].item() == 2
    if hasattr(cuda, "execute_on_streams"):
        checked.add("execute_on_streams")
        assert cuda.execute_on_streams([other], torch.sum, [x])[0].item() == len(x)


@covers(
    "graphs graph CUDAGraph graph_pool_handle is_current_stream_capturing make_graphed_callables"
)
def graphs():
    total, graph = torch.zeros(1, device="cuda"), cuda.graphs.CUDAGraph()
    with cuda.graph(graph, pool=cuda.graph_pool_handle()):
        assert cuda.is_current_stream_capturing()
        total += 2
    graph.replay(), graph.replay()
    if hasattr(cuda, "graph_annotations"):
        checked.add("graph_annotations")
        with cuda.graph(cuda.CUDAGraph()), cuda.graph_annotations.mark_kernels("unseen"):
            total.neg()
    assert total.item() == 4
    square = cuda.make_graphed_callables(torch.square, (total.clone().requires_grad_(),))
    three = torch.full((1,), 3.0, device="cuda", requires_grad=True)
    assert (square(three).item(), torch.autograd.grad(square(three), three)[0].item()) == (9, 6)


@covers("get_sync_debug_mode set_sync_debug_mode")
def waits():
    cuda.set_sync_debug_mode("error")
    assert cuda.get_sync_debug_mode() == 2
    with pytest.raises(RuntimeError, match="synchronizing"):
        x.sum().item()
    cuda.set_sync_debug_mode(0)


@covers("amp nvtx profiler nccl tunable jiterator sparse cudaStatus DeferredCudaCallError")
def modules():
    with cuda.amp.autocast(), cuda.nvtx.range("step"), cuda.profiler.profile():
        assert (x[None] @ x[:, None]).dtype == torch.half
    assert cuda.amp.GradScaler(init_scale=4.0).scale(x)[0].item() == 4
    assert cuda.nccl.version() >= (2, 10)
    assert (cuda.cudaStatus.SUCCESS, issubclass(cuda.DeferredCudaCallError, Exception)) == (0, True)


for reason, names in REASONS.items():
    for name in names.split():
        if function := functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), cuda
        ):
            with pytest.raises(NotImplementedError) as caught:
                function()
            assert reason in str(caught.value)
            checked.add(name)
print(sorted(set(cuda.__all__) - checked))
