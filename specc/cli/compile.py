"""Write a bundle: one ONNX graph for each rank, with its share of the weights."""

import argparse
import gc

from specc.cli.options import add_emit_spec, add_json, add_model, add_plan, add_tokenizer, plan_options, print_result


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the bundle's folder")
    parser.add_argument("--verify", action="store_true", help="then run it and compare it with the model")
    parser.add_argument("--inputs", metavar="X.npz", help="for --verify (default: made from the model)")
    add_tokenizer(parser, "the one beside the model")
    add_plan(parser)
    add_emit_spec(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.owns_process and not args.verify:
        gc.disable()  # the graph and the plan are needed until the process ends, so a collection would free nothing
    from specc.api.compile import compile

    done = compile(
        args.model,
        args.output,
        verify=args.verify,
        inputs=args.inputs,
        emit_spec=args.emit_spec,
        tokenizer=args.tokenizer,
        **plan_options(args),
    )
    plan, verified = done.plan, done.verification
    print_result(
        args,
        lambda: {"bundle": args.output, "verification": verified and verified.as_dict(), **plan.as_dict()},
        lambda: f"{plan}\n{'bundle':<12} {args.output}" + (f"\n{'proof':<12} {verified}" if verified else ""),
    )
