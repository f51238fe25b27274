// The timeline: one row per room on a shared time axis. A wall display with many rooms has several columns.

/** @import { StyledElement } from "./dom.js" */
/** @import { CaseBar, EndTimeQuantiles, EstimateMarker } from "./messages.js" */
/** @import { RoomOverrun, RoomsRunning, TimelineRow } from "./messages.js" */
/** @import { Time } from "./store.js" */
import { createElement, getElement, patchChildren, patchNode, requestRender } from "./dom.js";
import {
  compareNames,
  formatDateTime,
  formatProbability,
  formatRoomState,
  formatTime,
  formatTimeRange,
} from "./format.js";
import { buildQueryString } from "./shell.js";
import {
  getDataTime,
  getProcedureName,
  getRow,
  getSection,
  getTimelineEnd,
  isFuture,
  isRunning,
  isWallDisplay,
  listRows,
  listVisibleOverruns,
  queryParameters,
  toSeconds,
} from "./store.js";

const ROWS_PER_WALL_COLUMN = 32;
const MAX_WALL_COLUMNS = 3;
const MAX_FULL_HEIGHT_ROWS = 20;
const MAX_ROW_AGE_SECONDS = 180;
const SUMMARY_STATES = ["Running", "Turnover", "Not started", "Done", "Closing", "Closed"];
/** @type {Record<string, number>} */
const OFFSET_BY_ARROW_KEY = { ArrowDown: 1, ArrowUp: -1 };

// Layout

/**
 * Each row's element by row key. `derivedState` covers what can change while the row's own sections do not.
 * @type {Map<string, { element: StyledElement, derivedState: string }>}
 */
const rowCache = new Map();

/** @param {Set<string>} changedSections */
export function renderTimeline(changedSections) {
  for (const key of rowCache.keys()) {
    if (!getRow(key)) rowCache.delete(key);
  }
  const compareRows = queryParameters.get("sort") === "end" ? compareByLatestEnd : compareByLabel;
  const rows = listRows().sort((a, b) => compareRows(a.row, b.row));
  const elements = rows.map(({ key, row }) => updateRowElement(key, row, changedSections));
  const shiftEnds = new Set(rows.flatMap(({ row }) => row.shift_ends));
  patchChildren(getElement("summary"), formatStateCounts(rows.map(({ row }) => formatRoomState(row))));
  renderColumns(elements, shiftEnds);
}

/** Binds the sort order to the URL, so that it survives a reload and can be set for a wall display. */
export function initializeSorting() {
  const select = getElement("sort", HTMLSelectElement);
  select.value = queryParameters.get("sort") === "end" ? "end" : "name";
  select.addEventListener("change", () => {
    queryParameters.set("sort", select.value);
    history.replaceState(null, "", buildQueryString({}));
    requestRender();
  });
}

/**
 * Moves the focus to the previous or next room.
 * @param {KeyboardEvent} event
 */
export function handleArrowKey(event) {
  const offset = OFFSET_BY_ARROW_KEY[event.key];
  const buttons = /** @type {HTMLElement[]} */ ([...document.querySelectorAll("button.name")]);
  const index = buttons.findIndex((button) => button === event.target);
  if (!offset || index < 0) return;
  event.preventDefault();
  buttons[index + offset]?.focus();
}

/**
 * @param {TimelineRow} a
 * @param {TimelineRow} b
 */
function compareByLabel(a, b) {
  return compareNames(a.label, b.label);
}

/**
 * @param {TimelineRow} a
 * @param {TimelineRow} b
 */
function compareByLatestEnd(a, b) {
  return (b.end?.median ?? 0) - (a.end?.median ?? 0) || compareByLabel(a, b);
}

/**
 * Formats a summary such as "7 running · 2 turnover · 3 done".
 * @param {string[]} roomStates
 */
function formatStateCounts(roomStates) {
  const counts = SUMMARY_STATES.map((state) => {
    const count = roomStates.filter((roomState) => roomState === state).length;
    return count > 0 && `${count} ${state.toLowerCase()}`;
  });
  return counts.filter(Boolean).join(" · ");
}

/**
 * Returns a row's element, which is rebuilt only if something that it displays has changed.
 * @param {string} key
 * @param {TimelineRow} row
 * @param {Set<string>} changedSections
 */
function updateRowElement(key, row, changedSections) {
  const warning = getRowWarning(row);
  const overrun = findCurrentOverrun(row);
  const derivedState = `${warning} ${overrun && isFuture(overrun.shift_end)}`;
  const cached = rowCache.get(key);
  const hasChanged = ["hours", `row ${key}`, `names ${key}`].some((name) => changedSections.has(name));
  if (cached?.derivedState === derivedState && !hasChanged) return cached.element;
  const newElement = createRowElement(key, row, warning);
  const element = cached ? patchNode(cached.element, newElement) : newElement;
  rowCache.set(key, { derivedState, element });
  return element;
}

/**
 * @param {StyledElement[]} rowElements
 * @param {Set<number>} shiftEnds
 */
function renderColumns(rowElements, shiftEnds) {
  const container = getElement("columns");
  const columnCount = computeColumnCount(rowElements.length);
  const rowsPerColumn = Math.ceil(rowElements.length / columnCount);
  container.classList.toggle("narrow", columnCount > 1);
  container.classList.toggle("compact", columnCount > 1 || rowsPerColumn > MAX_FULL_HEIGHT_ROWS);
  container.style.cssText = `--now: ${toAxisPercent(getDataTime())}%; --rows: ${rowsPerColumn}`;
  while (container.children.length > columnCount) container.lastChild?.remove();
  while (container.children.length < columnCount) {
    container.append(createElement("div.column", {}, createElement("div.axis"), createElement("ul")));
  }

  for (const [index, column] of [...container.children].entries()) {
    const [axis, list] = column.children;
    const columnRows = rowElements.slice(index * rowsPerColumn, (index + 1) * rowsPerColumn);
    patchNode(axis, createAxis(shiftEnds, { includeCounts: index === 0 }));
    patchChildren(list, rowElements.length ? columnRows : createElement("li.empty", {}, "No room has cases today."));
  }
}

/** @param {number} rowCount */
function computeColumnCount(rowCount) {
  if (!isWallDisplay || rowCount === 0) return 1;
  return Math.min(Math.ceil(rowCount / ROWS_PER_WALL_COLUMN), MAX_WALL_COLUMNS);
}

// The time axis

/**
 * Returns the position of `time` on the axis, clamped to the range from 0 (left edge) to 100 (right edge).
 * @param {Time} time
 */
function toAxisPercent(time) {
  const start = getSection("hours")[0];
  const percent = (100 * (toSeconds(time) - start)) / (getTimelineEnd() - start);
  return Math.min(Math.max(percent, 0), 100);
}

/** @param {Time} time */
function buildPointStyle(time) {
  return { style: `left: ${toAxisPercent(time).toFixed(2)}%` };
}

/**
 * @param {Time} start
 * @param {Time} end
 */
function buildRangeStyle(start, end) {
  const width = toAxisPercent(end) - toAxisPercent(start);
  return { style: `${buildPointStyle(start).style}; width: ${width.toFixed(2)}%` };
}

/**
 * Creates the axis. On a narrow track, the stylesheet shortens the labels and then hides alternate ones.
 * @param {Set<number>} shiftEnds
 * @param {{ includeCounts: boolean }} options Whether to show the expected number of running rooms at each hour.
 */
function createAxis(shiftEnds, { includeCounts }) {
  // A label on an edge would be clipped.
  const hours = getSection("hours").slice(1, -1);
  const counts = getSection("running").slice(0, -1);
  return createElement(
    "div.axis",
    {},
    createElement(
      "div.row",
      {},
      createElement("span.name", {}, "Room"),
      createElement("div.track", {}, hours.map((hour) => createHourLabel(hour, shiftEnds.has(hour)))),
      createElement("span.ends", {}, "Day ends"),
      createElement("span.overrun", {}, "Overrun"),
    ),
    createElement(
      "div.row.counts",
      {},
      createElement("small.name", {}, includeCounts && "Still running"),
      createElement("div.track", {}, includeCounts && counts.map(createCountLabel)),
    ),
  );
}

/**
 * @param {number} hour
 * @param {boolean} isShiftEnd
 */
function createHourLabel(hour, isShiftEnd) {
  const selector = isShiftEnd ? "span.hour.ends-shift" : "span.hour";
  const timeOfDay = formatDateTime(hour, "time");
  if (timeOfDay === "00:00") return createElement(selector, buildPointStyle(hour), formatDateTime(hour, "weekday"));
  const [hours, minutes] = timeOfDay.split(":");
  return createElement(selector, buildPointStyle(hour), hours, createElement("span.minutes", {}, `:${minutes}`));
}

/** @param {RoomsRunning} count */
function createCountLabel({ at: time, expected, low, high }) {
  return createElement(
    "span.hour",
    buildPointStyle(time),
    createElement("b", {}, Math.round(expected)),
    createElement("small", {}, low < high && ` ${low}–${high}`),
  );
}

// Rows

/**
 * Returns the reason why the forecast of `row` is unreliable, or null.
 * @param {TimelineRow} row
 */
export function getRowWarning(row) {
  if (row.end && getDataTime() - row.as_of > MAX_ROW_AGE_SECONDS) return `Not updated since ${formatTime(row.as_of)}`;
  const staleCaseAlert = getSection("alerts").find(
    (alert) =>
      alert.type === "stale_case" && row.cases.some((caseBar) => caseBar.id === alert.case_id && isRunning(caseBar)),
  );
  if (!staleCaseAlert) return null;
  return staleCaseAlert.cause === "dead_feed" ? "No vitals" : "Check the record";
}

/**
 * Returns the first unrelieved overrun if it is flagged, or else the last relieved one, or else the first.
 * @param {TimelineRow} row
 */
function findCurrentOverrun(row) {
  const overruns = listVisibleOverruns(row);
  const firstUnrelieved = overruns.find((overrun) => !overrun.relieved);
  const lastRelieved = overruns.findLast((overrun) => overrun.relieved);
  return firstUnrelieved?.flag ? firstUnrelieved : (lastRelieved ?? firstUnrelieved);
}

/**
 * @param {string} key
 * @param {TimelineRow} row
 * @param {string | null} warning
 */
function createRowElement(key, row, warning) {
  const estimate = row.cases.find((caseBar) => caseBar.estimate)?.estimate;
  const overrun = findCurrentOverrun(row);
  const classes = [`is-${row.state}`, warning && "unreliable", overrun && getOverrunClass(overrun)].filter(Boolean);
  return createElement(
    `li.row.${classes.join(".")}`,
    { "data-key": key },
    createElement(
      "button.name",
      { "data-on-click": "openRoomDialog", "data-row": key },
      createElement("b", {}, row.label),
      createRowNotes(row, warning, estimate),
    ),
    createElement(
      "div.track",
      { "aria-hidden": "true" },
      row.cases.map((caseBar) => createCaseBar(key, caseBar)),
      row.shift_ends.map((shiftEnd) => createElement("i.shift", buildPointStyle(shiftEnd))),
      row.end && createDayEndMarkers(row.end),
      estimate && createElement("i.estimate", buildPointStyle(estimate.end), "◆"),
    ),
    createElement("span.ends", {}, createDayEndText(row)),
    createElement("span.overrun", {}, overrun && createOverrunText(overrun)),
  );
}

/** @param {RoomOverrun} overrun */
function getOverrunClass({ flag, relieved, shift_end: shiftEnd }) {
  if (relieved) return "relieved";
  if (!isFuture(shiftEnd)) return "in-overtime";
  return flag && "will-overrun";
}

/**
 * Creates a note for each exceptional condition, or the room's state if there is none.
 * @param {TimelineRow} row
 * @param {string | null} warning
 * @param {EstimateMarker | null | undefined} estimate
 */
function createRowNotes(row, warning, estimate) {
  const openCases = row.cases.filter((caseBar) => isRunning(caseBar) || caseBar.state === "waiting");
  const notes = [
    warning && createElement("small.danger", {}, `⚠ ${warning}`),
    row.stranded && createElement("small.danger", {}, `Closed: ${row.stranded}`),
    row.cases.some(({ state }) => state === "unstopped") && createElement("small.caution", {}, "No stop charted"),
    estimate && createElement("small.room-estimate", {}, `◆ Says ${formatTime(estimate.end)}`),
    openCases.some(({ fallback }) => fallback) && createElement("small.caution", {}, "Fallback forecast"),
    openCases.some(({ unfamiliar }) => unfamiliar) && createElement("small.caution", {}, "Unfamiliar case"),
  ].filter(Boolean);
  return notes.length ? createElement("span.notes", {}, notes) : createElement("small.state", {}, formatRoomState(row));
}

/**
 * @param {string} rowKey
 * @param {CaseBar} caseBar
 */
function createCaseBar(rowKey, { id, state, start, end, unfamiliar }) {
  if (toAxisPercent(end) === toAxisPercent(start)) return null;
  const name = state === "unstopped" ? "No stop charted" : getProcedureName(rowKey, id);
  const endText = state === "finished" ? formatTime(end) : `about ${formatTime(end)}`;
  const attributes = {
    ...buildRangeStyle(start, end),
    "data-on-click": "openRoomDialog",
    "data-row": rowKey,
    "data-case": id,
    title: `${name ?? "Case"}, ${formatTime(start)} to ${endText}`,
  };
  return createElement(`span.case.${state}`, attributes, unfamiliar && "? ", name);
}

/** @param {EndTimeQuantiles} end */
function createDayEndMarkers(end) {
  const isClipped = end.high > getTimelineEnd();
  return [
    createElement(isClipped ? "i.range.clipped" : "i.range", buildRangeStyle(end.low, end.high)),
    createElement("i.range.inner", buildRangeStyle(end.lower_quartile, end.upper_quartile)),
    createElement("i.median", buildPointStyle(end.median)),
  ];
}

/** @param {TimelineRow} row */
function createDayEndText(row) {
  if (!row.end) return createElement("small.idle", {}, formatRoomState(row));
  return [
    createElement("b", {}, formatTime(row.end.median)),
    createElement("small", {}, ` ${formatTimeRange(row.end.low, row.end.high)}`),
  ];
}

/**
 * Creates the overrun cell's text, which names the shift end at every screen width.
 * @param {RoomOverrun} overrun
 */
function createOverrunText({ shift_end: shiftEnd, relieved, flag, probability }) {
  const time = formatTime(shiftEnd);
  if (relieved) return [createElement("b", {}, "✓ Relieved"), createElement("small", {}, ` ${time}`)];
  if (!isFuture(shiftEnd)) return [createElement("b", {}, "▲ Over"), createElement("small", {}, ` since ${time}`)];
  return [
    createElement("b", {}, flag && "▲ ", formatProbability(probability)),
    createElement("small", {}, ` past ${time}`),
  ];
}
