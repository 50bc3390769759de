format: 1
mesh: {tp: 2}

tensors:
  table: [tp, null]

nodes:
  q0: {column: tp}
  k0: {column: tp}
  v0: {column: tp}
  gate0: {column: tp}
  up0: {column: tp}
  logits: {column: tp}
  o0: {row: tp}
  down0: {row: tp}
