"""Downloads of network files, from an HTTP server on localhost."""

import functools
import http.server
import threading
from pathlib import Path

import pytest
from fixtures.sumo_networks import needs_sumo

import reticent
from reticent.tasks.signals import downloads
from reticent.tasks.signals.downloads import RemoteFile, fetch_file

pytestmark = needs_sumo
CONTENT = "hello\n"
CONTENT_SHA256 = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03"
CONTENT_GIT_BLOB_ID = "ce013625030ba8dba906f756967f9e9ca394464a"


@pytest.mark.parametrize("digest", [CONTENT_SHA256, CONTENT_GIT_BLOB_ID])
def test_fetch_file_caches_download_only_if_digest_matches(digest, tmp_path, monkeypatch):
    remote_file = RemoteFile("city.net.xml", digest)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        monkeypatch.setattr(downloads, "BASE_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(downloads, "make_cache_directory", lambda: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(reticent.UsageError, match=r"404.*--net PATH"):
            fetch_file(remote_file, "--net")
        (tmp_path / "city.net.xml").write_text("corrupted\n")
        with pytest.raises(reticent.UsageError, match="its hash is not"):
            fetch_file(remote_file, "--net")
        (tmp_path / "city.net.xml").write_text(CONTENT)
        cached_path = fetch_file(remote_file, "--net")
        server.shutdown()
    assert Path(cached_path).read_text() == CONTENT
    assert fetch_file(remote_file, "--net") == cached_path
