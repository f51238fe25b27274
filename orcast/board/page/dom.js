// Creates DOM elements and patches them in place. Strings always become text nodes, so markup in a name is not parsed.

/** @typedef {Record<string, string | number | false | null | undefined>} Attributes */
/** @typedef {Node | string | number | boolean | null | undefined | ChildList} Child */
/** @typedef {Child[]} ChildList */
/** @typedef {HTMLElement | SVGElement} StyledElement */

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text"]);

/**
 * Returns the element with an `id` that the page's HTML defines.
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type] The element's expected class.
 * @returns {T}
 */
export function getElement(id, type) {
  const element = document.getElementById(id);
  const expectedType = type ?? HTMLElement;
  if (!(element instanceof expectedType)) throw new TypeError(`no ${expectedType.name} has id="${id}"`);
  return /** @type {T} */ (element);
}

/** Requests a render of the whole page, after a state change that did not come from the server. */
export function requestRender() {
  document.dispatchEvent(new Event("rerender"));
}

/**
 * Creates an element, as in `createElement("p.muted", { id: "note" }, "Some text")`.
 * Attributes and children that are null, undefined or false are omitted, so `condition && child` works.
 * @param {string} selector A tag name, optionally followed by `.class` names.
 * @param {Attributes} attributes
 * @param {...Child} children
 * @returns {StyledElement}
 */
export function createElement(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) setAttribute(element, name, String(value));
  }
  element.append(...flattenToNodes(children));
  return element;
}

/**
 * @param {Child[]} headings
 * @param {Child} rows
 * @param {string} selector
 */
export function createTable(headings, rows, selector = "table") {
  const headerRow = createElement("tr", {}, headings.map((heading) => createElement("th", { scope: "col" }, heading)));
  return createElement(selector, {}, createElement("thead", {}, headerRow), createElement("tbody", {}, rows));
}

/**
 * Patches `parent` in place to contain `children`, so that focus and a click in progress survive an update.
 * A child with a `data-key` reuses the node with the same key. Any other child reuses the node at its position.
 * @param {Element} parent
 * @param {...Child} children
 */
export function patchChildren(parent, ...children) {
  const newNodes = flattenToNodes(children);
  const nodesByKey = pruneKeyedChildren(parent, new Set(newNodes.map(getNodeKey)));
  let cursor = parent.firstChild;
  for (const newNode of newNodes) {
    const key = getNodeKey(newNode);
    const unkeyedNode = cursor && !getNodeKey(cursor) ? cursor : null;
    const oldNode = key ? nodesByKey.get(key) : unkeyedNode;
    const node = oldNode?.nodeName === newNode.nodeName ? patchNode(oldNode, newNode) : newNode;
    if (node === cursor) cursor = node.nextSibling;
    else parent.insertBefore(node, cursor);
  }
  removeNodesFrom(cursor);
}

/**
 * Mutates `oldNode` to equal `newNode`, which has the same node name.
 * @template {Node} T
 * @param {T} oldNode
 * @param {Node} newNode
 * @returns {T} `oldNode`.
 */
export function patchNode(oldNode, newNode) {
  if (oldNode === newNode || oldNode.isEqualNode(newNode)) return oldNode;
  if (!isStyledElement(oldNode) || !isStyledElement(newNode)) {
    oldNode.nodeValue = newNode.nodeValue;
    return oldNode;
  }
  for (const name of oldNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) oldNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (oldNode.getAttribute(name) !== value) setAttribute(oldNode, name, value);
  }
  patchChildren(oldNode, [...newNode.childNodes]);
  return oldNode;
}

/**
 * Returns the closest ancestor of `target`, itself included, that matches `selector`.
 * @param {EventTarget | null} target
 * @param {string} selector
 * @returns {HTMLElement | null}
 */
export function findClosest(target, selector) {
  return target instanceof Element ? target.closest(selector) : null;
}

/**
 * Returns the non-empty fields of `form`, by name.
 * @param {HTMLFormElement} form
 * @returns {Record<string, string>}
 */
export function readFormFields(form) {
  const fields = [...new FormData(form)].map(([name, value]) => [name, String(value)]);
  return Object.fromEntries(fields.filter(([, value]) => value !== ""));
}

/**
 * @param {Child[]} children
 * @param {Node[]} nodes The list to append to.
 */
function flattenToNodes(children, nodes = []) {
  for (const child of children) {
    if (Array.isArray(child)) flattenToNodes(child, nodes);
    else if (child instanceof Node) nodes.push(child);
    else if (child || child === 0) nodes.push(new Text(String(child)));
  }
  return nodes;
}

/** @param {Node} node */
function isStyledElement(node) {
  return node instanceof HTMLElement || node instanceof SVGElement;
}

/** @param {Node} node */
function getNodeKey(node) {
  return isStyledElement(node) ? node.dataset.key : undefined;
}

/**
 * @param {StyledElement} element
 * @param {string} name
 * @param {string} value
 */
function setAttribute(element, name, value) {
  // The content security policy blocks the `style` attribute, but allows the CSSOM.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

/**
 * Removes the keyed children of `parent` whose keys are not in `retainedKeys`, and returns the others by key.
 * @param {Element} parent
 * @param {Set<string | undefined>} retainedKeys
 */
function pruneKeyedChildren(parent, retainedKeys) {
  /** @type {Map<string, Element>} */
  const childrenByKey = new Map();
  for (const child of [...parent.children]) {
    const key = getNodeKey(child);
    if (!key) continue;
    if (retainedKeys.has(key)) childrenByKey.set(key, child);
    else child.remove();
  }
  return childrenByKey;
}

/**
 * Removes `node` and all its following siblings.
 * @param {ChildNode | null} node
 */
function removeNodesFrom(node) {
  while (node) {
    const nextNode = node.nextSibling;
    node.remove();
    node = nextNode;
  }
}
