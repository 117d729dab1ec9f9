"""Prints the tables of docs/performance.md. It needs a Hopper GPU and a CUDA build of torch."""

import argparse
import json
from functools import partial
from pathlib import Path

import torch

from benchmarks import (
    attention,
    attention_variants,
    decode_step,
    experts,
    gemm,
    gemm_draws,
    generation,
    host,
    layer,
    maps,
    model_ops,
    models,
    ordinary,
    ordinary_draws,
    products,
    projections,
    quantised,
    quantised_experts,
    quantised_layer,
    sampling,
    scan,
    serving,
    startup,
    survey,
    webgpu,
)

SUITES = {
    "gemm": gemm.rows,
    "gemm-rows": gemm.row_sweep,
    "gemm-draws": gemm_draws.rows,
    "products": products.rows,
    "projections": projections.rows,
    "fp8": quantised.fp8_rows,
    "int4": quantised.int4_rows,
    "int4-rows": quantised.row_sweep,
    "formats": quantised.format_rows,
    "quantised-experts": quantised_experts.expert_rows,
    "attention": attention.rows,
    "attention-kinds": attention.kind_rows,
    "attention-variants": attention_variants.rows,
    "serving": serving.rows,
    "scan": scan.large_rows,
    "scan-draws": scan.drawn_rows,
    "small-scans": scan.small_rows,
    "sampling": sampling.rows,
    "maps": maps.rows,
    "ordinary": ordinary.rows,
    "ordinary-draws": ordinary_draws.rows,
    "windows": model_ops.window_rows,
    "scatters": model_ops.scatter_rows,
    "survey": survey.rows,
    "layer": layer.rows,
    "quantised-layer": quantised_layer.rows,
    "experts": experts.rows,
    "decode-step": decode_step.rows,
    "models": models.rows,
    "generation": generation.rows,
    "webgpu": webgpu.rows,
    "webgpu-quantised": webgpu.quantised_rows,
    "loop": startup.loop_rows,
    "startup": startup.start_rows,
    "compile": host.compile_rows,
    "calls": host.call_rows,
}


def _cell(heading: str, value: object) -> str:
    """Formats a table cell. A ratio, which has "over" in its heading, gets two decimals."""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2f}" if " over " in heading else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {', '.join(SUITES)}; default: all")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the figures")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw gemm-rows, and int4-rows beside it")
    parser.add_argument("--seed", type=int, default=0, help="of survey, and of the suites that end in -draws")
    parser.add_argument("--draws", type=int, default=200, help="the number of their cases")
    options = parser.parse_args()
    for name in set(options.suites) - SUITES.keys():
        parser.error(f"unknown suite '{name}'")
    if not torch.cuda.is_available():
        parser.error("there is no GPU, or torch was built without CUDA")

    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}; times in microseconds")
    tables: dict[str, list[dict[str, object]]] = {}
    drawn = (name for name in SUITES if name == "survey" or name.endswith("-draws"))
    suites = SUITES | {name: partial(SUITES[name], options.seed, options.draws) for name in drawn}
    for name in options.suites or SUITES:
        for row in suites[name]():
            if not tables.setdefault(name, []):
                print(f"\n| {' | '.join(row)} |\n|---{'|--:' * (len(row) - 1)}|")
            tables[name].append(row)
            print(f"| {' | '.join(_cell(*item) for item in row.items())} |", flush=True)
            torch.cuda.empty_cache()
    if options.json:
        options.json.write_text(json.dumps({"card": card, **tables}, indent=1))
    if options.plot and "gemm-rows" in tables:
        from benchmarks.plot import plot_rows

        plot_rows(tables["gemm-rows"], card, options.plot)
    if options.plot and "int4-rows" in tables:
        from benchmarks.plot import plot_int4_rows

        plot_int4_rows(tables["int4-rows"], card, options.plot.with_stem("int4_rows"))


if __name__ == "__main__":
    main()
