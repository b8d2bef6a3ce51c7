"""Ops from outside ATen: compiled ones that a server has loaded, and those in plain Python."""

import copy
import sys
from pathlib import Path

import pytest
import torch

import teletensor
from harness import ON_GPU, ROOT, command, cost_of, run_program, run_script

torchvision = pytest.importorskip("torchvision")
ops = torchvision.ops
cpu_kernels_only = pytest.mark.skipif(ON_GPU, reason="the extension has no CUDA kernels")


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    path = tmp_path_factory.mktemp("my ops") / "liblab.so"
    finder = ROOT / "shared/backends/libtorch/find_torch.py"
    _, headers, libraries = run_program(sys.executable, finder, "").splitlines()
    source = Path(__file__).with_name("small_extension.cpp")
    flags = [
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{headers}",
        f"-L{libraries}",
        "-ltorch_cpu",
        "-lc10",
    ]
    run_program("g++", source, *flags, "-o", path)
    torch.ops.load_library(path)
    torch.library.register_fake(
        "lab::blend", lambda first, second, share: first.new_empty(first.shape)
    )
    torch.library.register_autograd(
        "lab::blend",
        lambda context, grad: (grad * (1 - context.share), grad * context.share, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "share", inputs[2]),
    )
    return path


@pytest.fixture(scope="module")
def lab_server(extension):
    with teletensor.local_server(op_libraries=str(extension)) as server:
        yield server


@cpu_kernels_only
def test_a_listed_librarys_ops_run_on_the_server(lab_server):
    device = teletensor.connect(lab_server.link)
    x = torch.tensor([4.0, -8.0], device=device, requires_grad=True)
    y = torch.tensor([0.0, 16.0], device=device)
    assert cost_of(device, lambda: torch.ops.lab.blend(x, y, 0.5)).round_trips == 0
    blended = torch.ops.lab.blend(x, y, 0.25)
    assert blended.tolist() == [3, -2]
    assert torch.autograd.grad(blended.sum(), x)[0].tolist() == [0.75, 0.75]
    # These have no fake implementation, so the server gives their shapes.
    assert torch.ops.lab.positives(blended.detach()).tolist() == [3]
    torch.ops.lab.negate(y)
    assert y.tolist() == [0, -16]


@cpu_kernels_only
def test_a_library_runs_inside_the_sandbox(lab_server, extension):
    where = torch.ones(1, device=teletensor.connect(lab_server.link))
    assert torch.ops.lab.can_read(where, str(extension))
    assert (lab_server.state / "state.json").exists()
    assert not torch.ops.lab.can_read(where, str(lab_server.state / "state.json"))


def test_an_op_whose_library_is_not_listed_names_it_and_the_setting(device, extension):
    x = torch.ones(2, device=device)
    for call in (lambda: torch.ops.lab.blend(x, x, 0.5).cpu(), lambda: torch.ops.lab.positives(x)):
        with pytest.raises(NotImplementedError, match=r"op library lab;.*op_libraries"):
            call()
    assert x.sum().item() == 2


def test_another_version_is_named(lab_server):
    script = """
        import torch, teletensor
        x = torch.ones(2, device=teletensor.connect())
        library = torch.library.Library("lab", "DEF")
        library.define("blend(Tensor first, Tensor second, int share) -> Tensor")
        library.define("newer(Tensor x) -> Tensor")
        for call in (lambda: torch.ops.lab.blend(x, x, 1), lambda: torch.ops.lab.newer(x)):
            try:
                call().cpu()
            except NotImplementedError as error:
                print(str(error).splitlines()[0])
    """
    changed, absent = run_script(script, lab_server.link).splitlines()
    assert "another version of the op library lab, where this op is lab::blend(" in changed
    assert "another version of the op library lab, which lacks this op" in absent
    assert "op_libraries" in changed


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ("absent", "absent/_C*.so; install that package beside torch"),
        ("/absent/libops.so", "No such file or directory; check the path"),
        ("libops.so", "neither a package's name nor an absolute path"),
        (str(Path(torch.__file__).parent / "lib/libc10.so"), "defines no op of its own"),
    ],
)
def test_a_library_that_cant_be_loaded_stops_the_server(tmp_path, listed, words):
    flags = f"--op-libraries={listed}", f"--state={tmp_path}"
    for result in (command("doctor", *flags), command("serve", "--listen=127.0.0.1:0", *flags)):
        assert result.returncode == 1
        assert words in result.stdout + result.stderr


def test_torchvision_is_on_by_default_and_can_be_turned_off(tmp_path):
    version = torchvision.__version__.partition("+")[0]
    assert (
        f"op library torchvision: version {version}"
        in command("doctor", "--state", tmp_path).stdout
    )
    with teletensor.local_server(op_libraries="off") as server:
        boxes = torch.ones(1, 4, device=teletensor.connect(server.link))
        with pytest.raises(NotImplementedError, match=r"op library torchvision;.*op_libraries"):
            ops.nms(boxes, boxes[0, :1], 0.5)


REGIONS = torch.tensor([[0, 1.0, 1, 6, 5], [1, 0, 2, 7, 7]])
VISION = {
    "roi_align": lambda x, regions: ops.roi_align(x, regions, 2, aligned=True),
    "roi_pool": lambda x, regions: ops.roi_pool(x, regions, 2),
    "ps_roi_align": lambda x, regions: ops.ps_roi_align(x, regions, 2),
    "ps_roi_pool": lambda x, regions: ops.ps_roi_pool(x, regions, 2),
    "deform_conv2d": lambda x, regions: ops.deform_conv2d(x, x[:, :2].sin(), x[..., :1, :1]),
}


@pytest.mark.parametrize("name", VISION)
def test_torchvisions_ops_and_gradients(device, name):
    def outcome(where):
        torch.manual_seed(0)
        x = torch.randn(2, 4, 8, 8).to(where).requires_grad_()
        result = VISION[name](x, REGIONS.to(where))
        return result.cpu(), torch.autograd.grad(result.sin().sum(), x)[0].cpu()

    torch.testing.assert_close(outcome(device), outcome("cpu"), rtol=1e-4, atol=1e-4)


def test_a_box_in_an_image_that_is_not_there_is_an_error(device):
    x = torch.ones(1, 4, 8, 8, device=device)
    with pytest.raises(IndexError, match="in image 1, but the batch has 1"):
        ops.roi_align(x, REGIONS.to(device), 2).cpu()


def test_autocast_computes_regions_in_float32_and_keeps_the_inputs_dtype(device):
    x = torch.randn(2, 4, 8, 8).half()
    with torch.autocast("remote"):
        result = ops.roi_align(x.to(device), REGIONS.to(device), 2)
    torch.testing.assert_close(result.cpu(), ops.roi_align(x.float(), REGIONS, 2).half())


def test_faster_rcnn_gives_the_cpus_losses_and_detections(device):
    detection = torchvision.models.detection
    torch.manual_seed(0)
    # It keeps every proposal in its sample, since that is drawn with the device's generator.
    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        **{"weights_backbone": None, "num_classes": 3, "min_size": 96, "max_size": 96},
        **{"rpn_batch_size_per_image": 10_000, "rpn_post_nms_top_n_train": 50},
    ).double()
    images = torch.rand(2, 3, 96, 96).double()
    target = {
        "boxes": torch.tensor([[8.0, 8, 60, 70], [40, 30, 90, 80]]).double(),
        "labels": torch.tensor([1, 2]),
    }

    def outcome(model, where):
        targets = [{key: value.to(where) for key, value in target.items()}] * 2
        losses = model.train()(images.to(where), targets)
        sum(losses.values()).backward()
        for layer in model.modules():
            layer.training = isinstance(layer, torch.nn.BatchNorm2d)
        with torch.no_grad():
            return teletensor.to_cpu(
                [losses, model(images.to(where)), model.rpn.head.cls_logits.weight.grad]
            )

    expected = outcome(copy.deepcopy(model), "cpu")
    assert all(len(each["boxes"]) > 5 for each in expected[1])
    before = teletensor.stats(device).ops
    torch.testing.assert_close(outcome(model.to(device), device), expected, rtol=1e-5, atol=1e-5)
    assert teletensor.stats(device).ops - before > 1000


@torch.library.custom_op("plain::cube", mutates_args=(), device_types="cuda")
def cube(x: torch.Tensor) -> torch.Tensor:
    return x * x * x


@torch.library.custom_op("plain::address", mutates_args=(), device_types="cuda")
def address(x: torch.Tensor) -> torch.Tensor:
    return x + x.data_ptr()


def test_an_op_in_python_runs_as_the_ops_that_it_calls(device):
    x = torch.tensor([2.0, 3.0], device=device)
    assert cost_of(device, lambda: cube(x)).ops == 2
    assert cube(x).tolist() == [8, 27]
    with pytest.raises(NotImplementedError, match=r"plain::address takes a tensor's address"):
        address(x)
