"""The requests that the product makes of an S3 bucket, through boto3.

Two ready-made clients do not fit. pyarrow's cannot ask for encryption, and writes even when it deletes. obstore (0.12)
has these limits:

- It lists one level of a folder only as a whole. Its listing that starts at a key, and goes page by page, includes
  every subfolder. `entries` needs one level, from a key, page by page.
- It drops the slash from the key of a folder marker, which S3A writes. So it cannot delete a marker, and a removed
  table's folder would still exist for Spark.
- It hangs in a process that was forked after its first request, and Spark forks its Python workers.

boto3 would stay in any case, because it finds and renews the keys for every client.
"""

import io
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, Any

from lakeflow_cdc.storage.s3.access import S3Access
from lakeflow_cdc.storage.s3.credentials import aws_errors

_PART_BYTES, _PARTS_AT_A_TIME, _DELETES_AT_A_TIME = 16 << 20, 4, 16


@dataclass(frozen=True)
class Bucket:
    """One bucket's objects, by their keys. Every error is raised as an OSError."""

    access: S3Access
    attempts: int = 5

    def names(self, folder: str) -> list[str]:
        """Return the names of the files and folders directly inside a folder."""
        return list(dict.fromkeys(name for name, _ in self.entries(folder)))

    def entries(self, folder: str, after: str = "") -> Iterator[tuple[str, float | None]]:
        """List a folder, a page at a time. The files come in order, each with its time. A subfolder has no time."""
        prefix = _prefix(folder)
        for page in self._pages(prefix, Delimiter="/", **({"StartAfter": prefix + after} if after else {})):
            files = ((entry["Key"], entry["LastModified"].timestamp()) for entry in page.get("Contents", ()))
            folders = ((entry["Prefix"], None) for entry in page.get("CommonPrefixes", ()))
            for key, modified in chain(files, folders):
                if name := key.removeprefix(prefix).rstrip("/"):
                    yield name, modified

    def missing(self, folder: str, names: Iterable[str]) -> set[str]:
        """Return the names that have no object in the folder.

        Each page of the listing starts at the next wanted name, so the folder's other files cost few requests.
        """
        prefix, after = _prefix(folder), ""
        wanted = sorted(prefix + name for name in names)
        missing = set(wanted)
        while (index := bisect_right(wanted, after)) < len(wanted):
            pages = self._pages(prefix, StartAfter=max(after, wanted[index][:-1]))
            page: Any = next((page for page in pages if page.get("Contents")), {})
            missing.difference_update(entry["Key"] for entry in page.get("Contents", ()))
            if not page.get("IsTruncated"):
                break
            after = page["Contents"][-1]["Key"]
        return {key.removeprefix(prefix) for key in missing}

    def remove(self, folder: str) -> None:
        self.delete_in_parallel(self._keys(_prefix(folder)))

    def delete_in_parallel(self, keys: Iterable[str]) -> None:
        """Delete the keys with one request each, because many stores refuse boto3's request to delete several."""
        remaining = iter(keys)
        with ThreadPoolExecutor(_DELETES_AT_A_TIME) as pool:
            while batch := list(islice(remaining, 1000)):
                list(pool.map(self.delete, ([key] for key in batch)))

    def delete(self, keys: Iterable[str]) -> None:
        """Delete the keys in order, so that an interruption leaves no hole in a log."""
        for key in keys:
            with suppress(FileNotFoundError):
                self._request("delete_object", Key=key)

    @contextmanager
    def create(self, key: str) -> Iterator[IO[bytes]]:
        """Yield a file to write. It is uploaded when the block ends, and only if the block raises no error."""
        encryption = self.access.for_writing()
        with tempfile.SpooledTemporaryFile(_PART_BYTES) as file:
            yield file
            size = file.tell()
            file.seek(0)
            if size <= _PART_BYTES:
                self._request("put_object", Key=key, Body=file.read(), **encryption)
            else:
                self._upload_in_parts(key, file, encryption)

    def create_if_absent(self, key: str, content: bytes) -> bool:
        """Create the object, or return False if it exists.

        False is also returned if boto3 repeated a request whose answer was lost, and the first one created the object.
        """
        client, encryption = self.access.client(self.attempts), self.access.for_writing()
        with aws_errors():
            try:
                client.put_object(Bucket=self.access.bucket, Key=key, Body=content, IfNoneMatch="*", **encryption)
            except client.exceptions.ClientError as error:
                if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) == 409:
                    raise ConnectionError(f"Another request for {key} was under way: {error}") from error
                if status != 412:
                    raise
                return False
        return True

    def has_conditional_writes(self, key: str) -> bool:
        """Return whether the store refuses to create an existing object again. If not, the object is emptied."""
        client = self.access.client(self.attempts)
        with aws_errors():
            try:
                client.put_object(Bucket=self.access.bucket, Key=key, IfNoneMatch="*", **self.access.for_writing())
            except client.exceptions.ClientError as error:
                if (status := error.response["ResponseMetadata"]["HTTPStatusCode"]) not in (412, 501):
                    raise
                return bool(status == 412)
        return False

    def open(self, key: str, size: int | None = None) -> io.RawIOBase:
        if size is None:
            size = self._request("head_object", Key=key, **self.access.for_reading())["ContentLength"]
        return _ObjectReader(self, key, size)

    def read(self, key: str, span: range | None = None) -> bytes:
        wanted = {"Range": f"bytes={span.start}-{span.stop - 1}"} if span else {}
        with aws_errors():
            return bytes(self._request("get_object", Key=key, **wanted, **self.access.for_reading())["Body"].read())

    def _upload_in_parts(self, key: str, file: IO[bytes], encryption: dict[str, str]) -> None:
        upload = {"Key": key, "UploadId": self._request("create_multipart_upload", Key=key, **encryption)["UploadId"]}
        customer_key, parts = self.access.for_reading(), list[dict[str, Any]]()

        def send(number: int, body: bytes) -> dict[str, Any]:
            sent = self._request("upload_part", PartNumber=number, Body=body, **upload, **customer_key)
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            with ThreadPoolExecutor(_PARTS_AT_A_TIME) as pool:
                while bodies := [body for _ in range(_PARTS_AT_A_TIME) if (body := file.read(_PART_BYTES))]:
                    parts += pool.map(send, range(len(parts) + 1, len(parts) + 1 + len(bodies)), bodies)
            self._request("complete_multipart_upload", MultipartUpload={"Parts": parts}, **upload, **customer_key)
        except OSError:
            with suppress(OSError):
                self._request("abort_multipart_upload", **upload)
            raise

    def _keys(self, prefix: str) -> Iterator[str]:
        return (entry["Key"] for page in self._pages(prefix) for entry in page.get("Contents", ()))

    def _pages(self, prefix: str, **more: str) -> Iterator[Any]:
        while True:
            yield (page := self._request("list_objects_v2", Prefix=prefix, **more))
            if not page.get("IsTruncated"):
                return
            more["ContinuationToken"] = page["NextContinuationToken"]

    def _request(self, operation: str, **arguments: Any) -> Any:
        with aws_errors():
            return getattr(self.access.client(self.attempts), operation)(Bucket=self.access.bucket, **arguments)


class _ObjectReader(io.RawIOBase):
    """An object as a seekable file. Each read is one ranged request."""

    def __init__(self, bucket: Bucket, key: str, size: int) -> None:
        self._bucket, self._key, self._size, self._offset = bucket, key, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}[whence]
        return self._offset

    def read(self, size: int = -1) -> bytes:
        span = range(self._offset, self._size if size < 0 else min(self._offset + size, self._size))
        content = self._bucket.read(self._key, span) if span else b""
        self._offset += len(content)
        return content


def _prefix(folder: str) -> str:
    return folder and f"{folder}/"
