// The entry point of the Today page. It renders the sections that the event stream changes, and dispatches user events.

import {
  clearAddOnResult,
  previewMove,
  renderAddOnResult,
  renderMoves,
  renderServiceOptions,
  submitAddOn,
} from "./advice.js";
import { getJson, invalidateQueries, subscribeToSections } from "./api.js";
import {
  clearHiddenErrors,
  dismissUnsavedMessages,
  renderPreservingTargets,
  submitActions,
  trackPointer,
} from "./controls.js";
import { findClosest, getElement, requestRender } from "./dom.js";
import { changeSpeed, renderBanners, renderHeader, togglePause, trackBannerHeight } from "./header.js";
import {
  expandAlerts,
  fitAlertsToWall,
  renderAccuracy,
  renderAlerts,
  renderLatestActions,
} from "./panels.js";
import { renderRecoveryStrip } from "./recovery.js";
import { closeRoomDialog, openRoomDialog, renderRoomDialog, submitEstimate } from "./room-dialog.js";
import { canWrite, renderShell } from "./shell.js";
import { getStatus, isWallDisplay, queryParameters, sections } from "./store.js";
import { handleArrowKey, initializeSorting, renderTimeline } from "./timeline.js";

/** @import { PanelSections } from "./messages.js" */

// The server simulates every room for the recovery strip, so it is refreshed less often than the other panels.
const RECOVERY_INTERVAL_MS = 20_000;

/**
 * A panel is rendered when one of the sections in its `dependencies` changes, and after `requestRender`.
 * @type {{ render: () => void, dependencies: (keyof PanelSections | "status")[] }[]}
 */
const PANELS = [
  { render: renderAlerts, dependencies: ["alert rows", "finishing", "relief", "status"] },
  { render: renderLatestActions, dependencies: ["entries", "status"] },
  { render: renderServiceOptions, dependencies: ["services"] },
  { render: renderAccuracy, dependencies: ["accuracy", "ignored", "unplaced", "status"] },
];

/**
 * Handlers by the value of an element's `data-on-click`. Each receives the element's data attributes.
 * @type {Record<string, (dataset: Record<string, string>) => void>}
 */
const CLICK_HANDLERS = {
  openRoomDialog: (dataset) => openRoomDialog(dataset.row, dataset.case),
  closeRoomDialog,
  dismissUnsavedMessages,
  expandAlerts,
  submitActions,
  togglePause,
};

/**
 * Handlers by form id.
 * @type {Record<string, (form: HTMLFormElement) => void>}
 */
const SUBMIT_HANDLERS = { "add-on": submitAddOn, estimate: submitEstimate };

/** @type {Set<string>} */
const changedSections = new Set();
let shouldRenderAllPanels = false;
/** @type {number | null} */
let pendingFrame = null;
let isLoadingRecovery = false;
let recoveryLoadedAt = -Infinity;

/** @param {string[]} sectionNames The sections that have changed. */
function scheduleRender(sectionNames) {
  for (const name of sectionNames) changedSections.add(name);
  pendingFrame ??= requestAnimationFrame(() => {
    pendingFrame = null;
    renderPreservingTargets(renderPage);
  });
}

function renderPage() {
  renderBanners();
  const status = getStatus();
  if (status) renderHeader(status);
  const hasData = sections.has("hours");
  if (!hasData) return;
  renderTimeline(changedSections);
  for (const { render, dependencies } of PANELS) {
    if (shouldRenderAllPanels || dependencies.some((name) => changedSections.has(name))) render();
  }
  invalidateQueries(changedSections);
  loadRecovery();
  renderMoves();
  if (isWallDisplay) fitAlertsToWall();
  renderAddOnResult();
  openLinkedRoom();
  renderRoomDialog(changedSections);
  clearHiddenErrors();
  changedSections.clear();
  shouldRenderAllPanels = false;
}

/** Refreshes the recovery strip if it is due. A failed request hides it, so that it never shows an old forecast. */
async function loadRecovery() {
  if (isWallDisplay || isLoadingRecovery || performance.now() - recoveryLoadedAt < RECOVERY_INTERVAL_MS) return;
  isLoadingRecovery = true;
  const forecast = await getJson("recovery").catch(() => null);
  isLoadingRecovery = false;
  recoveryLoadedAt = performance.now();
  renderRecoveryStrip(getElement("recovery"), forecast, getStatus()?.timezone ?? "UTC", "Recovery room");
}

/** Opens the room that a notification's link names, once. */
function openLinkedRoom() {
  const room = queryParameters.get("room");
  queryParameters.delete("room");
  if (room !== null && !isWallDisplay) openRoomDialog(`room ${room}`, undefined);
}

/** @param {MouseEvent} event */
function handleClick({ target, detail: clickCount }) {
  const dataset = /** @type {Record<string, string> | undefined} */ (findClosest(target, "[data-on-click]")?.dataset);
  // The second click of a double click would hit whatever element the first one rendered there.
  if (dataset && clickCount <= 1) CLICK_HANDLERS[dataset.onClick](dataset);
}

/** @param {SubmitEvent} event */
function handleSubmit(event) {
  event.preventDefault();
  if (event.target instanceof HTMLFormElement) SUBMIT_HANDLERS[event.target.id](event.target);
}

document.documentElement.classList.toggle("wall", isWallDisplay);
if (await renderShell()) {
  document.body.classList.toggle("can-write", canWrite());
  document.addEventListener("rerender", () => {
    shouldRenderAllPanels = true;
    scheduleRender([]);
  });
  document.addEventListener("click", handleClick);
  document.addEventListener("submit", handleSubmit);
  document.addEventListener("keydown", handleArrowKey);
  getElement("demo").addEventListener("change", changeSpeed);
  getElement("add-on").addEventListener("input", clearAddOnResult);
  getElement("to-room").addEventListener("change", previewMove);
  window.addEventListener("resize", requestRender);
  initializeSorting();
  trackBannerHeight();
  trackPointer();
  subscribeToSections({ onSectionsChange: scheduleRender, onConnectionChange: requestRender });
}
