// Buttons that write to the server, and the guards that stop a live update from redirecting a click or a key press
// to another room. Each button shows its own pending state and error.

/** @import { Attributes } from "./dom.js" */
/** @import { ActionRequest } from "./messages.js" */
import { postEntry, toError, UnknownOutcomeError } from "./api.js";
import { createElement, findClosest, requestRender } from "./dom.js";
import { canWrite } from "./shell.js";

/** @typedef {Pick<ActionRequest, "action"> & Partial<ActionRequest>} Action */

// Long enough for the user to notice that a button has changed, and longer than a slow double click.
const COOLDOWN_MS = 800;
// How long a panel's rows keep their order after the pointer last moved over it.
const ORDER_FREEZE_MS = 6000;
const PENDING_MESSAGE = "Not confirmed yet. The board is still trying.";
const UNKNOWN_MESSAGE = "It is not known whether this was saved. Check the list of entries.";

// Save buttons. A control id has the form "PANEL: ACCESSIBLE NAME".

/** @type {Set<string>} */
const savingControls = new Set();
/** @type {Set<string>} */
const coolingDownControls = new Set();
/** @type {Map<string, string>} */
const errorsByControl = new Map();

/**
 * The messages of failed saves whose buttons were no longer visible. A banner shows them until they are dismissed.
 * @type {Set<string>}
 */
export const unsavedMessages = new Set();

/**
 * Creates a button that posts `actions` to /api/actions, or returns null for a read-only user.
 * @param {string} label
 * @param {Action | Action[]} actions
 * @param {string} accessibleName
 * @param {string} panel Distinguishes this button from the same one in another panel.
 */
export function createActionButton(label, actions, accessibleName, panel) {
  return createSaveButton(label, `${panel}: ${accessibleName}`, {
    "data-on-click": "submitActions",
    "data-actions": JSON.stringify([actions].flat()),
    "aria-label": accessibleName,
  });
}

/**
 * Creates a button that shows the save state of `controlId`, or returns null for a read-only user.
 * @param {string} label
 * @param {string} controlId
 * @param {Attributes} attributes
 */
export function createSaveButton(label, controlId, attributes) {
  if (!canWrite()) return null;
  const button = createElement(
    "button",
    { type: "button", ...attributes, "data-control": controlId, "aria-disabled": isBusy(controlId) && "true" },
    savingControls.has(controlId) ? "Saving…" : label,
  );
  const error = errorsByControl.get(controlId);
  return createElement("span.control", {}, button, error && createElement("span.error", { role: "alert" }, error));
}

/** @param {Record<string, string>} dataset The data attributes of a button from `createActionButton`. */
export function submitActions({ control, actions }) {
  return runSave(control, async (onOutcomeUnknown) => {
    for (const action of JSON.parse(actions)) await postEntry("actions", action, onOutcomeUnknown);
  });
}

/**
 * Calls `sendRequest` and tracks its state under `controlId`. Does nothing while that control is busy.
 * @param {string} controlId
 * @param {(onOutcomeUnknown: () => void) => Promise<unknown>} sendRequest
 */
export async function runSave(controlId, sendRequest) {
  if (isBusy(controlId)) return;
  errorsByControl.delete(controlId);
  savingControls.add(controlId);
  requestRender();
  const pendingMessage = `${parseAccessibleName(controlId)}. ${PENDING_MESSAGE}`;
  try {
    await sendRequest(() => {
      if (isControlVisible(controlId)) errorsByControl.set(controlId, PENDING_MESSAGE);
      else unsavedMessages.add(pendingMessage);
      requestRender();
    });
    errorsByControl.delete(controlId);
    // The event stream can deliver the change slightly after the response.
    if (isControlVisible(controlId)) startCooldown(controlId);
  } catch (error) {
    const message = error instanceof UnknownOutcomeError ? UNKNOWN_MESSAGE : `Not saved. ${toError(error).message}`;
    if (isControlVisible(controlId)) errorsByControl.set(controlId, message);
    else unsavedMessages.add(`${parseAccessibleName(controlId)}. ${message}`);
  }
  unsavedMessages.delete(pendingMessage);
  savingControls.delete(controlId);
  requestRender();
}

/** Discards the errors of hidden controls, so that an old error does not reappear with its button. */
export function clearHiddenErrors() {
  for (const controlId of errorsByControl.keys()) {
    if (!isControlVisible(controlId)) errorsByControl.delete(controlId);
  }
}

export function dismissUnsavedMessages() {
  unsavedMessages.clear();
  requestRender();
}

/**
 * Makes a control ignore clicks for `COOLDOWN_MS`.
 * @param {string} controlId
 */
function startCooldown(controlId) {
  coolingDownControls.add(controlId);
  setTimeout(() => {
    coolingDownControls.delete(controlId);
    requestRender();
  }, COOLDOWN_MS);
}

/** @param {string} controlId */
function parseAccessibleName(controlId) {
  return controlId.slice(controlId.indexOf(": ") + 2);
}

/** @param {string} controlId */
function isControlVisible(controlId) {
  return document.querySelector(`[data-control="${CSS.escape(controlId)}"]`)?.checkVisibility();
}

/** @param {string} controlId */
function isBusy(controlId) {
  return savingControls.has(controlId) || coolingDownControls.has(controlId);
}

// Pointer and focus stability

/** @type {{ x: number, y: number } | null} */
let pointerPosition = null;
/** @type {HTMLElement | null} */
let frozenPanel = null;
/** @type {number | undefined} */
let unfreezeTimer;
/**
 * The index of each key in each frozen list. It outlives a row, which is briefly absent if the worker's response to an
 * entry arrives before the entry's own confirmation.
 * @type {WeakMap<HTMLElement, Map<string | null, number>>}
 */
const frozenOrders = new WeakMap();

export function trackPointer() {
  document.addEventListener("pointermove", handlePointerEvent);
  document.addEventListener("pointerdown", handlePointerEvent);
}

/** @param {PointerEvent} event */
function handlePointerEvent(event) {
  pointerPosition = { x: event.clientX, y: event.clientY };
  frozenPanel = findClosest(event.target, "section");
  clearTimeout(unfreezeTimer);
  unfreezeTimer = setTimeout(() => {
    frozenPanel = null;
    requestRender();
  }, ORDER_FREEZE_MS);
}

/**
 * Returns `items` in their displayed order, new ones last, while the pointer is active over the panel of `list`.
 * Otherwise returns `items` unchanged.
 * @template Item
 * @param {HTMLElement} list
 * @param {Item[]} items
 * @param {(item: Item) => string} getKey Returns the `data-key` of an item's element.
 */
export function preserveDisplayedOrder(list, items, getKey) {
  if (!frozenPanel?.contains(list)) {
    frozenOrders.delete(list);
    return items;
  }
  const indexByKey = frozenOrders.get(list) ?? new Map();
  frozenOrders.set(list, indexByKey);
  for (const element of list.querySelectorAll("[data-key]")) {
    const key = element.getAttribute("data-key");
    if (!indexByKey.has(key)) indexByKey.set(key, indexByKey.size);
  }
  const getIndex = (/** @type {Item} */ item) => indexByKey.get(getKey(item)) ?? indexByKey.size;
  return items.toSorted((a, b) => getIndex(a) - getIndex(b));
}

/**
 * Calls `render` and restores the focus. A button that ends up under the pointer or the focus starts a cooldown.
 * @param {() => void} render
 */
export function renderPreservingTargets(render) {
  const focusPath = getFocusPath();
  const previousIds = findTargetedControls().map((button) => button?.dataset.control);
  render();
  restoreFocus(focusPath);
  for (const [index, button] of findTargetedControls().entries()) {
    if (button?.dataset.control && button.dataset.control !== previousIds[index]) {
      button.setAttribute("aria-disabled", "true");
      startCooldown(button.dataset.control);
    }
  }
}

/** Returns the control under the pointer and the focused control. Either may be null. */
function findTargetedControls() {
  const hoveredElement = pointerPosition && document.elementFromPoint(pointerPosition.x, pointerPosition.y);
  return [hoveredElement, document.activeElement].map((element) => findClosest(element, "[data-control]"));
}

/** Returns the focused element, followed by its ancestors below `<body>`. */
function getFocusPath() {
  const path = [];
  for (let element = document.activeElement; element && element !== document.body; element = element.parentElement) {
    path.push(element);
  }
  return path;
}

/**
 * Refocuses an element that lost the focus by being moved. If it was removed, focuses its row, or else its panel.
 * @param {Element[]} focusPath
 */
function restoreFocus(focusPath) {
  if (document.activeElement !== document.body) return;
  const connected = focusPath.filter((element) => element.isConnected);
  const row = connected.find((element) => element.matches("li, tr"));
  const elementInRow = connected[0] === focusPath[0] ? connected[0] : row?.querySelector("button");
  const target = elementInRow ?? connected.find((element) => element.matches("[tabindex]"));
  if (target instanceof HTMLElement) target.focus({ preventScroll: true });
}
