// The entry point of the Plan page, which plans a day from the live bookings or from an uploaded schedule.

/** @import { PlanSheet } from "./messages.js" */
import { buildApiUrl, fetchJson, toError } from "./api.js";
import { createElement, getElement, patchChildren, readFormFields } from "./dom.js";
import { formatCount } from "./format.js";
import { renderRecoveryStrip } from "./recovery.js";
import { downloadBlob } from "./report-frame.js";
import { renderShell } from "./shell.js";
import { renderStaffPlan } from "./staff-plan.js";
import { showCorrection } from "./table-correction.js";

/** @typedef {"pin" | "close"} ConstraintType Also the name of its query parameter, data attribute and `<select>`. */

const REQUEST_TIMEOUT_MS = 120_000;
// A date field fires `change` for each typed digit that leaves it valid, including a year such as 0002.
const TYPING_DELAY_MS = 600;
const MIN_DATE = "1970";
const WORKBOOK_TYPE = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet";
const MAX_FILE_BYTES = 10_000_000;
/** @type {ConstraintType[]} */
const CONSTRAINT_TYPES = ["pin", "close"];

const form = getElement("plan-form", HTMLFormElement);
const dayInput = getElement("day", HTMLInputElement);
const fileInput = getElement("file", HTMLInputElement);

/**
 * The ids of the pinned cases and the names of the closed rooms.
 * @type {Record<ConstraintType, Set<string>>}
 */
const constraints = { pin: new Set(), close: new Set() };

/**
 * The uploaded schedule. It is read immediately, because a browser cannot read a file that was saved after selection.
 * @type {{ name: string, bytes: ArrayBuffer } | null}
 */
let upload = null;

// Incremented for each request, so that a slow response never replaces a newer one.
let latestRequestId = 0;

/**
 * The plan on screen, which is also the one that is printed and downloaded.
 * @type {PlanSheet | null}
 */
let displayedPlan = null;

/** @type {number | undefined} */
let typingTimer;

/**
 * Returns the arguments of `fetch` for the current form, constraints and upload.
 * @returns {[URL, RequestInit]}
 */
function buildPlanRequest() {
  const url = new URL(buildApiUrl("plan", { ...readFormFields(form), format: "sheet" }));
  for (const [type, values] of Object.entries(constraints)) {
    for (const value of values) url.searchParams.append(type, value);
  }
  const signal = AbortSignal.timeout(REQUEST_TIMEOUT_MS);
  if (!upload) return [url, { signal }];
  url.searchParams.set("file_name", upload.name);
  return [url, { signal, method: "POST", headers: { "content-type": "application/octet-stream" }, body: upload.bytes }];
}

async function loadPlan() {
  const requestId = ++latestRequestId;
  renderInputs();
  setStatus("Planning…");
  const result = await fetchJson(...buildPlanRequest()).catch(toError);
  if (requestId !== latestRequestId) return;
  if (result instanceof Error) showError(result.message);
  else renderPlan(/** @type {PlanSheet} */ (result));
  const isOpen = result instanceof Error;
  showCorrection(getElement("correction"), upload, { purpose: "bookings", day: dayInput.value, isOpen, onSave: resetPlan });
}

/**
 * Shows the messages. Printing and downloading are enabled only if both are empty, which means the plan is current.
 * @param {string} progressMessage
 * @param {string} errorMessage
 */
function setStatus(progressMessage, errorMessage = "") {
  const isReady = !progressMessage && !errorMessage;
  getElement("progress").textContent = progressMessage;
  getElement("error").textContent = errorMessage;
  getElement("print", HTMLButtonElement).disabled = !isReady;
  getElement("download", HTMLButtonElement).disabled = !isReady;
  getElement("sheet").classList.toggle("out-of-date", !isReady);
}

/** @param {string} message */
function showError(message) {
  setStatus("", message);
  getElement("sheet").replaceChildren();
  getElement("recovery").hidden = true;
  getElement("import-log").replaceChildren();
}

/** @param {PlanSheet} plan */
function renderPlan(plan) {
  setStatus("");
  displayedPlan = plan;
  // Assigning a value resets a field that is being edited, so only an empty one that lacks the focus is filled.
  const defaults = { day: plan.date, "max-moves": String(plan.settings.max_moves) };
  for (const [id, value] of Object.entries(defaults)) {
    const input = getElement(id, HTMLInputElement);
    if (!input.value && input !== document.activeElement) input.value = value;
  }
  // The server has escaped every value in the sheet.
  getElement("sheet").innerHTML = plan.sheet;
  renderRecoveryStrip(getElement("recovery"), plan.recovery, plan.timezone, "Recovery room, with the cases as booked");
  renderStaffPlan(upload ? null : plan);
  patchChildren(getElement("import-log"), createImportLog(plan.remarks));
  const pinnableCases = plan.cases.filter(({ state, pinned }) => state === "waiting" && !pinned);
  setOptions("pin", pinnableCases.map(({ case_id: caseId, procedure }) => [caseId, `${caseId} ${procedure ?? ""}`]));
  setOptions("close", plan.rooms.map(({ room }) => [room, room]));
  getElement("constraints").hidden = false;
}

/** @param {string[]} messages */
function createImportLog(messages) {
  if (!messages.length) return null;
  const warningCount = messages.filter((message) => message.startsWith("Warning")).length;
  const warningText = warningCount > 0 && `, with ${formatCount(warningCount, "warning")}`;
  return createElement(
    "details",
    {},
    createElement("summary", {}, "How the file was read", warningText),
    createElement("ul", {}, messages.map((message) => createElement("li", {}, message))),
  );
}

/**
 * @param {ConstraintType} type
 * @param {[value: string, label: string][]} choices
 */
function setOptions(type, choices) {
  const options = [["", "Choose"], ...choices].map(([value, label]) => createElement("option", { value }, label));
  getElement(type).replaceChildren(...options);
}

function renderInputs() {
  patchChildren(getElement("source"), "From ", createElement("b", {}, upload?.name ?? "the live bookings"), ".");
  getElement("use-live").hidden = !upload;
  getElement("dates").hidden = !upload;
  patchChildren(
    getElement("active-constraints"),
    createRemoveButtons("pin", "Unpin"),
    createRemoveButtons("close", "Reopen"),
  );
}

/**
 * @param {ConstraintType} type
 * @param {string} verb
 */
function createRemoveButtons(type, verb) {
  return [...constraints[type]].map((value) =>
    createElement("button", { type: "button", [`data-${type}`]: value }, `${verb} ${value}`),
  );
}

/**
 * @param {ConstraintType} type
 * @param {string} value
 */
function toggleConstraint(type, value) {
  if (!constraints[type].delete(value)) constraints[type].add(value);
  loadPlan();
}

/** Clears the constraints, which apply to one day's schedule only, and loads the plan. */
function resetPlan() {
  for (const values of Object.values(constraints)) values.clear();
  getElement("constraints").hidden = true;
  loadPlan();
}

/** @param {File | null} file Null selects the live bookings. */
async function selectSource(file) {
  if (file && file.size > MAX_FILE_BYTES) {
    return showError(`${file.name} is larger than 10 MB. Export only the day to plan.`);
  }
  try {
    upload = file && { name: file.name, bytes: await file.arrayBuffer() };
  } catch {
    return showError(`${file?.name} cannot be read. Drop one file, not a folder.`);
  }
  dayInput.value = "";
  getElement("date-order", HTMLSelectElement).value = "";
  // Without this, selecting the same file after correcting it would fire no `change` event.
  fileInput.value = "";
  resetPlan();
}

function handleDayChange() {
  clearTimeout(typingTimer);
  latestRequestId += 1;
  const isComplete = dayInput.value >= MIN_DATE;
  setStatus(isComplete ? "Planning…" : "Enter the day to plan.");
  if (isComplete) typingTimer = setTimeout(resetPlan, TYPING_DELAY_MS);
}

function downloadWorkbook() {
  if (!displayedPlan) return;
  const bytes = Uint8Array.from(atob(displayedPlan.workbook), (character) => character.charCodeAt(0));
  downloadBlob(new Blob([bytes], { type: WORKBOOK_TYPE }), `plan-${displayedPlan.date}.xlsx`);
}

/** @param {MouseEvent} event */
function handleClick({ target, detail: clickCount }) {
  // The second click of a double click would undo the first.
  if (!(target instanceof HTMLElement) || clickCount > 1) return;
  for (const type of CONSTRAINT_TYPES) {
    const value = target.dataset[type];
    if (value !== undefined) toggleConstraint(type, value);
  }
}

/** @param {DragEvent} event */
function handleDrop(event) {
  event.preventDefault();
  const file = event.dataTransfer?.files[0];
  if (file) selectSource(file);
}

if (await renderShell()) {
  form.addEventListener("change", ({ target }) => (target === dayInput ? handleDayChange() : loadPlan()));
  for (const type of CONSTRAINT_TYPES) {
    const select = getElement(type, HTMLSelectElement);
    select.addEventListener("change", () => select.value && toggleConstraint(type, select.value));
  }
  fileInput.addEventListener("change", () => fileInput.files?.length && selectSource(fileInput.files[0]));
  getElement("use-live").addEventListener("click", () => selectSource(null));
  getElement("print").addEventListener("click", () => print());
  getElement("download").addEventListener("click", downloadWorkbook);
  document.addEventListener("click", handleClick);
  document.addEventListener("submit", (event) => event.preventDefault());
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", handleDrop);
  loadPlan();
}
