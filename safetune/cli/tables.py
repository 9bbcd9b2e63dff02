"""What the command line prints for plans, rehearsals and the list of recipes."""

from safetune.cluster.gpus import Target
from safetune.recipe.files import read_text, shipped_recipes
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Json, as_overrides
from safetune.results.scores import COUNTS, TITLES, rows_scored
from safetune.results.summary import GROUPS, places
from safetune.sizing.records import Plan


def _sizes(rows: dict[str, float]) -> None:
    for name, size in rows.items():
        print(f"  {name:<46}{size:>10,.0f} MiB")


def _time(plan: Plan) -> dict[str, str]:
    each, hours, nodes = (
        plan["seconds_per_step"],
        plan["hours_per_run"],
        plan["sent_across_nodes_mib_per_step"],
    )
    parts = ", ".join(f"{part} {seconds:,.2f}" for part, seconds in plan["seconds_by_part"].items())
    return ({"Of that, across nodes": f"{nodes:,.0f} MiB"} if nodes else {}) | {
        "Operations a step": f"{plan['operations_per_step']:,}",
        "A step, estimated": f"{each:,.2f} s, bound by the {plan['bound_by']} ({parts})",
        "A run, estimated": f"{each / 3.6:,.1f} hours for each 1,000 steps"
        if hours is None
        else f"{hours:,.2f} hours",
        "Assumed, in hardware": " ".join(f"{key}={rate:g}" for key, rate in plan["rates"].items()),
    }


def print_plan(plan: Plan) -> None:
    target = Target(**plan["target"])
    rest = plan["micro_batch_tokens"] - plan["micro_batch"] * plan["length"]
    tokens = f"{plan['micro_batch']} × {plan['length']:,}" + (f" + {rest:,}" if rest > 0 else "")
    print(f"One rank of {target}, {plan['dtype']}, {tokens} tokens at once\n")
    _sizes(plan["parts"])
    print("  " + "-" * 60)
    extra = (
        "allowance: context, NCCL, fragmentation"
        if target.gpu
        else "allowance: Python and libraries"
    )
    _sizes({f"peak, in {plan['phase']}": plan["peak_mib"], extra: plan["allowance_mib"]})
    _sizes({"available": target.capacity_mib})
    room = plan["headroom_mib"]
    verdict = (
        f"fits, with room for {room:,} MiB more tensors"
        if plan["fits"]
        else f"does not fit, by {-room:,} MiB"
    )
    print(f"\nIt {verdict}.")
    if plan["chosen"]:
        print("Chosen for the room that there is:", as_overrides(plan["chosen"]))
    facts = {
        "By phase, MiB": ", ".join(
            f"{phase} {size:,.0f}" for phase, size in plan["phases"].items()
        ),
        "Largest micro-batch": plan["max_micro_batch"] or "none fits",
        "Longest rows": f"{plan['max_length']:,} tokens" if plan["max_length"] else "none fit",
        **({"Fewest GPUs": plan["min_gpus"] or "no number is enough"} if target.gpu else {}),
        "Host RAM a node": f"{plan['host_mib_per_node']:,} MiB",
        "A checkpoint": f"{plan['checkpoint_mib']:,.0f} MiB",
        "A rank sends a step": f"{plan['sent_mib_per_step']:,.0f} MiB in {plan['collectives_per_step']:,} collectives",
        **_time(plan),
    }
    print()
    for name, fact in facts.items():
        print(f"  {name:<23}{fact}")
    for advice in plan["advice"]:
        print(f"\n{advice}" if advice is plan["advice"][0] else advice)


def print_rehearsal(record: Json) -> None:
    print(f"Tensor bytes. Device: {record['device']}\n")
    _sizes(record["phases"] | {"peak": record["peak_mib"]})
    if record["host_mib"]:
        _sizes({"in host memory, besides": record["host_mib"]})
    print(f"\nWritten to {record['folder']}/memory.json.")


def print_recipes() -> None:
    for path in shipped_recipes():
        hardware = load_recipe(path).hardware
        where = f"{hardware.num_gpus} × {hardware.gpu}" if hardware.gpu else "any machine"
        print(f"{path.stem:<28}{where:<15}{read_text(path).partition(chr(10))[0].lstrip('# ')}")


def _columns(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        print(
            first.ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)),
            sep="  ",
        )


def _cell(value: object) -> str:
    return "–" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def print_scores(result: Json) -> None:
    sides = {"Base": "base_", "Tuned": ""} if "base_eval_loss" in result else {"Tuned": ""}
    names = [name for name in result if not name.startswith("base_") and name not in COUNTS]
    rows = [
        [TITLES.get(name, name), *(_cell(result.get(side + name)) for side in sides.values())]
        for name in names
    ]
    _columns([["", *sides], *rows])
    print(rows_scored(result))


def print_sweep(records: list[Json]) -> None:
    done = [record for record in records if "error" not in record]
    titles = {
        "step": "Steps",
        "loss": "Last loss",
        "base_eval_loss": "Base's eval loss",
        "best_eval_loss": "Best eval loss",
    }
    titles |= {
        "eval_accuracy": "Accuracy",
        "eval_reward_accuracy": "Reward accuracy",
        "peak_mib": "Peak MiB",
    }
    titles = {key: title for key, title in titles.items() if any(key in record for record in done)}
    groups = [record.get("group", "") for record in done]
    rows = [
        [
            f"{place} {record['run']}",
            *(
                _cell(round(v) if key == "peak_mib" and v else v)
                for key in titles
                for v in [record.get(key)]
            ),
        ]
        for place, record in zip(places(groups), done, strict=True)
    ]
    _columns([["Run", *titles.values()], *rows])
    if any(groups):
        print(GROUPS)
    for record in records[len(done) :]:
        print(f"{record['run']} failed: {record['error'].strip().splitlines()[-1]}")
