"""A real S3 server on loopback, behind a proxy that fails when it is told to. No client looks anywhere else."""

import http.client
import json
import logging
import os
import time
import uuid
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import pytest

READ_TIMEOUT = 1


class FaultyProxy(BaseHTTPRequestHandler):
    """``server.fault(method, path)`` gives None, ``"error"``, ``"stall"``, ``"cut"`` or ``"garble"``."""

    protocol_version = "HTTP/1.1"

    def forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        fault, self.close_connection = self.server.fault(self.command, self.path), True
        if fault == "stall":
            time.sleep(READ_TIMEOUT + 0.5)
            return
        if fault == "error":
            self.send_error(503)
            return
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, sent, dict(self.headers))
            answer = connection.getresponse()
            body = answer.read()
        if fault == "garble":
            body = body[::-1]
        with suppress(ConnectionError):
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if not name.lower().startswith("x-amz-checksum"):  # Many servers send none.
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def proxy():
    pytest.importorskip("s3fs")
    moto = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), FaultyProxy) as server:
        server.behind = moto.get_host_and_port()[1]
        Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
    moto.stop()


@pytest.fixture
def s3(proxy, tmp_path, monkeypatch):
    """An empty bucket and an empty cache. `direct` reaches the bucket without the proxy."""
    import s3fs

    from batchspec.data.remote import urls

    monkeypatch.chdir(tmp_path)
    for name, value in {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BATCHSPEC_CACHE": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(urls, "_PAUSES", (0, 0, 0))
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    proxy.fault, proxy.requests = lambda method, path: None, []

    def options(port, **config):
        return {
            "endpoint_url": f"http://127.0.0.1:{port}",
            "key": "made-up-key",
            "secret": "made-up-secret",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"proxies": {}, "retries": {"total_max_attempts": 1}, **config},
        }

    name, direct = uuid.uuid4().hex, s3fs.S3FileSystem(use_listings_cache=False, **options(proxy.behind))
    direct.mkdir(name)
    return SimpleNamespace(
        url=f"s3://{name}",
        options=options(proxy.server_port),
        impatient=options(proxy.server_port, read_timeout=READ_TIMEOUT),
        flags=["--storage-options", json.dumps(options(proxy.server_port))],
        direct=direct,
        proxy=proxy,
    )
