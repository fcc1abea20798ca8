import itertools
import json
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import torchcorn
from tests.packing.making import photos
from torchcorn.packing.entries import Entry, Source
from torchcorn.packing.folders import samples_in_sheets
from torchcorn.packing.shots import find_origins, read_origins, samples_of
from torchcorn.records.layouts.class_names import order_classes
from torchcorn.records.layouts.manifest import read_names


def pack(tmp_path, labels, **options):
    """Pack a noise picture for each name, and return the manifest and the names in each split."""
    photos, random = tmp_path / "photos", np.random.default_rng(0)
    for name in labels:
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(photos / name)
    if not any("/" in name for name in labels):
        (photos / "lab.csv").write_text("".join(f"{name},{label}\n" for name, label in labels.items()), "utf-8")
    manifest = torchcorn.pack(photos, tmp_path / "out", size=4, **options)
    return manifest, [
        json.loads((tmp_path / "out" / f"{split}.names.json").read_bytes()) for split in ("train", "test")
    ]


@pytest.mark.parametrize("form", ["样品 {}_{}.png", "s{}-0{}.png", "plot {} ({}).png", "{2}/s{3}_{1}.png"])
def test_numbered_shots_of_a_sample_stay_in_one_split(tmp_path, form):
    owners = {form.format(n, shot, ("dry", "wet")[n % 2], n // 2): n for n in range(12) for shot in (1, 2, 3)}
    _, (train, test) = pack(tmp_path, {name: 10.5 + n for name, n in owners.items()})
    assert test and not {owners[name] for name in train} & {owners[name] for name in test}


LAYOUTS = {
    "many shots": ("S{n}_{k}.png", "Sample,Moisture", "S{n},{value}"),
    "long counters": ("{value}/S{n}-{k:04}.png", None, None),
    "value folders": ("{value}/IMG_{i:04}.png", None, None),
    "views": ("{kind}/ear{n}_{view}.png", None, None),
    "letters": ("{kind}/E{n}{letter}.png", None, None),
    "a folder in a class": ("{kind}/plant {n}/{view}_1.png", None, None),
    "a folder for each row": ("S{n}/IMG_{i:04}.png", "Sample,Moisture", "S{n},{value}"),
    "numbered folders": ("{n:03}/{k}.png", "Sample no.,Kind", "{n},{kind}"),
    "folders, a row for each photo": ("day/S{n}/DSC{i:05}.png", "Photo,Moisture", "DSC{i:05},{value}"),
    "a name before the camera's": ("S{n}_IMG_{i:04}.png", "Sample,Moisture", "S{n},{value}"),
    "a column": ("IMG_{i:04}.png", "Photo,Sample ID,Protein", "IMG_{i:04},S{n},{value}"),
    "a column that numbers the shots": ("S{n}_{k}.png", "Photo,Sample,Oil", "S{n}_{k}.png,{k},{value}"),
    "a column beside class folders": ("{kind}/IMG_{i:04}.png", "Photo,Specimen", "IMG_{i:04}.png,S{n}"),
    "a column that repeats the folders": ("{kind}/{i}.png", "file,sample,class", "{i}.png,S{n},{kind}"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_whatever_names_the_sample_keeps_its_shots_together(tmp_path, layout):
    name, header, row = LAYOUTS[layout]
    shots = 14 if layout == "many shots" else 3
    facts = [
        {"n": n, "k": k + 1, "i": n * shots + k, "value": 11.25 + n / 2, "kind": ("dry", "wet")[n % 2]}
        | {"view": ("top", "side", "end")[k % 3], "letter": "abc"[k % 3]}
        for n in range(24)
        for k in range(shots)
    ]
    owners = {name.format(**fact): fact["n"] for fact in facts}
    source, out = photos(tmp_path / "photos", *owners), tmp_path / "out"
    if header:
        (source / "lab.csv").write_text("\n".join([header, *dict.fromkeys(row.format(**fact) for fact in facts)]))
    assert len(torchcorn.pack(source, out, size=4).classes) in (2, 24)
    stored = {
        (owners[name], sample, split)
        for split in ("train", "test")
        for name, sample in zip(read_names(out, split), read_origins(out, split).samples, strict=True)
    }
    assert len(stored) == len({sample for _, sample, _ in stored}) == 24


def test_a_column_can_name_lots_of_samples(tmp_path):
    rows = [(f"IMG_{n}{k}.png", f"L{n // 3}", 10.5 + n) for n in range(18) for k in range(2)]
    source, out = photos(tmp_path / "photos", *(row[0] for row in rows)), tmp_path / "out"
    (source / "lab.csv").write_text("Photo,Silo,Oil\n" + "".join("{},{},{}\n".format(*row) for row in rows))
    manifest = torchcorn.pack(source, out, size=4, group_column="silo")
    train, test = read_origins(out, "train"), read_origins(out, "test")
    assert (len(set(train.lots)), len(set(test.lots)), len({*train.lots, *test.lots})) == (4, 2, 6)
    assert (len({*train.samples, *test.samples}), manifest.quantity) == (18, "Oil")
    with pytest.raises(torchcorn.InputError, match="--group-column Bin does not pick"):
        torchcorn.pack(source, out, group_column="Bin")


def test_independence_is_said(tmp_path, caplog):
    with caplog.at_level("INFO", "torchcorn"):
        pack(tmp_path, {f"{kind}/PXL_2024010{day}_10150{k}.png": 0 for kind in "ab" for day in "1234" for k in "12"})
    assert "taken as independent" in caplog.text


def test_namesakes_in_another_folder_are_other_samples(tmp_path):
    names = [f"{month}/S{n}_{k}.png" for month in ("may", "june") for n in range(5) for k in (1, 2)]
    source = photos(tmp_path / "photos", *names)
    (source / "lab.csv").write_text("Sample,Oil\n" + "".join(f"S{n},{n}.5\n" for n in range(5)))
    with pytest.raises(torchcorn.InputError, match="S0 could be june/S0, may/S0"):
        torchcorn.pack(source, tmp_path / "out", labels=source / "lab.csv")
    (source / "lab.csv").write_text("Sample,Oil\n" + "".join(f"{name[:-6]},{name[-7]}.5\n" for name in names[::2]))
    torchcorn.pack(source, tmp_path / "out", size=4, test=0, labels=source / "lab.csv")
    assert len(set(read_origins(tmp_path / "out", "train").lots)) == 10


def test_a_sample_across_the_sources_own_splits_has_one_name(tmp_path):
    names = [f"{split}/{n % 2}/S{n}_{k}.png" for n in range(8) for k, split in enumerate(("train", "train", "test"))]
    pack(tmp_path, dict.fromkeys(names))
    assert set(read_origins(tmp_path / "out", "test").lots) == set(read_origins(tmp_path / "out", "train").lots)


def test_namesakes_are_not_joined_by_a_pattern_that_takes_the_whole_name(tmp_path):
    pack(tmp_path, {f"{split}/{kind}/1.png": 0 for split in ("train", "test") for kind in "ab"}, group=".+")
    assert read_origins(tmp_path / "out", "test").lots in (
        ["test/a/1.png", "test/b/1.png"],
        ["test/b/1.png", "test/a/1.png"],
    )


@pytest.mark.parametrize(
    ("names", "group", "samples"),
    [
        ("S1_1 S1_2", None, "S1 S1"),
        ("S1_1 S1 S2-top", None, "S1 S1 S2"),
        ("IMG_0001 IMG_0002", None, "IMG_0001.jpg IMG_0002.jpg"),
        ("heap_1 heap_2", None, "heap_1.jpg heap_2.jpg"),
        ("A/IMG_1 A/IMG_2 B/IMG_3", None, "A A B"),
        ("may/S1_1 may/S1_2 may/S2_1 june/S1_1", None, "may/S1 may/S1 may/S2 june/S1"),
        ("x1y x1z x2y", r"\d", "x1 x1 x2"),
        ("S1_1 S1_2", ".+", "S1_1.jpg S1_2.jpg"),
    ],
)
def test_the_samples_of_unlabelled_photos(names, group, samples):
    assert samples_of([f"new/{name}.jpg" for name in names.split()], group) == samples.split()


def test_a_sheet_with_no_values_yet_gives_the_samples_of_new_photos(tmp_path):
    folder = photos(tmp_path, "IMG_1.png", "IMG_2.png", "IMG_3.png")
    (folder / "new.csv").write_text("Photo,Sample,Moisture\nIMG_1,A,\nIMG_2,A,")
    assert samples_of(sorted(folder.glob("*.png")), stated=samples_in_sheets(folder)) == ["A", "A", "IMG_3.png"]


def test_a_pattern_of_the_users_own_splits_photo_by_photo(tmp_path):
    _, (train, test) = pack(tmp_path, {f"s{n}_{k}.png": 10.5 + n for n in range(12) for k in range(3)}, group=".+")
    assert {name.split("_")[0] for name in train} == {name.split("_")[0] for name in test}


@pytest.mark.parametrize(
    "labels",
    [
        {f"{digit}_{k}.png": digit for digit in range(10) for k in range(4)},
        {f"class{n}/class{n}_{k}.png": n for n in range(10) for k in range(4)},
        {f"day{n}_{k}.png": ("dry", "wet")[k % 2] for n in range(10) for k in range(4)},
        {f"IMG_{n:04d}.png": 10.5 + n for n in range(40)},
        {f"{n % 2}/{breed}_{k}.png": 0 for n, breed in enumerate("abcdefgh") for k in range(31)},
    ],
    ids=["numbered classes", "named classes", "batches", "camera names", "kinds within classes"],
)
def test_other_counters_make_no_groups(tmp_path, labels):
    assert pack(tmp_path, labels)[0].samples_from is None


@pytest.mark.parametrize("form", ["样品 {}", "{}", "plot 1.{}"])
def test_a_row_for_each_sample_labels_all_its_shots(tmp_path, form):
    photos, random = tmp_path / "photos", np.random.default_rng(0)
    photos.mkdir()
    values = {form.format(n): f"{n + 20}.5" for n in range(1, 11)}
    for name in (f"{sample}_{shot}.png" for sample in values for shot in (1, 2)):
        Image.fromarray(random.integers(256, size=(4, 4, 3), dtype=np.uint8)).save(photos / name)
    rows = "".join(f"{sample};{value.replace('.', ',')}\n" for sample, value in values.items())
    (photos / "lab.csv").write_text(f"Sample;Moisture\n{rows}", "utf-8-sig")
    torchcorn.pack(photos, tmp_path / "out", size=4, test=0)
    data = torchcorn.TFRecordDataset(tmp_path / "out")
    assert len(data) == 20
    assert [data.classes[label] for label in data.labels] == [values[name.split("_")[0]] for name in data.names]


@pytest.mark.parametrize("pattern", ["a{sample}_{view}_{shot}", "{view}_a{sample}_{shot}", "a{sample}/{view}/{shot}"])
def test_views_of_a_sample_are_one_sample(tmp_path, pattern):
    shots = itertools.product(range(8), ("top", "Side"), (1, 2))
    for number, (sample, view, shot) in enumerate(shots):
        path = tmp_path / "photos" / "xy"[sample % 2] / f"{pattern.format(sample=sample, view=view, shot=shot)}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), number).save(path)
    torchcorn.pack(tmp_path / "photos", tmp_path / "records", size=4, test=0)
    assert set(Counter(torchcorn.TFRecordDataset(tmp_path / "records").origins.lots).values()) == {4}


def lots_of(names, labels=None, **options):
    """From names alone, as for photos in class folders or with a label file."""
    labels = labels or [name.partition("/")[0] for name in names]
    entries = [Entry(name, Path(), label, "train") for name, label in zip(names, labels, strict=True)]
    source = Source(entries, order_classes(labels), from_label_file="/" not in names[0])
    return find_origins(source, options.pop("group", None), **options)[0].lots


def named(form):
    """Three shots each of twelve samples, in two class folders."""
    facts = ({"n": n, "k": k, "i": 3 * n + k, "hash": f"{(3 * n + k) ** 9:x}"} for n in range(12) for k in (1, 2, 3))
    return [("dry/", "wet/")[fact["n"] % 2] + form.format(**fact) for fact in facts]


def are_in_threes(lots):
    return len(set(lots)) * 3 == len(lots) and lots[::3] == lots[1::3] == lots[2::3]


@pytest.mark.parametrize(
    "form",
    [
        "P{n}_rep{k}_20260301.jpg",
        "P{n}_rep{k}_2026030{k}.jpg",
        "Plot {n} Shot {k} 2026-03-01 10.15.{i:02}.jpg",
        "IMG_{n:04}_jpg.rf.{hash}.jpg",
        "ear{n}_{k}_JPG.rf.{hash}.jpg",
        "leaf-{n}_png_jpg.rf.{hash}.jpg",
        "IMG_{n:04} copy {k}.jpg",
    ],
)
def test_dated_replicates_and_copies_are_one_sample(form):
    assert are_in_threes(lots_of(named(form), may_ask=True))


@pytest.mark.parametrize("form", ["P{n}_{k}_20260301.jpg", "ear_{n}_{hash}_crop.jpg", "20260301_S{n}_cam{k}_{i}.jpg"])
def test_names_that_only_hint_at_samples_are_a_question_with_a_working_answer(form):
    with pytest.raises(torchcorn.InputError, match="show one sample") as question:
        lots_of(named(form), may_ask=True)
    answer = shlex.split(str(question.value).split("--group ")[1])[0].rstrip(",")
    assert are_in_threes(lots_of(named(form), group=answer, may_ask=True))
    assert len(set(lots_of(named(form), group=".+", may_ask=True))) == 36
    assert are_in_threes(lots_of(named(form)))  # With no split to make, they are kept together.


@pytest.mark.parametrize(
    "form", ["IMG_202603{n:02}_1015{i:02}.jpg", "Screenshot 2026-{n:02}-0{k} x.jpg", "{hash}_{n}_x.jpg", "cat.{i}.jpg"]
)
def test_other_names_raise_no_question(form):
    assert len(set(lots_of(named(form), may_ask=True))) == 36


def test_a_sample_that_is_measured_again_on_another_day_is_a_sample_for_each():
    names = [f"P{n}_rep{k}_2026030{day}.jpg" for n in range(6) for day in (1, 2) for k in (1, 2, 3)]
    assert are_in_threes(lots_of(names, [f"{10.5 + i // 3}" for i in range(36)], may_ask=True))
    assert samples_of(names[:9]) == ["P0_20260301"] * 3 + ["P0_20260302"] * 3 + ["P1"] * 3


def test_camera_shots_in_a_row_with_one_measured_value_are_one_sample():
    names = [f"IMG_{i:04}.jpg" for i in range(36)]
    assert are_in_threes(lots_of(names, [f"{10.5 + i // 3}" for i in range(36)]))
    assert len(set(lots_of(names, [f"{10.5 + i % 12}" for i in range(36)]))) == 36
    assert len(set(lots_of(names, [f"{100 + i // 3}" for i in range(36)]))) == 36  # These may be classes.


def test_copies_of_photos_do_not_hide_what_their_names_hint_at():
    names = [f"{name[:-4]}_jpg.rf.{copy}.jpg" for name in named("P{n}_{k}_20260301.jpg") for copy in ("a1", "b2")]
    assert len(set(lots_of(names))) == 12


def test_pack_asks_before_it_writes_anything(tmp_path):
    with pytest.raises(torchcorn.InputError, match="show one sample"):
        torchcorn.pack(photos(tmp_path / "photos", *named("P{n}_{k}_20260301.png")), tmp_path / "out", size=4)
    assert not (tmp_path / "out").exists()
