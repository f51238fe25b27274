// The entry point of the Yesterday page. The server renders the daily review, as it does for `orcast review --day`.

/** @import { DailyReviewSheet } from "./messages.js" */
import { getJson, toError } from "./api.js";
import { getElement } from "./dom.js";
import { buildQueryString, renderShell } from "./shell.js";
import { queryParameters } from "./store.js";

// Reading a large site's day from Kafka is slow.
const REQUEST_TIMEOUT_MS = 300_000;

const dayInput = getElement("day", HTMLInputElement);
const timeInput = getElement("at", HTMLInputElement);

// Incremented for each request, so that a slow response never replaces a newer one.
let latestRequestId = 0;

/** @param {string | null} day An ISO date. Null selects the most recent day that had cases. */
async function loadDailyReview(day) {
  const requestId = ++latestRequestId;
  getElement("sheet").replaceChildren();
  getElement("error").textContent = "";
  getElement("progress").textContent = "Reading the day's messages…";
  const parameters = { format: "sheet", ...(day && { day }), ...(timeInput.value && { at: timeInput.value }) };
  const result = await getJson("day", parameters, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(toError);
  if (requestId !== latestRequestId) return;
  if (result instanceof Error) getElement("error").textContent = result.message;
  else renderDailyReview(result);
  getElement("progress").textContent = "";
}

/** @param {DailyReviewSheet} review */
function renderDailyReview({ date, title, today, sheet }) {
  getElement("title").textContent = date === today ? "Today so far" : `Looking back on ${title}`;
  dayInput.value = date;
  dayInput.max = today;
  // The server has escaped every value in the sheet.
  getElement("sheet").innerHTML = sheet;
}

if (await renderShell()) {
  getElement("choice").addEventListener("change", () => {
    if (!dayInput.value || !dayInput.validity.valid) return;
    history.replaceState(null, "", buildQueryString({ day: dayInput.value, at: timeInput.value || null }));
    loadDailyReview(dayInput.value);
  });
  timeInput.value = queryParameters.get("at") ?? "";
  dayInput.min = "2000-01-01";
  loadDailyReview(queryParameters.get("day"));
}
