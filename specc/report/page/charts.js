// The timeline and the memory.

const MOST_ZOOM = 256, TICK_PIXELS = 80;
const percent = (part, whole) => `${(100 * part) / (whole || 1)}%`;

let zoom = 1;

function timed(target, start, seconds) {
  return styled(target, { left: percent(start, plan.seconds), width: percent(seconds, plan.seconds) });
}

function spanOf(index) {
  const row = plan.rows[index], span = element(row.is_transfer ? "button.span.transfer" : "button.span.compute");
  return timed(Object.assign(selecting(span, index), { title: `${row.op} ${row.name}: ${row.time}` }), row.start, row.seconds);
}

/** The layers' names, each over a stretch in which the stage works on it without waiting. */
function layerScale(stage, pixel) {
  const runs = [];
  for (const row of plan.rows.filter((each) => each.stage === stage && each.seconds)) {
    if (runs.at(-1)?.layer !== row.layer || row.start - runs.at(-1).end > 4 * pixel) runs.push({ layer: row.layer, start: row.start });
    runs.at(-1).end = row.start + row.seconds;
  }
  return element("div.track.scale", runs.filter((run) => run.end - run.start > 16 * pixel).map((run) => {
    const { name, tail, number } = plan.layers[run.layer], isWide = run.end - run.start > 60 * pixel;
    return timed(Object.assign(element("span", isWide ? tail : number), { title: name }), run.start, run.end - run.start);
  }));
}

function timeScale(pixel) {
  const least = TICK_PIXELS * pixel, power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map((times) => times * power).find((each) => each >= least);
  const [unit, scale] = [["s", 1], ["ms", 1e3], ["us", 1e6]].find(([, each]) => plan.seconds * each >= 1) ?? ["us", 1e6];
  return element("div.track.scale", range(Math.ceil(plan.seconds / step - 0.5)).map((at) =>
    styled(element("span", `${Number((at * step * scale).toPrecision(6))} ${unit}`), { left: percent(at * step, plan.seconds) })));
}

function drawTimeline() {
  const pixel = plan.seconds / (byId("timeline").clientWidth * zoom);
  const stages = plan.stages.flatMap(({ ranks, time, is_bottleneck: isBottleneck }, stage) => {
    const own = range(plan.rows.length).filter((index) => {
      const row = plan.rows[index];
      return row.seconds && (row.stage === stage || row.sender === stage);
    });
    const label = element("p", plan.stages.length > 1 && element("strong", `Stage ${stage} `), `${ranks}, ${time} `,
      isBottleneck && element("span.bottleneck", "bottleneck"));
    return [label, layerScale(stage, pixel), element("div.track", own.map(spanOf))];
  });
  byId("timeline").replaceChildren(styled(element("div", stages, timeScale(pixel)), { width: `${100 * zoom}%` }));
}

/** What is at `x` in the panel stays there. By default that is the selected bar, if it is in sight. */
function zoomBy(factor, x) {
  const panel = byId("timeline"), before = zoom, hadFocus = panel.contains(document.activeElement);
  const selected = panel.querySelector('[aria-current="true"]')?.offsetLeft - panel.scrollLeft;
  x ??= selected >= 0 && selected <= panel.clientWidth ? selected : panel.clientWidth / 2;
  const at = panel.scrollLeft + x;
  zoom = Math.max(1, Math.min(MOST_ZOOM, zoom * factor));
  drawTimeline();
  panel.scrollLeft = (at * zoom) / before - x;
  if (hadFocus) panel.focus();
}

function startTimeline() {
  const panel = byId("timeline"), steps = [["Zoom in", 2], ["Zoom out", 0.5], ["Fit", 0]];
  byId("zoom").append(...steps.map(([label, factor]) => button("chip", () => zoomBy(factor), label)));
  useArrows(panel, ".span");
  panel.onkeydown = (event) => {
    const factor = { "+": 2, "=": 2, "-": 0.5 }[event.key];
    if (factor && !event.ctrlKey && !event.metaKey) zoomBy(factor);
  };
  panel.onwheel = (event) => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoomBy(2 ** (-event.deltaY / 200), event.clientX - panel.getBoundingClientRect().left);
  };
}

/** The capacity has a line once it is near enough not to flatten the bars. */
function drawMemory() {
  const fullest = Math.max(...plan.memory.map((bar) => bar.weights + bar.activations)), { bytes, text } = plan.capacity;
  const isNear = bytes < 4 * fullest, most = isNear ? Math.max(fullest, 1.02 * bytes) : fullest;
  byId("capacity").textContent = `${isNear ? "the line is the capacity," : "capacity"} ${text}`;
  for (const bar of plan.memory) {
    const parts = ["weights", "activations"].map((kind) => styled(element(`div.${kind}`), { width: percent(bar[kind], most) }));
    const limit = isNear && styled(element("div.limit"), { left: percent(bytes, most) });
    byId("memory").append(element("p", element("span", bar.ranks), element("span", bar.text)), element("div.track", parts, limit));
  }
}

/** A stage's activations over the time of a call, and the largest tensors at their peak. */
function drawLive(stage) {
  const { points, peak, peak_tensors: tensors } = plan.stages[stage];
  const steps = points.map(([start, bytes]) => `H${(1000 * start) / plan.seconds} V${100 - (100 * bytes) / (peak.bytes || 1)}`);
  const end = Math.max(0, ...plan.rows.filter((row) => row.stage === stage && row.seconds).map((row) => row.start + row.seconds));
  const chart = shape("svg", { viewBox: "0 0 1000 100", preserveAspectRatio: "none", role: "img", "aria-label": "Activations over time" });
  chart.append(shape("path", { d: `M0 100 ${steps.join(" ")} H${(1000 * end) / plan.seconds} V100 Z` }));
  const menu = element("select.chip", plan.stages.map((_, at) => element("option", `Stage ${at}`)));
  Object.assign(menu, { ariaLabel: "Stage", selectedIndex: stage, onchange: () => drawLive(menu.selectedIndex).focus() });
  byId("live").replaceChildren(
    element("h3", "Activations over time ", plan.stages.length > 1 && menu), chart,
    element("p.quiet", `The peak is ${peak.text}. Its largest tensors:`),
    element("table", tensors.map((tensor) => element("tr", element("td.short", tensor.size), element("td", linkTo(tensor))))));
  return menu;
}
