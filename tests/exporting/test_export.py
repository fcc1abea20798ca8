import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import torchcorn
from tests.exporting.serving import FORMATS, assert_near, noise, served
from tests.helpers import TINY, make_photos
from tests.networks import NETWORKS, write_recipe
from torchcorn.exporting import checking, description, onnx_model, program, publish, torchscript
from torchcorn.model.resizing import FitImages
from torchcorn.recipe.files import bundled_recipes

served_once = functools.cache(served)

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
SMALL = [*TINY, "data.size=32", "data.validation_first=0", "train.steps=3", "optimizer.learning_rate=1e-3"]
SMALL_BACKBONE = ["model.layers.0.name=test_resnet", "model.layers.0.pretrained=false"]

QUICK = {("cifar10-tutorial", "torchscript"), ("corn-moisture", "onnx-fixed"), ("every_kind", "torchscript")}
MATRIX = [
    pytest.param(name, format, marks=[] if (name, format) in QUICK else pytest.mark.slow)
    for name in (*bundled_recipes(), *NETWORKS)
    for format in (*FORMATS, "onnx-fixed")
]


@pytest.fixture(scope="module")
def numbered_photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("numbered"), ("11.8", "13", "30.6"))


@pytest.fixture
def no_runtimes(monkeypatch):
    for runtime in (torchscript, program, onnx_model):
        monkeypatch.delattr(runtime, "load")


def shares(rows):
    return torch.tensor([row["confidence" if "class" in row else "value"] for row in rows])


@pytest.mark.parametrize(("recipe", "format"), MATRIX)
def test_every_export_of_every_network_matches_its_run(numbered_photos, tmp_path, recipe, format, request):
    run, out = tmp_path / "run", tmp_path / "out"
    if recipe in NETWORKS:
        overrides = [override for override in SMALL if "data.size" not in override]
        torchcorn.train(write_recipe(tmp_path / "recipe.toml", NETWORKS[recipe]), numbered_photos, run, overrides)
    else:
        torchcorn.train(recipe, numbered_photos, run, SMALL + (SMALL_BACKBONE if recipe == "pretrained" else []))
    path, predictor = torchcorn.export(run, out / f"model.{format}", format), torchcorn.load(run)
    assert list(out.iterdir()) == [path]
    height, width, channels = predictor.card.shape
    for count in (1, 7):
        images = noise(count, channels, height, width)
        assert_near(served(path)(images), predictor(images))
    if format == "torchscript":  # A tensor that stayed behind on the CPU would not mix with these.
        assert served(path, "meta")(noise(2, channels, 50, 40).to("meta")).is_meta
    request.getfixturevalue("no_runtimes")
    assert_near(*(shares(torchcorn.predict(model, numbered_photos)) for model in (path, run)))
    for private in (numbered_photos, Path(torchcorn.__file__).parent, Path(torch.__file__).parent):
        assert str(private).encode() not in path.read_bytes()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("size", [(16, 16), (300, 420), (350, 90), (9, 5)])
def test_a_photo_gets_one_answer_as_a_jpeg_as_a_png_and_from_each_export(colour_run, exported, tmp_path, format, size):
    Image.fromarray(checking.photo_like(1, *size, 3)[0].permute(1, 2, 0).numpy()).save(tmp_path / "photo.jpg")
    decoded = Image.open(tmp_path / "photo.jpg")
    decoded.save(tmp_path / "photo.png")
    jpeg, png = shares(torchcorn.predict(colour_run, tmp_path)).tolist()
    logits = served_once(exported(format))(torch.from_numpy(np.array(decoded)).permute(2, 0, 1)[None])
    assert [png, logits.softmax(1).max().item()] == pytest.approx([jpeg, jpeg], abs=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_holds_no_paths_and_its_weights_once(colour_run, colour_photos, exported, format):
    data = exported(format).read_bytes()
    for private in (colour_photos, Path(torchcorn.__file__).parent, Path(torch.__file__).parent):
        assert str(private).encode() not in data
    stored = json.loads(read(exported(format))[0])
    assert stored["version"] == 2
    assert all(tensor["part"] for tensor in stored["blueprint"]["tensors"])


def read(path):
    return (onnx_model if path.suffix == ".onnx" else torchscript.archive).read(path)


def test_torchscript_converts_grey_and_refuses_floats(colour_run, exported):
    model = served(exported("torchscript"))
    assert model.classes == ["blue", "green", "red"]
    assert_near(model(noise(2, 1, 20, 31)), torchcorn.load(colour_run)(noise(2, 1, 20, 31)))
    assert model(noise(0, 3, 16, 16)).shape == (0, 3)
    with pytest.raises(torch.jit.Error, match="Expected uint8"):
        model(torch.rand(1, 3, 16, 16))
    with pytest.raises(torch.jit.Error, match="Expected 3 channels"):
        model(noise(1, 16, 16, 3))


def test_a_pt2_export_moves_off_the_cpu(exported):
    model = served(exported("pt2"), "meta")
    devices = [
        node.kwargs.get("device") for part in model.modules() if hasattr(part, "graph") for node in part.graph.nodes
    ]
    assert {str(device) for device in devices if device} == {"meta"}
    assert model(noise(2, 3, 50, 40).to("meta")).is_meta


@pytest.mark.cuda
@pytest.mark.parametrize("format", FORMATS)
def test_each_export_on_a_gpu_matches_the_cpu(colour_run, colour_photos, exported, format):
    on_gpu = torchcorn.predict(exported(format), colour_photos, device="cuda")
    assert_near(shares(on_gpu), shares(torchcorn.predict(colour_run, colour_photos)))
    if format != "onnx":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            for images in (noise(5, 3, 16, 16), noise(2, 3, 90, 70)):
                assert_near(served(exported(format), "cuda")(images.cuda()), torchcorn.load(colour_run)(images))


@pytest.mark.parametrize("format", ["onnx", pytest.param("onnx-fixed", marks=pytest.mark.slow)])
def test_opencv_runs_the_onnx_files(colour_run, exported, format):
    opencv = pytest.importorskip("cv2", minversion="5" if format == "onnx" else "4.10")
    for size in [(16, 16), (70, 90)] if format == "onnx" else [(16, 16)]:
        network, images = opencv.dnn.readNetFromONNX(str(exported(format))), noise(1, 3, *size)
        network.setInput(images.numpy())
        assert_near(torch.from_numpy(network.forward()), torchcorn.load(colour_run)(images))


@pytest.mark.parametrize("mistake", ["bias", "resize"])
def test_an_export_that_differs_is_not_published(colour_run, tmp_path, monkeypatch, mistake):
    def with_another_bias(network, *arguments):
        list(network.buffers())[-1].add_(0.1)
        return torchscript.save(network, *arguments)

    if mistake == "bias":
        monkeypatch.setitem(publish.WRITERS, "torchscript", with_another_bias)
    else:
        monkeypatch.setattr(torchscript, "FitImages", lambda shape, fit, filter: FitImages(shape, fit, "nearest"))
    (tmp_path / "model.pt").write_text("earlier")
    with pytest.raises(torchcorn.CheckFailed, match="differs"):
        torchcorn.export(colour_run, tmp_path / "model.pt")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    "format", ["torchscript", *(pytest.param(name, marks=pytest.mark.slow) for name in FORMATS[1:])]
)
def test_a_full_disk_names_the_file_and_leaves_nothing(cli, colour_run, tmp_path, format):
    resource = pytest.importorskip("resource")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        result = cli("export", colour_run, tmp_path / "new" / "served.bin", "--format", format, exit_code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert str(tmp_path / "new" / "served.bin") in result.stderr
    assert not list(tmp_path.iterdir())


def test_the_next_export_removes_what_a_killed_one_left(colour_run, tmp_path):
    dying = "import os, pathlib, torchcorn.atomic as a\nwith a.atomic_path(pathlib.Path('model.pt')): os._exit(9)"
    environment = os.environ | {"PYTHONPATH": str(Path(torchcorn.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", dying], cwd=tmp_path, env=environment).returncode == 9
    assert len(list(tmp_path.iterdir())) == 1
    assert [torchcorn.export(colour_run, tmp_path / "model.pt")] == list(tmp_path.iterdir())


def test_things_in_each_others_place(cli, colour_run, colour_photos, exported, golden, tmp_path):
    scripted = shutil.copy(exported("torchscript"), tmp_path / "model.pt")
    checkpoint = colour_run / "checkpoints" / "step-00000020.safetensors"
    assert torchcorn.evaluate(checkpoint, colour_photos)["step"] == 20
    assert torchcorn.evaluate(scripted, make_photos(tmp_path / "new", seed=5))["accuracy"] == 1
    assert (
        torchcorn.evaluate(scripted, colour_photos)["count"]
        == torchcorn.evaluate(colour_run, colour_photos)["count"]
        < 36
    )
    assert "It is an export" in cli("export", scripted, tmp_path / "again.pt", exit_code=2).stderr
    for tensorflow in (golden, golden / "model-10.index"):
        assert "import-tf" in cli("predict", tensorflow, colour_photos, exit_code=2).stderr
    torch.save({"weight": torch.zeros(1)}, tmp_path / "foreign.pt")
    assert "not a torchcorn" in cli("predict", tmp_path / "foreign.pt", colour_photos, exit_code=2).stderr
    assert "--format" in cli("export", colour_run, tmp_path / "model.bin", exit_code=2).stderr
    assert (
        "holds both" in cli("export", colour_run, tmp_path / "tf", "--format=tf1", "--weights=raw", exit_code=2).stderr
    )


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_and_newer_exports_are_refused(exported, tmp_path, monkeypatch, format):
    data = bytearray(exported(format).read_bytes())
    weights = max(
        (part for name, part in read(exported(format))[1].items() if "data/" in name or "tensors/" in name), key=len
    )
    data[data.index(weights) + 100] ^= 1
    (tmp_path / "flipped").write_bytes(data)
    (tmp_path / "cut").write_bytes(data[: len(data) // 2])
    for name in ("flipped", "cut"):
        with pytest.raises(torchcorn.InputError, match="damaged"):
            torchcorn.load(tmp_path / name)
    monkeypatch.setattr("torchcorn.exporting.loading.EXPORT_VERSION", description.EXPORT_VERSION - 1)
    with pytest.raises(torchcorn.InputError, match="Upgrade"):
        torchcorn.load(exported(format))


@pytest.mark.parametrize("suffix", ["pt", "pt2", "onnx"])
def test_exports_of_format_1_give_their_answers(suffix):
    path = RELEASE / f"model.{suffix}"
    assert json.loads(read(path)[0])["version"] == 1
    images, _ = torchcorn.TFRecordDataset(RELEASE / "records", split="test").gather([0, 1])
    assert_near(
        torchcorn.load(path)(images), torch.tensor(json.loads((RELEASE / "expected.json").read_text())["logits"])
    )
    scores = [torchcorn.evaluate(model, RELEASE / "records")["loss"] for model in (path, RELEASE / "run")]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_an_export_that_another_tool_has_edited_runs_as_edited(colour_run, exported, tmp_path):
    images = noise(2, 3, 16, 16)
    logits = torchcorn.load(colour_run)(images)
    model = onnx.load(exported("onnx"))
    model.graph.node[-1].output[0] = "before"
    model.graph.node.append(onnx.helper.make_node("Neg", ["before"], ["logits"]))
    onnx.save(model, tmp_path / "negated.onnx")
    assert_near(torchcorn.load(tmp_path / "negated.onnx")(images), -logits)

    scripted = served(exported("torchscript"))
    for tensor in scripted.network.buffers():
        tensor.zero_()
    with pytest.warns(FutureWarning):
        torch.jit.save(scripted, tmp_path / "zero.pt", {"torchcorn.json": read(exported("torchscript"))[0]})
    assert not torchcorn.load(tmp_path / "zero.pt")(images).any()


@pytest.mark.parametrize("format", ["source", "tf1"])
def test_a_backbone_has_no_layers_to_spell_out(numbered_photos, tmp_path, format):
    torchcorn.train("pretrained", numbered_photos, tmp_path / "run", [*SMALL, *SMALL_BACKBONE])
    with pytest.raises(torchcorn.InputError, match="Export a backbone"):
        torchcorn.export(tmp_path / "run", tmp_path / "out", format)
