// Shows how a dropped spreadsheet was read, and saves the user's corrections as the site's mapping.

import { buildApiUrl, fetchJson, postJson, toError } from "./api.js";
import { createElement } from "./dom.js";
import { canWrite } from "./shell.js";

/**
 * @typedef {{ name: string, bytes: ArrayBuffer }} Upload
 * @typedef {{ heading: string, role: string, is_saved: boolean, cells: string[] }} ColumnPreview
 * @typedef {{ name: string, row_numbers: number[], columns: ColumnPreview[] }} SheetPreview
 * @typedef {object} TablePreview
 * @property {SheetPreview[]} sheets
 * @property {string | null} error
 * @property {string | null} row_counts
 * @property {string[]} warnings
 * @property {string[]} unusable
 * @property {Record<string, string | null>} statuses
 * @property {string | null} dates
 * @typedef {{ columns: Record<string, string | null>, statuses: Record<string, string | null>, dates?: string | null }} Changes
 * @typedef {object} CorrectionOptions
 * @property {"bookings" | "log"} purpose
 * @property {string} [day] The day that a list of bookings is for.
 * @property {boolean} isOpen Whether to show the rows even if there is no error, warning or question.
 * @property {() => void} onSave Called after the mapping has changed.
 */

const REQUEST_TIMEOUT_MS = 120_000;
const INFERRED = "*";
const STRIKETHROUGH_STATUS = "(struck through)";
const ROLE_LABELS = new Map([
  ["", "Not used"],
  ["case_id", "Case number"],
  ["date", "Date"],
  ["room", "Room"],
  ["building", "Hospital or building"],
  ["procedure", "Procedure"],
  ["procedure_codes", "Procedure code"],
  ["diagnosis", "Diagnosis"],
  ["service", "Service"],
  ["surgeon", "Surgeon"],
  ["anaesthetist", "Anaesthetist"],
  ["anaesthesia_type", "Type of anaesthesia"],
  ["urgency", "Urgency"],
  ["cancelled", "Status or cancelled"],
  ["attributes.pinned", "Must keep its room"],
  ["scheduled_start", "Booked start"],
  ["scheduled_end", "Booked end"],
  ["scheduled_minutes", "Booked minutes"],
  ["scheduled_hours", "Booked hours"],
  ["room_in", "Into the room"],
  ["anaesthesia_start", "Anaesthesia start"],
  ["procedure_start", "Surgery start"],
  ["procedure_finish", "Surgery end"],
  ["anaesthesia_stop", "Anaesthesia end"],
  ["room_out", "Out of the room"],
  ["room_minutes", "Actual minutes"],
  ["room_hours", "Actual hours"],
]);

// Incremented for each request, so that a slow response never replaces a newer one.
let latestRequestId = 0;

/**
 * Returns the options of `fetch` that send `upload`.
 * @param {Upload} upload
 * @returns {RequestInit}
 */
export function buildUploadRequest(upload) {
  const headers = { "content-type": "application/octet-stream" };
  return { method: "POST", headers, body: upload.bytes, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) };
}

/**
 * Renders the preview of `upload` in `container`, or empties it if `upload` is null or a records file.
 * @param {HTMLElement} container
 * @param {Upload | null} upload
 * @param {CorrectionOptions} options
 * @returns {Promise<string | null>} The reason that the file cannot be used, if there is one.
 */
export async function showCorrection(container, upload, options) {
  const requestId = ++latestRequestId;
  if (!upload || upload.name.toLowerCase().endsWith(".jsonl")) {
    container.replaceChildren();
    return null;
  }
  const { purpose, day } = options;
  const url = buildApiUrl("table", { file_name: upload.name, purpose, ...(day && { day }) });
  const result = await fetchJson(url, buildUploadRequest(upload)).catch(toError);
  if (requestId !== latestRequestId) return null;
  if (result instanceof Error) {
    container.replaceChildren();
    return result.message;
  }
  const preview = /** @type {TablePreview} */ (result);
  container.replaceChildren(preview.sheets.length ? createCorrection(preview, options) : "");
  return preview.error;
}

/**
 * @param {TablePreview} preview
 * @param {CorrectionOptions} options
 */
function createCorrection(preview, options) {
  /** @type {Changes} */
  const changes = { columns: Object.create(null), statuses: Object.create(null) };
  const issues = [...preview.warnings, ...preview.unusable.map((issue) => `Left out: ${issue}.`)];
  const hasQuestion = Object.values(preview.statuses).includes(null);
  const dateOrders = new Map([
    [INFERRED, "Work it out"],
    ["day-first", "Day first"],
    ["month-first", "Month first"],
    ["year-first", "Year first"],
  ]);
  const dateMenu = createMenu(dateOrders, preview.dates, "Order of dates", (value) => (changes.dates = value));
  return createElement(
    "details.correction",
    { open: (options.isOpen || preview.error !== null || issues.length > 0 || hasQuestion) && "" },
    createElement("summary", {}, "Check how the file was read. ", createElement("span.muted", {}, preview.row_counts)),
    createElement("ul.caution", {}, issues.map((issue) => createElement("li", {}, issue))),
    preview.sheets.map((sheet) => createSheet(sheet, changes)),
    createElement(
      "ul.questions",
      {},
      Object.entries(preview.statuses).map(([status, answer]) => createStatusQuestion(status, answer, changes)),
      createElement("li", {}, "Which comes first in a date such as 02/03/2027? ", dateMenu),
    ),
    createActions(changes, options),
  );
}

/**
 * @param {SheetPreview} sheet
 * @param {Changes} changes
 */
function createSheet({ name, row_numbers: rowNumbers, columns }, changes) {
  const menus = columns.map(({ heading, role, is_saved: isSaved }) => {
    const choices = new Map(ROLE_LABELS);
    if (!choices.has(role)) choices.set(role, role.replace(/^attributes\./, "").replaceAll("_", " "));
    if (isSaved) choices.set(INFERRED, "Work it out");
    const menu = heading && createMenu(choices, role, `Meaning of ${heading}`, (value) => (changes.columns[heading] = value));
    return createElement("td", {}, menu || createElement("small", {}, "Needs a heading"));
  });
  const headings = columns.map(({ heading }) => createElement("th", { scope: "col" }, heading));
  const rows = rowNumbers.map((rowNumber, index) =>
    createElement(
      "tr",
      {},
      createElement("th.muted", { scope: "row" }, String(rowNumber)),
      columns.map(({ cells, role }) => createElement(role ? "td" : "td.muted", {}, cells[index])),
    ),
  );
  const header = createElement(
    "thead",
    {},
    createElement("tr", {}, createElement("td"), menus),
    createElement("tr", {}, createElement("th", { scope: "col" }, "Row"), headings),
  );
  const caption = createElement("caption", {}, `The first rows of ${name}`);
  const table = createElement("table", {}, caption, header, createElement("tbody", {}, rows));
  return createElement("div.rows", { tabindex: 0, role: "group", "aria-label": name }, table);
}

/**
 * @param {string} status
 * @param {string | null} answer
 * @param {Changes} changes
 */
function createStatusQuestion(status, answer, changes) {
  const question = `Is ${status === STRIKETHROUGH_STATUS ? "a row that is struck through" : `“${status}”`} a cancellation?`;
  const choices = new Map([[INFERRED, "Choose"], ["cancelled", "Yes"], ["active", "No"]]);
  const menu = createMenu(choices, answer, question, (value) => (changes.statuses[status] = value));
  return createElement("li", {}, createElement(answer ? "span" : "b", {}, question), " ", menu);
}

/**
 * @param {Map<string, string>} choices The label of each value.
 * @param {string | null} selected Null selects `INFERRED`.
 * @param {string} label
 * @param {(value: string | null) => void} onChange Receives null for `INFERRED`.
 */
function createMenu(choices, selected, label, onChange) {
  const menu = document.createElement("select");
  menu.append(...[...choices].map(([value, text]) => new Option(text, value, false, value === (selected ?? INFERRED))));
  menu.ariaLabel = label;
  menu.disabled = !canWrite();
  menu.addEventListener("change", () => onChange(menu.value === INFERRED ? null : menu.value));
  return menu;
}

/**
 * @param {Changes} changes
 * @param {CorrectionOptions} options
 */
function createActions(changes, { purpose, onSave }) {
  const url = buildApiUrl("mapping", { purpose });
  const errorMessage = createElement("span.error", { role: "alert" });

  /**
   * @param {string} selector
   * @param {string} label
   * @param {() => object | false} getBody Returns false to send nothing.
   */
  function createSaveButton(selector, label, getBody) {
    const button = createElement(selector, { type: "button" }, label);
    button.addEventListener("click", async () => {
      const body = getBody();
      if (!body) return;
      const result = await postJson(url, body).catch(toError);
      if (result instanceof Error) errorMessage.textContent = `Not saved. ${result.message}`;
      else onSave();
    });
    return button;
  }

  const confirmReset = () => confirm("Forget the saved answers for everyone at this site?") && { reset: true };
  const buttons = [
    createSaveButton("button.primary", "Save and read again", () => changes),
    createElement("small", {}, "Answers apply to this site's later files too."),
    createSaveButton("button.link", "Forget saved answers", confirmReset),
  ];
  return createElement(
    "p.actions",
    {},
    canWrite() ? buttons : "To correct this, ask someone who can make entries on the board.",
    createElement("a", { href: url }, "Download saved answers"),
    errorMessage,
  );
}
