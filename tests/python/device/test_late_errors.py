"""An error that a wait raises costs no more than if its own op had raised it."""

import contextlib
import copy
import gc
import os
import subprocess
import sys
import textwrap
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import teletensor
from harness import cost_of, eventually, status, through_relay, worker_of


def fail_late(device):
    return torch.zeros(3, device=device).take(torch.tensor([3], device=device))


@contextlib.contextmanager
def after_an_error(device):
    """What runs in here would not have run on a local device."""
    with pytest.raises(IndexError, match="index 3"):  # noqa: PT012
        fail_late(device)
        yield
        torch.remote.synchronize(device)


class FailAt(TorchDispatchMode):
    """Lists the ops, and calls `fail` in place of the one with that number."""

    def __init__(self, number=None, fail=None):
        super().__init__()
        self.number, self.fail, self.names = number, fail, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and func.namespace == "aten":
            if len(self.names) == self.number:
                self.fail()
            self.names.append(func.name())
        return func(*args, **(kwargs or {}))


TRAININGS = {
    "SGD with momentum": (False, torch.optim.SGD, {"momentum": 0.9, "foreach": True}),
    "AdamW, foreach": (False, torch.optim.AdamW, {"foreach": True}),
    "AdamW, fused": (False, torch.optim.AdamW, {"fused": True}),
    "AdamW, one by one": (False, torch.optim.AdamW, {"foreach": False}),
    "batch norm": (True, torch.optim.SGD, {"momentum": 0.9, "foreach": False}),
}


class Training:
    def __init__(self, name, device):
        has_norm, optimizer, options = TRAININGS[name]
        torch.default_generator.manual_seed(0)
        layers = [nn.Linear(3, 2, bias=not has_norm), *[nn.BatchNorm1d(2)] * has_norm]
        self.model = nn.Sequential(*layers).to(device)
        self.optimizer = optimizer(self.model.parameters(), lr=0.1, weight_decay=0.1, **options)
        self.batches = torch.randn(5, 2, 4, 3).to(device)

    def run(self, steps):
        for step in steps:
            x, y = self.batches[step]
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.model(x), y[:, :2]).backward()
            self.optimizer.step()

    def state(self):
        both = [self.model.state_dict(), self.optimizer.state_dict()["state"]]
        return tree_map_only(torch.Tensor, lambda each: each.cpu().clone(), both)

    def before_and_after_going_on(self):
        before = self.state()
        try:
            self.run([3, 4])
        except KeyError as error:  # Adam can't go on from half of a parameter's first state.
            return before, {repr(error): 0}
        return before, self.state()


@pytest.mark.parametrize("name", TRAININGS)
def test_whichever_op_of_training_fails_the_state_is_the_cpus(device, name):
    def raise_now():
        raise IndexError("index 3")

    def fail_and_wait():
        fail_late(device)
        torch.remote.synchronize(device)

    def list_ops(place):
        training = Training(name, place)
        with FailAt() as mode:
            training.run(range(3))
        return mode.names

    def outcome(place, number, fail):
        training = Training(name, place)
        with pytest.raises(IndexError, match="index 3"):  # noqa: PT012
            with FailAt(number, fail):
                training.run(range(3))
            training.run([3, 4])
            torch.remote.synchronize(device)
        return training.before_and_after_going_on()

    names = list_ops("cpu")
    assert list_ops(device) == names
    went_on = 0
    for number, op in enumerate(names):
        expected = outcome("cpu", number, raise_now)
        went_on += isinstance(expected[1], list)
        for fail in (fail_and_wait, lambda: fail_late(device)):
            torch.testing.assert_close(
                outcome(device, number, fail),
                expected,
                msg=lambda text, at=f"op {number}, {op}": f"at {at}: {text}",
            )
    assert went_on > 0.8 * len(names)


@pytest.mark.parametrize("foreach", [False, True])
def test_many_parameters_have_the_step_counts_of_the_failed_op(device, foreach):
    def counts(place, number, fail):
        weights = [torch.ones(1, device=place, requires_grad=True) for _ in range(50)]
        optimizer = torch.optim.Adam(weights, foreach=foreach)
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        optimizer.step()
        for weight in weights[20:24]:
            weight.grad = None
        with contextlib.suppress(IndexError), FailAt(number, fail) as mode:
            optimizer.step()
            optimizer.step()
            torch.remote.synchronize(device)
        return len(mode.names), [state["step"].item() for state in optimizer.state.values()]

    total, _ = counts("cpu", None, None)
    for number in range(0, total, 1 if foreach else 13):
        _, expected = counts("cpu", number, lambda: [][3])
        assert counts(device, number, lambda: fail_late(device))[1] == expected, number


SCHEDULES = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=10),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3),
    "warm-up": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.StepLR(optimizer, 1)], [3]
    ),
}


@pytest.mark.parametrize("make_rate", [float, torch.tensor])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_schedule_does_not_advance_over_skipped_steps(device, name, make_rate):
    def rates(place):
        weight = torch.ones(2, device=place, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=make_rate(0.5), momentum=0.9)
        scheduler = SCHEDULES[name](optimizer)

        def step():
            weight.sum().backward()
            optimizer.step()
            scheduler.step()
            return float(optimizer.param_groups[0]["lr"]), optimizer.param_groups[0]["momentum"]

        step()
        if place == device:
            with after_an_error(device):
                for _ in range(3):
                    step()
        return [step() for _ in range(4)], weight.tolist()

    torch.testing.assert_close(rates(device), rates("cpu"))


@pytest.mark.parametrize("freezes", [False, True])
def test_a_bad_label_skips_its_step_whole_and_leaves_no_gradients(device, freezes):
    model = nn.Linear(4, 3).to(device)
    if freezes:
        gc.freeze()  # As training loops do, to keep collections short.
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
    x = torch.ones(1, 4, device=device)

    def step(label):
        nn.functional.cross_entropy(model(x), torch.tensor([label], device=device)).backward()
        optimizer.step()

    weight = model.weight.detach().cpu()
    with pytest.raises(IndexError):  # noqa: PT012
        step(3)
        step(0)
        torch.remote.synchronize(device)
    assert (model.weight.grad, dict(optimizer.state)) == (None, {})
    assert torch.equal(model.weight.cpu(), weight)
    step(0)
    assert optimizer.state[model.weight]["step"] == 1
    assert model.weight.isfinite().all()


def test_an_optimizer_that_replaces_its_state_and_counts_in_python_is_put_back(device):
    class Counting(torch.optim.Optimizer):
        def step(self):
            for group in self.param_groups:
                group["steps"] += 1
                for weight in group["params"]:
                    state = self.state[weight]
                    state["sum"] = state.get("sum", 0) + weight
                    weight.data = weight.data - state["sum"] / group["steps"]

    weight = torch.ones(2, device=device)
    optimizer = Counting([weight], {"steps": 0})
    optimizer.step()
    with after_an_error(device):
        optimizer.step()
        optimizer.step()
    assert optimizer.param_groups[0]["steps"] == 1
    assert (optimizer.state[weight]["sum"].tolist(), weight.tolist()) == ([1, 1], [0, 0])


def test_a_model_that_was_converted_after_an_error_has_its_old_tensors_back(device):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    expected = copy.deepcopy(model).state_dict()
    model.to(device)
    with after_an_error(device):
        model(torch.randn(4, 2, device=device))
        nn.init.ones_(model[0].weight)
        model.half()
    torch.testing.assert_close(teletensor.to_cpu(dict(model.state_dict())), dict(expected))


def test_memory_that_is_kept_for_a_rollback_is_bounded_and_not_counted(server):
    device = teletensor.connect(server.link)
    weight = torch.zeros(16 << 20, device=device)
    for _ in range(30):
        weight.data = weight.data + 1
        assert torch.remote.memory_allocated(device) == weight.nbytes
    assert weight[-1].item() == 30
    assert torch.remote.max_memory_reserved(device) < 8 * weight.nbytes


def test_a_read_that_nobody_has_waited_for_does_not_let_updates_go_on(device):
    weight = torch.ones(2, device=device)
    with after_an_error(device):
        weight.to("cpu", non_blocking=True)
        weight.add_(1)
    assert weight.tolist() == [1, 1]


def test_one_threads_error_skips_no_update_of_another(device):
    theirs = torch.ones(2, device=device)
    with ThreadPoolExecutor(1) as other, after_an_error(device):
        assert other.submit(lambda: theirs.add_(1).tolist()).result() == [2, 2]


def test_a_thread_still_hears_of_its_skipped_updates_when_another_has_raised_its_error(device):
    theirs = torch.ones(2, device=device)
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: (fail_late(device), theirs.add_(1))).result()
        with pytest.raises(IndexError):
            torch.remote.synchronize(device)
        with pytest.raises(IndexError, match="1 tensor"):
            other.submit(theirs.tolist).result()
        assert other.submit(lambda: theirs.add_(1).tolist()).result() == [2, 2]


def test_an_error_of_a_thread_that_has_ended_is_raised_once(device):
    results = []
    thread = threading.Thread(target=lambda: results.append(fail_late(device)))
    thread.start()
    thread.join()
    with pytest.raises(IndexError, match="index 3"):
        results[0].cpu()
    torch.remote.synchronize(device)


def replace_with_new(path):
    (new := path.with_name("new")).write_text("new")
    new.replace(path)


@pytest.mark.parametrize(
    "destroy",
    [
        lambda path: torch.save(0, path),
        lambda path: torch.save(0, path, _use_new_zipfile_serialization=False),
        lambda path: path.open("wb").close(),
        replace_with_new,
        Path.unlink,
    ],
)
def test_an_error_is_raised_before_a_file_is_overwritten(device, tmp_path, destroy):
    (path := tmp_path / "last.pt").write_text("the last checkpoint")
    fail_late(device)
    with pytest.raises(IndexError, match="index 3"):
        destroy(path)
    assert path.read_text() == "the last checkpoint"
    destroy(path)
    assert not path.exists() or path.read_bytes() != b"the last checkpoint"


def test_a_file_that_loses_nothing_costs_no_round_trip(device, tmp_path):
    def write():
        torch.ones(1, device=device)
        with (tmp_path / "log").open("a") as log:
            log.write("a line")
        (tmp_path / os.urandom(4).hex()).write_text("new")

    assert cost_of(device, lambda: (write(), write())).round_trips == 0


def test_a_session_that_ends_during_a_save_leaves_the_last_checkpoint(server, tmp_path):
    x = torch.ones(2, device=teletensor.connect(server.link))
    (real := tmp_path / "real.pt").touch(0o640)
    (path := tmp_path / "läst.pt").symlink_to(real)
    torch.save(x, path)
    worker_of(server).kill()
    with pytest.raises(teletensor.SessionEndedError):
        torch.save(x, path)
    assert torch.load(real, map_location="cpu").tolist() == [1, 1]
    assert (path.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["läst.pt", "real.pt"]
    real.write_text("A lost session doesn't stop a program from writing.")


def test_a_link_that_stays_down_does_not_keep_a_program_from_its_files(server, tmp_path):
    relay, link = through_relay(server.link)
    device = teletensor.connect(link)
    relay.down = True
    relay.cut()
    fail_late(device)
    for text in ("first", "second", "third"):
        (tmp_path / "notes").write_text(text)
    assert (tmp_path / "notes").read_text() == "third"
    relay.down = False
    with pytest.raises(IndexError, match="index 3"):
        torch.remote.synchronize(device)


FAIL = "torch.zeros(3, device=device).take(torch.tensor([3], device=device))"
ENDINGS = {
    "returning": FAIL,
    "sys.exit": f"{FAIL}; sys.exit(0)",
    "os._exit": f"{FAIL}; os._exit(0)",
    "in a thread": f"threading.Thread(target=lambda: {FAIL}).start()",
    "an unread copy": f"{FAIL}.to('cpu', non_blocking=True)",
    "closing its server": f"""
        with teletensor.local_server() as server:
            device = teletensor.connect(server.link)
            {FAIL}
    """,
}


def run_to_its_end(source, link):
    head = "import os, sys, threading, torch, teletensor; device = teletensor.connect()\n"
    command = [sys.executable, "-c", head + textwrap.dedent(source)]
    environment = os.environ | {"TELETENSOR_SERVER": link}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_error_that_no_wait_has_raised_is_shown_at_exit(shared_server, ending):
    result = run_to_its_end(ENDINGS[ending], shared_server.link)
    assert (result.returncode, result.stderr.count("tried to access index 3")) == (1, 1)


def test_an_error_that_was_caught_is_not_shown_again(shared_server):
    source = f"try: {FAIL}.cpu()\nexcept IndexError: torch.ones(1, device=device)"
    result = run_to_its_end(source, shared_server.link)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_child_that_returns_frees_its_session(server, tmp_path, method):
    (script := tmp_path / "parent.py").write_text(
        textwrap.dedent(f"""
        import multiprocessing, torch, teletensor
        def work():
            global kept
            kept = torch.ones(9, device=teletensor.connect({server.link!r}))
            print(kept.sum().item())
        if __name__ == "__main__":
            multiprocessing.get_context({method!r}).Process(target=work).start()
        """)
    )
    assert subprocess.check_output([sys.executable, script], timeout=100) == b"9.0\n"
    eventually(lambda: not status(server.state)["sessions"])


def test_a_kernels_warning_reaches_the_program_each_time(device):
    x = torch.ones(1, device=device)
    for _ in range(2):
        with pytest.warns(UserWarning, match="degrees of freedom.*in aten::std"):
            x.std().item()
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        x.std().item()


def test_a_kernel_that_is_not_deterministic_warns_if_asked_to(device):
    x = torch.zeros(2, device=device)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="put_ does not have a deterministic implementation"):
            x.put_(torch.tensor([0], device=device), x[:1] + 1).tolist()
    finally:
        torch.use_deterministic_algorithms(False)
