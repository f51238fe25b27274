// The entry point of the Staff page: relief, departures, breaks and the roster, with the coordinator's entries.

/** @import { Child } from "./dom.js" */
/** @import { ReliefAdvice, StaffAction, StaffAdvice, StaffStatus } from "./staff-messages.js" */
import { buildApiUrl, connectionState, fetchJson, postEntry, subscribeToSections, toError, UnknownOutcomeError } from "./api.js";
import { createElement, createTable, findClosest, getElement, patchChildren, readFormFields } from "./dom.js";
import { compareNames, formatProbability, formatRoomLabel, formatTime, formatTimeRange } from "./format.js";
import { canWrite, renderShell } from "./shell.js";
import { getStatus, listRows, toSeconds } from "./store.js";

const POLL_INTERVAL_MS = 2000;
// The worker needs a moment to solve again after an entry.
const ENTRY_REFRESH_DELAY_MS = 400;
const MAX_LISTED_COUNT = 6;
const EXTENSION_MINUTES = [30, 60, 90, 120, 180, 240];
const STATE_LABELS = { expected: "Not here yet", on_call: "On call", free: "Free", off_duty: "Off duty", sick: "Sick" };
const STATE_ORDER = ["free", "in_room", "supervising", "expected", "on_call", "sick", "off_duty"];

const editor = getElement("editor", HTMLDialogElement);

/** @type {StaffAdvice | null} */
let advice = null;
let isSaving = false;

async function refreshAdvice() {
  if (document.hidden) return;
  // The event stream reports a lost connection.
  const response = /** @type {StaffAdvice | null} */ (await fetchJson(buildApiUrl("staff")).catch(() => null));
  if (response && (!advice || toSeconds(response.as_of) >= toSeconds(advice.as_of))) advice = response;
  renderPage();
}

/** @param {string | null} staffId */
function getName(staffId) {
  return advice?.staff.find((person) => person.staff_id === staffId)?.name ?? staffId ?? "";
}

function renderPage() {
  const status = getStatus();
  if (!advice || !status) return;
  const staleMessage = status.stale ? "The data is out of date, and so is this advice." : "";
  showMessage("stale", connectionState === "connected" ? staleMessage : "The board cannot be reached. Do not rely on this page.");
  getElement("clock").textContent = status.as_of ? formatTime(status.as_of) : "";
  const hasRoster = advice.staff.length > 0;
  getElement("advice").hidden = getElement("people-panel").hidden = !hasRoster;
  getElement("entries-panel").hidden = advice.entries.length === 0;
  getElement("upload").hidden = !canWrite();
  getElement("roster-note").textContent ||= hasRoster ? "" : "There is no roster for today.";
  renderList("reliefs", [...advice.uncovered.map(createUncoveredLine), ...advice.reliefs.map(createReliefLine)], "No room should need relief in the next four hours.");
  renderList("departures", advice.departures.map(createDepartureLine), "Nobody can be spared yet.");
  renderList("breaks", advice.breaks.slice(0, MAX_LISTED_COUNT).map(createBreakLine), "No room is in a steady phase long enough.");
  renderList("entries", advice.entries.slice(-MAX_LISTED_COUNT).reverse().map(createEntryLine), "");
  patchChildren(getElement("risks"), createRisks(advice));
  patchChildren(getElement("people"), createPeopleTable(advice));
}

/**
 * @param {string} id
 * @param {string} text An empty text hides the message.
 */
function showMessage(id, text) {
  getElement(id).textContent = text;
  getElement(id).hidden = !text;
}

/**
 * @param {string} id
 * @param {Child[]} lines
 * @param {string} emptyText
 */
function renderList(id, lines, emptyText) {
  patchChildren(getElement(id), lines.length ? lines : createElement("li.muted", {}, emptyText));
}

/**
 * @param {string} key
 * @param {Child} headline
 * @param {Child} detail
 * @param {...Child} buttons
 */
function createLine(key, headline, detail, ...buttons) {
  const text = createElement("div", {}, createElement("b", {}, headline), createElement("small", {}, detail));
  return createElement("li", { "data-key": key }, text, createElement("span.buttons", {}, buttons));
}

/**
 * @param {string} label
 * @param {Record<string, string | null>} entry The body to post.
 * @param {string} selector
 */
function createEntryButton(label, entry, selector = "button") {
  return canWrite() && createElement(selector, { type: "button", "data-entry": JSON.stringify(entry), disabled: isSaving && "" }, label);
}

/** @param {StaffAdvice["uncovered"][number]} uncovered */
function createUncoveredLine({ room, since }) {
  const headline = createElement("span.danger", {}, `${formatRoomLabel(room)} has no provider from ${formatTime(since)}`);
  return createLine(`uncovered ${room}`, headline, "Nobody free can cover it within the supervision ratios and services.");
}

/** @param {ReliefAdvice} relief */
function createReliefLine(relief) {
  const { room, incoming_id: incomingId, accepted_at: acceptedAt } = relief;
  const [incoming, outgoing, time] = [getName(incomingId), getName(relief.outgoing_id), formatTime(relief.at)];
  // In an empty room the change has already been made, and the outgoing person may be free to go home.
  const hasChanged = advice?.staff.some((person) => person.staff_id === incomingId && person.rooms.includes(room));
  const headlines = {
    between_cases: hasChanged
      ? `${incoming} takes the next case, at about ${time}. ${outgoing} is relieved`
      : `${incoming} relieves ${outgoing} between cases, at about ${time}`,
    during_case: `${incoming} relieves ${outgoing} during the case, at ${time}`,
    finish_case: `${outgoing} finishes the case, at about ${time}`,
    no_relief: createElement("span.caution", {}, `${outgoing} may have to stay until about ${time}`),
  };
  const buttons = acceptedAt
    ? [createElement("span.badge", {}, "Accepted"), createEntryButton("Undo", { action: "undo", entry_time: acceptedAt })]
    : [
        incomingId && createEntryButton("Accept", { action: "accept", room, staff_id: incomingId }, "button.primary"),
        canWrite() && createElement("button", { "data-room": room }, incomingId ? "Change" : "Relieve"),
      ];
  return createLine(room, [`${formatRoomLabel(room)}: `, headlines[relief.kind]], relief.reason, buttons);
}

/** @param {StaffAdvice["departures"][number]} departure */
function createDepartureLine({ staff_id: staffId, at, probability }) {
  const isNow = at === advice?.as_of;
  return createLine(
    staffId,
    `${getName(staffId)}, ${isNow ? "now" : `from ${formatTime(at)}`}`,
    `The chance of needing them after that is ${formatProbability(probability)}.`,
    isNow && createEntryButton("Has left", { action: "left", staff_id: staffId }),
  );
}

/** @param {StaffAdvice["breaks"][number]} window */
function createBreakLine({ room, staff_id: staffId, start, end, cover_ids: coverIds }) {
  const cover = coverIds.length ? `${coverIds.slice(0, 3).map(getName).join(" or ")} can cover.` : "Nobody is free to cover.";
  const button = createEntryButton("Break taken", { action: "break_taken", staff_id: staffId });
  return createLine(room, `${getName(staffId)} in ${formatRoomLabel(room)}, ${formatTimeRange(start, end)}`, cover, button);
}

/** @param {StaffAction} entry */
function createEntryLine({ action, staff_id: staffId, room, until, as_of: entryTime, by }) {
  const texts = {
    accept: `takes over ${formatRoomLabel(room ?? "")}`,
    move: `is in ${formatRoomLabel(room ?? "")}`,
    stay_late: `stays until ${formatTime(until ?? entryTime)}`,
    sick: "is sick",
    left: "has left",
    call_in: "was called in",
    break_taken: "has had a break",
    undo: "",
  };
  const button = createEntryButton("Undo", { action: "undo", entry_time: entryTime });
  return createLine(entryTime, `${getName(staffId)} ${texts[action]}`, `${formatTime(entryTime)}${by ? `, by ${by}` : ""}`, button);
}

/** @param {StaffAdvice} advice */
function createRisks({ risks }) {
  if (!risks.length) return createElement("p.muted", {}, "No room has work after this hour.");
  const rows = risks.slice(0, MAX_LISTED_COUNT).map((risk) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, formatTime(risk.at)),
      createElement("td", {}, risk.expected_room_count.toFixed(1)),
      createElement("td", {}, risk.team_count),
      createElement(risk.probability >= 0.5 ? "td.danger" : "td", {}, formatProbability(risk.probability)),
    ),
  );
  return createTable(["At", "Cases running", "Teams", "Chance of too few"], rows);
}

/** @param {StaffAdvice} advice */
function createPeopleTable({ staff }) {
  const people = [...staff].sort(
    (first, second) =>
      STATE_ORDER.indexOf(first.state) - STATE_ORDER.indexOf(second.state) || compareNames(first.rooms[0] ?? "", second.rooms[0] ?? ""),
  );
  const rows = people.map((person) =>
    createElement(
      person.state === "off_duty" ? "tr.muted" : "tr",
      { "data-key": person.staff_id },
      createElement("th", { scope: "row" }, person.name, person.role && createElement("small", {}, person.role)),
      createElement("td", {}, formatTimeRange(person.start, person.end)),
      createElement("td", {}, createPosition(person)),
      createElement("td", {}, canWrite() && createElement("button", { "data-person": person.staff_id, "aria-label": `Edit ${person.name}` }, "Edit")),
    ),
  );
  return createTable(["Name", "Shift", "Where", createElement("span.visually-hidden", {}, "Edit")], rows);
}

/** @param {StaffStatus} person */
function createPosition({ state, rooms, source, end }) {
  if (state !== "in_room" && state !== "supervising") return state === "free" ? createElement("span.badge", {}, "Free") : STATE_LABELS[state];
  const labels = rooms.map(formatRoomLabel).join(", ");
  const isOvertime = toSeconds(end) < toSeconds(advice?.as_of ?? end);
  return [
    state === "supervising" ? `Supervises ${labels}` : createElement(source === "advice" ? "i" : "span", {}, labels),
    isOvertime && createElement("span.caution", {}, " · overtime"),
  ];
}

/**
 * Returns a form that posts `entry`, with the chosen option as its field `name`.
 * @param {string} label
 * @param {Record<string, string>} entry
 * @param {string} name
 * @param {string[][]} options Pairs of a value and its text.
 */
function createChoiceForm(label, entry, name, options) {
  const select = createElement("select", { name }, options.map(([value, text]) => createElement("option", { value }, text)));
  const button = createElement("button.primary", {}, "Save");
  return options.length > 0 && createElement("form", { "data-fields": JSON.stringify(entry) }, createElement("label", {}, `${label} `, select), button);
}

/**
 * @param {string} title
 * @param {...Child} forms
 */
function openEditor(title, ...forms) {
  getElement("editor-title").textContent = title;
  getElement("editor-body").replaceChildren(createElement("div", {}, forms));
  editor.showModal();
}

/** @param {StaffStatus} person */
function openPersonEditor({ staff_id: staffId, name, state, end, rooms }) {
  const openRooms = listRows().flatMap(({ row }) => (row.is_room && row.state !== "done" && row.state !== "closed" ? [row.name] : []));
  openRooms.sort((first, second) => Number(rooms.includes(second)) - Number(rooms.includes(first)) || compareNames(first, second));
  const from = Math.max(toSeconds(end), Math.ceil(toSeconds(advice?.as_of ?? end) / 900) * 900);
  const endTimes = EXTENSION_MINUTES.map((minutes) => new Date((from + minutes * 60) * 1000).toISOString());
  const createButton = (/** @type {string} */ label, /** @type {string} */ action) => createEntryButton(label, { action, staff_id: staffId });
  openEditor(
    name,
    createChoiceForm("Is in", { action: "move", staff_id: staffId }, "room", openRooms.map((room) => [room, formatRoomLabel(room)])),
    state !== "on_call" && createChoiceForm("Stays until", { action: "stay_late", staff_id: staffId }, "until", endTimes.map((time) => [time, formatTime(time)])),
    createElement(
      "form",
      {},
      state === "on_call" ? createButton("Called in", "call_in") : [createButton("Break taken", "break_taken"), createButton("Has left", "left")],
      createButton("Is sick", "sick"),
    ),
  );
}

/** @param {string} room */
function openReliefEditor(room) {
  const outgoingId = advice?.reliefs.find((relief) => relief.room === room)?.outgoing_id;
  const options = (advice?.staff ?? [])
    .filter(({ state, staff_id: staffId }) => ["free", "in_room", "expected"].includes(state) && staffId !== outgoingId)
    .sort((first, second) => first.rooms.length - second.rooms.length || toSeconds(second.end) - toSeconds(first.end))
    .map((person) => [person.staff_id, `${person.name} (${person.rooms.map(formatRoomLabel).join("") || "free"}, until ${formatTime(person.end)})`]);
  openEditor(formatRoomLabel(room), createChoiceForm("Relieved by", { action: "accept", room }, "staff_id", options));
}

/** @param {object} entry */
async function saveEntry(entry) {
  if (isSaving) return;
  isSaving = true;
  editor.close();
  showMessage("error", "");
  renderPage();
  try {
    await postEntry("staff/actions", entry, () => showMessage("error", "Still saving. Keep this page open."));
    showMessage("error", "");
  } catch (error) {
    const isUnknown = error instanceof UnknownOutcomeError;
    showMessage("error", isUnknown ? "It may not have been saved. Check the latest entries." : `Not saved. ${toError(error).message}`);
  }
  isSaving = false;
  setTimeout(refreshAdvice, ENTRY_REFRESH_DELAY_MS);
}

/** @param {HTMLInputElement} input */
async function uploadRoster(input) {
  const body = input.files?.[0];
  if (!body) return;
  showMessage("error", "");
  try {
    const options = { method: "POST", headers: { "content-type": "application/octet-stream" }, body };
    const { days } = /** @type {{ days: string[] }} */ (await fetchJson(buildApiUrl("staff/roster"), options));
    getElement("roster-note").textContent = `The roster is saved, from ${days[0]} to ${days.at(-1)}.`;
  } catch (error) {
    showMessage("error", `The roster was not saved. ${toError(error).message}`);
  }
  input.value = "";
}

/** @param {MouseEvent} event */
function handleClick({ target }) {
  const { entry, room, person: staffId } = findClosest(target, "button")?.dataset ?? {};
  const person = advice?.staff.find((candidate) => candidate.staff_id === staffId);
  if (entry) saveEntry(JSON.parse(entry));
  else if (room) openReliefEditor(room);
  else if (person) openPersonEditor(person);
}

if (await renderShell()) {
  document.addEventListener("click", handleClick);
  editor.addEventListener("submit", (event) => {
    event.preventDefault();
    const form = /** @type {HTMLFormElement} */ (event.target);
    saveEntry({ ...JSON.parse(form.dataset.fields ?? "{}"), ...readFormFields(form) });
  });
  getElement("close").addEventListener("click", () => editor.close());
  const fileInput = getElement("file", HTMLInputElement);
  fileInput.addEventListener("change", () => uploadRoster(fileInput));
  subscribeToSections({ onSectionsChange: renderPage, onConnectionChange: renderPage });
  setInterval(refreshAdvice, POLL_INTERVAL_MS);
  refreshAdvice();
}
