"""Every store keeps the same promises behind `Folder`."""

import pickle

import pytest

from lakeflow_cdc.model.errors import ConfigError
from lakeflow_cdc.storage.folder import STORES, Folder
from lakeflow_cdc.storage.s3.access import S3Access
from tests.support.aws import mock_aws


@pytest.fixture
def on_disk(tmp_path):
    return Folder(str(tmp_path / "lake"))


@pytest.fixture
def on_s3(monkeypatch):
    with mock_aws(monkeypatch) as aws:
        yield Folder(f"s3a://{aws.bucket}/lake", S3Access.of(aws.conf(), aws.bucket))


@pytest.fixture(params=STORES)
def folder(request):
    return request.getfixturevalue({"": "on_disk", "s3a://": "on_s3"}[request.param])


def fill(folder):
    (folder / "sub").make()
    for name in ("b", "a", "sub/c"):
        with folder.create_file(name) as file:
            file.write(b"0123")


def test_listing(folder):
    assert folder.names() == []
    assert list(folder.names_after("")) == []
    fill(folder)
    assert sorted(folder.names()) == ["a", "b", "sub"]
    assert sorted(folder.names_after("a")) == ["b", "sub"]
    assert [name for name, _ in folder.dated_files()] == ["a", "b"]
    assert [name for name, _ in folder.dated_files(within=lambda _: True)] == ["a", "b", "sub/c"]
    assert folder.missing(["a", "c", "sub/c", "sub/d"]) == {"c", "sub/d"}


def test_reading(folder):
    fill(folder)
    assert pickle.loads(pickle.dumps(folder)).read_file("a") == b"0123"
    assert folder.read_file("a", range(2, 100)) == b"23"
    with folder.open_file("sub/c") as file:
        assert file.read() == b"0123"
    with pytest.raises(FileNotFoundError):
        folder.read_file("absent")


def test_atomic_writes_leave_no_other_file(folder):
    folder.make()
    assert folder.create_if_absent("a", b"first")
    assert not folder.create_if_absent("a", b"second")
    assert folder.read_file("a") == b"first"
    folder.replace_file("a", b"third")
    assert folder.read_file("a") == b"third"
    assert folder.names() == ["a"]


@pytest.mark.parametrize("removal", [Folder.remove, Folder.discard])
def test_deleting(folder, removal):
    fill(folder)
    folder.delete_files(["a", "absent"])
    assert sorted(folder.names()) == ["b", "sub"]
    for _ in range(2):
        removal(folder)
        assert folder.names() == []


def test_checks_pass_and_leave_no_file(folder):
    assert folder.problems("state") == []
    assert folder.write_error() is None
    assert folder.names() == []


@pytest.mark.parametrize("location", ["gs://bucket/lake", "abfss://container@account/lake"])
def test_unknown_scheme_is_not_taken_for_a_disk(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert not Folder(location).is_local
    with pytest.raises(ConfigError, match="is not supported"):
        Folder(location).make()
    assert list(tmp_path.iterdir()) == []
