"""What the command line prints for plans, rehearsals, scores, sweeps and the list of recipes."""

from safetune.cluster.gpus import Target
from safetune.errors import counted
from safetune.execution.plan import ExecutionPlan
from safetune.recipe.files import read_text, shipped_recipes
from safetune.recipe.load import load_recipe
from safetune.recipe.schema import Json, as_overrides
from safetune.results.scores import COUNTS, TITLES, rows_scored
from safetune.results.summary import GROUPS, places
from safetune.sizing.records import MIB, Plan, TeacherPlan

SWEEP_COLUMNS = {
    "step": "Steps",
    "loss": "Last loss",
    "base_eval_loss": "Base's eval loss",
    "best_eval_loss": "Best eval loss",
    "eval_accuracy": "Accuracy",
    "eval_reward_accuracy": "Reward accuracy",
    "peak_mib": "Peak MiB",
}


def print_plan(plan: Plan) -> None:
    """Print a plan's memory by part, whether it fits, its limits, its speed and its advice."""
    target = Target(**plan["target"])
    print(f"One rank of {target}, {plan['dtype']}, {_micro_batch(plan)} tokens at once\n")
    _print_sizes(plan["parts"])
    print("  " + "-" * 60)
    if target.gpu:
        allowance = "allowance: context, NCCL, fragmentation"
    else:
        allowance = "allowance: Python and libraries"
    _print_sizes(
        {
            f"peak, in {plan['phase']}": plan["peak_mib"],
            allowance: plan["allowance_mib"],
            "available": target.capacity_mib,
        }
    )

    if plan["fits"]:
        print(f"\nIt fits, with room for {plan['headroom_mib']:,} MiB more tensors.")
    else:
        print(f"\nIt does not fit, by {-plan['headroom_mib']:,} MiB.")
    if plan["chosen"]:
        print("Chosen for the room that there is:", as_overrides(plan["chosen"]))

    print()
    facts = {"Execution": ExecutionPlan.from_json(plan["execution"]).summary()}
    rows = counted(plan["global_batch"], "row")
    facts["Global batch"] = f"{rows} of up to {plan['length']:,} tokens"
    facts |= _memory_facts(plan, target) | _traffic_facts(plan) | _speed_facts(plan, target)
    if "teacher" in plan:
        facts |= _teacher_facts(plan["teacher"])
    for name, fact in facts.items():
        print(f"  {name:<23}{fact}")
    if plan["advice"]:
        print()
        print("\n".join(plan["advice"]))


def print_rehearsal(record: Json) -> None:
    """Print the peak of each phase of a rehearsal."""
    print(f"Tensor bytes. Device: {record['device']}\n")
    _print_sizes(record["phases"] | {"peak": record["peak_mib"]})
    if record["host_mib"]:
        _print_sizes({"in host memory, besides": record["host_mib"]})
    print(f"\nWritten to {record['folder']}/memory.json.")


def print_recipes() -> None:
    """Print each shipped recipe with its hardware and its first comment."""
    for path in shipped_recipes():
        hardware = load_recipe(path).hardware
        machine = f"{hardware.num_gpus} × {hardware.gpu}" if hardware.gpu else "any machine"
        first_comment = read_text(path).splitlines()[0].lstrip("# ")
        print(f"{path.stem:<28}{machine:<15}{first_comment}")


def print_scores(result: Json) -> None:
    """Print the figures of `eval`, beside the base's if it was measured."""
    prefix_by_title = {"Tuned": ""}
    if "base_eval_loss" in result:
        prefix_by_title = {"Base": "base_", "Tuned": ""}
    rows = [["", *prefix_by_title]]
    for name in result:
        if name.startswith("base_") or name in COUNTS:
            continue
        figures = [_cell(result.get(prefix + name)) for prefix in prefix_by_title.values()]
        rows.append([TITLES.get(name, name), *figures])
    _print_table(rows)
    print(rows_scored(result))


def print_sweep(records: list[Json]) -> None:
    """Print a sweep's runs in their order, and then why any failed."""
    finished = [record for record in records if "error" not in record]
    titles = dict(SWEEP_COLUMNS)
    for record in finished:  # the figure of `train.best_by`
        for key in record:
            if key.startswith("best_eval_"):
                titles.setdefault(key, f"Best {key.removeprefix('best_eval_')}")
    keys = [key for key in titles if any(key in record for record in finished)]
    groups = [record.get("group", "") for record in finished]

    rows = [["Run", *(titles[key] for key in keys)]]
    for place, record in zip(places(groups), finished, strict=True):
        shown = dict(record)
        if shown.get("peak_mib"):
            shown["peak_mib"] = round(shown["peak_mib"])
        rows.append([f"{place} {record['run']}", *(_cell(shown.get(key)) for key in keys)])
    _print_table(rows)
    if any(groups):
        print(GROUPS)
    for record in records:
        if "error" in record:
            cause = record["error"].strip().splitlines()[-1]
            print(f"{record['run']} failed: {cause}")


def _micro_batch(plan: Plan) -> str:
    """Return the largest micro-batch as rows × tokens, with any shorter row that fills it up."""
    text = f"{plan['micro_batch']} × {plan['length']:,}"
    rest = plan["micro_batch_tokens"] - plan["micro_batch"] * plan["length"]
    if rest > 0:
        text += f" + {rest:,}"
    return text


def _memory_facts(plan: Plan, target: Target) -> dict[str, str]:
    phases = ", ".join(f"{phase} {size:,.0f}" for phase, size in plan["phases"].items())
    facts = {
        "By phase, MiB": phases,
        "Largest micro-batch": str(plan["max_micro_batch"] or "none fits"),
        "Longest rows": f"{plan['max_length']:,} tokens" if plan["max_length"] else "none fit",
    }
    if target.gpu:
        facts["Fewest GPUs"] = str(plan["min_gpus"] or "no number is enough")
    facts["Host RAM a node"] = f"{plan['host_mib_per_node']:,} MiB"
    if plan["weight_cache_mib"]:
        facts["Disk for the cache"] = f"{plan['weight_cache_mib']:,.0f} MiB of converted weights"
    if plan["spill_mib_per_node"]:
        facts["Disk for activations"] = f"{plan['spill_mib_per_node']:,.0f} MiB a node"
    facts["A checkpoint"] = f"{plan['checkpoint_mib']:,.0f} MiB"
    return facts


def _traffic_facts(plan: Plan) -> dict[str, str]:
    """Return what a rank sends and copies in a step, if anything."""
    facts = {}
    if plan["sent_mib_per_step"]:
        collectives = counted(plan["collectives_per_step"], "collective")
        facts["A rank sends a step"] = f"{plan['sent_mib_per_step']:,.0f} MiB in {collectives}"
    if plan["sent_across_nodes_mib_per_step"]:
        facts["Of that, across nodes"] = f"{plan['sent_across_nodes_mib_per_step']:,.0f} MiB"
    if plan["copied_mib_per_step"]:
        facts["Host copies a step"] = f"{plan['copied_mib_per_step']:,.0f} MiB a rank"
    if plan["read_mib_per_step"]:
        facts["Disk reads a step"] = f"{plan['read_mib_per_step']:,.0f} MiB of weights a rank"
    if plan["spilled_mib_per_step"]:
        written_mib = plan["spilled_mib_per_step"] / 2
        facts["Disk writes a step"] = f"{written_mib:,.0f} MiB of activations a rank, and read back"
    return facts


def _speed_facts(plan: Plan, target: Target) -> dict[str, str]:
    speed = f"{plan['tokens_per_second']:,.0f} tokens a second"
    if target.ranks > 1:
        speed += ", all ranks together"
    facts = {"Speed, estimated": speed}

    # These parts add up to the step, which the busy times in `seconds_by_part` do not.
    parts = {name: plan["seconds_by_part"][name] for name in ("arithmetic", "memory")}
    for name, waiting in plan["exposed_seconds"].items():
        parts[f"waiting for the {name}"] = waiting
    shown = [f"{name} {time:,.2f}" for name, time in parts.items() if round(time, 2)]
    seconds = plan["seconds_per_step"]
    facts["A step, estimated"] = f"{seconds:,.2f} s, bound by the {plan['bound_by']}"
    if shown:
        facts["Of that, seconds"] = ", ".join(shown)

    if plan["sampling_seconds_per_step"]:
        facts["Sampling"] = f"{plan['sampling_seconds_per_step']:,.2f} s of the step"

    if plan["hours_per_run"] is None:
        facts["A run, estimated"] = f"{1000 * seconds / 3600:,.1f} hours for each 1,000 steps"
    else:
        facts["A run, estimated"] = f"{plan['hours_per_run']:,.2f} hours"
    rates = [f"{key}={rate:g}" for key, rate in plan["rates"].items() if _is_used(key, plan)]
    facts["Assumed, in hardware"] = " ".join(rates)
    return facts


def _teacher_facts(teacher: TeacherPlan) -> dict[str, str]:
    peaks = f"teacher {teacher['peak_mib']:,.0f}, training {teacher['training_peak_mib']:,.0f}"
    speed = f"{teacher['tokens_per_second']:,.0f} tokens a second"
    if teacher["hours"] is not None:
        speed += f", up to {teacher['hours']:,.2f} of the run's hours"
    facts = {"Peaks, MiB": peaks, "Teacher, estimated": speed}
    if teacher["store_bytes_per_token"]:
        million_mib = 1e6 * teacher["store_bytes_per_token"] / MIB
        disk = f"{million_mib:,.0f} MiB a node for each million supervised tokens"
        if teacher["store_mib"]:
            disk += f", up to {teacher['store_mib']:,.0f} MiB"
        facts["Disk for its results"] = disk
    if teacher["weight_cache_mib"]:
        facts["Disk for its weights"] = f"{teacher['weight_cache_mib']:,.0f} MiB, converted"
    return facts


def _is_used(rate: str, plan: Plan) -> bool:
    """Return whether anything in the plan's step goes at this rate."""
    across_nodes_mib = plan["sent_across_nodes_mib_per_step"]
    mib_by_rate = {
        "link_gb_per_s": plan["sent_mib_per_step"] - across_nodes_mib,
        "network_gb_per_s": across_nodes_mib,
        "offload_gb_per_s": plan["offloaded_mib"],
        "disk_gb_per_s": plan["read_mib_per_step"],
    }
    return rate not in mib_by_rate or mib_by_rate[rate] > 0


def _print_sizes(mib_by_name: dict[str, float]) -> None:
    for name, size in mib_by_name.items():
        print(f"  {name:<46}{size:>10,.0f} MiB")


def _print_table(rows: list[list[str]]) -> None:
    """The first column is aligned left, and the others right."""
    first_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *others in rows:
        cells = [cell.rjust(width) for cell, width in zip(others, widths, strict=True)]
        print(first.ljust(first_width), *cells, sep="  ")


def _cell(value: object) -> str:
    if value is None:
        return "–"
    if isinstance(value, float):
        return f"{value:.4f}"
    return str(value)
