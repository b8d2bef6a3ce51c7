"""Random programs of views, in-place ops, `out=`, resizes, reads, errors and cut links.

A program is a list of statements, and each statement is a name and a seed. It picks its tensors
from those that are alive when it runs, so any statements can be left out of a program, which is how
a failing one is shrunk. A program runs on the CPU and on a device in blocks that end with a wait.
The CPU leaves a block at its first error. The device may hear of that error only at the wait, and
must then have the same tensors all the same.
"""

import functools
import math
import random
import warnings

import torch

DTYPES = (torch.float32, torch.float32, torch.float32, torch.int64, torch.float64, torch.bool)
MOST_ELEMENTS = 2000
STATEMENTS = {}


def statement(weight):
    def add(function):
        STATEMENTS[function.__name__] = (weight, function)
        return function

    return add


class Scope:
    """A program's variables on one device, and the random choices of the statement in hand."""

    def __init__(self, device, cut):
        self.device, self.cut = device, cut
        self.tensors, self.reads, self.source, self.dropped = [], [], [], []
        self.random = random.Random()

    def shape(self):
        return [self.random.choice((0, 1, 2, 2, 2, 3, 3, 3, 4, 4)) for _ in range(self.up_to(4))]

    def up_to(self, most):
        return self.random.randint(0, most)

    def values(self, shape, dtype):
        """Small whole numbers, so that every result is exact."""
        generator = torch.Generator().manual_seed(self.up_to(1 << 30))
        return torch.randint(-3, 4, shape, generator=generator).to(dtype)

    def name(self, tensor):
        places = [i for i, each in enumerate(self.tensors) if each is tensor]
        return f"t{places[0]}" if places else f"new{list(tensor.shape)}"

    def any(self):
        if not self.tensors:
            new(self)
        return self.random.choice(self.tensors)

    def like(self, tensor):
        """Usually one that fits it, and often that very tensor or one that shares its memory."""
        fitting = [each for each in self.tensors if each.shape == tensor.shape]
        choice = self.random.random()
        if choice < 0.6 and fitting:
            return self.random.choice(fitting)
        if choice < 0.95:
            return self.values(tensor.shape, tensor.dtype).to(self.device)
        return self.any()

    def axis(self, tensor):
        return self.up_to(max(tensor.dim() - 1, 0))

    def call(self, function, *args, **kwargs):
        """A method's name or a function. A new tensor that it returns becomes a variable."""

        def show(value):
            if isinstance(value, list | tuple):
                return f"[{', '.join(map(show, value))}]"
            return self.name(value) if torch.is_tensor(value) else repr(value)

        words = [*map(show, args), *(f"{key}={show(each)}" for key, each in kwargs.items())]
        line = f"{getattr(function, '__name__', function)}({', '.join(words)})"
        self.source.append(line)
        is_method = isinstance(function, str)
        result = (getattr(torch.Tensor, function) if is_method else function)(*args, **kwargs)
        is_new = torch.is_tensor(result) and not any(result is each for each in self.tensors)
        if is_new and result.numel() <= MOST_ELEMENTS:
            self.source[-1] = f"t{len(self.tensors)} = {line}"
            self.tensors.append(result)
        return result


@statement(4)
def new(s):
    values = s.values(s.shape(), s.random.choice(DTYPES))
    if values.dim() == 4 and s.up_to(1):
        values = values.contiguous(memory_format=torch.channels_last)
    elif s.up_to(3) == 0:
        values = values.permute(s.random.sample(range(values.dim()), values.dim()))
    s.source.append(f"t{len(s.tensors)} = {values.dtype} {list(values.shape)} {values.stride()}")
    s.tensors.append(values.to(s.device, copy=True))


@statement(6)
def view(s):
    x = s.any()
    axis = s.axis(x)
    size = x.shape[axis] if x.dim() else 1
    start = s.up_to(size)
    every_other = (*[slice(None)] * axis, slice(s.up_to(1), None, 2))
    name, *args = s.random.choice(
        [
            ("permute", s.random.sample(range(x.dim()), x.dim())),
            ("narrow", axis, start, s.up_to(size - start)),
            ("select", axis, s.up_to(max(size - 1, 0))),
            ("__getitem__", every_other),
            ("unsqueeze", s.up_to(x.dim())),
            ("expand", [2, *x.shape]),
            ("reshape", [-1]),
            ("view", x.shape[::-1]),
            ("diagonal",),
            ("unfold", axis, min(size, 2), 1),
            ("detach",),
        ]
    )
    s.call(name, x, *args)


def an_op(s):
    """A function, and its arguments."""
    x = s.any()
    axis = s.axis(x)
    picks = torch.zeros(2, dtype=torch.int64, device=s.device)
    return s.random.choice(
        [
            *((each, x, s.like(x)) for each in (torch.add, torch.maximum, torch.lt, torch.sub)),
            *((each, x) for each in (torch.neg, torch.abs, torch.tril, torch.triu, torch.sign)),
            *((each, x, axis) for each in (torch.sum, torch.cumsum, torch.amax, torch.argmax)),
            (torch.mul, x, s.up_to(2)),
            (torch.clamp, x, -1, 2),
            (torch.cat, [x, s.like(x)], axis),
            (torch.index_select, x, axis, picks),
            (torch.where, s.like(x).bool(), x, s.like(x)),
            (torch.masked_select, x, s.like(x).bool()),
            (torch.nonzero, x),
        ]
    )


@statement(4)
def compute(s):
    s.call(*an_op(s))


@statement(2)
def copy(s):
    x = s.any()
    s.call(
        *s.random.choice(
            [
                ("clone", x),
                ("contiguous", x),
                ("to", x, s.random.choice(DTYPES)),
                ("flip", x, [s.axis(x)]),
                ("roll", x, 1),
                ("repeat", x, [2] + [1] * x.dim()),
            ]
        )
    )


@statement(4)
def into(s):
    function, *args = an_op(s)
    first = args[0][0] if isinstance(args[0], list) else args[0]
    empty = s.call(torch.Tensor.new_empty, first, [0]) if s.up_to(2) == 0 else None
    out = s.like(first) if empty is None else empty
    if not fits(function, args, out):
        return
    if (
        function in (torch.tril, torch.triu)
        and first.is_cpu
        and first.dim() > 3
        and out is not first
    ):
        function = by_way_of_contiguous(function)
    layout = (out.shape, out.stride(), out.storage_offset())
    size_bytes = out.untyped_storage().nbytes()
    try:
        s.call(function, *args, out=out)
    except Exception:
        if (
            out.is_cpu
        ):  # Some kernels fail only once they have resized it, which leaves it no values.
            out.as_strided_(*layout).untyped_storage().resize_(size_bytes)
        raise


def by_way_of_contiguous(triangle):
    """For the reference. PyTorch's own kernel for the CPU would write outside a strided `out`."""

    @functools.wraps(triangle)
    def safe(x, out):
        if out.shape != x.shape:
            return triangle(x, out=out)
        return out.copy_(triangle(x, out=torch.empty(out.shape, dtype=out.dtype)))

    return safe


def fits(function, args, out):
    """An op that resizes its own input reads memory that has no values, on any device."""
    inputs = [each for arg in args for each in (arg if isinstance(arg, list) else [arg])]
    storage = out.untyped_storage()._cdata
    if not any(torch.is_tensor(x) and x.untyped_storage()._cdata == storage for x in inputs):
        return True
    same = all(
        x is out or x.untyped_storage()._cdata != storage for x in inputs if torch.is_tensor(x)
    )
    keeps_shape = function not in (torch.sum, torch.amax, torch.argmax, torch.cat, torch.nonzero)
    keeps_shape &= function not in (torch.index_select, torch.masked_select)
    return same and keeps_shape and all(x.shape == out.shape for x in inputs if torch.is_tensor(x))


@statement(6)
def update(s):
    x = s.any()
    s.call(
        *s.random.choice(
            [
                *((each, x, s.like(x)) for each in ("add_", "sub_", "copy_", "copy_")),
                *((each, x) for each in ("zero_", "neg_", "tril_", "sign_")),
                ("fill_", x, s.up_to(3)),
                ("cumsum_", x, s.axis(x)),
                ("masked_fill_", x, s.like(x).bool(), 1),
                ("copy_", x, s.values(x.shape, s.random.choice(DTYPES))),
                ("__setitem__", x, s.like(x).bool(), 2),
            ]
        )
    )


@statement(3)
def reshape_in_place(s):
    x = s.any()
    name, *args = s.random.choice(
        [
            ("transpose_", s.axis(x), s.axis(x)),
            ("unsqueeze_", s.up_to(x.dim())),
            ("squeeze_",),
            ("set_", s.any()),
            ("__setattr__", "data", s.any()),
            *[("resize_", s.shape())] * 3,
        ]
    )
    known = x.untyped_storage().nbytes() // x.itemsize
    s.call(name, x, *args)
    if name == "resize_" and x.untyped_storage().nbytes() // x.itemsize > known:
        size = x.untyped_storage().nbytes() // x.itemsize
        x.as_strided([size - known], [1], known).fill_(1)  # It had no values there.


@statement(2)
def read(s):
    x = s.any()
    s.source.append(f"read({s.name(x)})")
    way = s.up_to(2)
    if way == 0:
        s.reads.append(x.tolist())
    elif way == 1:
        s.reads.append(torch.zeros(x.shape, dtype=torch.float64).copy_(x).tolist())
    else:
        s.reads.append(bool(x.any()))


@statement(1)
def fail_late(s):
    x = s.any()
    s.call(torch.take, x, torch.tensor([x.numel()], device=s.device))


@statement(1)
def forget(s):
    """It is freed when the block has ended, and a new tensor takes its name."""
    place = s.up_to(len(s.tensors))
    if place < len(s.tensors):
        s.source.append(f"del t{place}")
        s.dropped.append(place)


@statement(0.03)
def cut_link(s):
    s.source.append("cut()")
    s.cut()


@statement(3)
def wait(s):
    """It ends a block."""


def draw(seed):
    chooser = random.Random(seed)
    weights = [weight for weight, _ in STATEMENTS.values()]
    names = ["new", *chooser.choices(list(STATEMENTS), weights, k=chooser.randint(4, 30))]
    return [(name, chooser.getrandbits(32)) for name in names]


def run_block(scope, block, counts):
    """Returns the error that has ended it, if one has. `counts` gets how many variables and reads
    there were before each statement."""
    scope.dropped = []
    try:
        for name, seed in block:
            counts.append((len(scope.tensors), len(scope.reads)))
            scope.random.seed(seed)
            STATEMENTS[name][1](scope)
    except Exception as error:
        return error
    return None


def describe(tensor):
    strides = [step for step, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    values = [None if math.isnan(each) else each for each in tensor.cpu().flatten().tolist()]
    return tensor.dtype, tuple(tensor.shape), strides if tensor.numel() else [], values


def pending_error(device):
    try:
        torch.remote.synchronize(device)
    except Exception as error:
        return error
    return None


def find_difference(program, device, cut):
    """None, or what the device has done that the CPU has not, with the program up to there."""
    native, remote = Scope("cpu", lambda: None), Scope(device, cut)
    blocks = [[]]
    for each in program:
        blocks.append([]) if each[0] == "wait" else blocks[-1].append(each)
    for block in blocks:
        counts = []
        with warnings.catch_warnings(action="ignore"):
            expected = run_block(native, block, counts)
            early = run_block(remote, block, [])
            actual = pending_error(device) or early
        if expected is not None:
            native.source.append(f"# raises {expected!r}"[:200])
            del native.tensors[counts[-1][0] :], remote.tensors[counts[-1][0] :]
            del remote.reads[counts[-1][1] :]
        native.source.append("wait()")
        if difference := compare(native, remote, expected, actual):
            return "\n".join([*native.source, difference])
        for scope in (native, remote):
            for place in [each for each in native.dropped if each < len(scope.tensors)]:
                scope.tensors[place] = torch.ones(2, device=scope.device)
    return None


def compare(native, remote, expected, actual):
    if type(actual) is not type(expected):
        return f"the device raised {actual!r}, and the CPU {expected!r}"
    if repr(remote.reads) != repr(native.reads):
        return f"the device read {remote.reads}, and the CPU {native.reads}"
    if len(remote.tensors) != len(native.tensors):
        return f"the device has {len(remote.tensors)} tensors, and the CPU {len(native.tensors)}"
    for place, (ours, theirs) in enumerate(zip(remote.tensors, native.tensors, strict=True)):
        try:
            if describe(ours) != describe(theirs):
                return f"t{place} is {describe(ours)}, and on the CPU {describe(theirs)}"
        except RuntimeError as error:
            return f"t{place} can't be read: {error}"
    return None


def shrink(program, fails):
    """Leaves out statements for as long as the rest still fails."""
    place = len(program)
    while (place := place - 1) >= 0:
        if fails(shorter := program[:place] + program[place + 1 :]):
            program, place = shorter, len(shorter)
    return program
