// The client-side state of one site: the page sections that the server has sent, and selectors over them.

/** @import { CaseBar, PanelSections, Status, TimelineRow } from "./messages.js" */
/** @typedef {number | string} Time Seconds since the epoch, or an ISO 8601 string. */

export const queryParameters = new URLSearchParams(location.search);
export const isWallDisplay = queryParameters.has("wall");

/**
 * The page sections by name. `page_messages.py` defines their names and types.
 * @type {Map<string, unknown>}
 */
export const sections = new Map();

/**
 * Returns a panel's section. The server sends all of them together, once the site has data.
 * @template {keyof PanelSections} Name
 * @param {Name} name
 */
export function getSection(name) {
  return /** @type {PanelSections[Name]} */ (sections.get(name));
}

/** Returns the site's status, or undefined before the first event. */
export function getStatus() {
  return /** @type {Status | undefined} */ (sections.get("status"));
}

/** @param {string} rowKey "room NAME", or "case ID" for a case that has no room. */
export function getRow(rowKey) {
  return /** @type {TimelineRow | undefined} */ (sections.get(`row ${rowKey}`));
}

/**
 * Returns a case's procedure name. A wall display receives none.
 * @param {string} rowKey
 * @param {string} caseId
 */
export function getProcedureName(rowKey, caseId) {
  const names = /** @type {Record<string, string | null> | undefined} */ (sections.get(`names ${rowKey}`));
  return names?.[caseId];
}

export function listRows() {
  const prefix = "row ";
  const rowSections = [...sections].filter(([name]) => name.startsWith(prefix));
  return rowSections.map(([name, row]) => ({ key: name.slice(prefix.length), row: /** @type {TimelineRow} */ (row) }));
}

/** @param {Time} time */
export function toSeconds(time) {
  return typeof time === "string" ? Date.parse(time) / 1000 : time;
}

/** Returns the time of the newest data in seconds since the epoch, or 0 before any has arrived. */
export function getDataTime() {
  return toSeconds(getStatus()?.as_of ?? 0);
}

/** @param {Time} time */
export function isFuture(time) {
  return toSeconds(time) > getDataTime();
}

export function getTimelineEnd() {
  const hours = getSection("hours");
  return hours[hours.length - 1];
}

/** @param {CaseBar} caseBar */
export function isRunning(caseBar) {
  return caseBar.state === "running";
}

/**
 * Returns the overruns of `row` at the shift end that it has passed, and at those within the timeline.
 * @param {TimelineRow} row
 */
export function listVisibleOverruns(row) {
  return row.overruns.filter((overrun) => toSeconds(overrun.shift_end) <= getTimelineEnd());
}
