// The entry point of the Capacity page: lists with time for a new case, scenarios, and blocks.

/** @import { OpenLists } from "./messages.js" */
/** @import { Upload } from "./table-correction.js" */
import { buildApiUrl, getJson, toError } from "./api.js";
import { createElement, createTable, getElement, readFormFields } from "./dom.js";
import { formatDuration, formatProbability } from "./format.js";
import { downloadBlob, renderReportFrame } from "./report-frame.js";
import { renderShell } from "./shell.js";
import { buildUploadRequest } from "./table-correction.js";

/** @typedef {"lists" | "blocks" | "scenario"} Panel Also the name of its endpoint. */

const MAX_FILE_BYTES = 10_000_000;
const REQUEST_TIMEOUT_MS = 120_000;
const WEEKDAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

const fileInput = getElement("file", HTMLInputElement);
const scenarioForm = getElement("scenario-form", HTMLFormElement);
const scenarioFrame = getElement("scenario", HTMLIFrameElement);

/** @type {Upload | null} */
let upload = null;
// The JSON of the changes whose result is on display.
let displayedChanges = "";
// Incremented for each request, so that a slow response never replaces a newer one.
const latestRequestIds = { lists: 0, blocks: 0, scenario: 0 };

/**
 * @param {Panel} panel
 * @param {string | Error} message
 */
function setStatus(panel, message) {
  const element = getElement(`${panel}-status`);
  element.textContent = message instanceof Error ? message.message : message;
  element.className = message instanceof Error ? "error" : "muted";
}

/**
 * Runs `fetchResult`, and passes its result to `render` unless it fails or `panel` has made a newer request.
 * @template T
 * @param {Panel} panel
 * @param {() => Promise<T>} fetchResult
 * @param {(result: T) => void} render
 */
async function loadPanel(panel, fetchResult, render) {
  const requestId = ++latestRequestIds[panel];
  setStatus(panel, "Working…");
  const result = await fetchResult().catch(toError);
  if (requestId !== latestRequestIds[panel]) return;
  setStatus(panel, result instanceof Error ? result : "");
  if (!(result instanceof Error)) render(result);
}

/**
 * Posts the upload, or an empty body for the stored cases.
 * @param {Panel} endpoint
 * @param {Record<string, string>} parameters
 */
async function postCases(endpoint, parameters) {
  const url = buildApiUrl(endpoint, { ...parameters, ...(upload && { file_name: upload.name }) });
  const response = await fetch(url, buildUploadRequest(upload ?? { name: "", bytes: new ArrayBuffer(0) })).catch(() => null);
  if (!response) throw new Error("The board cannot be reached.");
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

/**
 * @param {Panel} panel
 * @param {Record<string, string>} parameters
 */
async function downloadWorkbook(panel, parameters = {}) {
  const blob = await postCases(panel, { ...parameters, format: "xlsx" }).then((response) => response.blob(), toError);
  if (blob instanceof Error) setStatus(panel, blob);
  else downloadBlob(blob, `${panel}.xlsx`);
}

function loadLists() {
  const fields = readFormFields(getElement("lists-form", HTMLFormElement));
  getElement("lists").replaceChildren();
  loadPanel("lists", () => getJson("lists", fields, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }), renderLists);
}

/** @param {OpenLists} result */
function renderLists({ timezone, estimated_minutes: minutes, fits, lists }) {
  const formatter = new Intl.DateTimeFormat("en-GB", {
    timeZone: timezone,
    ...{ weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" },
  });
  const verdict = fits ? "It fits at the end of these lists." : "It is likely to make any list overrun. These come nearest.";
  const summary = lists.length ? verdict : "No list in the next two weeks takes it.";
  const rows = lists.map((list) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, formatter.format(new Date(list.expected_start))),
      createElement("td", {}, list.room),
      createElement("td", {}, formatProbability(list.overrun_probability)),
    ),
  );
  getElement("lists").replaceChildren(
    createElement("p", {}, `The case should take about ${formatDuration(minutes)}. ${summary}`),
    rows.length ? createTable(["It would start", "Room", "Chance that the list overruns"], rows) : "",
  );
}

function loadBlocks() {
  getElement("blocks-panel").hidden = getElement("scenario-panel").hidden = true;
  hideScenario();
  loadPanel("blocks", async () => (await postCases("blocks", { format: "html" })).json(), renderBlocks);
}

/** @param {{ page: string, rooms: string[], services: string[] }} report */
function renderBlocks({ page, rooms, services }) {
  getElement("blocks-panel").hidden = getElement("scenario-panel").hidden = false;
  renderReportFrame(getElement("blocks", HTMLIFrameElement), page);
  /** @param {string[]} names */
  const createOptions = (names) => names.map((name) => createElement("option", { value: name }, name));
  /** @type {Record<string, string[]>} */
  const choices = { rooms, services, weekdays: WEEKDAYS };
  for (const select of scenarioForm.querySelectorAll("select")) {
    select.replaceChildren(...createOptions(["", ...choices[select.dataset.options ?? ""]]));
  }
  getElement("services").replaceChildren(...createOptions(services));
}

/** @param {string} text Shifts such as "8 07:00-15:00", separated by commas. */
function parseRoster(text = "") {
  return text.split(/[,;]/).filter((part) => part.trim()).map((part) => {
    const match = /^\s*(\d+)\D+(\d\d?:\d\d)\D+(\d\d?:\d\d)\s*$/.exec(part);
    if (!match) throw new Error(`Write “${part.trim()}” as a number of teams and their hours, as in 8 07:00-15:00.`);
    return { count: Number(match[1]), start: match[2], end: match[3] };
  });
}

/** Returns the form's changes, with the keys of a scenario file. */
function readChanges() {
  const fields = readFormFields(scenarioForm);
  const { service, room, weekday, to_room, to_weekday } = fields;
  const isBlockMoved = service || room || weekday || to_room || to_weekday;
  if (isBlockMoved && !(service && room && weekday && (to_room || to_weekday))) {
    throw new Error("To move a block, choose its service, room and day, and a new room or day.");
  }
  return {
    closed_rooms: fields.closed_room ? [fields.closed_room] : [],
    added_rooms: fields.add_room ? [{ name: "New room" }] : [],
    moved_blocks: isBlockMoved ? [{ service, room, weekday, to_room, to_weekday }] : [],
    shift_ends: fields.shift_ends?.split(/[\s,;]+/).filter(Boolean),
    roster: parseRoster(fields.roster),
    new_roster: parseRoster(fields.new_roster),
    first_cases_on_time: Boolean(fields.first_cases_on_time),
    turnover_reduction_minutes: Number(fields.turnover_minutes ?? 0),
    volume_increases: fields.growing_service ? { [fields.growing_service]: Number(fields.growth_percent) / 100 } : {},
  };
}

function hideScenario() {
  latestRequestIds.scenario += 1;
  setStatus("scenario", "");
  scenarioFrame.hidden = getElement("scenario-workbook").hidden = true;
}

function loadScenario() {
  hideScenario();
  const fetchResult = async () => {
    const changes = JSON.stringify(readChanges());
    return { changes, ...(await (await postCases("scenario", { changes, format: "html" })).json()) };
  };
  loadPanel("scenario", fetchResult, ({ changes, page }) => {
    displayedChanges = changes;
    scenarioFrame.hidden = getElement("scenario-workbook").hidden = false;
    renderReportFrame(scenarioFrame, page);
  });
}

/** @param {File | undefined} file */
async function selectFile(file) {
  if (!file) return;
  if (file.size > MAX_FILE_BYTES) return setStatus("blocks", new Error(`${file.name} is larger than 10 MB.`));
  const bytes = await file.arrayBuffer().catch(() => null);
  if (!bytes) return setStatus("blocks", new Error(`${file.name} cannot be read.`));
  upload = { name: file.name, bytes };
  getElement("source-name").textContent = file.name;
  // Without this, selecting the same file after correcting it would fire no `change` event.
  fileInput.value = "";
  loadBlocks();
}

if (await renderShell()) {
  document.addEventListener("submit", (event) => {
    event.preventDefault();
    if (event.target === scenarioForm) loadScenario();
    else loadLists();
  });
  fileInput.addEventListener("change", () => selectFile(fileInput.files?.[0]));
  getElement("print").addEventListener("click", () => print());
  getElement("blocks-workbook").addEventListener("click", () => downloadWorkbook("blocks"));
  getElement("scenario-workbook").addEventListener("click", () => downloadWorkbook("scenario", { changes: displayedChanges }));
  loadBlocks();
}
