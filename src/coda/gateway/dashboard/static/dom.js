// Names are other people's text. It enters the page as text nodes and attribute values only, and
// the content security policy refuses anything that would parse a string as markup.

export const $ = (selector, parent = document) => parent.querySelector(selector);

export function el(tag, className = "", ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/**
 * Gives `parent` a child for each item. Children are kept by key, so clicks and the focus survive.
 * If the focused one has to go, the focus moves to the nearest ancestor that has `data-home`.
 */
export function sync(parent, items, keyOf, create, update = () => {}) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const wanted = new Set(items.map((item) => String(keyOf(item))));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const key = String(keyOf(item));
    const child = kept.get(key) ?? create(item);
    child.dataset.key = key;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
    update(child, item);
  });
  if (focused && document.activeElement === document.body) {
    (focused.isConnected ? focused : parent.closest("[data-home]"))?.focus({ preventScroll: true });
  }
}

/** Leaves equal content alone, so that a selection of its text survives. */
export function fill(parent, ...children) {
  const fresh = parent.cloneNode(false);
  fresh.append(...children);
  if (!fresh.isEqualNode(parent)) parent.replaceChildren(...fresh.childNodes);
}

export function sized(node, share) {
  node.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return node;
}
