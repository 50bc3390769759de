import json

from specc.cli import main
from tests.sharding import model


def mlp(layers=3, batch="batch"):
    """Residual blocks, named as TorchScript names things."""
    lines, weights = [], {}
    for n in range(layers):
        lines += [
            f'["/layer.{n}/up/MatMul"] up{n} = MatMul(x{n}, w{n})',
            f'["/layer.{n}/act/Relu"] act{n} = Relu(up{n})',
            f'["/layer.{n}/down/MatMul"] down{n} = MatMul(act{n}, v{n})',
            f'["/layer.{n}/Add"] x{n + 1} = Add(down{n}, x{n})',
        ]
        weights |= {f"w{n}": (16, 32), f"v{n}": (32, 16)}
    body = "\n".join(lines)
    return model(f"g (float[{batch},16] x0) => (float[{batch},16] x{layers}) {{ {body} }}", **weights)


def explained(capsys, *arguments):
    assert main(["explain", *map(str, arguments)]) == 0
    text = capsys.readouterr().out
    return json.loads(text) if "--json" in arguments else text


def heading(browser):
    return browser.each("#detail h2")[0]


HOSTILE = [
    "</script><script>window.hacked = 1</script>",
    '<img src="x" onerror="window.hacked = 1">',
    "<!-- \"'`${window.hacked = 1}` $style \\",
    "\x1b[2J\u202e[red]名前\u2028",
    "__proto__",
]


def hostile():
    """The names above, on nodes, modules, tensors, a weight and a dimension."""
    source = mlp(1)
    graph = source.graph
    names = dict(zip(["x0", "w0", "up0", "act0", "down0"], HOSTILE, strict=True))
    for node, name in zip(graph.node, HOSTILE, strict=False):
        node.name = f"/{name}/{name}"
        node.input[:], node.output[:] = ([names.get(one, one) for one in side] for side in (node.input, node.output))
    for named in (*graph.input, *graph.initializer):
        named.name = names.get(named.name, named.name)
    for port in (*graph.input, *graph.output):
        port.type.tensor_type.shape.dim[0].dim_param = HOSTILE[1]
    return source
