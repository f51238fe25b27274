"""Reading a roster spreadsheet."""

from datetime import date

import pytest

from orcast.common.errors import OrcastError
from orcast.connectors.roster import read_roster
from orcast.services.serve.roster_feed import RosterFeed
from tests.site_builders import SITE, parse_local_datetime, parse_local_time

DAY = date(2027, 3, 2)


def read_shifts(tmp_path, text, day=DAY):
    path = tmp_path / "roster.csv"
    path.write_text(text)
    return read_roster(path, {"main": SITE}).build_shifts("main", day)


@pytest.mark.parametrize(
    "text",
    [
        "staff_id,start,end\nA,19:00,07:30",
        "Name;Shift start;Shift end;Date\nA;7 pm;0730;2 Mar 2027",
        "name,start,end\nA,2027-03-03T01:00:00Z,2027-03-03T07:30:00-06:00",
        "March roster\nname,day,start,end\nA,Tue,19:00,7:30\nA,Wed,07:00,15:00\nB,Tue,off,",
    ],
)
def test_shift_crosses_midnight_in_each_layout(tmp_path, text):
    (shift,) = read_shifts(tmp_path, text)

    assert (shift.start, shift.end) == (parse_local_datetime("19:00"), parse_local_datetime("07:30", "2027-03-03"))


def test_shift_keeps_its_local_end_when_the_clocks_change(tmp_path):
    (shift,) = read_shifts(tmp_path, "name,start,end\nA,19:00,07:00", date(2027, 3, 13))

    assert (shift.end - shift.start).total_seconds() == 11 * 3600


def test_optional_columns_are_read(tmp_path):
    text = 'staff_id,name,start,end,role,room,services,call_order,on_call\n7,Ann,7:00,15:00,CRNA,OR 1,"Eye, ENT",2,yes'

    (shift,) = read_shifts(tmp_path, text)

    assert shift.model_dump(exclude={"start", "end"}) == {
        "staff_id": "7",
        "name": "Ann",
        "role": "CRNA",
        "room": "OR 1",
        "services": ["Eye", "ENT"],
        "call_order": 2,
        "notice_minutes": 30,
    }


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("name,start\nSecret,07:00", "needs the columns"),
        ("name,start,end\nSecret,07:00,25:00", "row 2: end has a time that doesn't exist"),
        ("name,start,end\nSecret,07:00,", "row 2: end has no time of day"),
        ("name,start,end\n,07:00,15:00", "row 2: the row has no staff_id or name"),
        ("name,start,end,role\nSecret,07:00,15:00,porter", r"row 2: .*staffing\.roles"),
        ("name,start,end,site\nSecret,07:00,15:00,annex", "row 2: site must be one of main"),
        ("name,start,end,call_order\nSecret,07:00,15:00,first", "row 2: call_order"),
        ("name,start,end\nSecret,07:00,15:00\nSecret,14:00,19:00", "row 3: the shift overlaps"),
        ("name,start,end,date\nSecret,07:00,15:00,02/03/2027", "ambiguous"),
        ("name,start,end\nSecret,2027-03-02 15:00,2027-03-02 07:00", "end must be after start"),
    ],
)
def test_invalid_roster_is_refused_without_a_name(tmp_path, text, expected_message):
    with pytest.raises(OrcastError, match=expected_message) as error:
        read_shifts(tmp_path, text)

    assert "Secret" not in str(error.value)


def test_feed_sends_only_the_dates_that_changed(tmp_path):
    path = tmp_path / "roster.csv"
    path.write_text("name,date,start,end\nA,2027-03-02,7:00,15:00\nA,2027-03-03,7:00,15:00\n")
    rosters = []
    feed = RosterFeed(path, {"main": SITE}, {}, rosters.append)
    feed.send_changes(parse_local_time("06:00"))

    path.write_text(path.read_text() + "B,2027-03-03,7:00,19:00\n")
    feed.send_changes(parse_local_time("06:01"))

    assert [roster.day for roster in rosters] == ["2027-03-02", "2027-03-03", "2027-03-03"]
