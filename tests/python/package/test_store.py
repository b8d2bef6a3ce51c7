"""`save`, `load` and `DataLoader`, judged by the safetensors library and PyTorch on the CPU."""

import collections
import copy
import math
import random

import numpy
import pytest
import safetensors.torch
import torch

import teletensor
from harness import ROOT, cost_of, invite, run_script, start_script, stored_file
from teletensor import DataLoader, load, save


def assert_same(loaded, saved):
    assert type(loaded) is type(saved)
    if torch.is_tensor(saved):
        assert (loaded.dtype, loaded.shape) == (saved.dtype, saved.shape)
        assert loaded.requires_grad == saved.requires_grad
        ours, theirs = (x.detach().cpu().resolve_conj().contiguous() for x in (loaded, saved))
        assert ours.view(-1).view(torch.uint8).equal(theirs.view(-1).view(torch.uint8))
    elif isinstance(saved, dict):
        assert_same(list(loaded.items()), list(saved.items()))
    elif isinstance(saved, list | tuple):
        for one, other in zip(loaded, saved, strict=True):
            assert_same(one, other)
    elif isinstance(saved, numpy.ndarray):
        numpy.testing.assert_array_equal(loaded, saved, strict=True)
    else:
        assert repr(loaded) == repr(saved)


def test_a_nest_comes_back_as_it_was(device):
    dtypes = [torch.bool, torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float64]
    dtypes += [torch.complex64, torch.complex128, torch.float8_e5m2]
    x = torch.randn(2, 3, 4, 5).to(device)
    nest = {
        "dtypes": [(torch.rand(3, 5) * 2).to(dtype).to(device) for dtype in dtypes],
        "shapes": (x.new_empty(0, 3), x.sum(), x.clone()[:, 1::2], x[0, 0, 0].clone().expand(2, 5)),
        "conjugated": torch.randn(3, dtype=torch.complex64).to(device).conj(),
        "parameter": torch.nn.Parameter(x + 1),
        "plain": [None, True, 1 << 70, -0.0, math.inf, math.nan, 2j, b"\0\xff", "é\ud800\n\"'"],
        "torch": [torch.half, torch.device("cpu"), torch.Size([2, 3])],
        3: {(1, "a"): {4}, "a.b": x + 2, "a": {"b": x + 3}, "__metadata__": x + 4},
        "long": "a header that doesn't fit one reply " * 5000,
        "milestones": collections.Counter([30, 80]),
        "generators": (random.getstate(), numpy.random.get_state(), torch.get_rng_state()),
        "channels_last": x.contiguous(memory_format=torch.channels_last),
    }
    save(nest, "nest")
    loaded = load("nest", device)
    assert_same(loaded, nest)
    assert loaded["channels_last"].stride() == nest["channels_last"].stride()
    assert (loaded["parameter"].device, loaded["generators"][2].device.type) == (device, "cpu")
    on_cpu = load("nest", "cpu", server=device)
    assert_same(on_cpu, nest)
    assert on_cpu["parameter"].is_cpu


def test_tensors_that_shared_memory_share_it_again(device):
    def nest(place):
        weight, flat = torch.arange(12.0).view(3, 4).to(place), torch.arange(20).to(place)
        views = {"same": weight, "tied": weight.detach(), "turned": weight.t(), "row": weight[1]}
        return {"weight": weight, **views, "x": flat[2:10], "y": flat[3:11], "apart": flat[15:]}

    save(nest(device), "views")
    loaded, expected = load("views", device), nest("cpu")
    assert loaded["same"] is loaded["weight"]
    for each in (loaded, expected):
        each["turned"][0] = -1
        each["y"].mul_(2)
    assert_same(loaded, expected)


def test_the_file_is_safetensors_and_has_only_the_viewed_bytes(shared_server, device):
    weight, large = torch.randn(300, 1000), torch.zeros(1 << 22, device=device)
    save({"layer": {"weight": weight.to(device)}, "part": large[:5]}, "a/../b")
    torch.remote.synchronize(device)
    path = stored_file(shared_server, "a%2f..%2fb")
    tensors = safetensors.torch.load_file(path)
    assert tensors["layer.weight"].equal(weight)
    assert tensors["part"].equal(torch.zeros(5))
    assert path.stat().st_size < weight.nbytes + 1000


def trainer(place):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(500, 500), torch.nn.BatchNorm1d(500), torch.nn.Linear(500, 500)]
    layers[2].weight = layers[0].weight
    model = torch.nn.Sequential(*layers).to(place)
    model[2].weight = model[0].weight
    optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(8, 500).to(place)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return model, optimizer, step


def test_training_goes_on_from_a_checkpoint_that_never_crossed_the_link(device):
    model, optimizer, step = trainer(device)
    step()
    torch.remote.synchronize(device)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    saving = cost_of(device, lambda: save(state, "checkpoint"))
    step()  # The save must have the values from before this.
    other, its_optimizer, its_step = trainer(device)
    torch.remote.synchronize(device)
    loaded = {}
    loading = cost_of(device, lambda: loaded.update(load("checkpoint", device)))
    assert loaded["model"]._metadata == state["model"]._metadata
    other.load_state_dict(loaded["model"])
    its_optimizer.load_state_dict(loaded["optimizer"])
    its_step()
    assert_same(other.state_dict(), model.state_dict())
    assert (saving.round_trips, loading.round_trips) == (0, 2)
    assert loading.bytes_sent + loading.bytes_received < 3 * model[0].weight.nbytes / 100


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [torch.nn.ReLU()]}, r"obj\['a'\]\[0\] is a ReLU.*state_dict"),
        (torch.eye(2).to_sparse(), "not a dense tensor"),
        (numpy.array(["text"]), "tolist"),
    ],
)
def test_what_would_need_pickle_is_refused_by_its_place(device, value, message):
    with pytest.raises(TypeError, match=message):
        save(value, "refused", device)


@pytest.mark.parametrize("name", ["", "x" * 201, "two\nlines", " padded"])
def test_a_bad_name_is_refused_at_once(device, name):
    with pytest.raises(ValueError, match="choose another"):
        save(1, name, device)


@pytest.mark.parametrize("name", ["..", "/etc/passwd", "%2f", ".draft-0-1-x", "C:\\é 模型"])
def test_a_name_is_never_a_path(shared_server, device, name):
    before = set(shared_server.state.rglob("*.safetensors"))
    save(name, name, device)
    assert load(name, device) == name
    (added,) = set(shared_server.state.rglob("*.safetensors")) - before
    assert added.parent == shared_server.state / "stores/owner"


def test_an_unknown_name_lists_the_nearest_and_users_see_only_their_own(shared_server, device):
    save(1, "secret-run", device)
    with pytest.raises(ValueError, match=r"no such entry; the nearest (is|are) 'secret-run'"):
        load("secret-rum", device)
    other = teletensor.connect(invite(shared_server.state, ".."))
    with pytest.raises(ValueError, match="your store on this server is empty"):
        load("secret-run", other)
    save(2, "secret-run", other)
    assert (load("secret-run", device), load("secret-run", other)) == (1, 2)


def test_a_save_that_fails_leaves_the_older_entry_and_stops_the_program_there(shared_server):
    device = teletensor.connect(invite(shared_server.state, "small", "--store=3MiB"))
    x = torch.ones(1 << 19, device=device)
    save(x * 0, "state")
    save(x, "state")  # Two of these would not fit, but it replaces the first.
    save(x.repeat(2), "state")
    x += 1
    with pytest.raises(RuntimeError, match=r"can't save 'state': it takes 4.* of your 3"):
        torch.remote.synchronize(device)
    assert x.max().item() == 1

    bad = x[torch.tensor([1 << 20], device=device)]
    save(x * 5, "state")
    with pytest.raises(IndexError):
        torch.remote.synchronize(device)
    save(bad, "state")
    with pytest.raises(IndexError, match=r"can't save 'state'.* has no values"):
        torch.remote.synchronize(device)
    assert load("state", device).cpu().equal(torch.ones(1 << 19))
    assert len(list(shared_server.state.glob("stores/small/*"))) == 1


def test_damage_anywhere_in_a_file_is_reported(shared_server, device):
    save({"x": torch.randn(700_000, device=device)}, "fragile")
    torch.remote.synchronize(device)
    path = stored_file(shared_server, "fragile")
    whole, draw = path.read_bytes(), random.Random(0)
    places = [0, 7, 9, 90, 200, len(whole) - 1, *draw.sample(range(len(whole)), 6)]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for damaged in (*flipped, whole[:-1], whole[: 1 << 20], whole + b"\0", b""):
        path.write_bytes(damaged)
        with pytest.raises(RuntimeError, match="can't load 'fragile': it is damaged"):
            load("fragile", device)


def test_a_program_that_crashes_right_after_a_save_still_saves(shared_server, device):
    script = """
        import torch, teletensor
        x = torch.ones(600, 600, device=teletensor.connect())
        for _ in range(40):
            x = x @ x / 600
        teletensor.save(x, "last words")
        raise KeyError
    """
    with start_script(script, shared_server.link) as process:
        assert "KeyError" in process.communicate(timeout=120)[1]
    assert load("last words", device).cpu().equal(torch.ones(600, 600))


@pytest.fixture
def images(device):
    data = {"x": torch.randint(256, (103, 3, 64, 64), dtype=torch.uint8), "y": torch.arange(103)}
    save({**data, "classes": ["cat", "dog"]}, "images", device)
    return data


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "drop_last": True}])
def test_a_loader_gives_pytorchs_batches_and_sends_only_indices(device, images, options):
    def epochs(loader):
        torch.manual_seed(3)
        return [batch for _ in range(2) for batch in loader]

    dataset = torch.utils.data.TensorDataset(images["x"], images["y"])
    theirs = torch.utils.data.DataLoader(dataset, 25, **options)
    ours = DataLoader("images", 25, device=device, **options)
    assert len(ours) == len(theirs)
    batches = []
    cost = cost_of(device, lambda: (batches.extend(epochs(ours)), torch.remote.synchronize(device)))
    assert cost.round_trips == 1
    assert cost.bytes_sent + cost.bytes_received < images["x"].nbytes / 100
    for batch, (x, y) in zip(batches, epochs(theirs), strict=True):
        assert_same(batch, {"x": x, "y": y, "classes": ["cat", "dog"]})


def test_a_dataset_may_be_larger_than_the_devices_memory(shared_server):
    device = teletensor.connect(invite(shared_server.state, "cramped", "--memory=1MiB"))
    data = torch.randn(64, 32768)
    save(data, "large", device)
    loader = DataLoader("large", 2, device=device)
    save(data * 0, "large", device)  # The loader keeps what it has opened.
    assert torch.cat([batch.cpu() for batch in loader]).equal(data)


def test_bad_indices_and_uneven_rows_are_refused(device, images):
    loader = DataLoader("images", device=device)
    assert loader.take(torch.tensor([5, 102], device=device))["y"].tolist() == [5, 102]
    assert loader.take([])["x"].shape == (0, 3, 64, 64)
    with pytest.raises(IndexError, match="index 103 is out of range for 103 rows"):
        loader.take([0, 103])
    with pytest.raises(IndexError, match="index -1 is out of range for 103 rows"):
        loader.take(torch.tensor([-1], device=device))["y"].tolist()
    save([torch.zeros(3), torch.zeros(4)], "uneven", device)
    with pytest.raises(ValueError, match=r"same number of rows.*3, 4"):
        DataLoader("uneven", device=device)


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_captured_draw_visits_each_row_once_an_epoch(device, images, shuffle):
    loader = DataLoader("images", 10, shuffle, device=device)
    with torch.remote.graph() as graph:
        batch = loader.draw()
    drawn = []
    for step in range(31):
        if step == 20:
            state = copy.deepcopy(loader.state_dict())
        graph.replay()
        drawn += batch["y"].tolist()
    assert batch["x"].cpu().equal(images["x"][drawn[-10:]])
    epochs = [drawn[start : start + 103] for start in (0, 103, 206)]
    assert all(sorted(epoch) == list(range(103)) for epoch in epochs)
    assert len({tuple(epoch) for epoch in [*epochs, range(103)]}) == (4 if shuffle else 1)
    again = DataLoader("images", 10, shuffle, generator=torch.Generator(), device=device)
    again.load_state_dict(state)
    assert again.draw()["y"].tolist() == drawn[200:210]
    del loader
    with pytest.raises(RuntimeError, match="store::rows uses has been freed"):
        graph.replay()


def test_the_guides_example_runs(shared_server):
    page = (ROOT / "docs/store.md").read_text()
    assert "loss" in run_script(page.split("```python\n")[1].split("```")[0], shared_server.link)
