// Building the page from nodes and text. No string is ever parsed as markup.
"use strict";

const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter((child) => child !== null));
  return node;
}

// An unchanged node is left alone, so that text can be selected while the page is live.
function fill(id, children) {
  const node = byId(id);
  children.forEach((child, index) => {
    const old = node.children[index];
    if (!old) node.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (node.children.length > children.length) node.lastElementChild.remove();
}

function setText(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function tableRow(tag, cells, properties = {}) {
  return element("tr", properties, ...cells.map((cell) => element(tag, {}, cell ?? "")));
}

function formatNumber(value) {
  if (value === undefined) return "";
  if (value === null) return "NaN";
  const size = Math.abs(value);
  return size >= 1000 && size < 1e9 ? Math.round(value).toLocaleString("en") : value.toPrecision(4);
}

function formatMoment(seconds) {
  const parts = { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" };
  return seconds ? new Date(seconds * 1000).toLocaleString(undefined, parts) : "";
}
