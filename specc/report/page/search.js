// Finding rows, and the tensor of each that was meant.

const MOST_FOUND = 300;

let sections = [];

/** A word or a whole layout. `*` stands for any text, and layer.1 is not the start of layer.10. */
function patternOf(word) {
  const parts = word.split("*").map((part) => part.replace(/[^\w\s]/g, "\\$&").replace(/\s+/g, "").replaceAll(",", ", ?"));
  return new RegExp(parts.join(".*") + (/\.\d+$/.test(word) ? "(?!\\d)" : ""), "i");
}

function tensorText(held) {
  const { name, alias, kind } = plan.values[held.value];
  return [name, alias, kind, plan.layouts[held.layout].text.replaceAll(" x ", "x")].join("\n");
}

/** Every word must occur in the row or in one of its tensors. Rows that match by themselves come first, and readers last. */
function matches(query) {
  const words = query.match(/\[[^\]]*\]?|[^\s[]+/g) ?? [], onlyTransfers = byId("only-transfers").checked;
  const patterns = words.map(patternOf), found = [];
  plan.rows.forEach((row, index) => {
    const own = [row.name, row.op, row.module, ...row.origins.map((origin) => origin.place)].join("\n");
    const rest = patterns.filter((pattern) => !pattern.test(own));
    const held = [...row.results, ...row.operands].find((each) => rest.every((pattern) => pattern.test(tensorText(each))));
    if ((row.is_transfer || !onlyTransfers) && (held || !rest.length)) found.push({ index, held: rest.length ? held : undefined });
  });
  const isRead = (index, held) => plan.values[held.value].kind !== "weight" && !plan.rows[index].results.includes(held);
  const place = ({ index, held }) => (held ? 1 + isRead(index, held) : 0);
  return found.sort((one, other) => place(one) - place(other));
}

/** Shows what is found and gives the first of it, or with nothing to search for shows the layers. */
function drawGraph() {
  const query = byId("search").value.trim();
  if (!query && !byId("only-transfers").checked) return byId("layers").replaceChildren(...sections);
  const found = matches(query), more = found.length > MOST_FOUND ? `; these are the first ${MOST_FOUND}` : "";
  const rows = found.slice(0, MOST_FOUND).map(({ index, held }) => rowButton(index, false, held));
  byId("layers").replaceChildren(element("p.note", `${found.length} found${more}`), ...rows);
  return found[0];
}

function startSearch() {
  const update = (gesture) => {
    const found = drawGraph();
    byId("layers").scrollTop = 0;
    if (plan.rows.length) select(found?.index ?? Math.max(selectedRow, 0), found ? found.held : selectedTensor, gesture);
  };
  byId("search").oninput = () => update("typing");
  byId("only-transfers").onchange = () => update("filter");
  // Enter and the arrow down lead to the rows. Enter also ends the search, so that Back can return to it.
  byId("search").onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown"].includes(event.key)) return;
    event.preventDefault();
    record("enter");
    focusSelected();
  };
}
