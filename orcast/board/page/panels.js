// The panels of the Today page that display a section as it is sent: alerts and relief, action history and accuracy.

/** @import { Action } from "./controls.js" */
/** @import { Accuracy, AlertRow, FinishingCase, HistoryEntry, LiveModel, Relief } from "./messages.js" */
import { createActionButton, preserveDisplayedOrder } from "./controls.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { formatCount, formatDuration, formatProbability, formatRoomLabel, formatTime } from "./format.js";
import { getDataTime, getRow, getSection, getStatus, isWallDisplay, toSeconds } from "./store.js";

// Each severity has an icon, so that colour is never the only indicator.
const SEVERITY_ICONS = { urgent: "⚠", warning: "▲", calm: "○", done: "✓" };
const COLLAPSED_ALERT_COUNT = 25;
const ABOUT_TO_FINISH_SECONDS = 30 * 60;

const SECONDS_PER_DAY = 86_400;

// Alerts and relief: one row per room, with the text and order that `alert_rows.py` gives them.

let areAlertsExpanded = false;

export function renderAlerts() {
  const list = getElement("alerts");
  const allRows = getSection("alert rows");
  const openRows = allRows.filter((row) => row.tone !== "done");
  const rows = preserveDisplayedOrder(list, isWallDisplay ? openRows : allRows, (row) => row.key);
  const isVisible = (/** @type {AlertRow} */ row, /** @type {number} */ index) =>
    areAlertsExpanded || isWallDisplay || row.is_likely || index < COLLAPSED_ALERT_COUNT;
  const visibleRows = rows.filter(isVisible);
  patchChildren(getElement("alert-count"), formatAlertCount(openRows));
  const footer = createAlertFooter(rows.length, rows.length - visibleRows.length);
  patchChildren(list, visibleRows.map(createAlertRow), footer);
  renderRelievedRooms(getSection("relief"));
  renderFinishingCases(getSection("finishing"));
}

/** Hides the rows that do not fit on a wall display, which cannot be scrolled, and shows their count. */
export function fitAlertsToWall() {
  const list = getElement("alerts");
  const note = getElement("alert-overflow");
  const items = [...list.querySelectorAll("li")];
  for (const item of items) item.hidden = false;
  note.hidden = true;
  if (list.scrollHeight <= list.clientHeight) return;
  // The note takes space from the list, so it is displayed before measuring.
  note.hidden = false;
  note.textContent = "…";
  const { bottom } = list.getBoundingClientRect();
  const hiddenItems = items.filter((item) => item.getBoundingClientRect().bottom > bottom + 1);
  for (const item of hiddenItems) item.hidden = true;
  const likelyCount = hiddenItems.filter((item) => item.matches(".likely")).length;
  note.textContent = `${hiddenItems.length} more, ${likelyCount} of them likely`;
}

export function expandAlerts() {
  areAlertsExpanded = true;
  renderAlerts();
}

/**
 * @param {number} rowCount
 * @param {number} hiddenRowCount
 */
function createAlertFooter(rowCount, hiddenRowCount) {
  if (rowCount === 0) return createElement("li.muted.footer", {}, "Nothing needs you now.");
  if (hiddenRowCount === 0) return null;
  const button = createElement("button.link", { "data-on-click": "expandAlerts" }, `${hiddenRowCount} more`);
  return createElement("li.footer", {}, button);
}

/** @param {AlertRow[]} openRows */
function formatAlertCount(openRows) {
  const unacknowledgedCount = openRows.filter((row) => row.unseen.length > 0).length;
  const likelyCount = openRows.filter((row) => row.is_likely).length;
  const possibleText = openRows.length > likelyCount ? `, ${openRows.length - likelyCount} possible` : "";
  return openRows.length > 0 && `${likelyCount} to act on${possibleText}, ${unacknowledgedCount} not seen`;
}

/** @param {AlertRow} row */
function createAlertRow(row) {
  const { tone: severity, chance: probability, also: otherMessages, seen: acknowledgement } = row;
  const probabilityText = probability !== null && `${formatProbability(probability)} chance · `;
  const overtimeText = row.overtime_minutes >= 1 && [
    " · mean overtime ",
    createElement("span.duration", {}, formatDuration(row.overtime_minutes)),
  ];
  return createElement(
    ["li", severity, row.is_likely && "likely", acknowledgement && "acknowledged"].filter(Boolean).join("."),
    { "data-key": row.key },
    createElement("span.icon", { "aria-hidden": "true" }, SEVERITY_ICONS[severity]),
    createElement(
      "div.alert-text",
      {},
      createAlertHeadline(row),
      createElement("small.reason", {}, probabilityText, row.reason, overtimeText, " ", createFinishBadge(row)),
      otherMessages.map((message) => createElement("small.other-message", {}, message)),
    ),
    createElement(row.relieve_at ? "span.main-button.relieves" : "span.main-button", {}, createMainButton(row)),
    createElement("span.acknowledge-button", {}, createAcknowledgeButton(row)),
    // The room was relieved recently, but still has an open alert.
    severity !== "done" &&
      row.relief &&
      createElement("small.relief-note", {}, `✓ ${row.relief.text} `, createUndoReliefButton(row)),
  );
}

/** @param {AlertRow} row */
function createAlertHeadline({ key, headline }) {
  if (!getRow(key)) return createElement("b.headline", {}, headline);
  return createElement("button.headline", { "data-on-click": "openRoomDialog", "data-row": key }, headline);
}

/** @param {AlertRow} row */
function createMainButton(row) {
  const { room, label, relieve_at: shiftEnd } = row;
  if (row.tone === "done") return createUndoReliefButton(row);
  if (shiftEnd) {
    const accessibleName = `Relieve ${label} at ${formatTime(shiftEnd)}`;
    return createActionButton("Relieve", { action: "relieved", room, shift_end: shiftEnd }, accessibleName, "alerts");
  }
  return row.is_closed && createActionButton("Reopen", { action: "reopened", room }, `Reopen ${label}`, "alerts");
}

/** @param {AlertRow} row */
function createUndoReliefButton({ relief, label }) {
  if (!relief?.undo || !relief.shift_end) return null;
  const accessibleName = `Undo relief of ${label} at ${formatTime(relief.shift_end)}`;
  return createActionButton("Undo", relief.undo, accessibleName, "alerts");
}

/** @param {AlertRow} row */
function createAcknowledgeButton({ seen: acknowledgement, unseen: unacknowledgedIds, label }) {
  if (unacknowledgedIds.length) {
    return createActionButton("Seen", buildAlertActions("acknowledge", unacknowledgedIds), `Seen: ${label}`, "alerts");
  }
  if (!acknowledgement) return null;
  const undoActions = buildAlertActions("unacknowledge", acknowledgement.alert_ids);
  return [
    createElement("small", { title: `By ${acknowledgement.by} at ${formatTime(acknowledgement.at)}` }, "✓ Seen"),
    createActionButton("Undo", undoActions, `Undo seen: ${label}`, "alerts"),
  ];
}

/**
 * @param {Action["action"]} action
 * @param {string[]} alertIds
 * @returns {Action[]}
 */
function buildAlertActions(action, alertIds) {
  return alertIds.map((alertId) => ({ action, alert_id: alertId }));
}

/**
 * Renders all `finishing_soon` alerts on one line, because every case raises one and none requires an action.
 * @param {FinishingCase[]} cases
 */
function renderFinishingCases(cases) {
  const chips = cases.map(({ label, end }) => [
    " ",
    createElement("span.chip", {}, createElement("b", {}, label), ` ${formatTime(end)}`),
  ]);
  getElement("finishing").hidden = cases.length === 0;
  patchChildren(getElement("finishing"), createElement("small", {}, "Finishing soon"), chips);
}

/** @param {Relief[]} reliefLists */
function renderRelievedRooms(reliefLists) {
  const chips = reliefLists.flatMap(({ shift_end: shiftEnd, rooms }) =>
    rooms
      .filter(({ relieved }) => relieved)
      .map(({ room }) => [
        " ",
        createElement("span.chip", {}, createElement("b", {}, formatRoomLabel(room)), ` ${formatTime(shiftEnd)}`),
      ]),
  );
  getElement("relieved").hidden = chips.length === 0;
  patchChildren(getElement("relieved"), createElement("small", {}, "✓ Relieved"), chips);
}

/** @param {AlertRow} row */
function createFinishBadge({ is_about_to_finish: isAboutToFinish, expected_end: expectedEnd, relieve_at: shiftEnd }) {
  if (!isAboutToFinish || !expectedEnd || !shiftEnd) return null;
  // The flag refers to the handover, which can be hours away.
  const isImminent = toSeconds(expectedEnd) - getDataTime() <= ABOUT_TO_FINISH_SECONDS;
  return createElement("span.badge", {}, isImminent ? "About to finish" : `Ends near ${formatTime(shiftEnd)}`);
}

/**
 * Creates a Relieve or Undo button. Returns null for a case that has no room, because only a room can be relieved.
 * @param {string} room
 * @param {string} shiftEnd
 * @param {boolean} isRelieved
 * @param {string} panel
 */
export function createReliefButton(room, shiftEnd, isRelieved, panel) {
  if (!getRow(`room ${room}`)) return null;
  const target = { room, shift_end: shiftEnd };
  const description = `${formatRoomLabel(room)} at ${formatTime(shiftEnd)}`;
  return isRelieved
    ? createActionButton("Undo", { action: "unrelieved", ...target }, `Undo relief of ${description}`, panel)
    : createActionButton("Relieve", { action: "relieved", ...target }, `Relieve ${description}`, panel);
}

// Action history: each action with its author and time, and an Undo button while it is in effect.

export function renderLatestActions() {
  patchChildren(getElement("entries"), createActionList(getSection("entries"), "entries"));
}

/**
 * @param {HistoryEntry[]} entries
 * @param {string} panel
 */
export function createActionList(entries, panel) {
  if (!entries.length) return createElement("p.muted", {}, "Nothing has been entered.");
  return createElement("ul.entries", {}, entries.map((entry) => createActionItem(entry, panel)));
}

/**
 * @param {HistoryEntry} entry
 * @param {string} panel
 */
function createActionItem({ as_of: time, action, text, by: author, undo }, panel) {
  return createElement(
    "li",
    { "data-key": `${time} ${action} ${text}` },
    createElement("time", {}, formatTime(time)),
    createElement("span", {}, text, author && createElement("small", {}, ` · ${author}`)),
    undo && createActionButton("Undo", undo, `Undo: ${text}`, panel),
  );
}

// Accuracy: recent forecast errors, and the inputs that the forecasts exclude.

export function renderAccuracy() {
  const accuracy = getSection("accuracy");
  patchChildren(
    getElement("accuracy"),
    createAccuracyMetrics(accuracy),
    createDriftNotes(accuracy),
    createUnassignedCasesNote(getSection("unplaced")),
    createIgnoredInputsNote(getSection("ignored")),
    getStatus()?.workers?.models.map(createModelNote),
  );
}

/** @param {Accuracy} accuracy */
function createAccuracyMetrics({ cases: caseCount, error_minutes: errorMinutes, coverage }) {
  if (errorMinutes === null || coverage === null) return null;
  const metrics = [
    [formatDuration(errorMinutes), "mean error of a case's end"],
    [formatProbability(coverage), "of ends inside the 80% range"],
    [caseCount, "finished cases"],
  ];
  const elements = metrics.map(([value, label]) =>
    createElement("div", {}, createElement("b", {}, value), createElement("small", {}, label)),
  );
  return createElement("div.metrics", {}, elements);
}

/** @param {Accuracy} accuracy */
function createDriftNotes({ drift, cautious: areIntervalsTooWide, enough_cases: hasEnoughCases }) {
  if (drift.length) return drift.map((message) => createElement("p.danger", {}, `⚠ Drift. ${message}`));
  if (areIntervalsTooWide) {
    return createElement("p.muted", {}, "The ranges are wider than they need be, so they err on the safe side.");
  }
  const text = hasEnoughCases ? "No sign of drift in these cases." : "Too few finished cases to judge drift.";
  return createElement("p.muted", {}, text);
}

/** @param {number} count */
function createUnassignedCasesNote(count) {
  if (count === 0) return null;
  if (count === 1) return createElement("p", {}, "1 waiting case has no room yet, and no forecast above counts it.");
  return createElement("p", {}, `${count} waiting cases have no room yet, and no forecast above counts them.`);
}

/** @param {[name: string, caseCount: number][]} ignoredInputs */
function createIgnoredInputsNote(ignoredInputs) {
  if (!ignoredInputs.length) return null;
  const labels = ignoredInputs.map(([name, caseCount]) => `${name} (${caseCount})`);
  return createElement("p", {}, "Inputs that the model ignores: ", labels.join(", "));
}

/**
 * @param {LiveModel} model
 * @param {number} index
 */
function createModelNote({ id, trained_at: trainedAt }, index) {
  // A model's age uses the wall clock, even when the board replays a past day.
  const ageDays = Math.floor((Date.now() / 1000 - toSeconds(trainedAt)) / SECONDS_PER_DAY);
  const age = ageDays < 1 ? "less than a day" : formatCount(ageDays, "day");
  return createElement("p.muted", {}, `${index === 0 ? "Live model" : "Being replaced"}: ${id}, trained ${age} ago.`);
}
