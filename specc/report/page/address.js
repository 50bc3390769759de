// The address, which stands for the selection and the search, and the history that Back walks through.
// It names things and counts no rows, so a link holds when the model is compiled again.

/** Gestures that come in runs. A whole run makes one entry in the history. */
const REPEATED = ["arrows", "typing"];

let lastGesture;

const isCalled = (held, name) => [plan.values[held.value].name, plan.values[held.value].alias].includes(name);
const rowsWhere = (test) => range(plan.rows.length).filter((index) => test(plan.rows[index]));
const gives = (row, name) => row.results.some((held) => isCalled(held, name));

/** The rows that `--node` would take a name for: it is a node's own, a module's path, or that of a result. */
function nodeRows(name) {
  const own = rowsWhere((row) => row.is_node && row.name === name);
  const module = plan.modules.filter(([path]) => path === name).map(([, index]) => index);
  return [own, module, rowsWhere((row) => row.is_node && gives(row, name))].find((rows) => rows.length) ?? [];
}

/** The rows that an address can mean, the likeliest first. Each part narrows them, unless that would leave none. */
function rowsAt({ tensor, node, collective }) {
  const isMoved = (row) => row.is_transfer && row.name === tensor;
  const parts = [
    tensor === undefined ? [] : [
      ...rowsWhere((row) => gives(row, tensor)),
      ...rowsWhere((row) => !gives(row, tensor) && (isMoved(row) || row.operands.some((held) => isCalled(held, tensor)))),
    ],
    node === undefined ? [] : nodeRows(node),
    rowsWhere((row) => isMoved(row) && row.op === collective),
  ].filter((rows) => rows.length);
  return parts.reduce((rows, part) => {
    const both = rows.filter((index) => part.includes(index));
    return both.length ? both : rows;
  }, parts[0] ?? []);
}

/** `nth` tells apart rows with the same names, such as Sends to several stages, and `side` a collective's two layouts. */
function selectionParts() {
  const row = plan.rows[selectedRow], tensor = selectedTensor && plan.values[selectedTensor.value].name;
  if (!row) return {};
  const parts = row.is_transfer ? { tensor: row.name, collective: row.op } : { node: row.is_node ? row.name : undefined, tensor };
  const isOtherSide = row.is_transfer && selectedTensor && selectedTensor !== defaultTensor(row);
  return { ...parts, nth: rowsAt(parts).indexOf(selectedRow) || undefined, side: isOtherSide ? tensorsOf(row).indexOf(selectedTensor) : undefined };
}

function addressNow() {
  const filter = { search: byId("search").value || undefined, only: byId("only-transfers").checked ? "collectives" : undefined };
  const given = Object.entries({ ...selectionParts(), ...filter }).filter(([, text]) => text !== undefined);
  return `#${given.map(([key, text]) => `${key}=${encodeURIComponent(text).replaceAll("%2F", "/")}`).join("&")}`;
}

/** The address of what is shown. The browser's own may be empty, or spell the same in another way. */
let shownAddress;

function record(gesture) {
  const address = addressNow(), continues = gesture === lastGesture && REPEATED.includes(gesture);
  if (address !== shownAddress) history[continues ? "replaceState" : "pushState"](null, "", address);
  else if (address !== location.hash) history.replaceState(null, "", address);
  lastGesture = address !== shownAddress || continues ? gesture : undefined;
  shownAddress = address;
}

function followAddress() {
  const parts = Object.fromEntries(new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")));
  const hadFocus = byId("layers").contains(document.activeElement);
  byId("search").value = parts.search ?? "";
  byId("only-transfers").checked = parts.only === "collectives";
  const found = drawGraph(), rows = rowsAt(parts), index = rows[Number(parts.nth)] ?? rows[0], name = parts.node ?? parts.tensor;
  if (index !== undefined) {
    const tensors = tensorsOf(plan.rows[index]), wanted = tensors.find((held) => isCalled(held, parts.tensor ?? parts.node));
    select(index, plan.rows[index].is_transfer ? tensors[Number(parts.side)] : wanted, null);
  } else if (name !== undefined) {
    [selectedRow, selectedTensor] = [-1, undefined];
    markSelected();
    byId("detail").replaceChildren(element("p", "The plan has nothing called ", named(name), "."));
  } else if (plan.rows.length) select(found?.index ?? plan.first_row, found?.held, null);
  if (hadFocus) focusSelected();
  [shownAddress, lastGesture] = [addressNow(), undefined];
}
