// Advice on the Today page: recommended moves, a preview of any other move, and the best rooms for an add-on.

/** @import { Advice, CaseBar, MoveCard, Placement, Placements, RoomEnd, TimelineRow } from "./messages.js" */
/** @import { Action } from "./controls.js" */
import { LiveQuery } from "./api.js";
import { createActionButton, preserveDisplayedOrder } from "./controls.js";
import { createElement, createTable, getElement, patchChildren, readFormFields, requestRender } from "./dom.js";
import { compareNames, formatCount, formatDuration, formatProbability, formatRoomLabel, formatTime } from "./format.js";
import { getDataTime, getProcedureName, getSection, listRows, toSeconds } from "./store.js";

const MOVE_HEADINGS = ["Room", "Before and after", "Day ends", "Overrun"];
const PLACEMENT_HEADINGS = ["Best first", "Starts", "Ends", "Wait", "Added overtime"];
const MAX_LISTED_ROOMS = 5;

/** @type {Record<MoveCard["status"], [label: string, action: Action["action"], accessibleName: string][]>} */
const MOVE_BUTTONS = {
  advised: [
    ["Accept", "accept", "Accept"],
    ["Decline", "decline", "Decline"],
  ],
  accepted: [["Undo", "unaccept", "Undo accept"]],
  overdue: [["Undo", "unaccept", "Undo accept"]],
  failed: [],
  declined: [["Undo", "undecline", "Undo decline"]],
};

// Moves. Each shows its two rooms before and after.

/** @type {Map<string, LiveQuery<"move">>} */
let moveQueriesByAlertId = new Map();

/**
 * The case selected in the room dialog, and the query for the room chosen for it.
 * @type {{ caseId: string, query: LiveQuery<"move"> | null } | null}
 */
let movePreview = null;

export function renderMoves() {
  const alerts = getSection("moves");
  const list = getElement("moves");
  moveQueriesByAlertId = new Map(alerts.map((alert) => [alert.id, getMoveQuery(alert)]));
  getElement("advice-panel").hidden = alerts.length === 0;
  patchChildren(list, preserveDisplayedOrder(list, alerts, (alert) => alert.id).map(createMoveItem));
}

/**
 * Renders the room dialog's form for previewing a move. It is shown only for a case that has not begun.
 * @param {TimelineRow} currentRow
 * @param {CaseBar | undefined} selectedCase
 */
export function renderMovePreview(currentRow, selectedCase) {
  const isWaiting = selectedCase?.state === "waiting" || selectedCase?.state === "stranded";
  getElement("detail-move").hidden = !isWaiting;
  if (!isWaiting) return;
  const select = getElement("to-room", HTMLSelectElement);
  if (movePreview?.caseId !== selectedCase.id) {
    movePreview = { caseId: selectedCase.id, query: null };
    select.value = "";
  }
  const otherRows = listRows().filter(({ row }) => row.is_room && row.name !== currentRow.name);
  const rooms = otherRows.map(({ row }) => row.name).sort(compareNames);
  patchChildren(select, createOption("", "Choose"), rooms.map((room) => createOption(room, formatRoomLabel(room))));
  patchChildren(getElement("move-preview"), movePreview.query?.renderResult(createMovePreview));
}

export function previewMove() {
  if (!movePreview) return;
  const room = getElement("to-room", HTMLSelectElement).value;
  movePreview.query = room ? new LiveQuery("move", { case_id: movePreview.caseId, to_room: room }) : null;
  requestRender();
}

/**
 * Returns the query for a `move_case` alert, reusing the existing one if there is one.
 * @param {MoveCard} alert
 */
function getMoveQuery({ id, case_id: caseId, to_room: room }) {
  return moveQueriesByAlertId.get(id) ?? new LiveQuery("move", { case_id: caseId ?? "", to_room: room ?? "" });
}

/** @param {MoveCard} card */
function createMoveItem(card) {
  const procedure = getProcedureName(`room ${card.room}`, card.case_id ?? "");
  const [source, target] = [card.room, card.to_room].map((room) => formatRoomLabel(room ?? ""));
  const headline = `Move case ${card.case_id} from ${source} to ${target}`;
  const buttons = MOVE_BUTTONS[card.status].map(([label, action, name]) =>
    createActionButton(label, { action, alert_id: card.id }, `${name}: ${headline}`, "moves"),
  );
  return createElement(
    `li.${card.status}`,
    { "data-key": card.id },
    createElement(
      "div.move-head",
      {},
      createElement("span", {}, createElement("b", {}, headline), createElement("small", {}, procedure)),
      createElement("span.move-buttons", {}, buttons),
    ),
    createElement("div", {}, createMoveStatus(card, source, target)),
  );
}

/**
 * @param {MoveCard} card
 * @param {string} source The label of the booked room.
 * @param {string} target The label of the advised room.
 */
function createMoveStatus(card, source, target) {
  const decision = `at ${formatTime(card.decided_at ?? 0)}${card.decided_by ? ` by ${card.decided_by}` : ""}`;
  switch (card.status) {
    case "advised":
      return getMoveQuery(card).renderResult((move) => createMoveOutcome(move, card.saves_minutes));
    case "accepted":
      return createElement("p.gain", {}, `✓ Accepted ${decision}. Rebook it in ${target}, and send for the patient.`);
    case "overdue":
      return createElement("p.danger", {}, `⚠ Accepted ${decision}, but the booking still says ${source}.`);
    case "failed":
      return createElement("p.danger", {}, `⚠ Accepted ${decision}, but not made. ${card.message}`);
    case "declined":
      return createElement("p.muted", {}, `Declined ${decision}.`);
  }
}

/** @param {Advice} move */
function createMovePreview(move) {
  return [
    move.objection && createElement("p.danger", {}, `Not advised. ${move.objection}.`),
    createMoveOutcome(move),
    createElement("p.muted", {}, "Nothing has been booked."),
  ];
}

/**
 * @param {Advice} move
 * @param {number | null} [alertSaving] The saving in the move's alert, which is better than an approximate one.
 */
function createMoveOutcome(move, alertSaving) {
  const savedMinutes = (move.approximate ? alertSaving : null) ?? move.saves_minutes;
  const times = [...move.before, ...move.after].flatMap((roomEnd) => [roomEnd.expected_end, roomEnd.overtime_from]);
  const axisEnd = Math.max(getDataTime() + 60, ...times.map((time) => toSeconds(time ?? 0)));
  const rows = move.before.map((before, index) => createComparisonRow(before, move.after[index], axisEnd));
  const startText = `, and would start at about ${formatTime(move.expected_start)}.`;
  return [
    createElement("p", {}, createSavingText(savedMinutes), startText),
    createTable(MOVE_HEADINGS, rows, "table.before-after.desk"),
    move.approximate && createElement("small.desk", {}, "This board has no model, so these times are rough."),
  ];
}

/** @param {number} savedMinutes Negative if the move adds overtime. */
function createSavingText(savedMinutes) {
  if (Math.abs(savedMinutes) < 1) return "It saves no overtime";
  const amount = `${formatDuration(Math.abs(savedMinutes))} of overtime`;
  if (savedMinutes > 0) return ["It ", createElement("b.gain", {}, `saves ${amount}`)];
  return ["It ", createElement("b.danger", {}, `adds ${amount}`)];
}

/**
 * @param {RoomEnd} before
 * @param {RoomEnd} after
 * @param {number} axisEnd The time at the right edge of the bars, in seconds since the epoch.
 */
function createComparisonRow(before, after, axisEnd) {
  const now = getDataTime();
  const formatOffset = (/** @type {string | null} */ time) =>
    `${(100 * Math.max(toSeconds(time ?? 0) - now, 0)) / (axisEnd - now)}%`;
  const bars = createElement(
    "span.ends",
    { "aria-hidden": "true" },
    createElement("i.before", { style: `width: ${formatOffset(before.expected_end)}` }),
    createElement("i.after", { style: `width: ${formatOffset(after.expected_end)}` }),
    before.overtime_from && createElement("i.shift", { style: `left: ${formatOffset(before.overtime_from)}` }),
  );
  return createElement(
    "tr",
    {},
    createElement("th", { scope: "row" }, formatRoomLabel(before.room)),
    createElement("td", {}, bars),
    createChangeCell(formatListEnd(before), formatListEnd(after)),
    createChangeCell(formatProbability(before.overrun_probability), formatProbability(after.overrun_probability)),
  );
}

/**
 * @param {string} before
 * @param {string} after
 */
function createChangeCell(before, after) {
  return createElement("td", {}, `${before} → `, createElement("b", {}, after));
}

/** @param {RoomEnd} roomEnd */
function formatListEnd({ expected_end: expectedEnd }) {
  return expectedEnd ? formatTime(expectedEnd) : "free";
}

/**
 * @param {string} value
 * @param {string} label
 */
function createOption(value, label) {
  // The prefix makes the key of the empty value non-empty.
  return createElement("option", { value, "data-key": `option ${value}` }, label);
}

// Add-ons

/** @type {LiveQuery<"add-on"> | null} */
let addOnQuery = null;

export function renderServiceOptions() {
  const options = ["", ...getSection("services")].map((service) => createOption(service, service || "Not stated"));
  patchChildren(getElement("services"), options);
}

/** @param {HTMLFormElement} form */
export function submitAddOn(form) {
  addOnQuery = new LiveQuery("add-on", readFormFields(form));
  requestRender();
}

/** Discards the result, so that it is never displayed beside edited form values. */
export function clearAddOnResult() {
  addOnQuery = null;
  requestRender();
}

export function renderAddOnResult() {
  patchChildren(getElement("placements"), addOnQuery?.renderResult(createPlacementTable));
}

/** @param {Placements} placements */
function createDurationNote({ booked_minutes: bookedMinutes, estimated_minutes: estimatedMinutes, unfamiliar }) {
  const estimate = formatDuration(estimatedMinutes ?? 0);
  if (unfamiliar) {
    const basis = bookedMinutes ? `This uses your ${estimate}.` : `${estimate} is a guess, so enter its minutes.`;
    return createElement("p.caution", {}, `⚠ Unknown procedure: the model has seen nothing like it. ${basis}`);
  }
  const booking = bookedMinutes !== null && `Booked for ${formatDuration(bookedMinutes)}. `;
  return createElement("p", {}, booking, "It should take about ", createElement("b", {}, estimate), ".");
}

/** @param {Placements} placements */
function createPlacementTable(placements) {
  const { rooms, ruled_out: reasonsByRoom } = placements;
  const rows = rooms.slice(0, MAX_LISTED_ROOMS).map(createPlacementRow);
  const exclusions = Object.entries(reasonsByRoom).map(([room, reason]) => `${formatRoomLabel(room)}: ${reason}`);
  const hiddenCount = exclusions.length - MAX_LISTED_ROOMS;
  const suffix = hiddenCount > 0 ? `; and ${hiddenCount} more.` : ".";
  return [
    createDurationNote(placements),
    rows.length ? createTable(PLACEMENT_HEADINGS, rows) : createElement("p", {}, "No room can take it."),
    createElement("p.muted", {}, `As of ${formatTime(getDataTime())}. Nothing has been booked.`),
    exclusions.length > 0 &&
      createElement("p.muted", {}, `Ruled out: ${exclusions.slice(0, MAX_LISTED_ROOMS).join("; ")}`, suffix),
  ];
}

/** @param {Placement} placement */
function createPlacementRow(placement) {
  const effects = createElement("small", {}, describeEffects(placement));
  return createElement(
    "tr",
    { "data-key": placement.room },
    createElement("th", { scope: "row" }, formatRoomLabel(placement.room), effects),
    createElement("td", {}, formatTime(placement.expected_start)),
    createElement("td", {}, formatTime(placement.expected_end)),
    createElement("td", {}, formatDuration(placement.waiting_minutes)),
    createElement("td", {}, formatDuration(placement.added_overtime_minutes)),
  );
}

/** @param {Placement} placement */
function describeEffects({ needs_team: needsTeam, delays }) {
  if (needsTeam) return "No team will be there: one must be found";
  if (!delays.length) return "Delays nobody";
  const maxDelay = formatDuration(Math.max(...delays.map((delay) => delay.minutes)));
  const caseIds = delays.map((delay) => delay.case_id).join(", ");
  return `Delays ${formatCount(delays.length, "case")} by ${delays.length > 1 ? "up to " : ""}${maxDelay}: ${caseIds}`;
}
