"""The records route, the Status page's data and the probes, on one running `orcast serve`."""

import json
from contextlib import closing
from datetime import UTC, datetime

import pytest

from orcast.schemas.records import EventRecord, serialize_record
from tests.connectors.hl7_messages import make_booking_message
from tests.serve.builders import UTC_SETTINGS, format_schedule, make_frame, make_running_case
from tests.serve.harness import ServeProcess
from tests.streams.harness import wait_until

TOKENS = {name: f"{name}-token-0123456789" for name in ("read", "write", "records")}


def build_headers(token_name):
    return {"authorization": f"Bearer {TOKENS[token_name]}"}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    (directory / "in").mkdir()
    environment = {f"ORCAST_{name.upper()}_TOKEN": token for name, token in TOKENS.items()}
    options = ("--hl7-port", 0, "--watch", directory / "in")
    with closing(ServeProcess(directory, *options, settings=UTC_SETTINGS, environment=environment)) as service:
        service.start().client.headers.update(build_headers("write"))
        yield service


def post_lines(service, lines, token_name="records"):
    return service.client.post("api/records", content="\n".join(lines), headers=build_headers(token_name))


def post_records(service, records, token_name="records"):
    return post_lines(service, map(serialize_record, records), token_name)


def test_event_gets_wide_flagged_forecast_without_model(service):
    post_records(service, make_running_case("streamed"))

    with service.client.stream("GET", "api/forecasts") as response:
        lines = response.iter_lines()
        now = datetime.now(UTC)
        post_records(service, [EventRecord(case_id="streamed", name="closing", occurred_at=now, documented_at=now)])
        forecast = json.loads(next(line for line in lines if "streamed" in line).removeprefix("data: "))

    assert (forecast["model"], forecast["unfamiliar"]) == ("booked-lengths", True)
    assert forecast["remaining_quantiles"][1] < 60 < 180 < forecast["remaining_quantiles"][-2]


def test_invalid_line_stores_nothing_and_is_named(service):
    lines = [serialize_record(make_running_case("refused")[0]), "", '{"kind":"event","case_id":"refused"}']

    response = post_lines(service, lines)

    assert response.status_code == 422
    assert response.json()["detail"].startswith("line 3: event.documented_at")
    assert "refused" not in [booking.case_id for booking in service.read_messages("cases")]
    assert service.get_json("service")["refused"][0]["reason"] == response.json()["detail"]


@pytest.mark.parametrize("lines", [["x"] * 50_001, ["x" * 10_000_001]], ids=["lines", "bytes"])
def test_request_over_limit_is_refused(service, lines):
    assert post_lines(service, lines).status_code == 413


@pytest.mark.parametrize(("token_name", "expected_status"), [("read", 403), ("write", 403), ("records", 200)])
def test_records_need_their_own_right(service, token_name, expected_status):
    assert post_records(service, [make_frame(0)], token_name).status_code == expected_status


def test_records_token_cannot_read(service):
    assert service.client.get("api/rooms", headers=build_headers("records")).status_code == 403


def test_hl7_booking_is_durable_when_acknowledged(service):
    assert "MSA|AA" in service.send_hl7(make_booking_message(case="by-hl7", time=f"{datetime.now(UTC):%Y%m%d%H%M%S}"))

    assert "by-hl7" in [booking.case_id for booking in service.read_messages("cases")]


def test_rejected_message_is_listed_and_can_be_resent(service):
    post_records(service, [make_frame(minutes_ago=-10_000)])
    [rejection] = wait_until(lambda: service.get_json("service")["rejections"], "the rejection")

    response = service.client.post("api/resend", json={"reason": rejection["reason"]})

    assert "far in the future" in rejection["reason"]
    assert response.json() == {"sent": 1}
    wait_until(lambda: len(service.read_messages("rejected")) == 2, "the second rejection", 30)


def test_missing_case_is_reported_on_board(service):
    for expected_count, rooms_by_case in ((2, {"a": "OR 1", "b": "OR 2"}), (0, {"a": "OR 1"})):
        (service.directory / "in" / "list.csv").write_text(format_schedule(rooms_by_case))
        wait_until(
            lambda count=expected_count: [
                event for event in service.find_events("Imported") if event["records"] == count
            ],
            "the import",
        )

    wait_until(lambda: "no longer lists 1 case" in service.get_json("status")[0]["service_notice"], "the notice")
    [missing_case] = wait_until(lambda: service.get_json("service")["missing_cases"], "the missing case")
    assert (missing_case["case_id"], missing_case["file_name"]) == ("b", "list.csv")


@pytest.mark.parametrize(
    ("path", "expected_text"), [("live", "live"), ("ready", "ready"), ("metrics", "orcast_ready 1")]
)
def test_probes_need_no_token(service, path, expected_text):
    assert expected_text in service.client.get(path, headers={"authorization": ""}).raise_for_status().text


def test_second_process_on_directory_is_refused(service, orcast):
    result = orcast("serve", "--config", service.settings_path, "--data", service.data, "--port", 0, fails=True)

    assert "another orcast process is using" in result.output


def test_pseudonym_key_is_under_data_directory(service):
    assert (service.data / "state" / "orcast" / "pseudonym.key").is_file()
