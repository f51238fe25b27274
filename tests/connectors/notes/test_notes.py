"""Extraction of attributes from booking notes."""

import asyncio
import json
import re
import time
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orcast.charts.chart import END_OF_TIME, build_charts
from orcast.common.errors import OrcastError
from orcast.common.time import to_utc_datetime
from orcast.connectors.notes.extractor import enrich_records
from orcast.connectors.notes.prompts import extract_attributes
from orcast.connectors.notes.settings import NoteSettings, load_note_settings
from orcast.schemas.record_files import read_records, write_records
from orcast.schemas.records import SPANS
from orcast.simulator.hospital.scheduling import FIRST_DAY, simulate
from orcast.sources.records import RecordSource
from orcast.streams.client import Producer, subscribe
from tests.connectors.notes.llama_server import run_llama_server
from tests.models.preop.synthetic_clinic import make_booking
from tests.streams.harness import SETTINGS, Deployment

BOOKING = make_booking(
    procedure="R orchiopexy", note="Boy of four. Right testis lies\nin the groin.", attributes={"age": 4}
)
LONG_BOOKING = BOOKING.model_copy(update={"note": BOOKING.note + " He is well." * 900})
MALFORMED_RESPONSES = [b"", b"[]", b'{"choices": []}', b"[" * 10**5, b" " * 2 * 10**6, "no", '{"a": ']
COMPLETION = {
    "testis": {"quote": "right testis lies in the groin", "value": "inguinal"},
    "prepuce": {"quote": "The foreskin is tight", "value": "phimosis"},
    "plan": [{"quote": "orchiopexy", "value": "orchidopexy"}, {"quote": "Boy", "value": "Not a listed plan"}],
}
EXPECTED_ATTRIBUTES = {"age": 4, "note_testis": "inguinal", "note_testis@span": "note:13-43"}
EXPECTED_ATTRIBUTES |= {"note_plan": "Orchidopexy", "note_plan@span": "procedure:2-12"}


def run_extraction(config_path, bookings=(BOOKING,)):
    """Return the attributes of each enriched booking, and the progress output."""
    lines = []
    records = list(enrich_records(bookings, load_note_settings(config_path), lines.append))
    return [record.attributes for record in records], " ".join(lines)


def append_settings(server, text):
    server.config_path.write_text(server.config_path.read_text() + text)


def test_extract_command_keeps_only_values_with_a_matching_quote(orcast, server, tmp_path):
    server.response_body = f"<think>{{}}</think>Here it is:\n```json\n{json.dumps(COMPLETION)}\n```"
    write_records(tmp_path / "in.jsonl", [BOOKING, make_booking(case_id="no note")])

    orcast("notes", "extract", tmp_path / "in.jsonl", "--config", server.config_path, "--out", tmp_path / "out.jsonl")

    assert [record.attributes for record in read_records(tmp_path / "out.jsonl")] == [EXPECTED_ATTRIBUTES, {}]
    assert len(server.requests) == 1


def test_repeated_request_is_served_from_cache(server):
    server.response_body = COMPLETION

    first_attributes, _ = run_extraction(server.config_path)
    second_attributes, _ = run_extraction(server.config_path)

    assert first_attributes == second_attributes == [EXPECTED_ATTRIBUTES]
    assert len(server.requests) == 1


def test_cache_directory_is_private(server, tmp_path):
    run_extraction(server.config_path)

    assert (tmp_path / "cache/v1").stat().st_mode & 0o077 == 0


def test_changed_field_description_invalidates_cache(server):
    run_extraction(server.config_path)
    server.config_path.write_text(server.config_path.read_text().replace("the foreskin", "its state"))

    run_extraction(server.config_path)

    assert len(server.requests) == 2


def test_extraction_works_inside_running_event_loop(server):
    async def run_cell():
        return run_extraction(server.config_path)[0]

    server.response_body = COMPLETION

    assert asyncio.run(run_cell()) == [EXPECTED_ATTRIBUTES]


def test_timeout_covers_slow_response_body(server):
    server.response_body = COMPLETION
    server.seconds_per_byte = 0.01
    append_settings(server, "timeout_seconds = 0.2\n")

    _, output = run_extraction(server.config_path)

    assert "no response within 0.2 seconds" in output


@pytest.mark.parametrize(
    ("option", "unsupported_options"),
    [
        ({"reasoning_effort": "none"}, set()),
        ({"reasoning_effort": "none"}, {"chat_template_kwargs"}),
        ({"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort"}),
        ({}, {"reasoning_effort", "chat_template_kwargs"}),
    ],
)
def test_thinking_is_disabled_with_supported_option(server, option, unsupported_options):
    server.response_body = COMPLETION
    server.is_thinking = lambda request: any(request.get(name) != value for name, value in option.items())
    server.rejected_options = unsupported_options
    second_booking = BOOKING.model_copy(update={"note": BOOKING.note + " Well."})

    attributes, _ = run_extraction(server.config_path, [BOOKING, second_booking])

    assert attributes == [EXPECTED_ATTRIBUTES, EXPECTED_ATTRIBUTES]
    # The accepted option is cached, so the second booking needs one request.
    assert sum("Well." in json.dumps(request) for request in server.requests) == 1


def test_token_exhaustion_by_thinking_is_reported(server):
    server.is_thinking = lambda request: True

    _, output = run_extraction(server.config_path)

    assert "disable the model's thinking" in output


def test_completion_of_truncated_prompt_is_discarded(server):
    server.response_body = COMPLETION
    server.context_tokens = 2048

    attributes, output = run_extraction(server.config_path, [LONG_BOOKING])

    assert attributes == [BOOKING.attributes]
    assert "increase its context length" in output


def test_completion_of_truncated_prompt_is_not_cached(server):
    server.response_body = COMPLETION
    server.context_tokens = 2048
    run_extraction(server.config_path, [LONG_BOOKING])
    server.context_tokens = 4096

    attributes, _ = run_extraction(server.config_path, [LONG_BOOKING])

    assert attributes == [EXPECTED_ATTRIBUTES]


def test_extraction_is_disabled_without_notes_section(server):
    server.config_path.write_text("version = 1\n")

    assert load_note_settings(server.config_path) is load_note_settings(None) is None


@pytest.mark.parametrize(
    "endpoint", ["https://llm.invalid/v1", "http://localhost@llm.invalid", "http://127.0.0.1.invalid"]
)
def test_settings_reject_remote_host_not_in_allow_hosts(endpoint):
    with pytest.raises(ValueError, match="allow_hosts"):
        NoteSettings(endpoint=endpoint, model="m", fields={"a": "b"})


def test_settings_accept_remote_host_in_allow_hosts():
    settings = NoteSettings(
        endpoint="https://llm.invalid/v1", model="m", fields={"a": "b"}, allow_hosts=["LLM.invalid"]
    )

    assert settings.host == "llm.invalid"


@pytest.mark.parametrize("body", MALFORMED_RESPONSES, ids=len)
def test_malformed_response_leaves_booking_unchanged(server, body):
    server.response_body = body

    attributes, output = run_extraction(server.config_path, [BOOKING] * 4)

    assert attributes == [BOOKING.attributes] * 4
    assert "4 unchanged" in output


@pytest.mark.parametrize("body", MALFORMED_RESPONSES, ids=len)
def test_malformed_response_is_not_cached(server, body):
    server.response_body = body
    run_extraction(server.config_path)
    server.response_body = COMPLETION

    attributes, _ = run_extraction(server.config_path)

    assert attributes == [EXPECTED_ATTRIBUTES]


def test_unresponsive_server_times_out(server):
    server.response_gate.clear()
    append_settings(server, "timeout_seconds = 0.05\n")

    _, output = run_extraction(server.config_path)

    assert "no response within 0.05 seconds" in output


def test_three_consecutive_timeouts_abort_extraction(server):
    server.response_gate.clear()
    append_settings(server, "timeout_seconds = 0.05\n")

    with pytest.raises(OrcastError, match="3 times in a row"):
        run_extraction(server.config_path, [BOOKING] * 3)


def test_client_does_not_follow_redirect(server):
    server.status = 307

    _, output = run_extraction(server.config_path)

    assert "HTTP status 307" in output
    assert server.paths == ["/v1/chat/completions"]


def test_client_ignores_proxy_environment(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("no_proxy", "")

    run_extraction(server.config_path)

    assert server.paths == ["/v1/chat/completions"]  # a request through a proxy has an absolute URL


JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats() | st.sampled_from(["groin", "", " ", ".", ".*", "(", "absent", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.fixed_dictionaries({"quote": inner, "value": inner}),
    max_leaves=6,
)


@given(st.fixed_dictionaries({"testis": JSON_VALUES, "plan": JSON_VALUES}))
def test_arbitrary_completion_yields_only_quoted_values(completion):
    settings = NoteSettings(endpoint="http://localhost", model="m", fields={"testis": "where"}, plans=["groin"])
    attributes = extract_attributes(completion, BOOKING, settings)

    assert {value for name, value in attributes.items() if name.endswith("@span")} <= {"note:38-43"}
    assert make_booking(attributes=attributes).attributes == attributes


@pytest.mark.parametrize("command", ["predict", "plan", "replay", "evaluate"])
def test_model_command_extracts_notes_when_configured(orcast, server, small_model, tmp_path, command):
    def add_note(record):
        return record.model_copy(update={"note": BOOKING.note}) if record.kind == "case" else record

    server.response_body = COMPLETION
    server.config_path.write_text(SETTINGS + server.config_path.read_text())
    write_records(path := tmp_path / "in.jsonl", map(add_note, simulate(6, 2, rooms=2)))
    options = {"plan": ["--date", FIRST_DAY], "evaluate": ["--no-lightgbm"]}.get(command, [])
    model = ["--model", small_model, "--config", server.config_path]

    result = orcast(command, path, *model, *options, "--out", tmp_path / "out")

    assert re.search(r"Notes: ([1-9]\d*) of \1 bookings gained fields", result.output)


@pytest.fixture
def record_source(server):
    server.response_body = COMPLETION
    return RecordSource([BOOKING], {}, lambda message: None, {}, notes=load_note_settings(server.config_path))


def test_record_source_enriches_charts(record_source):
    charts = record_source.read_charts()

    assert charts[BOOKING.case_id].get_booking(END_OF_TIME).attributes == EXPECTED_ATTRIBUTES


def test_record_source_enriches_bookings(record_source):
    bookings = record_source.read_bookings(SPANS["anaesthesia"])

    assert [booking.attributes for booking in bookings] == [EXPECTED_ATTRIBUTES]


@pytest.fixture
def isolated_topics(tmp_path, monkeypatch):
    with closing(Deployment(tmp_path, None)) as deployment:
        monkeypatch.setenv("ORCAST_PREFIX", deployment.connection.prefix)
        yield


@pytest.mark.services
@pytest.mark.usefixtures("isolated_topics")
def test_republished_booking_does_not_override_later_cancellation(orcast, server):
    server.response_body = COMPLETION
    with Producer() as producer:
        producer.send(BOOKING, make_booking(cancelled=True, documented_at=to_utc_datetime(1.7e9 + 1)))

    orcast("notes", "follow", "--config", server.config_path, "--from-start", "--until-idle", 1)

    records = list(subscribe("cases", from_start=True, until_end=True))
    chart = build_charts(records)["c"]
    assert len(records) == 3
    assert chart.get_booking(1.7e9 + 0.5).attributes == EXPECTED_ATTRIBUTES
    assert chart.get_booking(2e9).cancelled


@pytest.mark.services
@pytest.mark.usefixtures("isolated_topics")
def test_upcoming_booking_from_before_startup_is_enriched_once(orcast, server):
    server.response_body = COMPLETION
    scheduled_start = to_utc_datetime(time.time() + 3600)
    with Producer() as producer:
        producer.send(BOOKING, BOOKING.model_copy(update={"case_id": "upcoming", "scheduled_start": scheduled_start}))

    for _ in range(2):
        orcast("notes", "follow", "--config", server.config_path, "--until-idle", 0)

    records = subscribe("cases", from_start=True, until_end=True)
    assert [record.case_id for record in records if record.attributes == EXPECTED_ATTRIBUTES] == ["upcoming"]


@pytest.mark.downloads
@pytest.mark.llama
def test_extraction_with_real_model_on_llama_cpp(tmp_path):
    note = "The foreskin is tight and scarred."

    with run_llama_server() as endpoint:
        (config_path := tmp_path / "settings.toml").write_text(
            f'[notes]\nendpoint = "{endpoint}"\nmodel = "smol"\ncache = "{tmp_path}"\ntimeout_seconds = 300\n'
            'fields = {prepuce = "the state of the foreskin"}\n'
        )
        [attributes], _ = run_extraction(config_path, [make_booking(note=note)])
    start, end = map(int, attributes["note_prepuce@span"].removeprefix("note:").split("-"))

    assert "tight" in note[start:end]
    assert attributes["note_prepuce"]
