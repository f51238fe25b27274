// The recovery room's strip, which the Today and Plan pages share.

/** @import { RecoveryForecast, RecoveryInterval } from "./messages.js" */
import { createElement, patchChildren } from "./dom.js";
import { formatProbability } from "./format.js";

const LIKELY_PROBABILITY = 0.5;
const MIN_EXPECTED_ARRIVALS = 0.05;

/**
 * Renders `forecast` in `container`, which is hidden if no patient is expected.
 * @param {HTMLElement} container
 * @param {RecoveryForecast | null} forecast
 * @param {string} timeZone
 * @param {string} title
 */
export function renderRecoveryStrip(container, forecast, timeZone, title) {
  const lastIndex = forecast?.intervals.findLastIndex(hasPatients) ?? -1;
  container.hidden = lastIndex < 0;
  if (!forecast || container.hidden) return;
  const intervals = forecast.intervals.slice(0, Math.max(lastIndex + 1, 8));
  const formatter = new Intl.DateTimeFormat("en-GB", { timeZone, timeStyle: "short" });
  /** @param {string} time */
  const formatClockTime = (time) => formatter.format(new Date(time));
  const peak = Math.max(1, ...intervals.map((interval) => interval.expected_arrivals));
  const firstFull = intervals.find(isLikelyFull);
  const hasOccupancy = intervals[0].expected_occupancy !== null;
  const occupancyHeading = forecast.bays ? `Patients, of ${forecast.bays} bays` : "Patients";
  patchChildren(
    container,
    createElement(
      "div.panel-head",
      {},
      createElement("h2", {}, title),
      firstFull && createElement("b.caution", {}, `Likely to be full by ${formatClockTime(firstFull.end)}`),
    ),
    createElement(
      "div.recovery-scroll",
      { tabindex: 0, role: "group", "aria-label": title },
      createElement(
        "table",
        {},
        createRow("Arrivals", intervals.map((interval) => createArrivalsCell(interval, peak))),
        hasOccupancy && createRow(occupancyHeading, intervals.map(createOccupancyCell)),
        createRow("Half hour from", intervals.map(({ start }) => createElement("td.muted", {}, formatClockTime(start)))),
      ),
    ),
  );
}

/** @param {RecoveryInterval} interval */
function hasPatients(interval) {
  return Math.max(interval.expected_arrivals, interval.expected_occupancy ?? 0) >= MIN_EXPECTED_ARRIVALS;
}

/** @param {RecoveryInterval} interval */
function isLikelyFull(interval) {
  return (interval.full_probability ?? 0) >= LIKELY_PROBABILITY;
}

/**
 * @param {string} heading
 * @param {Element[]} cells
 */
function createRow(heading, cells) {
  return createElement("tr", {}, createElement("th", { scope: "row" }, heading), cells);
}

/**
 * @param {RecoveryInterval} interval
 * @param {number} peak The arrivals that fill the bar's height.
 */
function createArrivalsCell({ expected_arrivals: arrivals }, peak) {
  const bar = createElement("i");
  bar.style.height = `${(2 * arrivals) / peak}rem`;
  return createElement("td", {}, arrivals.toFixed(1), bar);
}

/** @param {RecoveryInterval} interval */
function createOccupancyCell(interval) {
  const { occupancy_low: low, occupancy_high: high, full_probability: probability } = interval;
  const title = probability !== null && `${formatProbability(probability)} chance of being full`;
  return createElement(isLikelyFull(interval) ? "td.full" : "td", { title }, low === high ? `${low}` : `${low}–${high}`);
}
