// Making elements, and bringing the page into line with them.
"use strict";

const $ = (id) => document.getElementById(id);
const count = (x) => Math.round(x).toLocaleString("en");
const several = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;

function time(s) {
  if (s < 1) return `${(s * 1000).toFixed(s < 0.01 ? 1 : 0)} ms`;
  return s < 120 ? `${s.toFixed(1)} s` : `${count(s / 60)} min`;
}

// Clients choose ids and names, so a string only ever becomes a text node or an attribute.
function make(tag, attributes, ...children) {
  const space = ["svg", "path"].includes(tag) ? "2000/svg" : "1999/xhtml";
  const element = document.createElementNS(`http://www.w3.org/${space}`, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") element.style.cssText = value; // the page's policy forbids the attribute
    else element.setAttribute(name, value);
  }
  element.append(...children);
  return element;
}

// A client's text, with whatever cannot be seen spelled out, and with no say in the direction of its neighbours.
function quote(text) {
  const unseen = /(?! )[\\\p{C}\p{Z}\p{Default_Ignorable_Code_Point}]|^ | $/gu;
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16).toUpperCase()}}`;
  return make("bdi", {}, text.replace(unseen, spell));
}

// Give `parent` these children, changing as little as possible, so that the selection and the focus survive.
// A child is matched to an old one by its `data-key`, or else by its place.
function draw(parent, ...children) {
  const fresh = children.map((child) => (child instanceof Node ? child : new Text(child)));
  const keyOf = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const old = new Map([...parent.childNodes].map((node, place) => [keyOf(node, place), node]));
  const nodes = fresh.map((node, place) => {
    const match = old.get(keyOf(node, place));
    old.delete(keyOf(node, place));
    return match ? update(match, node) : node;
  });
  const wanted = new Set(nodes);
  for (const node of [...parent.childNodes]) if (!wanted.has(node)) node.remove();
  nodes.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place] ?? null);
  });
}

function update(node, model) {
  if (node.isEqualNode(model)) return node;
  if (node instanceof Text) return Object.assign(node, { data: model.data });
  for (const { name, value } of model.attributes) {
    if (name === "style") node.style.cssText = value;
    else node.setAttribute(name, value);
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  draw(node, ...model.childNodes);
  return node;
}
