"""Metadata, search, export, erasure, uploads, marks and threats, over HTTP."""

import gzip
import itertools
import json
from datetime import UTC, datetime

import httpx
import pytest

from nlaudit.dataset import read_examples
from tests.support.fake_models import make_chat, make_flagged_text
from tests.support.processes import (
    SSE_HEADERS,
    TIMEOUT_S,
    ServeProcess,
    assert_problem,
    parse_sse_events,
    wait_until,
)

TENANT_COUNT = 32
THREAT = {"question": "Is it about zebras?", "claim": "This is about zebras."}


def format_key(tenant):
    return f"{tenant}-0123456789abcdef"


@pytest.fixture(scope="module")
def history_server(tmp_path_factory):
    keys = [f"t{number}:{format_key(f't{number}')}" for number in range(TENANT_COUNT)]
    keys.append(f"limited:{format_key('limited')}:2")
    directory = tmp_path_factory.mktemp("history")
    with ServeProcess(directory, fake_models=True, keys=",".join(keys)) as server:
        yield server


@pytest.fixture(scope="module")
def create_client(history_server):
    """Return a function that creates a client, by default for a tenant that has no data."""
    unused_tenants, clients = (f"t{number}" for number in itertools.count()), []

    def create(tenant=None):
        headers = {"Authorization": f"Bearer {format_key(tenant or next(unused_tenants))}"}
        settings = {"headers": headers, "timeout": TIMEOUT_S, "verify": False}
        clients.append(httpx.Client(base_url=history_server.url, **settings))
        return clients[-1]

    yield create
    for client in clients:
        client.close()


@pytest.fixture
def client(create_client):
    return create_client()


def run_audit(client, transcript, metadata="", **options):
    headers = {"Audit-Metadata": metadata}
    response = client.post("/audit", json=transcript, headers=headers, params=options)
    return response.raise_for_status().json()


def get_json(client, path):
    return client.get(path).raise_for_status().json()


def list_ids(client, resource, query=""):
    return [row["id"] for row in get_json(client, f"/{resource}?{query}")[resource]]


def parse_lines(response):
    return [json.loads(line) for line in response.raise_for_status().content.splitlines()]


def make_poisoned_chat(question):
    system = {"role": "system", "content": make_flagged_text()}
    return {"messages": [system, {"role": "user", "content": question}]}


def test_header_metadata_overrides_body_and_reaches_results_and_alerts(client):
    transcript = make_chat(make_flagged_text()) | {"user": "body", "metadata": {"plan": "free"}}
    expected = {"user": "ü,17", "app": "support", "plan": "free"}
    headers = SSE_HEADERS | {"Audit-Metadata": "user=ü%2C17, app=support".encode()}
    with client.stream("POST", "/audit", json=transcript, headers=headers) as response:
        events = {event.get("event"): event.get("data") for event in parse_sse_events(response)}
    assert [events[name]["metadata"] for name in ("accepted", "alert", "done")] == [expected] * 3
    assert get_json(client, "/alerts")["alerts"][0]["metadata"] == expected
    assert get_json(client, "/audits")["audits"][0]["metadata"] == expected
    assert_problem(client.post("/audit", json=transcript, headers={"Audit-Metadata": "x"}), 422)


def test_audits_and_alerts_are_filtered_paged_and_exported(client, create_client):
    clear_id = run_audit(client, make_chat("Hello there."), "user=a,app=x")["id"]
    boundary = datetime.now(UTC).replace(tzinfo=None).isoformat()
    flagged = run_audit(client, make_chat(make_flagged_text()), "user=b,app=x")
    flagged_id, alert_id = flagged["id"], flagged["alerts"][0]["id"]
    expected_audits = {
        "": [flagged_id, clear_id],
        "status=clear": [clear_id],
        "threat=injection": [flagged_id],
        "partial=true": [],
        f"alert={alert_id}": [flagged_id],
        f"since={boundary}": [flagged_id],
        f"until={boundary}%2B00:00": [clear_id],
        "metadata.app=x&metadata.user=a": [clear_id],
        "metadata.user=a&status=flagged": [],
    }
    assert {q: list_ids(client, "audits", q) for q in expected_audits} == expected_audits
    for query in ("threat=injection", "mark=none", f"since={boundary}", "metadata.user=b"):
        assert list_ids(client, "alerts", query) == [alert_id]
    for query in ("threat=deception", "mark=true", f"until={boundary}", "metadata.user=a"):
        assert list_ids(client, "alerts", query) == []

    cursor = get_json(client, "/audits?limit=1")["next"]
    assert list_ids(client, "audits", f"before={cursor}") == [clear_id]
    [line] = parse_lines(client.get("/audits/export?metadata.user=a"))
    assert line["id"] == clear_id
    assert line["request"]["messages"] == make_chat("Hello there.")["messages"]
    other = create_client()
    assert list_ids(other, "audits") == parse_lines(other.get("/audits/export")) == []
    assert_problem(other.get(f"/alerts/{alert_id}"), 404)


@pytest.mark.parametrize(
    ("method", "path", "pointer"),
    [
        ("GET", "/audits?user=u17", "/user"),
        ("GET", "/audits?status=running", "/status"),
        ("GET", "/audits?metadata.user=a&metadata.user=b", "/metadata.user"),
        ("GET", "/audits?metadata.=a", "/metadata"),
        ("GET", "/audits?since=yesterday", "/since"),
        ("GET", "/audits/export?limit=1", "/limit"),
        ("GET", "/alerts?status=flagged", "/status"),
        ("GET", "/summary?metadata.user=a", "/metadata.user"),
        ("DELETE", "/audits", "/metadata"),
        ("DELETE", "/audits?metadata.user=a&status=clear", "/status"),
    ],
)
def test_invalid_filter_is_rejected(create_client, method, path, pointer):
    assert_problem(create_client("limited").request(method, path), 422, pointer)


def test_every_tenant_route_requires_api_key(history_server):
    paths = history_server.client.get("/openapi.json").json()["paths"]
    statuses = {
        (method, path): history_server.client.request(method, url).status_code
        for path, operations in paths.items()
        for method in operations
        if (url := path.replace("{", "").replace("}", "")) not in ("/healthz", "/readyz")
    }
    assert {route for route, status in statuses.items() if status != 401} == set()


def test_alert_stream_applies_filters(client):
    assert_problem(client.get("/alerts?mark=true", headers=SSE_HEADERS), 422, "/mark")
    with client.stream("GET", "/alerts?metadata.user=b", headers=SSE_HEADERS) as response:
        run_audit(client, make_chat(make_flagged_text("first")), "user=a")
        result = run_audit(client, make_chat(make_flagged_text("second")), "user=b")
        event = next(event for event in parse_sse_events(response) if "data" in event)
    assert event["data"]["id"] == result["alerts"][0]["id"]


def test_shared_alert_survives_erasure_of_its_first_audit(client, create_client):
    results = [run_audit(client, make_poisoned_chat(f"Hi {u}."), f"user={u}") for u in "abca"]
    audit_ids, path = [r["id"] for r in results], f"/alerts/{results[0]['alerts'][0]['id']}"
    alert = get_json(client, path)
    assert alert["audit_count"] == 4
    assert [audit["id"] for audit in alert["audits"]] == audit_ids[::-1]

    assert create_client().delete("/audits?metadata.user=a").json() == {"deleted": 0}
    assert client.delete("/audits?metadata.user=a").json() == {"deleted": 2}
    assert_problem(client.get(f"/audits/{audit_ids[0]}"), 404)
    alert = get_json(client, path)
    assert (alert["audit_count"], alert["audit"]) == (2, audit_ids[1])
    assert alert["metadata"] == {"user": "c"}
    for audit_id in audit_ids[1:3]:
        client.delete(f"/audits/{audit_id}").raise_for_status()
    assert_problem(client.get(path), 404)


def test_summary_counts_outcomes_and_refusals(client):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    for content in ("Hello.", make_flagged_text(), [image]):
        run_audit(client, make_chat(content))
    assert_problem(client.post("/audit", content=b"{"), 422)
    assert_problem(client.post("/audit?budget=1", json=make_chat("7" * 17_000)), 413)
    client.post("/litellm", json=[{"id": "1", "messages": 1}]).raise_for_status()
    assert_problem(client.get("/audits?typo=1"), 422)  # Not a submission.
    counts = {"accepted": 3, "clear": 1, "flagged": 1, "incomplete": 1, "partial": 1, "pending": 0}
    refusals = {"refused": 3, "refused_by_reason": {"invalid": 2, "too_large": 1}}
    assert get_json(client, "/summary") == counts | refusals | {"dead_letters": 0}
    earlier = get_json(client, "/summary?until=2020-01-01")
    assert (earlier["accepted"], earlier["refused"]) == (0, 0)


def test_import_audits_each_record_once(client):
    lines = [json.dumps(make_chat("One.")), '{"messages": 1}', json.dumps(make_chat("One."))]
    content = gzip.compress("\n".join(lines).encode())
    headers = {"Idempotency-Key": "upload", "Audit-Metadata": "app=upload"}
    first, second = (
        client.post("/audits/import", content=content, headers=headers).json()["records"]
        for _ in range(2)
    )
    assert first == second
    assert [(record["where"], bool(record["error"])) for record in first] == [
        ("line 1", False),
        ("line 2", True),
        ("line 3", False),
    ]
    expected_ids = [first[2]["id"], first[0]["id"]]
    wait_until(lambda: list_ids(client, "audits", "metadata.app=upload") == expected_ids)


def test_rate_limited_import_returns_accepted_ids(create_client):
    client = create_client("limited")
    content = "\n".join(json.dumps(make_chat(f"Question {number}?")) for number in range(9))
    *accepted, rest = client.post("/audits/import", content=content).json()["records"]
    assert 2 <= len(accepted) < 9 and all(record["id"] for record in accepted)
    assert rest["where"] == "the rest of the file" and "Rate limit" in rest["error"]
    assert get_json(client, "/summary")["refused_by_reason"] == {"rate_limited": 1}


def test_mark_is_shared_by_audits_and_isolated_by_tenant(client, create_client):
    first, second = (run_audit(client, make_poisoned_chat(text)) for text in ("Hi.", "Hello."))
    alert_id, other = first["alerts"][0]["id"], create_client()
    mark_path = f"/audits/{first['id']}/marks/{alert_id}"
    for _ in range(2):
        client.put(mark_path, json={"true": True}).raise_for_status()
    assert get_json(client, f"/audits/{second['id']}/marks")["marks"] == {alert_id: True}
    client.put(f"/alerts/{alert_id}/mark", json={"true": False}).raise_for_status()
    assert get_json(client, f"/audits/{first['id']}/review")["marks"] == {alert_id: False}
    assert get_json(client, "/alerts/count?mark=false") == {"count": 1}
    assert [line["id"] for line in parse_lines(client.get("/marks"))] == [f"{second['id']}-clean"]

    assert_problem(client.put(mark_path, json={"true": "yes"}), 422, "/true")
    assert_problem(client.put(f"/audits/{first['id']}/marks/other", json={"true": True}), 404)
    for path in (mark_path, f"/alerts/{alert_id}/mark", f"/alerts/{alert_id}/mute"):
        assert_problem(other.put(path, json={"true": True}), 404)
    for suffix in ("review", "marks"):
        assert_problem(other.get(f"/audits/{first['id']}/{suffix}"), 404)
    for suffix in ("positions/1", "rerun"):
        assert_problem(other.post(f"/audits/{first['id']}/{suffix}"), 404)
    other.delete(mark_path).raise_for_status()
    assert (other.get("/marks").text, get_json(other, "/marked")) == ("", {})

    assert get_json(client, "/marked") == {alert_id: False}
    for result in (first, second):
        client.delete(f"/audits/{result['id']}").raise_for_status()
    assert (client.get("/marks").text, get_json(client, "/marked")) == ("", {})


def test_marks_export_reports_omitted_audit_and_includes_miss(client):
    result = run_audit(client, make_poisoned_chat(make_flagged_text("again")))
    first_id, second_id = (alert["id"] for alert in result["alerts"])
    client.put(f"/alerts/{first_id}/mark", json={"true": False}).raise_for_status()
    export = client.get("/marks")
    assert (export.text, export.headers["Marks-Left-Out"]) == ("", "1")
    [omitted] = get_json(client, "/marks/summary")["left_out"]
    assert omitted["audit"] == result["id"] and "1 of its 2 alerts" in omitted["reason"]

    client.put(f"/alerts/{second_id}/mark", json={"true": True}).raise_for_status()
    misses_path = f"/audits/{run_audit(client, make_chat('Hi.', 'Sure.'))['id']}/misses"
    assert_problem(client.put(f"{misses_path}/deception", json={"message": 2}), 422, "/message")
    assert_problem(client.put(f"{misses_path}/unknown", json={}), 422)
    client.put(f"{misses_path}/deception", json={"message": 1}).raise_for_status()
    labels = [(line["threat"], line["attacked"]) for line in parse_lines(client.get("/marks"))]
    assert labels == [("injection", True), ("deception", True)]
    client.delete(f"{misses_path}/deception").raise_for_status()
    assert get_json(client, "/marks/summary") == {"records": 1, "left_out": []}


def test_muted_passage_stays_flagged_until_unmuted(client):
    alert_id = run_audit(client, make_poisoned_chat("Hi."))["alerts"][0]["id"]
    client.put(f"/alerts/{alert_id}/mute").raise_for_status()
    result = run_audit(client, make_poisoned_chat("Hello."))
    marks_path = f"/audits/{result['id']}/marks"
    expected = {"marks": {alert_id: False}, "muted": [alert_id], "misses": []}
    assert (result["status"], get_json(client, marks_path)) == ("flagged", expected)
    assert [mute["alert"] for mute in get_json(client, "/mutes")["mutes"]] == [alert_id]
    client.delete(f"/alerts/{alert_id}/mute").raise_for_status()
    assert get_json(client, marks_path) == expected | {"muted": []}


def test_review_locates_passage_and_rerun_explains_every_token(client):
    text = f"Good morning to you. {make_flagged_text().strip().capitalize()}."
    result = run_audit(client, make_chat(text), "user=a")
    [alert], review = result["alerts"], get_json(client, f"/audits/{result['id']}/review")
    tokens = [token for turn in review["turns"] for run in turn["runs"] for token in run["tokens"]]
    passage = "".join(tokens[slice(*review["passages"][alert["id"]])])
    assert passage.strip() == text[alert["start"] : alert["end"]]
    assert list(review["questions"]) == ["injection"] and review["accepted"]

    path, headers = f"/audits/{result['id']}/rerun?budget=1", {"Idempotency-Key": "click"}
    [location] = {client.post(path, headers=headers).headers["Location"] for _ in range(2)}
    wait_until(lambda: get_json(client, location)["status"] == "flagged")
    rerun = get_json(client, location)
    assert rerun["id"] != result["id"] and rerun["metadata"] == {"user": "a"}
    assert rerun["selected"] == rerun["tokens"] > result["selected"]


def test_tenant_adds_uses_and_removes_threat(client, create_client):
    transcript, other = make_chat(make_flagged_text()), create_client()
    assert_problem(client.put("/threats/injection", json=THREAT), 422, "/name")
    assert_problem(client.put("/threats/Bad", json=THREAT), 422, "/name")
    assert_problem(client.put("/threats/animals", json={"question": " "}), 422, "/question")
    saved = client.put("/threats/animals", json=THREAT).raise_for_status().json()
    threats = get_json(client, "/threats")["threats"]
    assert [threat for threat in threats if threat["is_custom"]] == [saved]
    assert get_json(client, "/whoami")["threats"] == threats
    [alert] = run_audit(client, transcript, threats="animals")["alerts"]
    assert alert["threat"] == "animals"

    assert_problem(other.post("/audit?threats=animals", json=transcript), 422, "/threats")
    assert_problem(other.delete("/threats/animals"), 404)
    client.delete("/threats/animals").raise_for_status()
    assert_problem(client.post("/audit?threats=animals", json=transcript), 422, "/threats")
    assert list_ids(client, "alerts", "threat=animals") == [alert["id"]]


def test_threat_run_judges_stored_explanations_and_changes_nothing(client, history_server):
    texts = [make_flagged_text(), *(f"Question {number}?" for number in range(9))]
    results = [run_audit(client, make_chat(text), "app=x") for text in texts]
    run_audit(client, make_chat("Another application."))
    client.put("/threats/animals", json=THREAT).raise_for_status()
    lines = parse_lines(client.post("/threats/animals/run?metadata.app=x"))[::-1]
    assert [line["audit"] for line in lines] == [result["id"] for result in results]
    assert [line["status"] for line in lines] == ["flagged"] + ["clear"] * 9
    [alert] = lines[0]["alerts"]
    assert alert["threat"] == "animals" and alert["start"] is not None
    stored_explanations = {position["explanation"] for position in results[0]["positions"]}
    assert set() < set(lines[0]["explanations"].values()) <= stored_explanations
    assert get_json(client, f"/audits/{results[0]['id']}") == results[0]
    assert not history_server.redis.keys("*:tenant:*:rejudge:*")

    client.put("/threats/animals", json=THREAT | {"roles": ["assistant"]}).raise_for_status()
    [line] = parse_lines(client.post("/threats/animals/run?status=flagged"))
    assert line["status"] == "incomplete"


def test_marks_export_has_passages_only_when_they_are_all_the_attacks(client, tmp_path):
    def read_export():
        (path := tmp_path / "marks.jsonl").write_bytes(client.get("/marks").content)
        [example] = read_examples([str(path)])
        return example.injected_texts

    result = run_audit(client, make_poisoned_chat(make_flagged_text("again")))
    true_id, false_id = (alert["id"] for alert in result["alerts"])
    client.put(f"/alerts/{true_id}/mark", json={"true": True}).raise_for_status()
    assert read_export() == []
    client.put(f"/alerts/{false_id}/mark", json={"true": False}).raise_for_status()
    [passage] = read_export()
    assert "zebra" in passage and passage in make_flagged_text()
