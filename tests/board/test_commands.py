"""`orcast demo`, and `orcast board` with real Kafka, Redis and a worker."""

import os
import re
import ssl
from contextlib import closing
from datetime import timedelta

import httpx
import pytest
import trustme
from playwright.sync_api import expect

from orcast.charts.history import History
from orcast.common.time import HOUR, to_utc_datetime
from orcast.schemas.record_files import write_records
from orcast.schemas.records import CaseRecord, EventRecord
from orcast.services.demo import simulate_demo_days
from orcast.simulator.hospital.scheduling import simulate
from orcast.streams.client import Producer
from tests.board.servers import run_server_command
from tests.site_builders import parse_local_time
from tests.streams.harness import SETTINGS, Deployment


@pytest.fixture
def demo_arguments(small_model, tmp_path):
    write_records(tmp_path / "records.jsonl", simulate(20, 5, rooms=4))
    return ("demo", tmp_path / "records.jsonl", "--model", small_model)


def test_demo_without_terminal_prints_one_day(orcast, demo_arguments, tmp_path):
    (tmp_path / "settings.toml").write_text(SETTINGS)

    output = orcast(*demo_arguments, "--config", tmp_path / "settings.toml").stdout

    assert "Forecasts at 13:00" in output
    assert len(re.findall("shift_overrun +raised", output)) == len(re.findall("shift_overrun +cleared", output)) > 0


def test_demo_without_settings_uses_utc(orcast, demo_arguments):
    result = orcast(*demo_arguments)

    assert "Forecasts at" in result.stdout
    assert "times are in UTC" in result.stderr


@pytest.mark.parametrize(("room_count", "training_case_count"), [(30, 0), (3, 60)])
def test_demo_day_has_cases_in_every_room(room_count, training_case_count):
    charts, start = simulate_demo_days(room_count, 0, training_case_count=training_case_count)

    cases = History.from_charts(charts.values()).cases
    demo_day_cases = [case for case in cases if abs(case.start - start.timestamp()) < 8 * HOUR]
    assert len({case.booking.room for case in demo_day_cases}) == room_count
    assert len(cases) - len(demo_day_cases) >= training_case_count


def test_board_command_requires_credentials_beyond_loopback(orcast, tmp_path):
    (tmp_path / "settings.toml").write_text(SETTINGS)

    result = orcast("board", "--config", tmp_path / "settings.toml", "--host", "0.0.0.0", fails=True)

    assert "needs credentials" in result.output


def test_board_command_rejects_invalid_certificate(orcast, tmp_path):
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text(SETTINGS)

    result = orcast("board", "--config", settings_path, "--tls", settings_path, settings_path, fails=True)

    assert "PEM" in result.output


@pytest.mark.services
def test_board_command_serves_https(tmp_path):
    authority, pem_path = trustme.CA(), tmp_path / "board.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)
    ssl_context = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    with closing(Deployment(tmp_path, None)) as deployment:
        arguments = ("board", "--config", deployment.settings_path, "--tls", pem_path, pem_path)

        with run_server_command(*arguments, environment=deployment.environment) as url:
            response = httpx.get(f"{url}health", verify=ssl_context, trust_env=False, timeout=60)

    assert url.startswith("https://")
    assert response.json() == {"stale": True}


@pytest.mark.browser
def test_demo_board_end_to_end(page, small_model):
    token = "w" * 16
    environment = {**os.environ, "ORCAST_WRITE_TOKEN": token}
    with run_server_command("demo", "--model", small_model, "--rooms", 8, "--paused", environment=environment) as url:
        assert httpx.get(f"{url}api/rooms", trust_env=False, timeout=60).status_code == 401
        page.goto(url.replace("//", f"//desk:{token}@"))
        expect(page.locator("li.row")).to_have_count(8)
        expect(page.locator("#accuracy")).to_contain_text("finished cases")

        overruns = page.locator("#alerts .warning", has_text="will need relief at 15:00")
        initial_count = overruns.count()
        overruns.first.get_by_role("button", name="Seen").click()
        expect(page.locator("#alerts")).to_contain_text("✓ Seen")
        overruns.first.get_by_role("button", name="Relieve").click()
        expect(overruns).to_have_count(initial_count - 1)
        expect(page.locator("#clock time")).to_have_text("13:00")

        page.get_by_label("Speed").select_option("300")
        page.get_by_role("button", name="Play").click()
        expect(page.locator("#clock time")).not_to_have_text(re.compile("13:0"))
        page.get_by_role("button", name="Pause").click()
        expect(page.get_by_role("button", name="Play")).to_be_visible()


@pytest.mark.browser
@pytest.mark.services
def test_actions_round_trip_through_worker(page, small_model, tmp_path):
    noon, now = to_utc_datetime(parse_local_time("12:00")), to_utc_datetime(parse_local_time("13:30"))
    booking = {"documented_at": noon, "room": "OR 4", "procedure": "TOTAL KNEE ARTHROPLASTY", "scheduled_minutes": 150}
    records = [
        CaseRecord(case_id=f"c{index}", scheduled_start=noon + timedelta(hours=2 * index), **booking)
        for index in range(3)
    ]
    records.append(EventRecord(case_id="c0", name="anaesthesia_start", occurred_at=noon, documented_at=noon))
    with closing(Deployment(tmp_path, small_model)) as deployment, Producer(deployment.connection) as producer:
        deployment.start_worker()
        producer.send(*records)
        producer.mark(now)
        deployment.wait_for_clock(now.timestamp())
        settings = ("--config", deployment.settings_path, "--clock", "stream")
        with run_server_command("board", *settings, environment=deployment.environment) as url:
            page.goto(url)
            expect(page.locator("#alerts .warning")).to_contain_text("OR 4")
            page.get_by_role("button", name="Relieve OR 4 at 15:00").first.click()
            page.locator("button.name").click()
            page.get_by_label("more minutes").fill("20")
            page.keyboard.press("Enter")
            expect(page.locator("#detail")).to_contain_text("the room says 13:50")
            producer.mark(now + timedelta(minutes=2))
            expect(page.locator("#clock time")).to_have_text("13:32")
            expect(page.locator("#alerts")).not_to_contain_text("will need relief at 15:00")
        # A restarted board recovers both actions, and the settings, from the worker.
        with run_server_command("board", environment=deployment.environment) as url:
            page.goto(url)
            expect(page.locator("li.row")).to_contain_text("Says 13:50")
            expect(page.locator("#relieved")).to_contain_text("✓ Relieved")
            expect(page.locator("#entries")).to_contain_text("OR 4: expects its case to end at 13:50 · local user")
