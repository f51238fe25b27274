// The entry point of the Import page, which checks how a spreadsheet is read and reviews a past export.

/** @import { Upload } from "./table-correction.js" */
import { buildApiUrl, toError } from "./api.js";
import { getElement, readFormFields } from "./dom.js";
import { downloadBlob, renderReportFrame } from "./report-frame.js";
import { renderShell } from "./shell.js";
import { buildUploadRequest, showCorrection } from "./table-correction.js";

const MAX_FILE_BYTES = 10_000_000;

const form = getElement("import-form", HTMLFormElement);
const fileInput = getElement("file", HTMLInputElement);
const surgeonsInput = getElement("surgeons", HTMLInputElement);
const reviewFrame = getElement("review", HTMLIFrameElement);

/** @type {Upload | null} */
let upload = null;
// Incremented for each request, so that a slow response never replaces a newer one.
let latestRequestId = 0;

/**
 * @param {string} progressMessage
 * @param {string} errorMessage
 */
function setStatus(progressMessage, errorMessage = "") {
  getElement("progress").textContent = progressMessage;
  getElement("error").textContent = errorMessage;
}

/**
 * @param {Upload} file
 * @param {"html" | "xlsx"} format
 */
async function fetchReview(file, format) {
  const url = buildApiUrl("review", { file_name: file.name, surgeons: String(surgeonsInput.checked), format });
  const response = await fetch(url, buildUploadRequest(file)).catch(() => null);
  if (!response) throw new Error("The board cannot be reached.");
  if (!response.ok) throw new Error((await response.json()).detail);
  return response;
}

async function loadFile() {
  const file = upload;
  if (!file) return;
  const requestId = ++latestRequestId;
  const purpose = readFormFields(form).purpose === "log" ? "log" : "bookings";
  getElement("result").hidden = true;
  setStatus("Reading…");
  const error = await showCorrection(getElement("correction"), file, { purpose, isOpen: true, onSave: loadFile });
  if (requestId !== latestRequestId) return;
  if (error) return setStatus("", error);
  if (purpose === "bookings") return setStatus("To plan this list, drop it on the Plan page.");
  const html = await fetchReview(file, "html").then((response) => response.text()).catch(toError);
  if (requestId !== latestRequestId) return;
  if (html instanceof Error) return setStatus("", html.message);
  setStatus("");
  getElement("result").hidden = false;
  renderReportFrame(reviewFrame, html);
}

/** @param {"html" | "xlsx"} format */
async function downloadReview(format) {
  if (!upload) return;
  const blob = await fetchReview(upload, format).then((response) => response.blob()).catch(toError);
  if (blob instanceof Error) return setStatus("", blob.message);
  downloadBlob(blob, `review.${format}`);
}

/** @param {File | undefined} file */
async function selectFile(file) {
  if (!file) return;
  if (file.size > MAX_FILE_BYTES) return setStatus("", `${file.name} is larger than 10 MB. Export a shorter period.`);
  const bytes = await file.arrayBuffer().catch(() => null);
  if (!bytes) return setStatus("", `${file.name} cannot be read. Drop one file, not a folder.`);
  upload = { name: file.name, bytes };
  getElement("file-name").textContent = `${file.name}. `;
  // Without this, selecting the same file after correcting it would fire no `change` event.
  fileInput.value = "";
  loadFile();
}

if (await renderShell()) {
  form.addEventListener("change", loadFile);
  surgeonsInput.addEventListener("change", loadFile);
  fileInput.addEventListener("change", () => selectFile(fileInput.files?.[0]));
  getElement("download-html").addEventListener("click", () => downloadReview("html"));
  getElement("download-xlsx").addEventListener("click", () => downloadReview("xlsx"));
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    selectFile(event.dataTransfer?.files[0]);
  });
}
