"""Limits on connections and request bodies, on real sockets."""

import contextlib
import gzip
import json
import random
import resource
import socket

import psutil
import pytest

from nlaudit.transcript import MAX_BYTES
from tests.support.fake_models import make_chat
from tests.support.processes import SSE_HEADERS, TIMEOUT_S, ServeProcess, assert_problem, wait_until

KEY, OTHER_KEY = "key-0123456789abcdef", "other-0123456789abcdef"
CHAT = json.dumps(make_chat("Hello.")).encode()
GZIP_HEADERS = {"Content-Encoding": "gzip"}
MAX_CONNECTIONS = 20


def create_gateway(directory, **settings):
    keys = f"a:{KEY},b:{OTHER_KEY}"
    server = ServeProcess(directory, ["gateway"], fake_models=True, keys=keys, **settings)
    server.client.headers.update({"Authorization": f"Bearer {KEY}", "Prefer": "respond-async"})
    server.client.headers["Connection"] = "close"
    return server


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """No timeout expires during a test."""
    settings = {"max_connections": MAX_CONNECTIONS, "max_in_flight_mb": 9, "idle_timeout_s": 3600}
    with create_gateway(tmp_path_factory.mktemp("limits"), **settings) as server:
        yield server


@pytest.fixture(scope="module")
def short_timeout_gateway(tmp_path_factory):
    settings = {"idle_timeout_s": 1, "ping_s": 3}
    with create_gateway(tmp_path_factory.mktemp("timeouts"), **settings) as server:
        yield server


@pytest.fixture
def connect():
    """Return a function that opens a connection to a server and sends `data`."""
    with contextlib.ExitStack() as stack:

        def open_connection(server, data=b""):
            connection = socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S)
            stack.enter_context(connection).sendall(data)
            return connection

        yield open_connection


def format_head(request_line, *headers):
    lines = [f"{request_line} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {KEY}"]
    return "\r\n".join([*lines, *headers, "\r\n"]).encode()


def read_until_closed(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(65_536):
            received += chunk
    return received


def count_open_files(server):
    return psutil.Process(server.process.pid).num_fds()


@pytest.mark.parametrize("seed", range(3))
def test_gzip_body_equals_plain_body_however_it_is_chunked(gateway, seed):
    rng = random.Random(seed)
    body = CHAT + b" " * rng.choice([0, 2**18 - len(CHAT), 700_000])
    compressed, size = gzip.compress(body), rng.randrange(1, 50)
    chunks = (compressed[start : start + size] for start in range(0, len(compressed), size))
    headers = {"Idempotency-Key": f"gzip-{seed}"}
    first = gateway.client.post("/audit", content=body, headers=headers)
    second = gateway.client.post("/audit", content=chunks, headers=headers | GZIP_HEADERS)
    assert second.raise_for_status().json()["id"] == first.json()["id"]


def test_invalid_or_oversized_encoding_is_rejected(gateway):
    def post(content, headers=GZIP_HEADERS):
        return gateway.client.post("/audit", content=content, headers=headers)

    compressed = gzip.compress(CHAT)
    for content in (CHAT, b"", compressed[:-1], compressed * 2, compressed[:-4] + b"\0\1\2\3"):
        assert_problem(post(content), 400)
    assert_problem(post(CHAT, {"Content-Encoding": "br"}), 415)
    assert f"{MAX_BYTES:,}" in assert_problem(post(gzip.compress(bytes(2**25))), 413)["detail"]


def test_stalled_upload_blocks_only_large_bodies_and_is_released(gateway, connect):
    large_body = CHAT + b" " * 2**21
    head = format_head("POST /litellm", f"Content-Length: {9 * 2**20}")
    stalled = connect(gateway, head + b" " * (9 * 2**20 - 1))
    probe = format_head("POST /audit", "Content-Length: 10", "Expect: 100-continue")

    def get_probe_status():
        with connect(gateway, probe) as connection:
            return connection.recv(12)[-3:]

    wait_until(lambda: get_probe_status() == b"503")
    other = {"Authorization": f"Bearer {OTHER_KEY}"}
    assert gateway.client.post("/audit", content=CHAT, headers=other).status_code == 202
    refused = gateway.client.post(
        "/audit", content=gzip.compress(large_body), headers=other | GZIP_HEADERS
    )
    assert "max_in_flight_mb=9" in assert_problem(refused, 503)["detail"]
    stalled.close()
    wait_until(lambda: get_probe_status() == b"100")
    for _ in range(5):  # More than the limit in total: each request must release its bytes.
        assert gateway.client.post("/audit", content=large_body).status_code == 202


def test_idle_connections_are_evicted_before_streams(gateway, connect):
    stream = connect(gateway, format_head("GET /alerts", "Accept: text/event-stream"))
    assert stream.recv(12) == b"HTTP/1.1 200"
    idle = [connect(gateway) for _ in range(MAX_CONNECTIONS * 3)]
    assert gateway.client.get("/healthz").is_success
    assert {read_until_closed(connection) for connection in idle[:-MAX_CONNECTIONS]} == {b""}
    stream.setblocking(False)
    with pytest.raises(BlockingIOError):
        read_until_closed(stream)


def test_oversized_headers_are_rejected(gateway, connect):
    connection = connect(gateway, b"GET /healthz HTTP/1.1\r\nPadding: " + b"x" * 66_000)
    assert connection.recv(12) == b"HTTP/1.1 431"


def test_tenant_leaves_connections_for_others_until_none_is_idle(gateway, connect):
    head = format_head("GET /alerts", "Accept: text/event-stream")
    statuses = [connect(gateway, head).recv(12)[-3:] for _ in range(MAX_CONNECTIONS)]
    assert statuses == [b"200"] * 16 + [b"429"] * 4
    for _ in range(4):
        other_head = head.replace(KEY.encode(), OTHER_KEY.encode())
        assert connect(gateway, other_head).recv(12) == b"HTTP/1.1 200"
    assert read_until_closed(connect(gateway)).startswith(b"HTTP/1.1 503")


def test_gateway_survives_more_connections_than_file_descriptors(tmp_path, connect):
    with create_gateway(tmp_path, max_connections=100) as server:
        psutil.Process(server.process.pid).rlimit(resource.RLIMIT_NOFILE, (300, 300))
        for _ in range(600):
            connect(server)
        assert server.client.post("/audit", content=CHAT).status_code == 202
        assert count_open_files(server) < 200
        wait_until(lambda: server.get_log_records("connection_limit"))


def test_idle_and_stalled_requests_time_out_but_streams_do_not(short_timeout_gateway, connect):
    server = short_timeout_gateway
    with server.client.stream("GET", "/alerts", headers=SSE_HEADERS) as stream:
        silent, partial_head = connect(server), connect(server, b"GET /healthz HT")
        keep_alive = connect(server, format_head("GET /healthz"))
        partial_body = connect(server, format_head("POST /audit", "Content-Length: 9") + b"{")
        assert read_until_closed(silent) == read_until_closed(partial_head) == b""
        assert read_until_closed(keep_alive).startswith(b"HTTP/1.1 200")
        assert read_until_closed(partial_body).startswith(b"HTTP/1.1 408")
        assert ": ping" in stream.iter_lines()
    assert server.client.get("/summary").json()["refused_by_reason"] == {"interrupted": 1}


@pytest.mark.parametrize(
    "prefix",
    [b"GET /healthz HTTP/1.1\r\nPadding: ", format_head("POST /audit", "Content-Length: 99999")],
    ids=["head", "body"],
)
def test_trickled_request_times_out(short_timeout_gateway, connect, prefix):
    connection = connect(short_timeout_gateway, prefix)
    with pytest.raises(ConnectionError):
        wait_until(lambda: not connection.send(b" "))


def test_client_that_stops_reading_is_disconnected(short_timeout_gateway, connect):
    server = short_timeout_gateway
    connection = connect(server, b"GET /openapi.json HTTP/1.1\r\nHost: localhost\r\n\r\n" * 300)
    assert connection.recv(12) == b"HTTP/1.1 200"
    process, address = psutil.Process(server.process.pid), connection.getsockname()
    wait_until(lambda: all(peer.raddr != address for peer in process.net_connections()))
    assert read_until_closed(connection).count(b"HTTP/1.1 200") < 299
