"""Recurrent layers and signal transforms, which run along time: the batch passes through."""

from specc.errors import UnsupportedError
from specc.ir.graph import Node
from specc.rules.notation import dims, loops
from specc.rules.registry import rule_for
from specc.rules.rule import Rule


@rule_for("GRU LSTM RNN")
def recurrent(node: Node) -> Rule:
    steps, state, states = ("b _ _", "b _ _", "b _ _ _") if node.parameter("layout") else ("_ b _", "_ b _", "_ _ b _")
    return loops(node, f"{steps}, _ _ _, _ _ _, _ _, b, {state}, {state}, _ _ -> {states}, {state}, {state}")


@rule_for("ReverseSequence")
def reverse_sequence(node: Node) -> Rule:
    time, batch = node.parameter("time_axis", 0), node.parameter("batch_axis", 1)
    return loops(node, f"..., d{batch} -> ...", whole=[f"d{time}"])


@rule_for("DFT")
def fourier(node: Node) -> Rule:
    if (rank := node.input().rank) < 2:
        raise UnsupportedError
    words = dims(rank, {node.axis(-2 if node.opset >= 20 else 1): "_", rank - 1: "_"})
    return loops(node, f"{words}, -, - -> {words}")


@rule_for("STFT")
def short_time_fourier(node: Node) -> Rule:
    return loops(node, f"b{' _' * (node.input().rank - 1)}, -, -, - -> b _ _ _")
