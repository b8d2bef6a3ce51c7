"""The names of `torch.cuda` that can't work on a server's GPU, each with the reason."""

from typing import Any, NoReturn

import torch

_STORAGES = "BFloat16 Bool Byte Char ComplexDouble ComplexFloat Double Float Half Int Long Short"

REASONS = {
    "it deals in CUDA's handles, which are in the server's process; stay with tensors and ops": """
        CudaError ExternalStream check_error cudart current_blas_handle current_solver_handle
        get_stream_from_external export_dot export_graph_data
    """,
    "the server's allocator is its own; to bound it, use set_per_process_memory_fraction": """
        CUDAPluggableAllocator MemPool caching_allocator_alloc caching_allocator_delete
        caching_allocator_disabled caching_allocator_enable change_current_allocator use_mem_pool
        HostMemPool LocalizedAllocator
    """,
    "a server runs no code of a client's; use torch.compile, or an op library on the server": """
        _compile_kernel jiterator._create_jit_fn jiterator._create_multi_output_jit_fn
    """,
    "how a server shares and tunes its GPUs is up to its operator; leave this call out": """
        GreenContext green_contexts.GreenContext tunable.enable
    """,
    "a client can't name the server's files; use teletensor.save and teletensor.load": """
        gds.GdsFile gds.gds_deregister_buffer gds.gds_register_buffer
    """,
    "it runs NCCL in this process; use torch.distributed": """
        nccl.all_gather nccl.all_reduce nccl.broadcast nccl.init_rank nccl.reduce
        nccl.reduce_scatter nccl.unique_id
    """,
    "PyTorch has deprecated typed storages; use tensor.untyped_storage()": " ".join(
        f"{name}Storage" for name in _STORAGES.split()
    ),
}


class _RefusingClass(type):
    """A class stays one, for annotations and `isinstance`. Its class methods refuse too."""

    refusal: str

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(cls.refusal)

    @property
    def create(cls) -> Any:
        return cls


def _stand_in(original: Any, refusal: str) -> Any:
    if isinstance(original, type):
        bases = (RuntimeError,) if issubclass(original, Exception) else ()
        return _RefusingClass(original.__name__, bases, {"refusal": refusal})

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(refusal)

    return refuse


def patch() -> None:
    for reason, names in REASONS.items():
        for name in names.split():
            inner, _, last = name.rpartition(".")
            owner = getattr(torch.cuda, inner, None) if inner else torch.cuda
            if (original := getattr(owner, last, None)) is None:  # This torch has no such name.
                continue
            stand_in = _stand_in(
                original, f"torch.cuda.{name} can't work on a server's GPU: {reason}"
            )
            for module in (owner, torch.cuda.memory):
                if getattr(module, last, None) is original:
                    setattr(module, last, stand_in)
    # Whatever else needs CUDA on this machine comes here.
    vars(torch.cuda)["_lazy_init"] = _stand_in(
        torch.cuda._lazy_init,
        "this needs CUDA on this machine, but the GPU is a server's: CUDA extensions and raw "
        "device memory can't be used. Take the program's path in plain PyTorch",
    )
