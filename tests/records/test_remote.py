# ruff: noqa: F811
import gzip
import http.server
import os
import subprocess
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

from tests.records.making import flipped, framed, pictures, raw_records, write
from tests.records.reading import everything, opened
from tests.records.s3 import s3, s3_server  # noqa: F401
from tests.records.test_locate import packed, tfds
from torchcorn.errors import InputError
from torchcorn.records.inspection.verify import verify
from torchcorn.records.sources.cache import cache_folder
from torchcorn.records.sources.locate import find_splits

ROOT = Path(__file__).parents[2]
IMAGES = pictures(20, (32, 32, 3))
DATA = framed(raw_records(IMAGES))


def fetched(s3, suffix=".tfrecords"):
    return [path.rpartition("/")[2] for path in s3.server.downloads if path.endswith(suffix)]


def test_a_folder_gives_its_metadata_and_only_the_split_asked_for(s3, tmp_path):
    url = s3.upload(packed(tmp_path / "ours"))
    records = opened(find_splits(url)["test"])
    assert (records.classes, records.names) == (("dry", "wet"), ["dry/a.jpg", "wet/b.jpg"])
    assert np.array_equal(everything(records), everything(opened(tmp_path / "ours", "test")))
    assert opened(f"{url}/test.tfrecords").classes == ("dry", "wet")
    assert fetched(s3) == ["test.tfrecords"]
    assert opened(s3.upload(tfds(tmp_path / "corn" / "1.0.0").parent, "corn") + "/").classes == ("dry", "玉米")

    s3.delete("records/manifest.json")
    assert opened(url).classes is None


def test_globs_compression_and_odd_names(s3):
    s3.put("set/玉米 a?.gz", gzip.compress(DATA))
    s3.put("set/玉米 b", DATA)
    s3.put("set/notes", b"no records")
    for source in s3.url("set"), s3.url("set/玉米*"):
        assert np.array_equal(everything(opened(source)), np.concatenate([IMAGES, IMAGES]))


def test_a_changed_or_deleted_object_is_never_served_from_the_cache(s3):
    url = s3.put("a.tfrecords", DATA)
    assert np.array_equal(everything(opened(url)), IMAGES)
    s3.put("a.tfrecords", framed(raw_records(IMAGES[::-1])))
    assert np.array_equal(everything(opened(url)), IMAGES[::-1])
    s3.delete("a.tfrecords")
    for missing in url, "s3://no-such-bucket/records":
        with pytest.raises(InputError, match=f"{missing}: no such object"):
            opened(missing)


def test_a_dropped_connection_keeps_nothing(s3):
    url = s3.put("a.tfrecords", DATA)
    s3.server.drop = ".tfrecords"
    with pytest.raises(InputError, match=f"{url} could not be fetched"):
        opened(url)
    assert not any(path.stat().st_size > 1000 for path in cache_folder().rglob("*") if path.is_file())
    s3.server.drop = None
    assert np.array_equal(everything(opened(url)), IMAGES)


def test_damage_is_reported_at_the_address(s3):
    url = s3.put("a.tfrecords", flipped(DATA, 100))
    assert [fault.file for fault in verify(url).damage] == [url]


def test_a_signed_web_address_keeps_its_secret(s3):
    s3.put("a.tfrecords", DATA)
    url = s3.client.generate_presigned_url("get_object", {"Bucket": s3.name, "Key": "a.tfrecords"})
    assert url.startswith(s3.server.endpoint) and "Signature" in url
    records = opened(url)
    assert np.array_equal(everything(records), IMAGES)
    assert records.shards.files[0].address == url.partition("?")[0]
    assert "Signature" not in str(list(cache_folder().rglob("*")))


def test_several_processes_download_once(s3):
    code = "import sys; from tests.records.reading import *; print(everything(opened(sys.argv[1])).sum())"
    command = [sys.executable, "-c", code, s3.put("a.tfrecords", DATA)]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) for _ in range(2)]
    assert [int(child.communicate()[0]) for child in children] == [IMAGES.sum()] * 2
    assert fetched(s3) == ["a.tfrecords"]


def test_other_fsspec_addresses(tmp_path):
    assert len(opened(packed(tmp_path).as_uri(), "test")) == 2
    with fsspec.open(f"memory://{tmp_path.name}/a.tfrecords", "wb") as file:
        file.write(DATA)
    assert len(opened(f"memory://{tmp_path.name}")) == len(IMAGES)
    with pytest.raises(InputError, match="Protocol not known"):
        opened("nonesuch://a/b")


@pytest.fixture
def web():
    """Serves each path and query in `bodies`, and notes the downloads."""
    bodies, downloads = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            body = bodies.get(self.path.partition("&Signature")[0], b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", "same")
            self.end_headers()
            return body

        def do_GET(self):
            if (body := self.do_HEAD()) and self.wfile.write(body):
                downloads.append(self.path)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies, downloads
        server.shutdown()


@pytest.mark.parametrize("path", ["/get?id=", "/a.tfrecords?kind=raw&versionId="])
def test_addresses_that_differ_in_their_query_are_two_files(web, path):
    host, bodies, downloads = web
    bodies |= {f"{path}{label}": framed(raw_records(IMAGES[:1], [label])) for label in (1, 2)}
    assert opened([host + name for name in bodies]).labels.tolist() == [1, 2]
    assert [opened(f"{host}{name}&Signature=new").labels.item() for name in bodies] == [1, 2]
    assert downloads == list(bodies)


@pytest.mark.parametrize("protocol", ["", "file://"])
@pytest.mark.parametrize("rest", ["", "/train-*", "/train-[0].tfrecords", "/**/train-*", "/train-0.tfrecords"])
def test_brackets_in_a_folders_name_are_no_pattern(tmp_path, protocol, rest):
    for name, count in {"set[1]": 2, "set1": 3}.items():
        write(tmp_path / name / "train-0.tfrecords", raw_records(IMAGES[:count]))
    assert len(opened(f"{protocol}{tmp_path.as_posix()}/set[1]{rest}")) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("protocol", ["", "file://"])
def test_file_names_that_are_not_utf8_or_hold_a_newline(tmp_path, protocol):
    for label, name in enumerate([b"caf\xe8.gz", b"caf\xe9.gz", b"two\nlines.gz"]):
        write(tmp_path / "set" / os.fsdecode(name), raw_records(IMAGES[:1], [label]), gzip.compress)
    assert opened(f"{protocol}{tmp_path}/set").labels.tolist() == [0, 1, 2]
