// The picture of which rank holds which block. The last split dimension runs across, and the others, nested, run down.

const MOST_REPEATS = 4;

const isSplit = (factor) => factor.axes.length > 0;
const piecesOf = (factor) => product(factor.axes.map(([, size]) => size));

/** [start, stop) of one piece, as numpy.array_split cuts unless the pieces overlap. */
function pieceRange(factor, index) {
  const pieces = piecesOf(factor), short = Math.floor(factor.size / pieces), longer = factor.size % pieces;
  if (factor.overlaps) return [index * short, (index + 1) * short + longer];
  const start = index * short + Math.min(index, longer);
  return [start, start + short + (index < longer)];
}

/** The stripes along one side: which piece of each split factor a stripe is, and its width. */
function stripes(factors) {
  let found = [{ pieces: [], width: 1 }];
  for (const factor of factors.slice(0, factors.findLastIndex(isSplit) + 1)) {
    found = found.flatMap((stripe) => {
      if (!isSplit(factor)) return range(Math.min(factor.size, MOST_REPEATS)).map(() => stripe);
      return range(piecesOf(factor)).map((piece) => {
        const [start, stop] = pieceRange(factor, piece);
        return { pieces: [...stripe.pieces, piece], width: (stripe.width * (stop - start)) / (factor.size || 1) };
      });
    });
  }
  return found.filter((stripe) => stripe.width > 0);
}

/** A rank's piece of a dimension: its length, and its indices as one range or else by factors. */
function pieceOf({ factors }, rank) {
  const ranges = factors.map((factor) => pieceRange(factor, position(factor.axes, rank)));
  const length = product(ranges.map(([start, stop]) => stop - start));
  if (!factors.some(isSplit)) return { length, text: ":" };
  const first = factors.reduce((index, factor, at) => index * factor.size + ranges[at][0], 0);
  const isRun = !length || ranges.slice(0, factors.findLastIndex(isSplit)).every(([start, stop]) => stop - start === 1);
  const parts = factors.map((factor, at) => (isSplit(factor) ? ranges[at].join(":") : factor.size));
  return { length, text: isRun ? `${first}:${first + length}` : parts.join(" x ") };
}

const sliceText = (layout, rank) => `[${layout.dims.map((dim) => pieceOf(dim, rank).text).join(", ")}]`;

function shapeText(layout, rank) {
  const lengths = layout.dims.map((dim) => pieceOf(dim, rank).length);
  return lengths.includes(0) ? "empty" : `shape [${lengths.join(", ")}]`;
}

/** The ranks of a stage, by the pieces that they hold. */
function holdersOf(layout, stage) {
  const split = layout.dims.flatMap((dim) => dim.factors.filter(isSplit));
  const holders = new Map();
  for (const rank of range(plan.devices).filter((each) => position([plan.stage_axis], each) === stage)) {
    const key = split.map((factor) => position(factor.axes, rank)).join();
    if (!holders.has(key)) holders.set(key, { ranks: [], hue: (212 + holders.size * 137.5) % 360 });
    holders.get(key).ranks.push(rank);
  }
  return holders;
}

/** The dimensions that run down and across. Where fewer than two are split, a whole one fills in. */
function sides(layout) {
  const all = range(layout.dims.length), split = all.filter((dim) => layout.dims[dim].factors.some(isSplit));
  const across = split.length > 1 ? split.slice(-1) : all.slice(-1);
  const down = split.filter((dim) => !across.includes(dim));
  return [down.length ? down : all.slice(-2, -1), across];
}

function blockPicture(layout, stage) {
  const holders = holdersOf(layout, stage), [down, across] = sides(layout);
  const factorsOf = (dims) => dims.flatMap((dim) => layout.dims[dim].factors);
  const [rows, columns] = [down, across].map((dims) => stripes(factorsOf(dims)));
  const hasRoom = rows.length <= 8 && columns.length <= 8;
  const blocks = rows.flatMap((row) => columns.map((column) => {
    const { ranks, hue } = holders.get([...row.pieces, ...column.pieces].join());
    const label = columns.length > 4 ? ranksText(ranks).replace(/\S+ /, "") : ranksText(ranks);
    const block = styled(element("div.block", hasRoom && label), { "--hue": hue });
    return Object.assign(block, { title: `${ranksText(ranks)}: ${sliceText(layout, ranks[0])}` });
  }));
  const tracks = (side) => side.map((stripe) => `minmax(0, ${stripe.width * 1000}fr)`).join(" ");
  const grid = element(rows.length > 32 || columns.length > 64 ? "div.blocks.dense" : "div.blocks", blocks);
  styled(grid, { "grid-template": `${tracks(rows)} / ${tracks(columns)}` });
  const label = (dims) => dims.map((dim) => `dim ${dim}: ${layout.dims[dim].text}`).join(", then ");
  const isShortened = [down, across].map(factorsOf).some((factors) =>
    factors.slice(0, factors.findLastIndex(isSplit) + 1).some((factor) => !isSplit(factor) && factor.size > MOST_REPEATS));
  return [
    element("div.picture", element("div"), element("div.axis", label(across)), element("div.axis.down", label(down)), grid),
    isShortened && element("p.quiet", `The pattern repeats; it is drawn ${MOST_REPEATS} times.`),
    layout.suffix && element("p.quiet", `Each rank has only its own term of its block:${layout.suffix}.`),
    holdersTable(layout, [...holders.values()]),
  ];
}

function holdersTable(layout, holders) {
  const rows = holders.map(({ ranks, hue }) => element("tr",
    element("td", styled(element("span.swatch"), { "--hue": hue }), ranksText(ranks, Infinity)),
    element("td.layout", sliceText(layout, ranks[0])), element("td.quiet", shapeText(layout, ranks[0]))));
  return Object.assign(element("div", element("table", rows)), { id: "holders" });
}
