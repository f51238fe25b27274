"""Dropped spreadsheets on the board: the preview, the site's mapping, and the review."""

import pytest
from playwright.sync_api import expect

import orcast as api
from orcast.board.access.authentication import Authenticator
from tests.board.servers import serve_board

MARKUP = "<img src=x onerror=alert(1)>"
LIST_CSV = f"""Date,Room,Time,Procedure,Status
2027-03-03,OR 1,08:00,{MARKUP},Confirmed
2027-03-03,OR 1,10:00,Hip,On hold
"""
LOG_CSV = "Dzien,Sala,Wjazd,Wyjazd\n2027-03-01,1,08:00,12:00\n2027-03-01,1,12:20,18:00\n"
LOG_ROLES = {"Dzien": "date", "Wjazd": "room_in", "Wyjazd": "room_out"}
READ_TOKEN, WRITE_TOKEN = "r" * 32, "w" * 32


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with serve_board([]) as client:
        yield client


def post_file(client, endpoint, text, **parameters):
    headers = {"content-type": "application/octet-stream"}
    return client.post(f"/api/{endpoint}", params={"file_name": "a.csv", **parameters}, content=text, headers=headers)


def save_mapping(client, purpose, **changes):
    return client.post("/api/mapping", params={"purpose": purpose}, json=changes)


def test_unknown_status_is_a_question(client):
    assert post_file(client, "table", LIST_CSV, purpose="bookings").json()["statuses"] == {"On hold": None}


def test_saved_answer_cancels_row(client):
    save_mapping(client, "bookings", statuses={"On hold": "cancelled"})

    preview = post_file(client, "table", LIST_CSV, purpose="bookings").json()

    assert (preview["row_counts"], preview["warnings"]) == ("Of 2 rows: 1 kept, 1 cancelled, 0 left out.", [])


def test_unusable_file_is_previewed_with_its_error(client):
    preview = post_file(client, "table", LOG_CSV, purpose="log").json()

    assert "the menus above the columns" in preview["error"]
    assert preview["sheets"][0]["columns"][2]["cells"] == ["08:00", "12:20"]


def test_downloaded_mapping_is_accepted_by_importer(client, tmp_path):
    save_mapping(client, "log", columns=LOG_ROLES | {'Absent "column"': "surgeon"})
    (tmp_path / "mapping.toml").write_text(client.get("/api/mapping?purpose=log").text)
    (tmp_path / "log.csv").write_text(LOG_CSV)

    records = api.import_table(tmp_path / "log.csv", timezone="UTC", mapping=tmp_path / "mapping.toml", say=len)

    assert [record.name for record in records if record.kind == "event"] == ["room_in", "room_out"] * 2


def test_invalid_role_leaves_mapping_unchanged(client):
    response = save_mapping(client, "log", columns={"Dzien": "date", "Wjazd": "entry"})

    assert response.status_code == 422
    assert "dzien" not in client.get("/api/mapping?purpose=log").text


def test_read_token_cannot_change_mapping():
    with serve_board([], Authenticator(read_token=READ_TOKEN, write_token=WRITE_TOKEN)) as client:
        client.auth = ("", READ_TOKEN)

        assert save_mapping(client, "log", columns=LOG_ROLES).status_code == 403


@pytest.mark.browser
def test_corrected_columns_give_review_on_page(page, client):
    page.goto(f"{client.url}import.html")
    page.get_by_role("link", name="Import").wait_for()
    page.set_input_files("#file", {"name": "log.csv", "mimeType": "text/csv", "buffer": LOG_CSV.encode()})

    for heading, role in LOG_ROLES.items():
        page.get_by_label(f"Meaning of {heading}").select_option(role)
    page.get_by_role("button", name="Save and read again").click()

    expect(page.frame_locator("#review").locator("main")).to_contain_text("3 hours of overtime")


@pytest.mark.browser
def test_page_asks_about_status_and_shows_cells_as_text(page, client):
    page.goto(f"{client.url}import.html")
    page.get_by_role("link", name="Import").wait_for()
    page.get_by_label("A list of bookings").check()
    page.set_input_files("#file", {"name": "list.csv", "mimeType": "text/csv", "buffer": LIST_CSV.encode()})

    page.get_by_label("Is “On hold” a cancellation?").select_option("Yes")
    page.get_by_role("button", name="Save and read again").click()

    expect(page.locator("#correction summary")).to_contain_text("1 cancelled")
    expect(page.get_by_role("cell", name=MARKUP)).to_be_visible()
