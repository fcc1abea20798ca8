"""Objects at fsspec addresses, mirrored in the cache. The store is asked on every open, so no copy is stale."""

import logging
import posixpath
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from torchcorn.errors import InputError
from torchcorn.records.layouts.metadata import USUAL_METADATA_NAMES, is_metadata
from torchcorn.records.sources.cache import cache_folder, digest, refresh
from torchcorn.records.sources.compression import HEAD_BYTES
from torchcorn.records.sources.naming import split_pattern

logger = logging.getLogger(__name__)

_PARALLEL_DOWNLOADS = 8
# What the stores call the value that changes with an object's content, best first.
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "Last-Modified", "created")
# The parts of a query that grant access. They change with each signing, and do not say which object is meant.
_SIGNING = re.compile(
    r"(x-amz-.*?|x-goog-.*?|awsaccesskeyid|googleaccessid|key-pair-id|policy|expires|sig(nature)?)=", re.I
)


def is_remote(source: object) -> bool:
    return isinstance(source, str) and re.match(r"[A-Za-z][\w+.-]+(://|::)", source) is not None


class Remote:
    """One address, listed. `paths` says where its objects will lie once fetched; their metadata is fetched now."""

    def __init__(self, address: str) -> None:
        self.address = _without_secrets(address)
        with _reaching(self.address):
            from fsspec.core import url_to_fs

            self._store, key = url_to_fs(address)
            self._store.invalidate_cache()
            store = f"{self._store.protocol} {self._store.storage_options} {address.partition('::')[2]}"
            self._variant = _variant(key)
            self._mirror = cache_folder() / "remote" / digest(store + self._variant)
            self.folder: Path | None = None
            is_web = key.startswith(("http://", "https://"))
            start, rest = ("", key) if is_web else split_pattern(key, self._store.exists)
            self.pattern = rest if re.search(r"[*\[]" if is_web else r"[*?\[]", _without_secrets(rest)) else ""
            if self.pattern:
                listing = self._store.glob(start + rest, detail=True)
            elif (entry := self._store.info(key))["type"] == "directory":
                self.folder = self._local(key)
                listing = self._store.find(key, detail=True)
            else:
                listing = {key: entry}
            self._objects = {
                self._local(key): (key, entry)
                for key, entry in sorted(listing.items())
                if entry["type"] == "file" and not key.endswith("/")
            }
            self.paths = list(self._objects)
            if self.folder is None:
                self._look_for_metadata({posixpath.dirname(_without_query(key)) for key in listing})
        self._fetch_metadata()

    def head(self, path: Path) -> bytes:
        key, entry = self._objects[path]
        with _reaching(self._name(key)):
            return b"" if entry["size"] == 0 else self._store.cat_file(key, start=0, end=HEAD_BYTES)

    def fetch(self, paths: Sequence[Path]) -> None:
        pool = ThreadPoolExecutor(_PARALLEL_DOWNLOADS)
        try:
            list(pool.map(self._fetch_one, paths))
        finally:
            pool.shutdown(cancel_futures=True)

    def _fetch_one(self, path: Path) -> None:
        key, entry = self._objects[path]
        with _reaching(self._name(key)):
            refresh(path, self._name(key), _version(entry), partial(self._download, key, entry))

    def _download(self, key: str, listed: dict[str, Any], target: Path) -> None:
        if not is_metadata(key):
            logger.info("Fetching %s (%.1f MB)", self._name(key), (listed["size"] or 0) / 1e6)
        before = self._current(key)
        self._store.get_file(key, str(target))
        now = self._current(key)
        if _version(now) != _version(before):
            raise ConnectionError("it changed during the download")
        if now["size"] not in (None, target.stat().st_size):
            raise ConnectionError(f"the download ended after {target.stat().st_size:,} of {now['size']:,} bytes")

    def _current(self, key: str) -> dict[str, Any]:
        self._store.invalidate_cache()
        return self._store.info(key)

    def _look_for_metadata(self, folders: set[str]) -> None:
        for key in (posixpath.join(folder, name) for folder in folders for name in USUAL_METADATA_NAMES):
            with suppress(FileNotFoundError, PermissionError):  # without the right to list, S3 denies what is absent
                self._objects[self._local(key)] = key, self._store.info(key)

    def _fetch_metadata(self) -> None:
        for folder in {path.parent for path in self._objects}:
            for path in folder.glob("[!.]*") if self.folder else map(folder.joinpath, USUAL_METADATA_NAMES):
                if is_metadata(path.name) and path not in self._objects:
                    path.unlink(missing_ok=True)
        self.fetch([path for path in self._objects if is_metadata(path.name)])

    def _local(self, key: str) -> Path:
        # A key may hold anything, so each part is escaped to one harmless file name.
        parts = [
            quote(part, safe=" =+,", errors="surrogateescape") for part in _without_secrets(key).split("/") if part
        ]
        if _variant(key) not in ("", self._variant) and "?" in key:  # a page that lists links such as get?id=1
            parts[-1] = f"{digest(_variant(key))} {parts[-1]}"
        return self._mirror.joinpath(*(part.replace(".", "%2E") if not part.strip(". ") else part for part in parts))

    def _name(self, key: str) -> str:
        return _without_secrets(self._store.unstrip_protocol(key))


def _version(entry: dict[str, Any]) -> str | None:
    return next((f"{entry[key]} {entry['size']}" for key in _VERSION_KEYS if entry.get(key)), None)


def _variant(key: str) -> str:
    """What tells web addresses with one path apart: the user's name, and the query without its signature."""
    if not key.startswith(("http://", "https://")):
        return ""
    address = urlsplit(key)
    return (address.username or "") + "&".join(part for part in address.query.split("&") if not _SIGNING.match(part))


def _without_query(text: str) -> str:
    return re.sub(r"(https?://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def _without_secrets(text: str) -> str:
    """Drop passwords and signed queries, which belong in no message or file name."""
    return re.sub(r"(://)[^/@\s:]*:[^/@\s]*@", r"\1", _without_query(text))


@contextmanager
def _reaching(address: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each store's library has errors of its own
        cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
        if isinstance(error, FileNotFoundError) and not isinstance(cause, OSError):
            raise InputError(f"{address}: no such object or folder.") from error
        reason = _without_secrets(str(cause or error)).rstrip(".") or type(error).__name__
        raise InputError(f"{address} could not be fetched: {reason}. No partial copy was kept.") from error
