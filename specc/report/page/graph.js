// The program as rows, layer by layer, with the data flow drawn as rails beside them.

const LANE = 11, MOST_CHIPS = 12;
const rowHeight = () => parseFloat(getComputedStyle(document.body).getPropertyValue("--row"));

/** For each group of like layers, how to show one of its members. */
const showLayer = new Map();

/** A name as it reads inside a row's layer: without what leads up to that. */
function withinLayer(name, row) {
  const { tail } = plan.layers[row.layer], start = name.indexOf(tail) + tail.length;
  return name.includes(tail) && "./".includes(name[start]) ? name.slice(start + 1) : name;
}

/** `found` is the tensor that a search matched, which the row then shows in place of its result. */
function rowButton(index, isInLayer, found) {
  const row = plan.rows[index], held = found ?? row.results[0];
  const names = !row.module || row.name.includes("/") ? [row.name] : [row.module, row.name];
  const shown = isInLayer ? names.filter((name) => name !== plan.layers[row.layer].name).map((name) => withinLayer(name, row)) : names;
  const parts = [...(row.is_transfer ? [`over ${row.axes}`, row.bytes] : []), ...shown];
  const made = element(row.is_transfer ? "button.row.transfer" : "button.row", element("span.op", row.op),
    element("span.quiet", parts.flatMap((part, at) => [at > 0 && " · ", named(part)])), held && layoutText(held.layout));
  return Object.assign(selecting(made, index, found), { title: row.name });
}

/** Gives each row a lane, which it keeps down to its last reader. What comes from elsewhere enters at the top. */
function lanesOf(indices) {
  const place = new Map(indices.map((index, at) => [index, at])), last = new Map();
  indices.forEach((index, at) => plan.rows[index].after.forEach((source) => last.set(source, at)));
  const lanes = new Map(), busyUntil = [];
  for (const index of [...[...last.keys()].filter((source) => !place.has(source)), ...indices]) {
    const at = place.get(index) ?? -1, isFree = (lane) => busyUntil[lane] <= at;
    const inherited = at < 0 ? [] : plan.rows[index].after.map((source) => lanes.get(source)).filter(isFree);
    const lane = inherited.length ? Math.min(...inherited) : (range(busyUntil.length).find(isFree) ?? busyUntil.length);
    busyUntil[lane] = last.get(index) ?? at + 1;
    lanes.set(index, lane);
  }
  return { place, lanes, count: busyUntil.length };
}

function rails(indices) {
  const { place, lanes, count } = lanesOf(indices), height = rowHeight();
  const step = Math.min(LANE, innerWidth / 10 / count);
  const x = (index) => 8 + lanes.get(index) * step;
  const y = (index) => (place.has(index) ? (place.get(index) + 0.5) * height : 0);
  const width = 12 + count * step, drawing = shape("svg", { width, height: indices.length * height });
  for (const index of indices) {
    for (const source of plan.rows[index].after) {
      const bend = `V${Math.max(y(source), y(index) - height / 2)} Q${x(source)} ${y(index)} ${x(index)} ${y(index)}`;
      drawing.append(shape("path", { d: `M${x(source)} ${y(source)} ${bend}` }));
    }
  }
  for (const index of indices) {
    const row = plan.rows[index], [cx, cy] = [x(index), y(index)];
    drawing.append(row.is_transfer
      ? shape("rect", { x: cx - 4.5, y: cy - 4.5, width: 9, height: 9, transform: `rotate(45 ${cx} ${cy})` })
      : shape("circle", { cx, cy, r: 3.2, class: row.is_split ? "" : "whole" }));
  }
  return { drawing, width };
}

function layerRows(layer) {
  const { drawing, width } = rails(layer.rows);
  const rows = element("div.rows", layer.rows.map((index) => rowButton(index, true)), drawing);
  return styled(rows, { "--indent": `${width + 12}px` });
}

/** A chip for each of a few layers, or a menu of many. `mark` shows which one is open. */
function layerChooser(layers, show) {
  if (layers.length > MOST_CHIPS) {
    const menu = element("select.chip", layers.map((layer) => element("option", layer.number)));
    Object.assign(menu, { tabIndex: -1, ariaLabel: "Layer", onchange: () => show(menu.selectedIndex) });
    return { control: element("span", menu, `${layers.length} alike`), mark: (at) => (menu.selectedIndex = Math.max(at, 0)) };
  }
  const chips = layers.map((layer, at) => arrowed(button("chip", (event) => { event.preventDefault(); show(at); }, layer.number)));
  return { control: element("span", chips), mark: (at) => chips.forEach((chip, index) => (chip.ariaPressed = index === at)) };
}

/** Layers that are planned alike share one section. Its rows are made when it opens. */
function layerSection(group) {
  const layers = group.layers.map((index) => plan.layers[index]), body = element("div");
  let shown = 0;
  const draw = () => {
    mark(section.open ? shown : -1);
    if (section.open && body.layer !== layers[shown]) body.replaceChildren(layerRows((body.layer = layers[shown])));
  };
  const show = (at) => { [shown, section.open] = [at, true]; draw(); };
  const { control, mark } = layerChooser(layers, show);
  const section = element("details", arrowed(element("summary",
    element("strong", named(group.name)), group.parts && named(group.parts),
    layers.length > 1 && control, element("span.quiet", group.note),
    group.transfers.map((text) => element("span.chip.transfer", text)))), body);
  section.ontoggle = draw;
  group.layers.forEach((index, at) => showLayer.set(index, () => show(at)));
  return section;
}
