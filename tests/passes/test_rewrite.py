from specc.passes.load import load_graph
from specc.passes.rewrite import rewrite
from tests.sharding import model


def test_a_rule_sees_only_its_operators_and_the_others_keep_up():
    graph = load_graph(model("g (float[2,3] x) => (float[2,3] y) { a = Neg(x) b = Relu(a) y = Neg(b) }"))
    seen = []

    def transposed(emit, node):
        seen.append((node.op, node.input().dims))
        return emit.op("Transpose", node.input().name)

    assert rewrite(graph, transposed, ops={"Neg"})
    assert seen == [("Neg", (2, 3)), ("Neg", (3, 2))]
