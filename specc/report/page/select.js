// The selected row and tensor, and the address that stands for them.

let selectedRow = -1, selectedTensor;

const tensorsOf = (row) => [...row.results, ...row.operands];
const linkTo = ({ name, row, held }) => (row === undefined ? named(name) : button("link", () => select(row, held), named(name)));

function facts(pairs) {
  return element("dl.facts", pairs.filter(([, value]) => value).flatMap(([label, value]) => [element("dt", label), element("dd", value)]));
}

/** The steps from the selection to the annotation. */
function wayOf({ place, axes, through }) {
  const steps = new Map();
  while (through && !steps.has(`${through.row} ${through.held?.value}`)) {
    steps.set(`${through.row} ${through.held?.value}`, through);
    const { origins } = through.held ? plan.values[through.held.value] : plan.rows[through.row];
    through = origins.find((origin) => origin.place === place && origin.axes === axes)?.through;
  }
  return [...steps.values()];
}

function originsText(origins) {
  return origins.length > 0 && element("div", origins.map((origin) => {
    const way = element("ol.way", wayOf(origin).map((step) => element("li", arrowed(linkTo({ ...step, name: withinLayer(step.name, plan.rows[selectedRow]) })))));
    useArrows(way, "button");
    return element("div", element("code", origin.place), origin.axes && element("span.quiet", ` splits over ${origin.axes}`),
      origin.through && [element("span.quiet", ", through"), way]);
  }));
}

/** Links to the nodes that have the value among their `side`: "results" or "operands". */
function neighbours(value, side) {
  const links = plan.rows.flatMap((row, index) => {
    const held = row.is_node && row[side].find((each) => each.value === value);
    return held ? [linkTo({ name: row.name, row: index, held })] : [];
  });
  return links.length > 0 && element("div.links", links);
}

function candidatesTable(row) {
  const lines = plan.candidates[row.candidates].map(({ chosen, cells, layouts }) =>
    Object.assign(element(chosen ? "tr.chosen" : "tr", [...cells, chosen ? "the plan's" : ""].map(cell)), { title: layouts }));
  const header = element("tr", ["time", "weights", "strategy"].map((text) => element("th", text)));
  return [element("h3", "Candidates, with the other nodes as they are"), element("table.candidates", header, lines)];
}

function tensorChips(index, label, tensors, chosen) {
  const chips = tensors.map((held) => {
    const chip = button("chip", () => select(index, held), named(withinLayer(plan.values[held.value].name, plan.rows[index])));
    chip.ariaPressed = held === chosen;
    return chip;
  });
  return [label, chips.length > 0 && element("div", chips)];
}

function tensorDetail(held) {
  const value = plan.values[held.value], layout = plan.layouts[held.layout];
  return [
    element("h3", "Which rank holds which block"),
    element("p", element("strong", named(value.name)), element("span.quiet", ` ${value.note}`)),
    element("p", layoutText(held.layout)),
    ...blockPicture(layout, held.stage),
    facts([
      ["made by", neighbours(held.value, "results")],
      ["read by", neighbours(held.value, "operands")],
      ["layout from", originsText(value.origins)],
      ["mirror group", value.mirror],
    ]),
  ];
}

function drawDetail(index, held) {
  const row = plan.rows[index];
  const parts = [
    element("h2", row.op, " ", element("span.quiet", named(row.name))),
    facts([
      ...row.facts,
      [row.is_transfer ? "caused by" : "split by", originsText(row.origins)],
      tensorChips(index, "reads", row.operands, held),
      tensorChips(index, "gives", row.results, held),
    ]),
    ...(held ? tensorDetail(held) : []),
    ...(row.is_node ? candidatesTable(row) : []),
  ];
  byId("detail").replaceChildren(...parts.filter(Boolean));
}

/** The first of the row's tensors in most pieces. */
function defaultTensor(row) {
  const pieces = (held) => product(plan.layouts[held.layout].dims.flatMap((dim) => dim.factors.map(piecesOf)));
  return tensorsOf(row).sort((one, other) => pieces(other) - pieces(one))[0];
}

/** `change` is the method of `history` that records it, if any. */
function select(index, wanted, change = "pushState") {
  const row = plan.rows[index], same = tensorsOf(row).filter((each) => each.value === wanted?.value);
  const hadFocus = byId("detail").contains(document.activeElement);
  [selectedRow, selectedTensor] = [index, same.find((each) => each.layout === wanted.layout) ?? same[0] ?? defaultTensor(row)];
  showLayer.get(row.layer)();
  drawDetail(index, selectedTensor);
  markSelected();
  if (hadFocus) arrowed(byId("detail")).focus({ preventScroll: true });
  if (change) record(change);
  if (change === "pushState" && getComputedStyle(byId("selection")).position === "static") byId("selection").scrollIntoView();
}

/** The row that an address means, or -1. A module's path stands for its costliest node. */
function rowAt({ node, tensor, row }) {
  const first = (test) => plan.rows.findIndex(test), has = (held) => plan.values[held.value].name === tensor;
  if (/^\d+$/.test(row) && row < plan.rows.length) return Number(row);
  if (node === undefined) return [first((each) => each.results.some(has)), first((each) => each.operands.some(has))].find((at) => at >= 0) ?? -1;
  const inside = plan.rows.filter((each) => each.is_node && each.module === node).sort((one, other) => other.seconds - one.seconds);
  return plan.rows.indexOf(plan.rows.find((each) => each.is_node && each.name === node) ?? inside[0]);
}

function record(change) {
  const row = plan.rows[selectedRow], search = byId("search").value || undefined;
  const parts = { node: row?.is_node ? row.name : undefined, tensor: selectedTensor && plan.values[selectedTensor.value].name };
  if (row && rowAt(parts) !== selectedRow) parts.row = selectedRow;
  const given = Object.entries({ ...parts, search }).filter(([, text]) => text !== undefined);
  const hash = `#${given.map(([key, text]) => `${key}=${encodeURIComponent(text).replaceAll("%2F", "/")}`).join("&")}`;
  if (hash !== location.hash) history[change](null, "", hash);
}

function followAddress() {
  const parts = Object.fromEntries(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")));
  byId("search").value = parts.search ?? "";
  const found = drawGraph(), index = rowAt(parts), name = parts.node ?? parts.tensor;
  if (index >= 0) select(index, tensorsOf(plan.rows[index]).find((held) => plan.values[held.value].name === parts.tensor), null);
  else if (name !== undefined) byId("detail").replaceChildren(element("p", "The plan has nothing called ", named(name), "."));
  else if (plan.rows.length) select(found?.index ?? plan.first_row, found?.held, null);
}

/** Scrolls the row to the middle if it is out of sight. */
function markSelected() {
  for (const each of document.querySelectorAll("[data-row]")) each.ariaCurrent = Number(each.dataset.row) === selectedRow;
  const panel = byId("layers"), row = panel.querySelector('.row[aria-current="true"]');
  if (!row || byId("search").value) return;
  const top = row.getBoundingClientRect().top - panel.getBoundingClientRect().top;
  if (top < rowHeight() || top > panel.clientHeight - rowHeight()) panel.scrollTop += top - panel.clientHeight / 2;
}
