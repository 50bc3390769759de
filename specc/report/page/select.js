// The selected row and tensor, and their details.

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
    element("p", element("strong", named(value.name)), value.alias && [" (", named(value.alias), ")"], element("span.quiet", ` ${value.note}`)),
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

/** `gesture` is what the user did to select it. With none, the address is left as it is. */
function select(index, wanted, gesture = "click") {
  const row = plan.rows[index], same = tensorsOf(row).filter((each) => each.value === wanted?.value);
  const hadFocus = byId("detail").contains(document.activeElement);
  [selectedRow, selectedTensor] = [index, same.find((each) => each.layout === wanted.layout && each.stage === wanted.stage) ?? same[0] ?? defaultTensor(row)];
  showLayer.get(row.layer)();
  drawDetail(index, selectedTensor);
  markSelected();
  if (hadFocus) arrowed(byId("detail")).focus({ preventScroll: true });
  if (gesture) record(gesture);
  if (gesture === "click" && getComputedStyle(byId("selection")).position === "static") byId("selection").scrollIntoView();
}

function focusSelected() {
  (byId("layers").querySelector('.row[aria-current="true"]') ?? byId("layers")).focus({ preventScroll: true });
}

/** Scrolls the row to the middle if it is out of sight. */
function markSelected() {
  for (const each of document.querySelectorAll("[data-row]")) each.ariaCurrent = Number(each.dataset.row) === selectedRow;
  const panel = byId("layers"), row = panel.querySelector('.row[aria-current="true"]');
  if (!row || byId("search").value) return;
  const top = row.getBoundingClientRect().top - panel.getBoundingClientRect().top;
  if (top < rowHeight() || top > panel.clientHeight - rowHeight()) panel.scrollTop += top - panel.clientHeight / 2;
}
