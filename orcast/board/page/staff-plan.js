// The Plan page's section that says who should start in each room.

/** @import { PlannedAssignment } from "./staff-messages.js" */
import { buildApiUrl, fetchJson } from "./api.js";
import { createElement, createTable, getElement } from "./dom.js";
import { formatProbability } from "./format.js";

// Incremented for each request, so that a slow response never replaces a newer one.
let latestRequestId = 0;

/**
 * Shows the assignments of a day, or hides the section if it has no roster.
 * @param {{ date: string, timezone: string } | null} plan Null hides the section.
 */
export async function renderStaffPlan(plan) {
  const requestId = ++latestRequestId;
  const section = getElement("staff-plan");
  section.hidden = true;
  if (!plan) return;
  const response = await fetchJson(buildApiUrl("staff/plan", { day: plan.date })).catch(() => []);
  const assignments = /** @type {PlannedAssignment[]} */ (response);
  if (requestId !== latestRequestId || !assignments.length) return;
  const formatter = new Intl.DateTimeFormat("en-GB", { timeZone: plan.timezone, timeStyle: "short" });
  const rows = assignments.map((assignment) => createRow(assignment, (time) => formatter.format(new Date(time))));
  section.replaceChildren(
    createElement("h2", {}, "Who starts in each room"),
    createElement("small", {}, "For the lists as booked, before any move. Late shifts go to the rooms that should run late."),
    createTable(["Room", "Provider", "Shift ends", "Room should end", "Chance of running past the shift"], rows),
  );
  section.hidden = false;
}

/**
 * @param {PlannedAssignment} assignment
 * @param {(time: string) => string} formatTime
 */
function createRow({ room, name, supervisor_name: supervisor, shift_end: shiftEnd, expected_end: end, probability }, formatTime) {
  const provider = name ? [name, supervisor && `, with ${supervisor}`] : createElement("span.danger", {}, "Nobody can cover it");
  const cells = [provider, shiftEnd && formatTime(shiftEnd), formatTime(end), probability !== null && formatProbability(probability)];
  return createElement("tr", {}, createElement("th", { scope: "row" }, room), cells.map((cell) => createElement("td", {}, cell)));
}
