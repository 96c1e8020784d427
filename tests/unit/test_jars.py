import hashlib
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest

from lakeflow_cdc import LakeflowError
from lakeflow_cdc.local import conda, jars, java

WANTED = {"org.example:thing:1.0": hashlib.sha256(b"classes").hexdigest()}


@pytest.fixture
def origin(tmp_path, monkeypatch):
    monkeypatch.setenv("LAKEFLOW_CDC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("LAKEFLOW_CDC_JARS", str(tmp_path / "origin"))
    (tmp_path / "origin" / "org/example/thing/1.0").mkdir(parents=True)
    return tmp_path / "origin"


@pytest.mark.parametrize("place", ["thing-1.0.jar", "org/example/thing/1.0/thing-1.0.jar"])
def test_jar_comes_from_a_folder_once(origin, place):
    (origin / place).write_bytes(b"classes")
    (cached,) = jars.fetch(WANTED)
    (origin / place).unlink()
    assert (jars.fetch(WANTED), cached.read_bytes()) == ([cached], b"classes")


def test_jar_comes_from_a_mirror(origin, monkeypatch):
    (origin / "org/example/thing/1.0/thing-1.0.jar").write_bytes(b"classes")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=origin)) as mirror:
        Thread(target=mirror.handle_request, daemon=True).start()
        monkeypatch.setenv("LAKEFLOW_CDC_JARS", f"http://127.0.0.1:{mirror.server_port}/")
        assert [path.read_bytes() for path in jars.fetch(WANTED)] == [b"classes"]


def test_jar_with_another_checksum_never_enters_the_cache(origin):
    (origin / "thing-1.0.jar").write_bytes(b"tampered")
    with pytest.raises(LakeflowError, match="checksum is wrong"):
        jars.fetch(WANTED)
    assert list((origin.parent / "cache" / "jars").iterdir()) == []


def test_old_java_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "java").write_text("#!/bin/sh\necho 'java.home = /old\njava.specification.version = 1.8' >&2\n")
    (tmp_path / "java").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("JAVA_HOME", str(tmp_path / "absent"))
    monkeypatch.setattr(conda, "installed", lambda package, _version: tmp_path / package)
    assert java.java_home().is_relative_to(tmp_path / "openjdk")


@pytest.mark.slow
def test_fetched_java_runs(monkeypatch):
    monkeypatch.setattr(java.shutil, "which", lambda _: None)
    monkeypatch.delenv("JAVA_HOME", raising=False)
    home = java.java_home()
    assert java._home_if_recent(str(home / "bin" / "java")) == home
