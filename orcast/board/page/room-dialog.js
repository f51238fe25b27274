// The dialog for one room: its end time forecast, cases, estimate form, action history and forecast history.

/** @import { Child } from "./dom.js" */
/** @import { CaseBar, CaseHistory, EndTimeInterval, ForecastStep, HistoryEntry } from "./messages.js" */
/** @import { RoomOverrun, TimelineRow } from "./messages.js" */
/** @import { Time } from "./store.js" */
import { renderMovePreview } from "./advice.js";
import { getJson, postEntry, toError } from "./api.js";
import { createActionButton, createSaveButton, runSave } from "./controls.js";
import { createElement, getElement, patchChildren, requestRender } from "./dom.js";
import { formatDuration, formatProbability, formatRoomState, formatTime, formatTimeRange } from "./format.js";
import { createActionList, createReliefButton } from "./panels.js";
import { canWrite } from "./shell.js";
import { getProcedureName, getRow, isFuture, isRunning, isWallDisplay, listVisibleOverruns, toSeconds } from "./store.js";
import { getRowWarning } from "./timeline.js";

/**
 * The displayed row and its selected case, with the latest API result for each.
 * @typedef {object} Selection
 * @property {string} rowKey
 * @property {string | undefined} caseId
 * @property {CaseHistory | Error | null} caseHistory
 * @property {HistoryEntry[] | Error | null} actions
 */
/** @typedef {{ start: number, end: number }} TimeRange In seconds since the epoch. */

const CASE_STATE_LABELS = {
  finished: "Finished",
  running: "Running",
  waiting: "To come",
  unstopped: "No stop",
  stranded: "No room",
  "left-out": "Overdue",
};
/**
 * The text that replaces the times of a case that has none.
 * @type {Partial<Record<CaseBar["state"], string>>}
 */
const UNSCHEDULED_LABELS = { stranded: "needs another room", "left-out": "not counted" };

// The minimum change in the expected end that is listed, for a step with and without a charted event or drug.
const MIN_EXPLAINED_CHANGE_MINUTES = 3;
const MIN_UNEXPLAINED_CHANGE_MINUTES = 9;

const CHART_WIDTH = 640;
const CHART_HEIGHT = 190;
const PLOT_AREA = { left: 58, right: CHART_WIDTH - 28, top: 10, bottom: CHART_HEIGHT - 24 };
const Y_PADDING_SECONDS = 60;
const TICK_INTERVALS_MINUTES = [1, 5, 15, 30, 60, 120, 480];
const MAX_TICK_INTERVAL_COUNT = 6;

// Opening and updating

/** @type {Selection} */
let selection = { rowKey: "", caseId: undefined, caseHistory: null, actions: null };

/**
 * @param {string} rowKey
 * @param {string} [caseId] The case to select. Defaults to the running case, or else the last one.
 */
export function openRoomDialog(rowKey, caseId) {
  const row = getRow(rowKey);
  if (!row) return;
  const defaultCase = row.cases.find(isRunning) ?? row.cases.at(-1);
  const actions = selection.rowKey === rowKey ? selection.actions : null;
  selection = { rowKey, caseId: caseId ?? defaultCase?.id, caseHistory: null, actions };
  getEstimateForm().reset();
  renderRoom(row);
  fetchCaseHistory(selection);
  fetchActions(selection, row);
  if (!getDialog().open) getDialog().showModal();
}

export function closeRoomDialog() {
  getDialog().close();
}

/** @param {Set<string>} changedSections */
export function renderRoomDialog(changedSections) {
  if (!getDialog().open) return;
  const row = getRow(selection.rowKey);
  if (!row) return closeRoomDialog();
  renderRoom(row);
  if (changedSections.has(`row ${selection.rowKey}`)) fetchCaseHistory(selection);
  if (changedSections.has("entries")) fetchActions(selection, row);
}

function getDialog() {
  return getElement("detail", HTMLDialogElement);
}

/**
 * Stores the result in `target`, so a response that arrives after the selection has changed is never rendered.
 * @param {Selection} target
 */
async function fetchCaseHistory(target) {
  // The history names drugs and events, which a wall display must not show.
  if (!target.caseId || isWallDisplay) return;
  const request = getJson("case", { case_id: target.caseId });
  target.caseHistory = await request.catch((error) => target.caseHistory ?? toError(error));
  requestRender();
}

/**
 * @param {Selection} target
 * @param {TimelineRow} row
 */
async function fetchActions(target, row) {
  if (!row.is_room) return;
  target.actions = await getJson("entries", { room: row.name }).catch((error) => target.actions ?? toError(error));
  requestRender();
}

// The room and its cases

/** @param {TimelineRow} row */
function renderRoom(row) {
  const warning = getRowWarning(row);
  const selectedCase = row.cases.find(({ id }) => id === selection.caseId);
  getDialog().classList.toggle("unreliable", Boolean(warning));
  patchChildren(
    getElement("detail-head"),
    createTitle(row),
    warning && createElement("p.danger", {}, `⚠ ${warning}. Do not rely on its forecast.`),
  );
  patchChildren(
    getElement("detail-room"),
    createElement("div", {}, createDayEndForecast(row)),
    createElement("ul.shift-ends", {}, listVisibleOverruns(row).map((overrun) => createOverrunItem(row, overrun))),
    createElement("ul.cases", {}, row.cases.map(createCaseItem)),
  );
  renderMovePreview(row, selectedCase);
  renderEstimateForm(row, selectedCase);
  patchChildren(getElement("detail-case"), createResultView(selection.caseHistory, createForecastHistory));
  patchChildren(getElement("detail-entries"), createResultView(selection.actions, createActionHistory));
}

/**
 * @template T
 * @param {T | Error | null} result
 * @param {(value: T) => Child} createView
 */
function createResultView(result, createView) {
  if (result instanceof Error) return createElement("p.muted", {}, result.message);
  return result === null ? null : createView(result);
}

/** @param {HistoryEntry[]} entries */
function createActionHistory(entries) {
  return entries.length > 0 && [createElement("h3", {}, "History"), createActionList(entries, "detail")];
}

/** @param {TimelineRow} row */
function createTitle(row) {
  return createElement(
    "div.title",
    {},
    createElement("h2", { id: "detail-title" }, row.label, " ", createElement("small", {}, formatRoomState(row))),
    createElement("span", {}, row.is_room && createClosureButton(row)),
    createElement("button", { "data-on-click": "closeRoomDialog", autofocus: "" }, "Back"),
  );
}

/** @param {TimelineRow} row */
function createClosureButton({ closed, name, label }) {
  const text = closed ? "Reopen room" : "Mark room closed";
  const action = closed ? "reopened" : "closed";
  return createActionButton(text, { action, room: name }, `${text}: ${label}`, "detail");
}

/** @param {TimelineRow} row */
function createDayEndForecast({ end, listed_end: bookedListEnd, cases }) {
  if (!end) return null;
  const median = createElement("b", {}, formatTime(end.median));
  const interval = formatInterval(end);
  const bookedInterval = bookedListEnd ? formatInterval(bookedListEnd) : interval;
  return [
    createElement("p.day-end", {}, "Its day should end at ", median, `, and 8 times in 10 ${interval}.`),
    createEarlyEndNote(cases, end.median),
    bookedInterval !== interval &&
      createElement("p.muted", {}, `That allows for add-ons and swaps. If no case joins its list: ${bookedInterval}.`),
  ];
}

/** @param {EndTimeInterval} interval */
function formatInterval({ low, high }) {
  return `between ${formatTime(low)} and ${formatTime(high)}`;
}

/**
 * Explains a day end that precedes the last case's end. A case's times are conditional on its staying in this room,
 * and the day end is not.
 * @param {CaseBar[]} cases
 * @param {number} dayEnd
 */
function createEarlyEndNote(cases, dayEnd) {
  const lastCase = cases.findLast(({ state }) => state === "waiting");
  if (!lastCase || lastCase.end <= dayEnd || formatTime(lastCase.end) === formatTime(dayEnd)) return null;
  const caseEnd = `If its last case goes ahead here, that should end at ${formatTime(lastCase.end)}.`;
  return createElement("p", {}, `${caseEnd} The day may end sooner, because a case to come can be moved or cancelled.`);
}

/**
 * @param {TimelineRow} row
 * @param {RoomOverrun} overrun
 */
function createOverrunItem(row, { shift_end: shiftEnd, probability, flag, relieved }) {
  const text = `${isFuture(shiftEnd) ? formatProbability(probability) : "Running"} past ${formatTime(shiftEnd)}`;
  return createElement(
    flag && !relieved ? "li.flagged" : "li",
    { "data-key": shiftEnd },
    createElement("span", {}, text, relieved && createElement("span.badge", {}, " ✓ Relieved")),
    row.is_room && createReliefButton(row.name, shiftEnd, relieved, "detail"),
  );
}

/** @param {CaseBar} caseBar */
function createCaseItem(caseBar) {
  const { id, state, start, end } = caseBar;
  const button = createElement(
    "button",
    {
      "data-on-click": "openRoomDialog",
      "data-row": selection.rowKey,
      "data-case": id,
      "aria-pressed": String(id === selection.caseId),
    },
    createElement("span", {}, CASE_STATE_LABELS[state]),
    createElement(
      "span",
      {},
      createElement("b", {}, getProcedureName(selection.rowKey, id) ?? "Case"),
      createElement("small", {}, formatCaseNotes(caseBar)),
      createCaseCautions(caseBar),
    ),
    createElement("span", {}, UNSCHEDULED_LABELS[state] ?? formatTimeRange(start, end)),
  );
  return createElement("li", { "data-key": id }, button);
}

/** @param {CaseBar} caseBar */
function formatCaseNotes({ scheduled, low, high, estimate }) {
  const notes = [];
  if (scheduled) notes.push(`booked for ${formatTime(scheduled)}`);
  if (low && high) notes.push(`80% range ${formatTimeRange(low, high)}`);
  if (estimate) notes.push(`◆ the room says ${formatTime(estimate.end)} (entered at ${formatTime(estimate.given)})`);
  return notes.join(" · ");
}

/** @param {CaseBar} caseBar */
function createCaseCautions({ unfamiliar, fallback }) {
  const cautions = [
    unfamiliar && "Unfamiliar: the model has seen nothing like this case, so its range is wide.",
    fallback && "Fallback: the live model failed on this case, so a simpler forecast stands in.",
  ];
  return cautions.map((text) => text && createElement("small.caution", {}, text));
}

// The form for the room's own estimate. It is bound to the selected case, and is reset when the selection changes.

/** @param {HTMLFormElement} form */
export function submitEstimate(form) {
  const estimate = { case_id: form.dataset.case, minutes: getMinutesInput().valueAsNumber };
  return runSave(form.dataset.controlId ?? "", async (onOutcomeUnknown) => {
    await postEntry("estimates", estimate, onOutcomeUnknown);
    if (form.dataset.case === estimate.case_id) form.reset();
  });
}

function getEstimateForm() {
  return getElement("estimate", HTMLFormElement);
}

function getMinutesInput() {
  return getElement("estimate-minutes", HTMLInputElement);
}

/**
 * @param {TimelineRow} row
 * @param {CaseBar | undefined} selectedCase
 */
function renderEstimateForm(row, selectedCase) {
  const form = getEstimateForm();
  const isWaiting = selectedCase?.state === "waiting";
  form.hidden = !(canWrite() && selectedCase && (isRunning(selectedCase) || isWaiting));
  if (form.dataset.case !== selectedCase?.id) form.reset();
  if (form.hidden || !selectedCase) return;

  const controlId = `detail: Record the estimate for ${row.label}`;
  form.dataset.case = selectedCase.id;
  form.dataset.controlId = controlId;
  getMinutesInput().disabled = isWaiting;
  const name = getProcedureName(selection.rowKey, selectedCase.id) ?? `the case at ${formatTime(selectedCase.start)}`;
  const button = createSaveButton("Record", controlId, { type: "submit", class: "primary", disabled: isWaiting && "" });
  const note = isWaiting
    ? createElement("small", {}, "It can be given once this case has begun.")
    : createActiveEstimateNote(row, selectedCase);
  patchChildren(getElement("estimate-case"), "Estimate for ", name);
  patchChildren(getElement("estimate-save"), button);
  patchChildren(getElement("estimate-note"), note);
}

/**
 * @param {TimelineRow} row
 * @param {CaseBar} caseBar
 */
function createActiveEstimateNote(row, { id, estimate }) {
  if (!estimate) return null;
  const accessibleName = `Withdraw the estimate for ${row.label}`;
  return [
    createElement("span.room-estimate", {}, `◆ The room says ${formatTime(estimate.end)} `),
    createActionButton("Withdraw", { action: "withdraw_estimate", case_id: id }, accessibleName, "detail"),
  ];
}

// The selected case's forecast history: a chart, and a table of the larger changes.

/** @param {CaseHistory} caseHistory */
function createForecastHistory(caseHistory) {
  const { steps, ignored } = caseHistory;
  const largeChanges = steps.filter(isLargeChange);
  return [
    createElement("h3", {}, "How the case's expected end changed"),
    steps.length > 1
      ? createHistoryChart(caseHistory, largeChanges)
      : createElement("p.muted", {}, "It has a live forecast once it has begun."),
    largeChanges.length > 0 &&
      createElement("table", {}, createElement("tbody", {}, largeChanges.toReversed().flatMap(createChangeRows))),
    ignored.length > 0 && createElement("p.muted", {}, `The model ignores: ${ignored.join(", ")}`),
  ];
}

/** @param {ForecastStep} step */
function listLargeEffects(step) {
  return step.entry_effects.filter(({ minutes }) => Math.abs(minutes) >= MIN_EXPLAINED_CHANGE_MINUTES);
}

/** @param {ForecastStep} step */
function isLargeChange(step) {
  if (step.entry_effects.length) {
    return listLargeEffects(step).length > 0 || Math.abs(step.moved_minutes) >= MIN_UNEXPLAINED_CHANGE_MINUTES;
  }
  const threshold = step.entries.length ? MIN_EXPLAINED_CHANGE_MINUTES : MIN_UNEXPLAINED_CHANGE_MINUTES;
  return Math.abs(step.moved_minutes) >= threshold;
}

/**
 * Returns a row for each record with a large effect. A step that was not forecast live has one row for all its records.
 * @param {ForecastStep} step
 */
function createChangeRows(step) {
  const effects = listLargeEffects(step);
  if (effects.length) return effects.map(({ name, minutes }) => createChangeRow(step, `${name} charted`, minutes));
  const causes = step.entry_effects.length ? "" : [...new Set(step.entries)].join(", ");
  return [createChangeRow(step, causes || "vitals and time passing", step.moved_minutes)];
}

/**
 * @param {ForecastStep} step
 * @param {string} cause
 * @param {number} minutes
 */
function createChangeRow(step, cause, minutes) {
  return createElement(
    "tr",
    {},
    createElement("td", {}, formatTime(step.as_of)),
    createElement("th", { scope: "row" }, cause.replaceAll("_", " ")),
    createElement("td", {}, `${formatDuration(Math.abs(minutes))} ${minutes > 0 ? "later" : "sooner"}`),
    createElement("td", {}, `to ${formatTime(step.expected_end)}`),
  );
}

/**
 * Plots the expected end and its 80% interval (y) against the forecast time (x).
 * @param {CaseHistory} caseHistory
 * @param {ForecastStep[]} markedSteps
 */
function createHistoryChart({ steps, ended_at: endedAt }, markedSteps) {
  const firstStep = steps[0];
  const lastStep = steps[steps.length - 1];
  const endTimes = steps.flatMap((step) => [toSeconds(step.low), toSeconds(step.high)]);
  if (endedAt) endTimes.push(toSeconds(endedAt));
  const xDomain = { start: toSeconds(firstStep.as_of), end: toSeconds(lastStep.as_of) };
  const yDomain = { start: Math.min(...endTimes) - Y_PADDING_SECONDS, end: Math.max(...endTimes) + Y_PADDING_SECONDS };
  const toX = createLinearScale(xDomain, PLOT_AREA.left, PLOT_AREA.right);
  const toY = createLinearScale(yDomain, PLOT_AREA.bottom, PLOT_AREA.top);

  /** @type {(pathSteps: ForecastStep[], field: "low" | "expected_end" | "high") => string} */
  const formatPath = (pathSteps, field) =>
    pathSteps.map((step) => `${toX(step.as_of).toFixed(1)},${toY(step[field]).toFixed(1)}`).join("L");
  /** @type {(className: string, time: Time) => Child} */
  const createHorizontalLine = (className, time) =>
    createElement(`line.${className}`, { x1: PLOT_AREA.left, x2: PLOT_AREA.right, y1: toY(time), y2: toY(time) });

  const [firstEnd, lastEnd] = [firstStep, lastStep].map((step) => formatTime(step.expected_end));
  const description = `The expected end went from ${firstEnd} to ${lastEnd}`;
  return createElement(
    "svg",
    { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, role: "img", "aria-label": description },
    computeTicks(yDomain).map((time) => [
      createHorizontalLine("grid", time),
      createElement("text", { x: PLOT_AREA.left - 6, y: toY(time) + 4, "text-anchor": "end" }, formatTime(time)),
    ]),
    computeTicks(xDomain).map((time) =>
      createElement("text", { x: toX(time), y: CHART_HEIGHT - 6, "text-anchor": "middle" }, formatTime(time)),
    ),
    createElement("path.band", { d: `M${formatPath(steps, "low")}L${formatPath(steps.toReversed(), "high")}Z` }),
    createElement("path.line", { d: `M${formatPath(steps, "expected_end")}` }),
    endedAt && [
      createHorizontalLine("actual", endedAt),
      createElement("text", { x: PLOT_AREA.left + 4, y: toY(endedAt) - 4 }, `ended ${formatTime(endedAt)}`),
    ],
    markedSteps.map((step) => createElement("circle", { cx: toX(step.as_of), cy: toY(step.expected_end), r: 3.5 })),
  );
}

/**
 * Returns a function that maps a time in `domain` to a coordinate from `rangeStart` to `rangeEnd`.
 * @param {TimeRange} domain
 * @param {number} rangeStart
 * @param {number} rangeEnd
 * @returns {(time: Time) => number}
 */
function createLinearScale({ start, end }, rangeStart, rangeEnd) {
  return (time) => rangeStart + ((toSeconds(time) - start) / (end - start)) * (rangeEnd - rangeStart);
}

/**
 * Returns evenly spaced round times within `domain`.
 * @param {TimeRange} domain
 */
function computeTicks({ start, end }) {
  const spanMinutes = (end - start) / 60;
  const intervalMinutes = TICK_INTERVALS_MINUTES.find((minutes) => spanMinutes / minutes <= MAX_TICK_INTERVAL_COUNT);
  const intervalSeconds = 60 * (intervalMinutes ?? Math.max(...TICK_INTERVALS_MINUTES));
  const ticks = [];
  for (let time = Math.ceil(start / intervalSeconds) * intervalSeconds; time <= end; time += intervalSeconds) {
    ticks.push(time);
  }
  return ticks;
}
