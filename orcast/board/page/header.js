// The top of the Today page: the clock, the wall mode link, the demo's controls, and the status banners.

/** @import { Child } from "./dom.js" */
/** @import { CatchingUp, PlaybackState, Status } from "./messages.js" */
import { buildApiUrl, connectionState, postJson } from "./api.js";
import { createSaveButton, runSave, unsavedMessages } from "./controls.js";
import { createElement, getElement, patchChildren } from "./dom.js";
import { formatDateTime, formatDuration, formatTime } from "./format.js";
import { buildQueryString, canWrite } from "./shell.js";
import { getDataTime, getStatus, isWallDisplay } from "./store.js";

const PLAYBACK_SPEEDS = [1, 10, 30, 60, 300];

// The clock and the demo's controls

/** @param {Status} status */
export function renderHeader({ timezone, demo: playback }) {
  const now = getDataTime();
  const zone = createElement("span.zone", {}, ` · ${timezone}`);
  patchChildren(
    getElement("clock"),
    now > 0 && [
      createElement("time", {}, formatTime(now)),
      createElement("small", {}, formatDateTime(now, "date"), zone),
    ],
  );
  const modeLink = getElement("wall", HTMLAnchorElement);
  modeLink.href = buildQueryString({ wall: isWallDisplay ? null : "1" });
  modeLink.textContent = isWallDisplay ? "Desk mode" : "Wall mode";
  getElement("demo").hidden = !playback;
  if (playback) renderPlaybackControls(playback);
}

/** @param {Record<string, string>} dataset The button's data attributes. */
export function togglePause({ control }) {
  return runSave(control, () => postJson(buildApiUrl("demo"), { paused: !getStatus()?.demo?.paused }));
}

export function changeSpeed() {
  const speed = Number(getElement("speed", HTMLSelectElement).value);
  return runSave("demo: Speed", () => postJson(buildApiUrl("demo"), { speed }));
}

/** @param {PlaybackState} playback */
function renderPlaybackControls({ paused, speed, ended }) {
  const hasControls = canWrite() && !ended;
  const label = paused ? "Play" : "Pause";
  patchChildren(
    getElement("demo"),
    createElement("span.tag", {}, paused && !hasControls ? "Demo, paused" : "Demo"),
    hasControls && createSaveButton(label, `demo: ${label}`, { "data-on-click": "togglePause" }),
    hasControls && createSpeedSelect(speed),
  );
  if (hasControls) getElement("speed", HTMLSelectElement).value = String(speed);
}

/** @param {number} currentSpeed */
function createSpeedSelect(currentSpeed) {
  const speeds = [...new Set([...PLAYBACK_SPEEDS, currentSpeed])].sort((a, b) => a - b);
  const options = speeds.map((speed) => createElement("option", { value: speed }, `${speed}×`));
  return createElement("select", { id: "speed", "aria-label": "Speed" }, options);
}

// Banners

/** Keeps the CSS variable `--banners` equal to the banners' height, so that the sticky axis stays below them. */
export function trackBannerHeight() {
  const timeline = getElement("timeline");
  new ResizeObserver(([{ contentRect }]) => {
    timeline.style.setProperty("--banners", `${contentRect.height}px`);
  }).observe(getElement("banners"));
}

export function renderBanners() {
  const status = getStatus();
  document.body.classList.toggle("stale", Boolean(createWarning(status)));
  // The room dialog covers the page's banner, so it has its own copy.
  for (const id of ["stale", "detail-stale"]) renderBanner(id, createWarning(status));
  const dismissButton = createElement("button", { "data-on-click": "dismissUnsavedMessages" }, "Dismiss");
  renderBanner("unsaved", unsavedMessages.size > 0 && [[...unsavedMessages].join(" "), dismissButton]);
  renderBanner("notice", createNotice(status));
}

/**
 * @param {string} id
 * @param {Child} content A falsy value hides the banner.
 */
function renderBanner(id, content) {
  getElement(id).hidden = !content;
  patchChildren(getElement(id), content);
}

/** @param {Status | undefined} status */
function createWarning(status) {
  if (connectionState === "unauthorized") {
    return createStaleWarning("Your sign-in has ended.", createElement("a", { href: location.href }, "Sign in again"));
  }
  if (connectionState === "disconnected") return createStaleWarning("The board cannot be reached.");
  if (!status?.stale) return null;
  if (status.notice) {
    return [createElement("b", {}, `⚠ ${status.notice}.`), " Until they return, do not rely on the forecasts."];
  }
  return createStaleWarning(getDataTime() ? "Forecasts have stopped or fallen behind." : "No forecasts have come yet.");
}

/**
 * @param {string} cause
 * @param {Child} [link]
 */
function createStaleWarning(cause, link) {
  const now = getDataTime();
  const dataAge =
    now > 0 && ` Nothing here is newer than ${formatTime(now)} on ${formatDateTime(now, "date")}; do not rely on it. `;
  return [createElement("b", {}, `⚠ ${cause}`), dataAge, link];
}

/** @param {Status | undefined} status */
function createNotice(status) {
  if (status?.workers?.catching_up) return createCatchUpNotice(status.workers.catching_up);
  if (status?.service_notice) {
    const link = !isWallDisplay && createElement("a", { href: `status.html${buildQueryString({})}` }, "See Status");
    return [createElement("b", {}, status.service_notice), " ", link];
  }
  if (!status?.demo?.ended) return null;
  return [
    createElement("b", {}, "The demo's day is over."),
    " Its last case has ended. Start the demo again to play it once more.",
  ];
}

/** @param {CatchingUp} progress */
function createCatchUpNotice({ read: readCount, unread: unreadCount, seconds_left: remainingSeconds }) {
  const percentRead = Math.floor((100 * readCount) / Math.max(readCount + unreadCount, 1));
  const suffix = remainingSeconds === null ? "." : `, about ${formatRemainingTime(remainingSeconds)} left.`;
  return [
    createElement("b", {}, `Catching up: ${percentRead}% read`, suffix),
    " Until then, some rooms may be missing or behind. ",
    createElement("progress", { max: 100, value: percentRead, "aria-label": "Share of the backlog read" }),
  ];
}

/** @param {number} seconds */
function formatRemainingTime(seconds) {
  return seconds < 90 ? `${Math.ceil(seconds)} s` : formatDuration(seconds / 60);
}
