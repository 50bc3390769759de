// The header, the things that cost most, the remedies and the tables.

function drawHeader() {
  document.title = `${plan.name} · specc explain`;
  byId("name").replaceChildren(named(plan.name));
  byId("setting").textContent = plan.setting;
  byId("figures").append(...plan.figures.map(([label, text]) => element("div", element("dt", label), element("dd", text))));
  for (const { figure, what, cause, row, is_warning: isWarning } of plan.costs) {
    const parts = [element("strong", figure), element("p", named(what)), element("p.quiet", named(cause))];
    const card = row == null ? element(isWarning ? "div.cost.warning" : "div.cost", parts) : button("cost", () => select(row), parts);
    byId("costs").append(card);
  }
}

function drawRemedies() {
  const lines = plan.remedies.map(({ command, flags, gain }) =>
    element("p", element("strong", gain), `: ${command} with `, element("code", flags)));
  byId("remedies").append(...lines, element("p.quiet", plan.remedies_note));
}

const cell = (text) => element(text.length < 24 ? "td.short" : "td", named(text));

/** The first line is the header. `rows` are what the other lines stand for, if anything. */
function drawTable({ title, lines: [header, ...lines], rows }) {
  const body = lines.map((cells, at) => (rows ? selecting(element("tr", cells.map(cell)), rows[at]) : element("tr", cells.map(cell))));
  const list = element("div.list", element("table", element("tr", header.map((text) => element("th", text))), body));
  if (rows) useArrows(list, "tr[data-row]");
  if (lines.length) byId("tables").append(element("section", element("div.bar", element("h2", title)), list));
}
