import random

import pytest

from tests.packing.making import class_folders, names, noise, photos, records
from torchcorn import InputError, pack
from torchcorn.packing.folders import read_folder
from torchcorn.packing.label_files.label_columns import LabelOptions
from torchcorn.records.layouts.manifest import read_names

LAB_SHEET = (
    "\ufeffMaize trial;;;;\r\nOven 2, 105 °C;;;;\r\n;;;;\r\nNr;Sample;Weight;Moisture (%);Notes\r\n;;g;%;\r\n"
    '1;a;201,5;11,80;\r\n;;;;\r\n2;B 1;199;13;"dry; ""ok""\nagain"\r\n3;c;200;14,5;\r\n;Mean;200;13,1;\r\n'
)


@pytest.fixture
def flat(tmp_path):
    return photos(tmp_path / "photos", "a.jpg", "b 1.jpg", "c.png")


def labels(folder, text=None, name="labels.csv", skip_bad=False, **options):
    if text is not None:
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    source = read_folder(folder, folder.parent / "out", LabelOptions(**options), skip_bad)
    return [entry.class_name for entry in source.entries]


@pytest.mark.parametrize(
    "text",
    [
        "file,moisture\na.jpg,11.8\nb 1.jpg,13\nc.png,14.5\n",
        "c.png,14.5\ra.jpg,11.8\rb 1.jpg,13.0",
        LAB_SHEET,
        LAB_SHEET[1:].encode("cp1252"),
        'sep=,\nfile,w\nA.JPG,"11,8 %"\n"b\xa01.jpg",13%\nc.png, 14.5 %\n',
        "11,8\ta\n13\tb 1\n14,5\tc\n",
        "a.jpg 11,8\nb 1.jpg   13\nc.png 1.45e1\n",
        "name label\na 11.8 g\nb 1 13g\nc 14.5\n",
        ",path,y\n0,C:\\lab\\a.jpg,11.8\n1,./b 1.jpg,13\n2,/data/c.png,14.5\n",
        "file,w,notes\na.jpg,11.8,wet\nb 1.jpg,13\nfile,w,notes\nc.png,14.5\na.jpg,11.80\n",
    ],
)
def test_files_as_people_save_them_give_the_same_labels(flat, text):
    assert labels(flat, text) == ["11.8", "13", "14.5"]


def test_text_labels_stay_as_written(flat):
    assert labels(flat, "a.jpg sweet corn\nb 1.jpg =1+1\nc.png 玉米\n", "list.txt") == ["sweet corn", "=1+1", "玉米"]


def test_whole_numbers_beside_a_word_are_classes(flat):
    assert labels(flat, "a,1\nb 1,2\nc,reject") == ["1", "2", "reject"]


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ("1.234|2.5|3", {}, "1.234|2.5|3"),
        ("1.234|1.234,5|7", {}, "1234|1234.5|7"),
        ("1 234,5|1'000|0,125", {}, "1234.5|1000|0.125"),
        ("1.234|987|2.000", {"decimal": "comma"}, "1234|987|2000"),
        ("1.234|987|2.000", {"decimal": "point"}, "1.234|987|2"),
        ("-0|−2|+100", {}, "0|-2|100"),
    ],
)
def test_numbers(flat, values, options, expected):
    assert labels(flat, "a;{}\nb 1;{}\nc;{}".format(*values.split("|")), **options) == expected.split("|")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a;987\nb 1;1.234\nc;5", "line 2: 1.234 .* --decimal"),
        ("a;11,8\nb 1;1.234\nc;5", "line 2: 1.234 .* --decimal"),
        ("file,oil,starch\na,1,2\nb 1,3,4\nc,5,6", r"line 1: .*2: oil; 3: starch.* --label-column"),
        ("a,11,8\nb 1,13\nc,14,5", "line 1: which column"),
        ("file,moisture\na,13\nb 1,11,8\nc,14", "line 3 .* decimal comma"),
        ("file,moisture,batch\na,,1\nb 1,,1\nc,,2", "line 2 .* no label"),
        ("a,1\nb 1,2\nc,3\na.jpg,4", "line 1 and line 4 disagree about a.jpg"),
        ("a,1 kg\nb 1,500 g\nc,3 kg", "lines 1 and 2: kg and g"),
        ("a,11.8%\nb 1,0.13\nc,14%", "line 2: 0.13 .* fraction"),
        ("a,11.8\nb 1,13.Aug\nc,14", r"line 2 \(b 1.jpg\): 13.Aug is not a number"),
        ("a,dent\nb 1,\nc,#N/A", r"(?s)line 2 .* no label.*line 3"),
        ("x.jpg,1\na.jpg,1\nc.png,2", r"(?s)line 1: there is no photo x.jpg.*b 1.jpg: not in"),
        ("a,maïs\nb 1,x\nc,y".encode("cp1252"), "line 1: .* CSV UTF-8"),
        ("a,1\nb 1,2\nc,3".encode("utf-16"), "CSV UTF-8"),
        ("", "no line holds"),
    ],
)
def test_doubts_are_named_with_their_line(flat, text, message):
    with pytest.raises(InputError, match=message):
        labels(flat, text, file=flat / "labels.csv")


@pytest.mark.parametrize("column", ["Starch", "3"])
def test_the_column_can_be_chosen(flat, column):
    assert labels(flat, "file,oil,starch\na,1,2\nb 1,3,4\nc,5,6", column=column) == ["2", "4", "6"]


def test_skip_bad_goes_on_with_the_photos_that_have_labels(flat):
    assert labels(flat, "a.jpg,11.8\nb 1.jpg,n/a\nx.jpg,2", skip_bad=True) == ["11.8"]


def test_numbered_photos_are_not_confused_with_numbers(tmp_path):
    folder = photos(tmp_path / "photos", "001.jpg", "002.jpg", "003.jpg")
    assert labels(folder, "label,image\n2,1\n3,2\n1,3") == ["2", "3", "1"]
    assert labels(folder, "001.jpg 11,2\n002.jpg 12,3\n003.jpg 13,1") == ["11.2", "12.3", "13.1"]
    with pytest.raises(InputError, match="could both name the photos"):
        labels(folder, "2,1\n3,2\n1,3")


def test_a_name_must_fit_one_photo(tmp_path):
    folder = photos(tmp_path / "photos", "day1/a.jpg", "day2/a.jpg", "day2/b.jpg")
    with pytest.raises(InputError, match=r"line 1: a.jpg could be day1/a.jpg, day2/a.jpg"):
        labels(folder, "a.jpg,1\nb.jpg,2", file=folder / "labels.csv")
    with pytest.raises(InputError, match=r"no photo day1/b\.jpg"):
        labels(folder, "day1/a.jpg,1\nday2/a.jpg,2\nday1/b.jpg,3", file=folder / "labels.csv")


def test_two_possible_label_files_are_named(flat):
    (flat / "old.csv").write_text("a,1\nb 1,2\nc,3")
    with pytest.raises(InputError, match=r"labels.csv, .*old.csv. Choose with"):
        labels(flat, "a,4\nb 1,5\nc,6")


def test_a_label_file_that_contradicts_the_folders_is_not_passed_over(tmp_path):
    folder = class_folders(tmp_path / "photos", ["day1", "day2"], 1)
    assert labels(folder, "day1/0.png,day1\nday2/0.png,day2") == ["day1", "day2"]
    with pytest.raises(InputError, match="Both the folders and"):
        labels(folder, "day1/0.png,11.8\nday2/0.png,13")


def test_labels_that_differ_in_case_need_a_word_from_the_user(flat, tmp_path):
    (flat / "labels.csv").write_text("a,Su1\nb 1,su1\nc,su1")
    with pytest.raises(InputError, match=r"both Su1 .* and su1"):
        pack(flat, tmp_path / "out", test=0)
    assert pack(flat, tmp_path / "out", test=0, classes=["su1", "Su1"]).splits["train"].class_counts == (2, 1)


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "a 1\nc 2", "test.txt": "b 1 1"},
        {"all.csv": "file,set,kind\na,train,1\nb 1,Test,1\nc,train,2"},
    ],
)
def test_a_split_given_by_label_files_is_kept(flat, tmp_path, files):
    for name, text in files.items():
        (flat / name).write_text(text)
    pack(flat, tmp_path / "out", size=4)
    assert names(tmp_path / "out") == {"train": {"a.jpg", "c.png"}, "test": {"b 1.jpg"}}


def test_each_split_folder_may_have_its_own_label_file(tmp_path):
    folder = photos(tmp_path / "photos", "train/a.jpg", "train/b.jpg", "test/a.jpg")
    (folder / "train/_classes.csv").write_text("a.jpg,dent\nb.jpg,flint")
    (folder / "test/_classes.csv").write_text("a.jpg,flint")
    splits = pack(folder, tmp_path / "out", size=4).splits
    assert (splits["train"].class_counts, splits["test"].class_counts) == ((1, 1), (0, 1))


def test_continuous_values_pack_with_an_even_split(tmp_path):
    values = {f"{number * 37 % 100}.png": 8 + number / 4 for number in range(100)}
    folder, out = photos(tmp_path / "photos", *values), tmp_path / "out"
    (folder / "lab.csv").write_text(
        "".join(f"{name};{str(value).replace('.', ',')}\n" for name, value in values.items())
    )
    manifest = pack(folder, out, size=12)
    assert [float(name) for name in manifest.classes] == list(values.values())
    assert [sum(manifest.splits["test"].class_counts[start : start + 10]) for start in range(0, 100, 10)] == [3] * 10
    for name, (image, (label,)) in zip(read_names(out, "test"), records(out, "test"), strict=True):
        assert (image, float(manifest.classes[label])) == (noise(name).tobytes(), values[name])


def test_a_garbled_file_gives_labels_or_a_message(flat):
    generator = random.Random(0)
    pieces = [*';,\t "\n\r\0.%-e019²٣', "a", "c.png", "b 1", "train", "moisture", "1.234"]
    outcomes = set()
    for _ in range(600):
        text = list(generator.choice([LAB_SHEET, "a.jpg 1\nb 1.jpg 2\nc.png 3", "file,w\na,1.5\nb 1,2\nc,3"]))
        for _ in range(generator.randint(1, 5)):
            place = generator.randrange(len(text))
            text[place : place + generator.randint(0, 2)] = generator.choice(pieces)
        try:
            outcomes.add(len(labels(flat, "".join(text))))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {3, "refused"}


@pytest.mark.parametrize(
    ("text", "asks"),
    [
        ("ID,Protein\nA1,8.5\nA2,9.25", True),
        ("photo,sample,protein\nA1/0.png,x,8\nA2/0.png,y,9", True),
        ("file,label\nA1/0.png,0\nA2/0.png,1", False),
        ("class,images\nA1,1\nA2,1", False),
        ("file,width,height\nA1/0.png,12,12\nA2/0.png,12,12", False),
    ],
)
def test_a_table_beside_class_folders_is_asked_about_if_it_may_hold_labels(tmp_path, text, asks):
    folder = class_folders(tmp_path / "photos", ["A1", "A2"], 1)
    if asks:
        with pytest.raises(InputError, match="Both the folders and"):
            labels(folder, text, "table.csv")
    else:
        assert labels(folder, text, "table.csv") == ["A1", "A2"]
