"""A seeded generator of lists as schedulers type them, each derived from a clean list with a known reading."""

import csv
import random
from dataclasses import dataclass, field
from datetime import date, time

import openpyxl
from openpyxl.styles import Font

DAY = date(2027, 3, 3)
PROCEDURES = ["Total knee replacement", "Cancellous bone graft", "Mitral annuloplasty", "Cystoscopy", "Hernia repair"]
HEADINGS = {
    "id": ["Case ID", "Case #", "Log ID", "Booking ref", "Surgical Case Number"],
    "date": ["Date", "Surgery Date", "Datum"],
    "room": ["Room", "Theatre", "OR", "Room Description", "Where"],
    "start": ["Scheduled Start", "Time", "Start", "Heure prévue", "Start Time", "Slot"],
    "procedure": ["Procedure", "Operation", "Eingriff"],
    "surgeon": ["Surgeon", "Consultant", "Doctor"],
    "minutes": ["Booked Minutes", "Est Min", "Booked", "Duration", "Mins"],
    "status": ["Status", "Outcome", "Comments", "Notes"],
}


@dataclass(frozen=True)
class Booking:
    room: int
    start_minute: int
    minutes: int
    procedure: str
    surgeon: str
    is_cancelled: bool
    follows_previous: bool


@dataclass
class TypedList:
    """A list with one dictionary of cells for each booking. `error_cause` is text that a refusal must contain."""

    bookings: list[Booking]
    rows: list[dict]
    headings: dict[str, str]
    title: str = ""
    sections: dict[int, str] = field(default_factory=dict)
    struck_rows: set[int] = field(default_factory=set)
    error_cause: str | None = None

    def iter_rows(self):
        return zip(self.bookings, self.rows, strict=True)

    def list_first_indices(self):
        rooms = [booking.room for booking in self.bookings]
        return [rooms.index(room) for room in dict.fromkeys(rooms)]


def generate_bookings(rng):
    bookings = []
    for room in rng.sample(range(1, 13), rng.randint(2, 4)):
        start_minute, follows_previous = rng.choice([450, 480, 510]), False
        for _ in range(rng.randint(2, 4)):
            minutes, is_cancelled = rng.choice([45, 90, 120, 150]), rng.random() < 0.15
            surgeon = f"Dr {rng.choice(['Okafor', 'Lee', 'Brandt'])}"
            bookings.append(
                Booking(room, start_minute, minutes, rng.choice(PROCEDURES), surgeon, is_cancelled, follows_previous)
            )
            follows_previous = not is_cancelled and rng.random() < 0.6
            start_minute += minutes + (0 if follows_previous else 30)
    return bookings


def vary_headings(typed_list, rng):
    typed_list.headings = {name: rng.choice(HEADINGS[name]) for name in typed_list.headings}


def vary_clock_format(typed_list, rng):
    format_time = rng.choice(
        [
            lambda value: f"{value:%H%M}",
            lambda value: f"{value:%Hh%M}",
            lambda value: f"{value.hour}.{value:%M}",
            lambda value: f"{value:%I:%M}".lstrip("0"),
            lambda value: f"{value:%I:%M %p}",
        ]
    )
    for row in typed_list.rows:
        row["start"] = format_time(row["start"])


def omit_following_times(typed_list, rng):
    marker = rng.choice(["", "TF", "T/F", "to follow"])
    for booking, row in typed_list.iter_rows():
        if booking.follows_previous:
            row["start"] = marker


def vary_spellings(typed_list, rng):
    for row in typed_list.rows:
        row["room"] = rng.choice([row["room"], row["room"].replace(" ", ""), row["room"].lower().replace(" ", "-")])
        row["surgeon"] = rng.choice([row["surgeon"], row["surgeon"].replace("Dr", "Dr."), row["surgeon"].upper()])


def write_rooms_once(typed_list, rng):
    first_indices = typed_list.list_first_indices()
    marker = rng.choice(["", '"', None])
    if marker is None:
        typed_list.sections = {index: typed_list.rows[index]["room"] for index in first_indices}
        del typed_list.headings["room"]
    for index, row in enumerate(typed_list.rows):
        if index not in first_indices:
            row["room"] = marker


def vary_date(typed_list, rng):
    if rng.random() < 0.3:
        for row in typed_list.rows[1:]:
            row["date"] = ""
        return
    del typed_list.headings["date"]
    typed_list.title = rng.choice(
        ["List for Wednesday 3rd March 2027", "March 3, 2027 (printed 2 March 2027)", "2027-03-03"]
    )


def vary_ids(typed_list, rng):
    if rng.random() < 0.4:
        del typed_list.headings["id"]
    first_indices = typed_list.list_first_indices()
    for index, row in enumerate(typed_list.rows):
        row["id"] = 1 + index - max(first_index for first_index in first_indices if first_index <= index)


def vary_cancellations(typed_list, rng):
    marker = rng.choice(["CXL", "Postponed", "Suspendida", "CANCELLED - pt unwell", "abgesagt", None])
    for index, (booking, row) in enumerate(typed_list.iter_rows()):
        row["status"] = marker if booking.is_cancelled else rng.choice(["", "Confirmed"])
        if booking.is_cancelled and marker is None:
            typed_list.struck_rows.add(index)


def write_ambiguous_date(typed_list, rng):
    if "date" in typed_list.headings and rng.random() < 0.2:
        for row in typed_list.rows:
            row["date"] = row["date"] and "03/04/2027"
        typed_list.error_cause = "day or month could be first"


HABITS = (
    vary_headings,
    vary_clock_format,
    omit_following_times,
    vary_spellings,
    write_rooms_once,
    vary_date,
    vary_ids,
    vary_cancellations,
    write_ambiguous_date,
)


def generate_typed_list(seed):
    """Return a clean list to which each of `HABITS` has been applied with probability one half."""
    rng = random.Random(seed)
    bookings = generate_bookings(rng)
    rows = [
        {
            "id": f"K{700 + index}",
            "date": DAY,
            "room": f"OR {booking.room}",
            "start": time(*divmod(booking.start_minute, 60)),
            "procedure": booking.procedure,
            "surgeon": booking.surgeon,
            "minutes": booking.minutes,
            "status": "Cancelled" if booking.is_cancelled else "",
        }
        for index, booking in enumerate(bookings)
    ]
    typed_list = TypedList(
        bookings, rows, {name: HEADINGS[name][0] for name in rng.sample(list(HEADINGS), len(HEADINGS))}
    )
    for habit in HABITS:
        if rng.random() < 0.5:
            habit(typed_list, rng)
    return typed_list


def save_typed_list(typed_list, directory, *, as_workbook):
    """Write `typed_list` to `directory`, and return its path. Strikethrough requires a workbook."""
    rows = [([typed_list.title], False), (list(typed_list.headings.values()), False)]
    for index, row in enumerate(typed_list.rows):
        if index in typed_list.sections:
            rows.append(([typed_list.sections[index]], False))
        rows.append(([row[name] for name in typed_list.headings], index in typed_list.struck_rows))
    if not (as_workbook or typed_list.struck_rows):
        with (directory / "list.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(cells for cells, _ in rows)
        return directory / "list.csv"
    workbook = openpyxl.Workbook()
    for row_number, (cells, is_struck) in enumerate(rows, 1):
        for column_number, value in enumerate(cells, 1):
            workbook.active.cell(row_number, column_number, value).font = Font(strike=is_struck)
    workbook.save(directory / "list.xlsx")
    return directory / "list.xlsx"


def save_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path
