"""The block analysis as worksheet rows, for the review's workbook."""

from collections.abc import Mapping
from typing import Any

_HOUR_HEADINGS = {
    "allocated_hours": "Allocated, hours",
    "used_hours": "Used by its owner, hours",
    "used_by_others_hours": "Used by others, hours",
    "unused_hours": "Unused, hours",
    "usable_hours": "Unused and long enough for a case, hours",
    "overrun_hours": "Run over, hours",
}


def build_block_worksheets(sites: Mapping[str, Mapping[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each worksheet by title, from the `sites` of review.json."""
    sheets: dict[str, list[dict[str, Any]]] = {"Block changes": [], "Blocks": [], "Hours by service": []}
    for name, site in sites.items():
        allocation = site["block_allocation"]
        for change in allocation["changes"]:
            saving = change["saving"]
            row = {"Site": name, "Change": change["action"], "Hours": change["hours"]}
            row |= {f"Saving a week, hours: {bound}": saving[bound] for bound in ("value", "low", "high")}
            if allocation["hour_cost"]:
                row["Saving a week, money"] = saving["value"] * allocation["hour_cost"]
            sheets["Block changes"].append(row)
        for block in site["blocks"]:
            row = {"Site": name, "Room": block["room"], "Weekday": block["weekday"].capitalize()}
            row |= {"Weeks": ", ".join(map(str, block["weeks"])), "From": block["start"][:5], "To": block["end"][:5]}
            row |= {"Service": block["service"], "Surgeon": block["surgeon"], "Days": block["day_count"]}
            sheets["Blocks"].append(row | {heading: block[key] for key, heading in _HOUR_HEADINGS.items()})
        sheets["Hours by service"] += (
            {
                "Site": name,
                "Service": service["service"],
                "Weekday": service["weekday"].capitalize(),
                "Allocated, hours": service["allocated_hours"],
                "Mean workload, hours": service["workload_hours"],
                "Recommended, hours": service["recommended_hours"],
            }
            for service in allocation["services"]
        )
    return sheets
