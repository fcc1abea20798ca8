"""The manual's examples run as written, and its links and keys are real."""

import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest

import torchcorn
from tests.helpers import finish, make_photos, start
from torchcorn.recipe.layers import KINDS
from torchcorn.recipe.settings import Recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT = ["--set", "train.steps=2", "--set", "data.size=16"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(encoding="utf-8"), re.S | re.M)


def run_commands(cli, text):
    """Run each `torchcorn` line, with training cut short."""
    lines = [shlex.split(line.partition(" > ")[0], comments=True) for line in text.splitlines()]
    commands = [words[1:] for words in lines if words[:1] == ["torchcorn"]]
    assert commands
    for words in commands:
        cli(*words, *(SHORT if words[0] == "train" else []))


@pytest.fixture
def desk(colour_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(colour_photos, "photos")
    make_photos(Path("new-photos"), count=1, seed=1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["docs/python.md", "docs/deployment.md"])
def test_python_examples(desk, colour_run, page):
    torchcorn.export(shutil.copytree(colour_run, "runs/corn"), "model.pt")
    examples = blocks(page, "python")
    assert len(examples) >= 2
    exec("\n".join(examples), {"__name__": "example"})


def readme_commands(*words):
    return "".join(block for block in blocks("README.md", "sh") if any(word in block for word in words))


def test_the_readmes_job_for_a_lab(cli, desk):
    make_photos(Path("samples"), ("11.8", "13", "14.8"))
    run_commands(cli, readme_commands("runs/moisture", "runs/corn"))
    assert Path("answers.xlsx").is_file()


def test_the_readmes_way_off_tensorflow(cli, desk, golden):
    shutil.copytree(golden, "old")
    Path("records").mkdir()
    shutil.copy(golden / "train.tfrecords", "records")
    # Ten steps taught this model too little for its answers to settle the range. tests/comparing runs `compare`.
    commands = readme_commands("import-tf").replace("--data records ", "--data records --pixel-range -0.5 0.5 ", 1)
    run_commands(cli, re.sub("torchcorn compare.*", "", commands))
    assert Path("model.safetensors").is_file()


def test_the_readmes_job_for_a_shop(cli, desk):
    torchcorn.pack("photos", "records", size=16)
    exec("\n".join(blocks("README.md", "python")), {})
    Path("nets.py").write_text(
        "from torch import nn\nNet = lambda outputs, shape: nn.Sequential(nn.Flatten(), nn.LazyLinear(outputs))"
    )
    Path("shop.toml").write_text(
        blocks("README.md", "toml")[0].replace("item/pixels", "img_raw").replace("item/category", "label")
    )
    launch = shlex.split(readme_commands("torchrun").splitlines()[0])
    launcher, command = launch[1 : launch.index("-m")], launch[launch.index("--") :]
    finish(start(*command, "--set", "train.steps=2", launcher=["-m", "torch.distributed.run", *launcher]))
    run_commands(cli, readme_commands("torchrun"))
    assert Path("model.pt").is_file()


def test_the_command_pages_examples(cli, desk):
    run_commands(cli, "\n".join(blocks("docs/commands.md", "sh") + blocks("docs/deployment.md", "sh")))


@pytest.mark.filterwarnings("ignore")
def test_the_training_pages_examples(cli, desk):
    make_photos(Path("samples"), ("11.8", "13", "14.8"))
    run_commands(cli, "\n".join(blocks("docs/training.md", "sh")))
    exec("\n".join(blocks("docs/training.md", "python")), {})


def test_the_migration_guides_examples(cli, desk, golden):
    shutil.copytree(golden, "old/checkpoints")
    for split in ("train", "test"):
        shutil.copy(golden / "train.tfrecords", f"old/{split}.tfrecords")
    for line in "".join(blocks("docs/migrating.md", "sh")[:3]).replace("=500", "=12").splitlines():
        cli(*shlex.split(line)[1:])
    assert Path("back/model-12.index").is_file()


def test_every_recipe_key_is_documented():
    sections = [field.type for field in msgspec.structs.fields(Recipe)[1:]]
    keys = {
        "recipes.md": [key for section in sections for key in section.__struct_fields__],
        "networks.md": [key for tag, kind in KINDS.items() for key in (tag, *kind.__struct_fields__)],
    }
    for page, names in keys.items():
        assert not [key for key in names if f"`{key}`" not in (ROOT / "docs" / page).read_text(encoding="utf-8")]


@pytest.mark.parametrize("page", ["docs/recipes.md", "docs/networks.md"])
def test_the_example_recipes_build(tmp_path, page):
    (tmp_path / "example.toml").write_text(blocks(page, "toml")[0])
    assert torchcorn.build_model(tmp_path / "example.toml", 2)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
