// Draws the page from a description, and changes only what differs, so that focus, selection and scroll stay.
// All text enters the document here, as text nodes, with its unseen characters spelled out.

/** @typedef {{ [name: string]: string | number | boolean | undefined | ((event: any) => unknown) }} Attributes */
/** @typedef {{ tag: string, attributes: Attributes, children: (Tag | string)[] }} Tag */
/** @typedef {Tag | string | false | undefined | Children} Child */
/** @typedef {Child[]} Children */

const SVG_TAGS = new Set(["svg", "path"]);
/** Controls but for tab and newline, direction overrides, and whatever else has no width. */
const UNSEEN = /((?:(?![\t\n])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}])+)/gu;

/** @type {WeakMap<Node, Attributes>} */
const drawnWith = new WeakMap();
let draw = () => {};
let isDrawDue = false;
let sparesSelection = true;

/** @param {string} unseen */
const spell = (unseen) => [...unseen].map((one) => `\\u{${one.codePointAt(0)?.toString(16)}}`).join("");

/** @param {string} text */
export const spelledOut = (text) => text.replace(UNSEEN, spell);

/**
 * Describes an element. `key` keeps it apart from its siblings, and `onclick` and its like are listeners.
 * @param {string} selector a tag and its classes, such as `p.muted`
 * @param {Attributes} attributes
 * @param {Children} children
 * @returns {Tag}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  if (classes.length > 0) attributes = { ...attributes, class: classes.join(" ") };
  return { tag, attributes, children: flatten(children) };
}

/** @param {Child} child @returns {(Tag | string)[]} */
function flatten(child) {
  if (Array.isArray(child)) return child.flatMap(flatten);
  if (!child) return [];
  if (typeof child !== "string") return [child];
  const parts = child.split(UNSEEN).map((part, index) => (index % 2 ? h("span.escape", {}, spell(part)) : part));
  return parts.filter((part) => part !== "");
}

/** @param {Element} root @param {() => Child} view */
export function mount(root, view) {
  draw = () => {
    const aroundFocus = [];
    for (let at = document.activeElement; at; at = at.parentElement) aroundFocus.push(at);
    patchChildren(root, flatten(view()));
    if (aroundFocus[0]?.isConnected === false) {
      const nearest = aroundFocus.find((element) => element.isConnected && element.hasAttribute("tabindex"));
      if (nearest instanceof HTMLElement) nearest.focus({ preventScroll: true });
    }
  };
  draw();
}

/** Draws soon. News from polling is `unasked`, and leaves selected text as it is. */
export function redraw({ unasked = false } = {}) {
  sparesSelection &&= unasked;
  if (isDrawDue) return;
  isDrawDue = true;
  queueMicrotask(() => {
    isDrawDue = false;
    draw();
    sparesSelection = true;
  });
}

/** @param {Node} node */
function isSelected(node) {
  const selection = getSelection();
  return selection !== null && selection.rangeCount > 0 && selection.containsNode(node, true) && !selection.isCollapsed;
}

/** @param {string} tag @param {Attributes} [attributes] */
const identity = (tag, attributes) => `${tag} ${attributes?.key ?? attributes?.class ?? ""}`;

/** @param {Element} parent @param {(Tag | string)[]} children */
function patchChildren(parent, children) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (let node = parent.lastChild; node; node = node.previousSibling) {
    const id = identity(node.nodeName.toLowerCase(), drawnWith.get(node));
    spare.get(id)?.push(node) ?? spare.set(id, [node]);
  }
  const nodes = children.map((child) => {
    if (typeof child === "string") return patchText(spare.get(identity("#text"))?.pop(), child);
    return patchElement(spare.get(identity(child.tag, child.attributes))?.pop(), child);
  });
  for (const unused of spare.values()) unused.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    // A node that is moved loses its focus and selection, so the others move round it.
    const stays = node === next || (node.isConnected && (node.contains(document.activeElement) || isSelected(node)));
    if (stays) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** @param {ChildNode | undefined} node @param {string} text */
function patchText(node, text) {
  if (!node) return document.createTextNode(text);
  if (node.nodeValue !== text && !(sparesSelection && isSelected(node))) node.nodeValue = text;
  return node;
}

/** @param {ChildNode | undefined} node @param {Tag} description */
function patchElement(node, { tag, attributes, children }) {
  const namespace = SVG_TAGS.has(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = node instanceof Element ? node : document.createElementNS(namespace, tag);
  const before = drawnWith.get(element) ?? {};
  drawnWith.set(element, attributes);
  patchChildren(element, children);
  for (const name in { ...before, ...attributes }) {
    const value = attributes[name];
    if (name === "key" || value === before[name]) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), dispatch);
    else if (name === "value") Reflect.get(element, name) === value || Reflect.set(element, name, value ?? "");
    else if (value === undefined || (value === false && !name.startsWith("aria-"))) element.removeAttribute(name);
    else element.setAttribute(name, spelledOut(String(value)));
  }
  return element;
}

/** @this {Element} @param {Event} event */
function dispatch(event) {
  const listener = drawnWith.get(this)?.[`on${event.type}`];
  if (event.type === "submit") event.preventDefault();
  if (typeof listener === "function") listener(event);
  redraw({ unasked: event.type.startsWith("pointer") });
}
