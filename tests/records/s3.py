"""A moto S3 server on loopback. Use it with `from tests.records.s3 import s3, s3_server`."""

import logging
import threading
import uuid
from dataclasses import dataclass, field

import pytest


@dataclass
class Server:
    endpoint: str = ""
    downloads: list[str] = field(default_factory=list)  # the path of each request for a whole object
    drop: str | None = None  # downloads whose path ends like this lose their connection halfway


@dataclass
class Bucket:
    server: Server
    client: object
    name: str

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return self.url(key)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, prefix="records"):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder).as_posix()}", path.read_bytes())
        return self.url(prefix)


@pytest.fixture(scope="module")
def s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    state, moto = Server(), create_backend_app("s3")

    def application(environ, start_response):
        body = b"".join(moto(environ, start_response))
        is_download = environ["REQUEST_METHOD"] == "GET" and not environ["QUERY_STRING"]
        if is_download and "HTTP_RANGE" not in environ:
            state.downloads.append(environ["PATH_INFO"])
        if is_download and state.drop and environ["PATH_INFO"].endswith(state.drop):
            yield body[: len(body) // 2]
            raise ConnectionResetError
        yield body

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    state.endpoint = f"http://127.0.0.1:{server.port}"
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    yield state
    server.shutdown()


@pytest.fixture
def s3(s3_server, tmp_path_factory, monkeypatch):
    """A new bucket, with the environment set so that this process and its children reach it and nothing else."""
    import botocore.session
    from s3fs import S3FileSystem

    private = tmp_path_factory.mktemp("s3")
    for name in ("AWS_PROFILE", "AWS_DEFAULT_PROFILE", "AWS_SESSION_TOKEN", "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "AWS_ENDPOINT_URL": s3_server.endpoint,
        "AWS_ENDPOINT_URL_S3": s3_server.endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": private / "absent",
        "AWS_SHARED_CREDENTIALS_FILE": private / "absent",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "TORCHCORN_CACHE": private / "cache",
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(S3FileSystem, "retries", 1)
    S3FileSystem.clear_instance_cache()
    s3_server.downloads, s3_server.drop = [], None
    bucket = Bucket(s3_server, botocore.session.get_session().create_client("s3"), f"bucket-{uuid.uuid4().hex[:8]}")
    bucket.client.create_bucket(Bucket=bucket.name)
    yield bucket
    S3FileSystem.clear_instance_cache()
