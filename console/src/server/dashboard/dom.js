// Creates elements and updates them in place. A string only ever becomes a text node, never markup.

/** `h("a.class", {href}, ...children)`. Attributes and children that are null, undefined or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (isPresent(value)) set(element, name, value);
  }
  element.classList.add(...classes);
  element.append(...rest.flat(Infinity).filter(isPresent));
  return element;
}

/** Gives `parent` these children by changing only what differs, so that focus and selected text stay. */
export function update(parent, ...children) {
  const wanted = [...h("div", children).childNodes];
  const present = [...parent.childNodes];
  present.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (!old.isEqualNode(node)) patch(old, node);
  });
}

function patch(old, node) {
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = node.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!node.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of node.attributes) set(old, name, value);
  update(old, ...node.childNodes);
}

function set(element, name, value) {
  // The content security policy forbids the attribute, and allows the property.
  if (name === "style") element.style.cssText = value;
  else element.setAttribute(name, value);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
