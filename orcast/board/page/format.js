// Formats times, durations, probabilities and room states. Times use the site's time zone, not the browser's.

/** @import { TimelineRow } from "./messages.js" */
/** @import { Time } from "./store.js" */
import { getDataTime, getRow, getStatus, toSeconds } from "./store.js";

/** @satisfies {Record<string, Intl.DateTimeFormatOptions>} */
const DATE_FORMATS = {
  time: { hour: "2-digit", minute: "2-digit", hourCycle: "h23" },
  weekday: { weekday: "short" },
  date: { weekday: "short", day: "numeric", month: "short", year: "numeric" },
};
/** @typedef {keyof typeof DATE_FORMATS} FormatName */

const ROOM_STATE_LABELS = {
  waiting: "Not started",
  turnover: "Turnover",
  running: "Running",
  done: "Done",
  closed: "Closed",
};
const MAX_CACHED_MINUTES = 5000;

// Constructing a formatter is slow, and so is calling one for every bar, so formatters and results are both cached.
/** @type {Partial<Record<FormatName, Intl.DateTimeFormat>>} */
const formatters = {};
/** @type {Map<number, Partial<Record<FormatName, string>>>} */
const textsByMinute = new Map();

/** @param {FormatName} name */
function getFormatter(name) {
  formatters[name] ??= new Intl.DateTimeFormat("en-GB", { timeZone: getStatus()?.timezone, ...DATE_FORMATS[name] });
  return formatters[name];
}

/**
 * @param {Time} time
 * @param {FormatName} name
 */
export function formatDateTime(time, name) {
  const minute = Math.floor(toSeconds(time) / 60);
  if (textsByMinute.size > MAX_CACHED_MINUTES) textsByMinute.clear();
  const texts = textsByMinute.get(minute) ?? {};
  textsByMinute.set(minute, texts);
  texts[name] ??= getFormatter(name).format(minute * 60_000);
  return texts[name];
}

/**
 * Formats the time of day, prefixed with the weekday unless `time` is on the same date as `referenceTime`.
 * @param {Time} time
 * @param {Time} referenceTime
 */
export function formatTime(time, referenceTime = getDataTime()) {
  const timeOfDay = formatDateTime(time, "time");
  const isSameDate = formatDateTime(time, "date") === formatDateTime(referenceTime, "date");
  return isSameDate ? timeOfDay : `${formatDateTime(time, "weekday")} ${timeOfDay}`;
}

/**
 * @param {Time} start
 * @param {Time} end
 */
export function formatTimeRange(start, end) {
  return `${formatTime(start)}–${formatTime(end, start)}`;
}

/** @param {number} minutes */
export function formatDuration(minutes) {
  const totalMinutes = Math.round(minutes);
  if (totalMinutes < 60) return `${totalMinutes} min`;
  return `${Math.floor(totalMinutes / 60)} h ${String(totalMinutes % 60).padStart(2, "0")}`;
}

/**
 * Formats a percentage, but never as 0% or 100%, because a forecast is never certain.
 * @param {number} probability
 */
export function formatProbability(probability) {
  if (probability > 0.99) return ">99%";
  if (probability < 0.01) return "<1%";
  return `${Math.round(probability * 100)}%`;
}

/**
 * @param {number} count
 * @param {string} noun The singular form.
 */
export function formatCount(count, noun) {
  return count === 1 ? `1 ${noun}` : `${count} ${noun}s`;
}

/**
 * Returns the server's label for a room, so that a room named "1" is "Room 1" here as it is in alerts.
 * @param {string} room
 */
export function formatRoomLabel(room) {
  return getRow(`room ${room}`)?.label ?? room;
}

/** @param {TimelineRow} row */
export function formatRoomState(row) {
  if (!row.closed) return ROOM_STATE_LABELS[row.state];
  return row.state === "running" ? "Closing" : "Closed";
}

/** Compares names in natural order: "OR 2" sorts before "OR 10". */
export const compareNames = new Intl.Collator("en", { numeric: true }).compare;
