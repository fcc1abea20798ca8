import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchcorn
from torchcorn import InputError, TFRecordDataset, import_tf
from torchcorn.data.batches import Batch
from torchcorn.model.variables import to_tensorflow
from torchcorn.recipe.files import differences, load_recipe
from torchcorn.runs.folder import open_checkpoint
from torchcorn.tf_files.bundle import read_bundle, write_bundle
from torchcorn.tf_files.messages import message_class
from torchcorn.training.state import restore_state
from torchcorn.training.step import train_step

CORN_RANGE = (-0.5, 0.5)
SHRUNK = ["model.layers.conv1.channels=4", "model.layers.conv2.channels=8", "optimizer.learning_rate=0.001"]
BARE = """[data]\nsize = 12\n[model]\nlayers = [{ type = "dense" }]\n"""


def assert_same_logits(run, folder, weights="raw"):
    expected = np.load(folder / "expected.npz")
    logits = torchcorn.load(run, weights=weights)(torch.from_numpy(expected["pixels"]).movedim(-1, 1))
    np.testing.assert_allclose(logits, expected["logits"], rtol=1e-5, atol=1e-5)


def assert_replays_golden(run, imported, golden):
    recording, records = np.load(golden / "run.npz"), TFRecordDataset(golden / "train.tfrecords")
    logits = torchcorn.load(run)(records.gather(range(8))[0])
    np.testing.assert_allclose(logits, recording["step10/ema_logits"], rtol=0, atol=1e-5)
    state = restore_state(open_checkpoint(run))
    for step in range(10, 20):
        masks = {"dropout1": torch.from_numpy(recording["dropout_keep"][step])}
        loss = train_step(state, Batch(*records.gather(recording["batches"][step]), 8, masks))
        assert loss.item() == pytest.approx(recording["losses"][step], rel=2e-6)
    reached = state.checkpoint()
    assert reached.step == 20
    for key, name in imported.variables.items():
        for ours, group in ((reached.weights, "weights"), (reached.averages, "ema")):
            np.testing.assert_allclose(to_tensorflow(ours[key]), recording[f"step20/{group}/{name}"], rtol=0, atol=1e-6)


def test_golden_without_a_recipe_goes_on_as_tensorflow_did(golden, tmp_path):
    assert_replays_golden(tmp_path, import_tf(golden, tmp_path, pixel_range=CORN_RANGE), golden)
    original = load_recipe("corn-tutorial", [*SHRUNK, "data.size=18"])
    changed = {key for key, _, _ in differences(original, load_recipe(tmp_path / "recipe.toml"))}
    assert {key for key in changed if not key.startswith("train.")} == {"model.tf_step"}


@pytest.mark.parametrize("has_graph", [True, False])
def test_golden_onto_a_recipe(golden, tmp_path, has_graph, caplog):
    source = shutil.copytree(golden, tmp_path / "copy", ignore=lambda *_: [] if has_graph else ["model-10.meta"])
    overrides = SHRUNK if has_graph else [*SHRUNK, "data.size=18"]
    imported = import_tf(source, tmp_path / "run", "corn-tutorial", overrides=overrides)
    assert_replays_golden(tmp_path / "run", imported, golden)
    assert not [record for record in caplog.records if record.name.startswith("torchcorn.importing")]


def test_the_command_makes_a_run_that_trains_on(cli, golden, tmp_path):
    run, records = tmp_path / "run", golden / "train.tfrecords"
    output = cli("import-tf", golden, "--run", run, "--pixel-range", -0.5, 0.5, "--classes", "13,11.8,<b>").stdout
    assert "layer5-fc1/Variable_1" in output
    assert "weights, averages, optimizer state at step 10" in output
    assert "model-10" in (run / "imported-from.txt").read_text()
    assert json.loads(cli("evaluate", run, "--data", records, "--json").stdout)["count"] == 48
    cli("train", run / "recipe.toml", "--data", records, "--run", run, "--set", "train.steps=12")
    trained = open_checkpoint(run)
    assert (trained.step, trained.optimizer["conv1.weight/step"]) == (12, 12)
    assert trained.info.card.classes == ("13", "11.8", "<b>")
    assert "already holds checkpoints" in cli("import-tf", golden, "--run", run, exit_code=2).stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--pixel-range"),
        (["--pixel-range", 1, 1], "two different numbers"),
        (["--pixel-range", "nan", 1], "two different numbers"),
        (["--pixel-range", 0, 1, "--classes", "a,b"], "3 outputs, but 2"),
        (["--pixel-range", 0, 1, "--shape", 32, 32, 3], "the graph takes images of 18x18x3"),
        (["--pixel-range", 0, 1, "--output", "nowhere"], "no output of a layer"),
        (["--recipe", "corn-tutorial"], "conv1.weight needs 5x5x3x64"),
        (["--recipe", "mnist-mlp"], "does not fit"),
        (["--recipe", "pretrained"], "no TensorFlow twin"),
    ],
)
def test_it_asks_and_writes_nothing(cli, golden, tmp_path, options, message):
    assert message in cli("import-tf", golden, "--run", tmp_path / "run", *options, exit_code=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers.max_pool2.kernel=3", "max_pool2.kernel needs 3x3, where the graph has 2x2"),
        ("input.standardise=true", "The recipe does standardise each image, but the graph does not"),
        ('model.layers.dense2.tf_names=["layer5-fc1/Variable"]', "it gives dense2 the variables layer5-fc1/Variable"),
    ],
)
def test_a_recipe_that_fits_the_weights_but_not_the_graph_is_refused(golden, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        import_tf(golden, tmp_path, "corn-tutorial", overrides=[*SHRUNK, override])


def test_a_recipe_does_not_overrule_the_graphs_own_scaling(saved, tmp_path):
    import_tf(saved / "queue_of_records", tmp_path / "own")
    recipe = tmp_path / "own" / "recipe.toml"
    import_tf(saved / "queue_of_records", tmp_path / "same", recipe)
    assert_same_logits(tmp_path / "same", saved / "queue_of_records")
    with pytest.raises(InputError, match=r"the graph itself makes -0\.5 and 0\.5 of 0 and 255"):
        import_tf(saved / "queue_of_records", tmp_path / "other", recipe, overrides=["input.range=[0, 1]"])


def test_a_recipe_file_in_the_folder_is_kept(golden, tmp_path):
    (tmp_path / "recipe.toml").write_text("# mine")
    import_tf(golden, tmp_path, pixel_range=CORN_RANGE)
    assert (tmp_path / "recipe.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("powers", "step", "expected"),
    [((0.9**4, 0.999**4), 10, (10, 3)), ((0, 0.999**4301), None, (4300, 4300)), ((0, 0), 200_000, (200_000, 200_000))],
)
def test_adam_counts_its_own_updates(golden, tmp_path, powers, step, expected):
    tensors = read_bundle(golden / "model-10")
    tensors |= {"beta1_power": np.float32(powers[0]), "beta2_power": np.float32(powers[1])}
    del tensors["Variable"]
    write_bundle(tmp_path / "model", tensors | ({"global_step": np.int64(step)} if step else {}))
    import_tf(tmp_path / "model", tmp_path / "run", "corn-tutorial", shape=(18, 18, 3), overrides=SHRUNK)
    checkpoint = open_checkpoint(tmp_path / "run")
    assert (checkpoint.step, checkpoint.optimizer["dense1.bias/step"]) == expected


def test_a_broken_graph_is_an_error_never_a_traceback(golden, tmp_path):
    meta = shutil.copytree(golden, tmp_path / "copy") / "model-10.meta"
    whole, random = meta.read_bytes(), np.random.default_rng(0)
    for content in (b"", whole[: len(whole) // 2], random.bytes(1000)):
        meta.write_bytes(content)
        with pytest.raises(InputError, match="damaged or cut short"):
            import_tf(meta, tmp_path / "run", pixel_range=CORN_RANGE)
    refused = 0
    for attempt in range(40):
        graph = message_class("MetaGraph").FromString(whole)
        nodes = [node for node in graph.graph.node if node.input and not node.name.startswith(("gradients", "save"))]
        for node, other in ((nodes[a], nodes[b]) for a, b in random.integers(len(nodes), size=(6, 2))):
            change = random.integers(4)
            node.op = other.op if change == 0 else node.op
            node.input[:] = [other.name, *node.input[1:]] if change == 1 else [] if change == 2 else list(node.input)
            if change == 3:
                del node.attr[:]
        meta.write_bytes(graph.SerializeToString())
        try:
            import_tf(meta, tmp_path / str(attempt), pixel_range=CORN_RANGE)
        except InputError:
            refused += 1
    assert 0 < refused < 40
    meta.unlink()
    with pytest.raises(InputError, match="--recipe"):
        import_tf(meta.parent, tmp_path / "run", pixel_range=CORN_RANGE)


@pytest.mark.parametrize(
    ("name", "pixel_range", "unsaid"),
    [
        ("every_layer", (0, 255), ["keep probability", "batch_size"]),
        ("softmax_tutorial", (0, 1), ["batch_size", "the step"]),
        ("scoped_adam", (0, 1), ["batch_size", "Adam's count of updates stands in for it (3)"]),
        ("cell_run_thrice", (0, 1), ["batch_size", "the step"]),
        ("regression", (0, 1), ["batch_size", "the step"]),
        ("queue_of_records", None, ["the step"]),
        ("queue_standardised", None, ["the step"]),
    ],
)
def test_recovered_recipes_predict_and_train_as_their_graphs(saved, tmp_path, name, pixel_range, unsaid):
    imported = import_tf(saved / name, tmp_path, pixel_range=pixel_range)
    assert_same_logits(tmp_path, saved / name)
    gaps = [gap for gap in imported.unsaid if "class names" not in gap]
    assert len(gaps) == len(unsaid), gaps
    assert all(
        words in gap and gap in (tmp_path / "recipe.toml").read_text() for words, gap in zip(unsaid, gaps, strict=True)
    )
    expected, state = np.load(saved / name / "expected.npz"), restore_state(open_checkpoint(tmp_path))
    for _ in range(3):
        train_step(
            state, Batch(torch.from_numpy(expected["pixels"]).movedim(-1, 1), torch.tensor(expected["labels"]), 6)
        )
    reached = state.checkpoint()
    for key, variable in imported.variables.items():
        for ours, ending in ((reached.weights, ""), (reached.averages, "/ExponentialMovingAverage")):
            if ours:
                np.testing.assert_allclose(to_tensorflow(ours[key]), expected[f"later/{variable}{ending}"], atol=2e-6)
    assert bool(reached.averages) == (name == "every_layer")


@pytest.mark.parametrize("name", ["inference_only", "sharded"])
def test_graphs_without_training(saved, tmp_path, name):
    imported = import_tf(saved / name, tmp_path, pixel_range=(0, 1))
    assert_same_logits(tmp_path, saved / name)
    assert any("the graph has none" in gap for gap in imported.unsaid)


def test_dropout_behind_a_flag_and_another_optimizer(saved, tmp_path):
    imported = import_tf(saved / "flagged_dropout", tmp_path, pixel_range=(0, 1))
    assert_same_logits(tmp_path, saved / "flagged_dropout")
    assert load_recipe(tmp_path / "recipe.toml").model.layers[2].keep == 0.7
    assert (load_recipe(tmp_path / "recipe.toml").optimizer.type, imported.optimizer_slots) == ("rmsprop", True)


def test_what_training_here_would_do_otherwise_is_listed(saved, tmp_path):
    unsaid = "\n".join(import_tf(saved / "embellished", tmp_path, pixel_range=(0, 1)).unsaid)
    assert_same_logits(tmp_path, saved / "embellished")
    for words in ("second softmax", "label smoothing", "weighting", "penalty Abs", "the gradients", "learning_rate"):
        assert words in unsaid


def test_two_trained_networks_need_a_choice(saved, tmp_path):
    with pytest.raises(InputError, match="--output"):
        import_tf(saved / "two_trained", tmp_path, pixel_range=(0, 1))
    import_tf(saved / "two_trained", tmp_path, pixel_range=(0, 1), output="logits_2:0")
    assert_same_logits(tmp_path, saved / "two_trained")


@pytest.mark.parametrize(
    "name", ["tanh_and_elu", "residual", "channels_first_flatten", "dilated", "padded_input", "partitioned"]
)
def test_networks_that_are_no_plain_chain(saved, tmp_path, name):
    import_tf(saved / name, tmp_path, pixel_range=(0, 1))
    assert_same_logits(tmp_path, saved / name)


def test_a_partitioned_variable_maps_onto_a_recipe(saved, tmp_path):
    (tmp_path / "bare.toml").write_text(BARE)
    imported = import_tf(saved / "partitioned", tmp_path / "run", tmp_path / "bare.toml")
    assert imported.variables == {"dense1.weight": "matrix", "dense1.bias": "Variable"}
    assert_same_logits(tmp_path / "run", saved / "partitioned")


def test_default_names_never_take_an_untrained_copy(tmp_path):
    (tmp_path / "bare.toml").write_text(BARE)
    matrix, row = np.ones((432, 3), np.float32), np.ones(3, np.float32)
    names = {"Variable": matrix, "Variable_1": row, "Variable_2": matrix, "Variable_3": row, "Variable_2/Adam": matrix}
    write_bundle(tmp_path / "model", names)
    with pytest.raises(InputError, match="were trained are Variable_2"):
        import_tf(tmp_path / "model", tmp_path / "run", tmp_path / "bare.toml")


def test_it_needs_no_tensorflow_and_runs_nothing_from_the_graph(saved, tmp_path):
    program = "import sys; sys.modules['tensorflow'] = None; from torchcorn.cli.main import main; main()"
    options = ["import-tf", saved / "side_effects", "--run", tmp_path, "--pixel-range", "0", "1"]
    subprocess.run([sys.executable, "-c", program, *options], check=True, capture_output=True)
    assert_same_logits(tmp_path, saved / "side_effects")
    assert not (saved / "side_effects" / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("name", "weights", "margin", "right"),
    [
        ("pku_mlp_warmnova", "raw", 0, 9783),
        ("pku_mlp_warmnova", "ema", 0, 9784),
        ("lenet5_adam_andyknight", "ema", 2, 9902),
    ],
)
def test_published_checkpoints_keep_their_scores_in_torchscript(shared_data, tmp_path, name, weights, margin, right):
    def idx(kind, header):
        (path,) = (shared_data / "mnist").glob(f"t10k-{kind}*")
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        return torch.frombuffer(bytearray(content[header:]), dtype=torch.uint8)

    import_tf(shared_data / "tf1-checkpoints" / name, tmp_path / "run", pixel_range=(0, 1))
    model = torch.jit.load(torchcorn.export(tmp_path / "run", tmp_path / "model.pt", weights=weights))
    images = torch.nn.functional.pad(idx("images", 16).view(-1, 1, 28, 28), [margin] * 4)
    guesses = torch.cat([model(part).argmax(1) for part in images.split(1000)])
    assert (guesses == idx("labels", 8)).sum().item() == pytest.approx(right, abs=1)
