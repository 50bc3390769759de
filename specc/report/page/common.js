"use strict";
// Names from the model reach the page only as text nodes and tooltips, never as markup, ids or selectors.

const plan = JSON.parse(document.getElementById("plan").textContent);
const byId = (id) => document.getElementById(id);
const range = (count) => Array.from({ length: count }, (_, index) => index);
const product = (numbers) => numbers.reduce((total, number) => total * number, 1);

/** `kind` is a tag with classes, as "span.quiet". Children that are false or null are left out. */
function element(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const made = document.createElement(tag);
  made.classList.add(...classes);
  made.append(...children.flat().filter(Boolean));
  return made;
}

function button(kind, onclick, ...children) {
  return Object.assign(element(`button.${kind}`, ...children), { onclick });
}

/** A name, isolated so that right-to-left text cannot reorder what stands beside it. */
const named = (name) => element("bdi", name);

/** The container is one stop for Tab. Arrows move between its items, and select those that stand for a row. */
function useArrows(container, selector) {
  container.tabIndex = 0;
  container.addEventListener("keydown", (event) => {
    const items = [...container.querySelectorAll(selector)].filter((item) => item.checkVisibility());
    const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, End: Infinity, Home: -Infinity }[event.key];
    if (!step || event.altKey || (event.target.tagName === "SELECT" && /Up|Down/.test(event.key))) return;
    event.preventDefault();
    const at = items.indexOf(event.target), current = items.findIndex((item) => item.ariaCurrent === "true");
    const next = items[Math.max(0, Math.min(items.length - 1, at < 0 && isFinite(step) ? current : at + step))];
    if (next) arrowTo(next);
  });
}

function arrowTo(item) {
  if (item.dataset.row) select(Number(item.dataset.row), item.held, "arrows");
  item.focus();
}

const arrowed = (item) => Object.assign(item, { tabIndex: -1 });

/** Makes `item` stand for a row, and for the tensor `held` of it if that is given. */
function selecting(item, index, held) {
  Object.assign(item.dataset, { row: index });
  return Object.assign(arrowed(item), { held, ariaCurrent: index === selectedRow, onclick: () => select(index, held) });
}

function styled(target, properties) {
  for (const [name, value] of Object.entries(properties)) target.style.setProperty(name, value);
  return target;
}

function shape(tag, attributes) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return made;
}

/** A layout in specc's notation, with its split dimensions standing out. */
function layoutText(index) {
  const { dims, suffix } = plan.layouts[index];
  const parts = dims.map((dim) => (dim.factors.some((factor) => factor.axes.length) ? element("bdi.split", dim.text) : named(dim.text)));
  return element("span.layout", "[", parts.flatMap((part, at) => (at ? [", ", part] : [part])), "]", suffix);
}

/** The number that a rank's coordinates along some axes make. An axis is [stride, size]. */
function position(axes, rank) {
  return axes.reduce((index, [stride, size]) => index * size + (Math.floor(rank / stride) % size), 0);
}

function ranksText(ranks, most = 4) {
  const shown = ranks.length > most ? [...ranks.slice(0, most - 1), `… (${ranks.length} in all)`] : ranks;
  const isRun = ranks.length > 2 && ranks.at(-1) - ranks[0] === ranks.length - 1;
  return `rank${ranks.length > 1 ? "s" : ""} ${isRun ? `${ranks[0]}-${ranks.at(-1)}` : shown.join(", ")}`;
}
