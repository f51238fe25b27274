// The entry point of the Status page: the feeds, the model, the disk, and what was rejected or refused and why.

/** @import { Child } from "./dom.js" */
/** @import { FileResult, ServiceStatus } from "./messages.js" */
import { buildApiUrl, fetchJson, getJson, postJson, sleepFor, toError } from "./api.js";
import { createElement, createTable, getElement, patchChildren } from "./dom.js";
import { formatDuration } from "./format.js";
import { canWrite, renderShell } from "./shell.js";

const REFRESH_INTERVAL_MS = 3000;
const UPLOAD_TIMEOUT_MS = 300_000;
const LOW_DISK_BYTES = 2e9;
/** @type {Record<string, string>} */
const FEED_LABELS = { cases: "Bookings", events: "Events", vitals: "Vitals", medications: "Medications" };

/**
 * @param {string} time
 * @param {ServiceStatus} status
 */
function formatAge(time, status) {
  const minutes = (Date.parse(status.as_of) - Date.parse(time)) / 60_000;
  if (minutes >= 48 * 60) return `${Math.floor(minutes / (24 * 60))} days ago`;
  return minutes < 1 ? "Under a minute ago" : `${formatDuration(minutes)} ago`;
}

/**
 * @param {string} time
 * @param {ServiceStatus} status
 * @param {Intl.DateTimeFormatOptions} options
 */
function formatLocalTime(time, status, options = { day: "numeric", month: "short", year: "numeric" }) {
  return new Date(time).toLocaleString("en-GB", { timeZone: status.timezone, ...options });
}

/** @param {number} bytes */
function formatBytes(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(1)} GB`;
}

/**
 * @param {number} count
 * @param {string} noun
 */
function formatCount(count, noun) {
  return `${count.toLocaleString("en-GB")} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * @param {string} selector
 * @param {string} title
 * @param {...Child} children
 */
function createPanel(selector, title, ...children) {
  return createElement(selector, { "data-key": title }, createElement("h2", {}, title), children);
}

/**
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {string} emptyText
 */
function createRows(headings, rows, emptyText) {
  if (!rows.length) return createElement("p.muted", {}, emptyText);
  return createTable(
    headings,
    rows.map((cells) => createElement("tr", {}, cells.map((cell) => createElement("td", {}, cell)))),
  );
}

/** @param {ServiceStatus} status */
function createFeedsPanel(status) {
  const rows = status.feeds.map(({ topic, last_record_at: time }) => [
    FEED_LABELS[topic] ?? topic,
    time ? formatAge(time, status) : "None yet",
  ]);
  return createPanel("section", "Feeds", createRows(["Kind", "Last record"], rows, "The feeds could not be read."));
}

/** @param {ServiceStatus} status */
function createModelPanel(status) {
  const { training } = status;
  const [model] = status.workers?.models ?? [];
  let description = createElement("p.muted", {}, "No worker has reported its model.");
  if (status.workers && !model) {
    description = createElement("p.caution", {}, "No model yet. Forecasts come from booked lengths, and are wide.");
  } else if (model) {
    description = createElement("p", {}, `Model ${model.id}, trained on ${formatLocalTime(model.trained_at, status)}.`);
  }
  const schedule =
    training && (training.is_running ? "Training now." : `Next training: ${formatLocalTime(training.next_at, status)}.`);
  const fileInput = createElement("input", { type: "file", id: "history" });
  return createPanel(
    "section",
    "Model",
    description,
    training && [
      createElement("p", {}, training.outcome && `Last training: ${training.outcome}`),
      createElement("p", {}, schedule),
      canWrite() && createElement("label", {}, "Add an export of past cases to train on", fileInput),
    ],
  );
}

/** @param {ServiceStatus} status */
function createDiskPanel({ disk }) {
  if (!disk) return null;
  const freeText = `${formatBytes(disk.free_bytes)} of ${formatBytes(disk.total_bytes)} is free.`;
  const takenBytes = disk.total_bytes - disk.free_bytes;
  return createPanel(
    "section",
    "Disk",
    createElement("p", {}, `orcast uses ${formatBytes(disk.used_bytes)}.`),
    createElement(disk.free_bytes < LOW_DISK_BYTES ? "p.danger" : "p", {}, freeText),
    createElement("meter", { max: disk.total_bytes, value: takenBytes, "aria-label": "Share of the disk in use" }),
  );
}

/** @param {ServiceStatus} status */
function createMissingCasesPanel(status) {
  /** @type {Intl.DateTimeFormatOptions} */
  const options = { weekday: "short", day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" };
  const rows = status.missing_cases.map((missingCase) => [
    missingCase.case_id,
    [missingCase.room, " ", missingCase.scheduled_start && formatLocalTime(missingCase.scheduled_start, status, options)],
    createElement("span.cause", {}, missingCase.file_name),
    missingCase.is_removed ? "Taken off the list" : createElement("span.caution", {}, "Still on the list"),
  ]);
  const table = createRows(["Case", "Booked", "Missing from", "Now"], rows, "");
  return rows.length > 0 && createPanel("section.wide", "Cases missing from a newer export", table);
}

/** @param {FileResult} file */
function describeFileResult(file) {
  if (file.error) return createElement("span.danger.cause", {}, `Refused: ${file.error}`);
  const parts = [
    file.sent_record_count > 0 && `${formatCount(file.sent_record_count, "record")} taken.`,
    file.history_case_count > 0 && `${formatCount(file.history_case_count, "past case")} added for training.`,
  ];
  const skippedText = file.skipped_rows.length > 0 && ` Rows left out: ${file.skipped_rows.join("; ")}`;
  return [parts.filter(Boolean).join(" ") || "Nothing new.", createElement("span.caution.cause", {}, skippedText)];
}

/** @param {ServiceStatus} status */
function createFilesPanel(status) {
  const rows = status.files.map((file) => [file.name, formatAge(file.read_at, status), describeFileResult(file)]);
  return rows.length > 0 && createPanel("section.wide", "Files", createRows(["File", "Read", "Result"], rows, ""));
}

/** @param {ServiceStatus} status */
function createRejectionsPanel(status) {
  const rejectedRows = status.rejections.map(({ topic, reason, count, last_at: time }) => [
    `${FEED_LABELS[topic] ?? topic}: ${reason}`,
    count,
    formatAge(time, status),
    canWrite() && createElement("button", { "data-reason": reason }, "Send again"),
  ]);
  const refusedRows = status.refused.map(({ source, reason, at }) => [`${source}: ${reason}`, formatAge(at, status)]);
  return createPanel(
    "section.wide",
    "Rejected messages",
    createRows(["Cause", "Times", "Last", "Action"], rejectedRows, "None in the last four days."),
    refusedRows.length > 0 && [
      createElement("h3", {}, "Refused on arrival"),
      createElement("p.muted", {}, "These were not stored. The sender was told, and must send them again."),
      createRows(["Cause", "When"], refusedRows, ""),
    ],
  );
}

/** @param {ServiceStatus} status */
function createDestinationsPanel({ destinations, disk }) {
  const rows = destinations.map(({ name, sent_count: sent, failure_count: failed, waiting_count: waiting }) => [
    name,
    sent,
    failed,
    createElement(failed && waiting ? "span.danger" : "span", {}, waiting),
  ]);
  const table = createRows(["Destination", "Sent", "Failed attempts", "Waiting"], rows, "No destination is set up.");
  // On Kafka the notifier is another process, and reports through its metrics.
  return disk && createPanel("section.wide", "Notifications", table);
}

async function refreshStatus() {
  const status = await getJson("service").catch(toError);
  getElement("error").textContent = status instanceof Error ? status.message : "";
  if (status instanceof Error) return;
  const problems = status.problems.map((problem) => createElement("li", {}, problem));
  patchChildren(
    getElement("panels"),
    problems.length > 0 && createPanel("section.wide.problems", "Not working", createElement("ul", {}, problems)),
    createFeedsPanel(status),
    createModelPanel(status),
    createDiskPanel(status),
    createMissingCasesPanel(status),
    createFilesPanel(status),
    createRejectionsPanel(status),
    createDestinationsPanel(status),
  );
}

/** @param {() => Promise<string>} sendRequest Returns the text that reports its success. */
async function reportOutcome(sendRequest) {
  const outcome = getElement("outcome");
  outcome.className = "";
  outcome.textContent = "Sending…";
  const result = await sendRequest().catch(toError);
  outcome.className = result instanceof Error ? "danger" : "";
  outcome.textContent = result instanceof Error ? result.message : result;
  outcome.scrollIntoView({ block: "nearest" });
  await refreshStatus();
}

/** @param {string} reason */
async function resendRejections(reason) {
  const { sent } = /** @type {{ sent: number }} */ (await postJson(buildApiUrl("resend"), { reason }));
  return `Sent ${formatCount(sent, "message")} again.`;
}

/** @param {File} file */
async function uploadHistory(file) {
  const response = await fetchJson(buildApiUrl("history", { name: file.name }), {
    method: "POST",
    headers: { "content-type": "application/octet-stream" },
    body: file,
    signal: AbortSignal.timeout(UPLOAD_TIMEOUT_MS),
  });
  return `Added ${formatCount(/** @type {FileResult} */ (response).history_case_count, "past case")} for training.`;
}

if (await renderShell()) {
  getElement("panels").addEventListener("click", ({ target }) => {
    const reason = target instanceof HTMLElement ? target.dataset.reason : undefined;
    if (reason !== undefined) reportOutcome(() => resendRejections(reason));
  });
  getElement("panels").addEventListener("change", ({ target }) => {
    const file = target instanceof HTMLInputElement && target.files?.[0];
    if (file) reportOutcome(() => uploadHistory(file));
  });
  while (true) {
    await refreshStatus();
    await sleepFor(REFRESH_INTERVAL_MS);
  }
}
