"""A staffing bot: tells each person about their next relief, and can accept it for them.

    python examples/staffing_bot.py http://127.0.0.1:8150/ [--accept]

At a site with no roster, it asks for relief when a room will overrun. It needs only the standard library. If the board
has tokens, set ORCAST_WRITE_TOKEN, or ORCAST_READ_TOKEN for a bot that sees no names and accepts nothing.
"""

import argparse
import json
import os
import sys
import time
from datetime import datetime
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.request import Request, urlopen

AUTHORIZATION = f"Bearer {os.environ.get('ORCAST_WRITE_TOKEN') or os.environ.get('ORCAST_READ_TOKEN', 'none')}"
LEAD_MINUTES = 20

TEMPLATES_BY_CLEAR_REASON = {
    "relieved": "Relief is arranged for {}.",
    "unlikely": "Relief no longer wanted for {}: it should finish in time.",
    "no_more_cases": "Relief no longer wanted for {}: it has finished.",
}


def iter_events(board_url, endpoint):
    """Yield (type, data) indefinitely, resuming from the last event id after a disconnection."""
    headers = {"Authorization": AUTHORIZATION}
    while True:
        try:
            # The board sends a heartbeat every five seconds, so a longer silence is a lost connection.
            with urlopen(Request(f"{board_url.rstrip('/')}/api/{endpoint}", headers=headers), timeout=20) as stream:
                event = {}
                for line in stream:
                    field, _, value = line.decode().rstrip("\n").partition(": ")
                    event[field] = value
                    if line == b"\n":
                        if "data" in event:
                            yield event["event"], json.loads(event["data"])
                        if "id" in event:
                            headers["Last-Event-ID"] = event["id"]
                        event = {}
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code < 500:
                raise
            print(f"Lost the board ({error}); trying again", file=sys.stderr)
        time.sleep(2)


def iter_notifications(events):
    """Yield a message for each change in `events`, deduplicated by alert id."""
    requested_alerts = {}
    for kind, data in events:
        if kind == "open_alerts":  # A full snapshot: any alert that it lacks has been cleared.
            still_open = {alert["id"] for alert in data}
            closed_alerts = [alert for key, alert in requested_alerts.items() if key not in still_open]
            alerts = data + [{**alert, "state": "cleared", "reason": None} for alert in closed_alerts]
        else:
            alerts = [data] if kind == "alert" else []
        for alert in (alert for alert in alerts if alert["type"] == "shift_overrun"):
            if alert["state"] == "raised" and alert["id"] not in requested_alerts:
                requested_alerts[alert["id"]] = alert
                yield f"Relief wanted: {alert.get('current_message') or alert['message']}"
            elif alert["state"] == "cleared" and requested_alerts.pop(alert["id"], None):
                template = TEMPLATES_BY_CLEAR_REASON.get(alert["reason"], "The relief alert for {} is closed.")
                yield template.format(alert["room"] or alert["case_id"])


def iter_relief_notifications(events, on_due):
    """Yield a message for each new relief that is nearly due, and for each change of provider.

    `on_due` is called with each such relief that nobody has accepted, and returns a message or None.
    """
    announced_reliefs = set()
    names = {}
    for kind, data in events:
        if kind == "assignment" and data["end"] is None:
            yield f"{names.get(data['staff_id'], data['staff_id'])} now has {data['room']}."
        if kind != "staff":
            continue
        names = {person["staff_id"]: person["name"] for person in data["staff"]}
        due_reliefs = {
            (relief["room"], relief["incoming_id"]): relief
            for relief in data["reliefs"]
            if relief["incoming_id"] and get_minutes_between(data["as_of"], relief["at"]) <= LEAD_MINUTES
        }
        for key, relief in due_reliefs.items():
            if key not in announced_reliefs:
                incoming, outgoing = names[relief["incoming_id"]], names.get(relief["outgoing_id"])
                minutes = get_minutes_between(data["as_of"], relief["at"])
                yield f"{incoming}: please relieve {outgoing} in {relief['room']} in {minutes} min. {relief['reason']}"
                if not relief["accepted_at"] and (outcome := on_due(relief)):
                    yield outcome
        announced_reliefs = set(due_reliefs)


def get_minutes_between(start, end):
    return max(round((datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds() / 60), 0)


def accept_relief(board_url, relief):
    """Claim `relief` for its advised person, and describe the outcome."""
    body = json.dumps({"action": "accept", "room": relief["room"], "staff_id": relief["incoming_id"]}).encode()
    headers = {"Authorization": AUTHORIZATION, "Content-Type": "application/json"}
    try:
        urlopen(Request(f"{board_url.rstrip('/')}/api/staff/actions", body, headers), timeout=20).close()
    except OSError as error:
        if isinstance(error, HTTPError) and error.code == 409:
            return f"Somebody else has claimed the relief in {relief['room']}."
        return f"The relief in {relief['room']} may not have been accepted ({error})."
    return f"Accepted the relief in {relief['room']}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("board_url")
    parser.add_argument("--accept", action="store_true", help="Accept each relief when it is nearly due.")
    arguments = parser.parse_args()
    _, advice = next(iter_events(arguments.board_url, "staff/events"))
    if advice["staff"] or advice["next_roster"]:
        notifications = iter_relief_notifications(
            iter_events(arguments.board_url, "staff/events"),
            lambda relief: accept_relief(arguments.board_url, relief) if arguments.accept else None,
        )
    else:
        notifications = iter_notifications(iter_events(arguments.board_url, "events"))
    for notification in notifications:
        print(notification, flush=True)  # Send it to your pager or chat here.


if __name__ == "__main__":
    main()
