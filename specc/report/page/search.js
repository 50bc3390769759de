// Finding rows, and the tensor of each that was meant.

const MOST_FOUND = 300;

let sections = [];

/** A word or a whole layout. `*` stands for any text, and layer.1 is not the start of layer.10. */
function patternOf(word) {
  const parts = word.split("*").map((part) => part.replace(/[^\w\s]/g, "\\$&").replace(/\s+/g, "").replaceAll(",", ", ?"));
  return new RegExp(parts.join(".*") + (/\.\d+$/.test(word) ? "(?!\\d)" : ""), "i");
}

function tensorText(held) {
  const { name, kind } = plan.values[held.value];
  return [name, kind, plan.layouts[held.layout].text.replaceAll(" x ", "x")].join("\n");
}

/** Every word must occur in the row or in one of its tensors. Rows whose weight or result matches come first. */
function matches(query) {
  const words = query.match(/\[[^\]]*\]?|[^\s[]+/g) ?? [], onlyTransfers = byId("only-transfers").checked;
  const patterns = words.map(patternOf), found = [];
  plan.rows.forEach((row, index) => {
    const own = [row.name, row.op, row.module, ...row.origins.map((origin) => origin.place)].join("\n");
    const rest = patterns.filter((pattern) => !pattern.test(own));
    const held = [...row.results, ...row.operands].find((each) => rest.every((pattern) => pattern.test(tensorText(each))));
    if ((row.is_transfer || !onlyTransfers) && (held || !rest.length)) found.push({ index, held: rest.length ? held : undefined });
  });
  const isRead = ({ index, held }) => Boolean(held) && plan.values[held.value].kind !== "weight" && !plan.rows[index].results.includes(held);
  return found.sort((one, other) => isRead(one) - isRead(other));
}

/** Shows what is found and gives the first of it, or with nothing to search for shows the layers. */
function drawGraph() {
  const query = byId("search").value.trim();
  if (!query && !byId("only-transfers").checked) return byId("layers").replaceChildren(...sections);
  const found = matches(query), more = found.length > MOST_FOUND ? `; these are the first ${MOST_FOUND}` : "";
  const rows = found.slice(0, MOST_FOUND).map(({ index, held }) =>
    Object.assign(rowButton(index, false, held), { onclick: () => select(index, held) }));
  byId("layers").replaceChildren(element("p.note", `${found.length} found${more}`), ...rows);
  return found[0];
}
