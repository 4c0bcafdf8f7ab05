"""Downloading and caching the files that a config specifies by URL."""

import http.server
import threading
from functools import partial

import pytest
import torch

from rawdet import RawError
from rawdet.d2.checkpoint.loading import read_checkpoint
from rawdet.d2.config import load_config


def test_download_rejects_parent_segment_in_url(monkeypatch):
    requested_urls = []
    monkeypatch.setattr("rawdet.d2.file_io.PathManager.get_local_path", requested_urls.append)
    with pytest.raises(RawError, match="must not contain '..'"):
        read_checkpoint("detectron2://../../elsewhere/w.pth")
    assert not requested_urls


def test_download_cache_key_includes_host(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    urls = []
    with (
        http.server.HTTPServer(("127.0.0.1", 0), handler) as first_server,
        http.server.HTTPServer(("127.0.0.1", 0), handler) as second_server,
    ):
        for seed, server in enumerate((first_server, second_server)):
            urls.append(f"http://127.0.0.1:{server.server_port}")
            torch.save({"w": torch.tensor(seed)}, tmp_path / "w.pth")
            (tmp_path / "base.yaml").write_text(f"SEED: {seed}")
            (tmp_path / "top.yaml").write_text(f"_BASE_: {urls[-1]}/base.yaml")
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            try:
                assert read_checkpoint(f"{urls[-1]}/w.pth")["model"]["w"] == seed
                assert seed == load_config(tmp_path / "top.yaml").SEED
            finally:
                server.shutdown()
    assert read_checkpoint(f"{urls[0]}/w.pth")["model"]["w"] == 0  # cached: its server is shut down


def test_download_reuses_detectron2_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path))
    monkeypatch.setattr("urllib.request.urlretrieve", lambda *_, **__: pytest.fail("downloaded"))
    (tmp_path / "detectron2").mkdir()
    torch.save({"w": torch.tensor(7)}, tmp_path / "detectron2/w.pth")
    for prefix in ("detectron2://", "https://dl.fbaipublicfiles.com/detectron2/"):
        assert read_checkpoint(f"{prefix}w.pth")["model"]["w"] == 7
