// The client of the board's HTTP API: single requests, the page's event stream, and queries that refresh themselves.

/** @import { Child } from "./dom.js" */
/** @import { ApiResponses } from "./messages.js" */
import { createElement, requestRender } from "./dom.js";
import { isWallDisplay, queryParameters, sections } from "./store.js";

/** @typedef {Record<string, string>} QueryParameters */
/** @typedef {"connected" | "disconnected" | "unauthorized"} ConnectionState */

// Longer than the server's timeout for a write to Kafka.
const REQUEST_TIMEOUT_MS = 15_000;
// The server sends a heartbeat every five seconds.
const HEARTBEAT_TIMEOUT_MS = 15_000;
const MIN_REFETCH_INTERVAL_MS = 1000;
const ENTRY_RETRY_INTERVAL_MS = 2000;
// After this long, an entry that the server never received would be out of date.
const ENTRY_RETRY_TIMEOUT_MS = 300_000;

// Requests

/** A failed request. Its message is written for the board's users. */
export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} [status] The HTTP status, if there was a response.
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** An entry that may or may not have been stored. */
export class UnknownOutcomeError extends Error {}

/** @param {unknown} thrown The value of a `catch` clause. */
export function toError(thrown) {
  return thrown instanceof Error ? thrown : new Error(String(thrown));
}

/**
 * Returns the URL of an API endpoint for the current site.
 * @param {string} endpoint The path after `api/`.
 * @param {QueryParameters} parameters
 */
export function buildApiUrl(endpoint, parameters = {}) {
  const site = queryParameters.get("site");
  const search = new URLSearchParams({ ...(site !== null && { site }), ...parameters });
  return `${buildAbsoluteUrl(`api/${endpoint}`)}?${search}`;
}

/**
 * Resolves `path` against the page's directory. `fetch` rejects a relative URL if the page's URL has credentials.
 * @param {string} path
 */
export function buildAbsoluteUrl(path) {
  const directory = location.pathname.replace(/[^/]*$/, "");
  return `${location.origin}${directory}${path}`;
}

/**
 * @template {keyof ApiResponses} Endpoint
 * @param {Endpoint} endpoint
 * @param {QueryParameters} [parameters]
 * @param {RequestInit} [options]
 * @returns {Promise<ApiResponses[Endpoint]>}
 */
export async function getJson(endpoint, parameters, options) {
  return /** @type {ApiResponses[Endpoint]} */ (await fetchJson(buildApiUrl(endpoint, parameters), options));
}

/**
 * @param {string} url
 * @param {object} body
 */
export function postJson(url, body) {
  const headers = { "content-type": "application/json" };
  return fetchJson(url, { method: "POST", headers, body: JSON.stringify(body) });
}

/**
 * Posts an entry with an idempotency key, and repeats the request while its outcome is unknown.
 * @param {string} endpoint The path after `api/`.
 * @param {object} body
 * @param {() => void} onOutcomeUnknown Called before each repeat.
 * @throws {ApiError} If the server rejected the first request, so that nothing was stored.
 * @throws {UnknownOutcomeError} If the outcome could not be determined.
 */
export async function postEntry(endpoint, body, onOutcomeUnknown) {
  // `crypto.randomUUID` exists only in secure contexts.
  const idempotencyKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const headers = { "content-type": "application/json", "idempotency-key": idempotencyKey };
  const deadline = Date.now() + ENTRY_RETRY_TIMEOUT_MS;
  for (let attempt = 1; ; attempt += 1) {
    try {
      return await fetchJson(buildApiUrl(endpoint), { method: "POST", headers, body: JSON.stringify(body) });
    } catch (error) {
      const isRejected = error instanceof ApiError && error.status !== undefined && error.status < 500;
      if (isRejected && attempt === 1) throw error;
      if (isRejected || Date.now() > deadline) throw new UnknownOutcomeError();
    }
    onOutcomeUnknown();
    await sleepFor(ENTRY_RETRY_INTERVAL_MS);
  }
}

/**
 * @param {string | URL} url
 * @param {RequestInit} [options]
 * @returns {Promise<unknown>} The parsed response body.
 * @throws {ApiError} If the request fails, times out, or has an error status.
 */
export async function fetchJson(url, options) {
  let response;
  let body;
  try {
    response = await fetch(url, { signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS), ...options });
    body = await response.json();
  } catch {
    throw new ApiError("The board cannot be reached.");
  }
  if (response.ok) return body;
  const message = response.status === 401 ? "Your sign-in has ended. Reload the page." : formatSentence(body.detail);
  throw new ApiError(message, response.status);
}

/** @param {string} text */
function formatSentence(text) {
  return `${text[0].toUpperCase()}${text.slice(1)}.`;
}

/** @param {number} milliseconds */
export function sleepFor(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

// The event stream

/** @type {ConnectionState} */
export let connectionState = "connected";

/**
 * Applies the server's section updates to `sections`, and reconnects when heartbeats stop.
 * @param {object} callbacks
 * @param {(names: string[]) => void} callbacks.onSectionsChange Receives the names of the changed sections.
 * @param {() => void} callbacks.onConnectionChange Called when `connectionState` changes.
 */
export function subscribeToSections({ onSectionsChange, onConnectionChange }) {
  /** @type {EventSource | undefined} */
  let eventSource;
  /** @type {number | undefined} */
  let watchdogTimer;

  function openStream() {
    eventSource?.close();
    eventSource = new EventSource(buildApiUrl("page", { wall: String(isWallDisplay) }));
    eventSource.addEventListener("page", (event) => {
      sections.clear();
      applySections(event);
    });
    eventSource.addEventListener("parts", applySections);
    eventSource.addEventListener("heartbeat", markConnected);
    eventSource.addEventListener("error", handleStreamError);
    restartWatchdog();
  }

  function closeStream() {
    eventSource?.close();
    clearTimeout(watchdogTimer);
  }

  /** @param {ConnectionState} state */
  function setConnectionState(state) {
    if (state === connectionState) return;
    connectionState = state;
    onConnectionChange();
  }

  function markConnected() {
    restartWatchdog();
    setConnectionState("connected");
  }

  function markDisconnected() {
    if (connectionState === "connected") setConnectionState("disconnected");
  }

  // An EventSource closes on an HTTP error but does not expose the status, so a separate request detects a 401.
  async function handleStreamError() {
    markDisconnected();
    if (eventSource?.readyState !== EventSource.CLOSED) return;
    try {
      await getJson("me");
    } catch (error) {
      if (error instanceof ApiError && error.status === 401) setConnectionState("unauthorized");
    }
  }

  function restartWatchdog() {
    clearTimeout(watchdogTimer);
    watchdogTimer = setTimeout(() => {
      markDisconnected();
      openStream();
    }, HEARTBEAT_TIMEOUT_MS);
  }

  /** @param {MessageEvent<string>} event */
  function applySections(event) {
    /** @type {Record<string, unknown>} */
    const changes = JSON.parse(event.data);
    for (const [name, content] of Object.entries(changes)) {
      if (content === null) sections.delete(name);
      else sections.set(name, content);
    }
    markConnected();
    onSectionsChange(Object.keys(changes));
  }

  // Browsers allow only six connections per host, so a hidden tab releases its connection.
  document.addEventListener("visibilitychange", () => {
    if (document.hidden) closeStream();
    else openStream();
  });
  openStream();
}

// Live queries

let dataVersion = 0;

/**
 * Marks every `LiveQuery` as stale if a room or the data time has changed.
 * @param {Set<string>} changedSections
 */
export function invalidateQueries(changedSections) {
  if ([...changedSections].some((name) => name === "status" || name.startsWith("row "))) dataVersion += 1;
}

/**
 * A GET request that is repeated when it is rendered after `invalidateQueries` has made it stale.
 * @template {keyof ApiResponses} Endpoint
 */
export class LiveQuery {
  #endpoint;
  #parameters;
  #fetchedVersion = -1;
  #isFetching = false;
  /** @type {ApiResponses[Endpoint] | Error | null} */
  #result = null;

  /**
   * @param {Endpoint} endpoint
   * @param {QueryParameters} parameters
   */
  constructor(endpoint, parameters) {
    this.#endpoint = endpoint;
    this.#parameters = parameters;
  }

  /**
   * Returns the view of the latest response, an error, or a placeholder. A newer response triggers a render.
   * @param {(response: ApiResponses[Endpoint]) => Child} createView
   */
  renderResult(createView) {
    if (this.#fetchedVersion !== dataVersion && !this.#isFetching) this.#fetchResult();
    if (this.#result instanceof Error) return createElement("p.error", {}, this.#result.message);
    return this.#result ? createView(this.#result) : createElement("p.muted", {}, "Working it out…");
  }

  async #fetchResult() {
    this.#isFetching = true;
    this.#fetchedVersion = dataVersion;
    this.#result = await getJson(this.#endpoint, this.#parameters).catch(toError);
    requestRender();
    // Throttled, because a large site's rooms change continuously.
    await sleepFor(MIN_REFETCH_INTERVAL_MS);
    this.#isFetching = false;
    if (this.#fetchedVersion !== dataVersion) requestRender();
  }
}
