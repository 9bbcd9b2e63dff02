"""What `safetune train` prints before its first step and after its last."""

from datetime import timedelta

from safetune.cluster.device import is_gpu
from safetune.cluster.gpus import Target
from safetune.cluster.ranks import Ranks
from safetune.cluster.topology import tell
from safetune.data.batches import total_steps
from safetune.errors import counted
from safetune.export.card import how_to_use
from safetune.jobs.check import Checked
from safetune.recipe.best_by import Criterion
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Json, Recipe, as_overrides
from safetune.results.report_sections import CUT
from safetune.run import EVALUATIONS, Run
from safetune.sizing.records import Plan
from safetune.sizing.timing import StepCost, mean_step_timing


def announce_start(checked: Checked, ranks: Ranks) -> None:
    """Say what is trained, where and how, and what it is expected to cost."""
    recipe = checked.job.recipe
    plan = checked.plan
    row_count = len(checked.data.train)
    steps = total_steps(recipe, row_count)

    devices = counted(ranks.size, "GPU" if is_gpu(ranks.device) else "CPU rank")
    unit = "pairs" if recipe.objective.sequences > 1 else "sequences"
    if recipe.objective.samples_answers:
        unit = "prompts"
    size = f"{row_count:,} {unit}"
    if checked.data.stream:
        size = f"{steps * recipe.train.global_batch:,} streamed {unit}"
    headline = (
        f"Training {recipe.model.path} in {recipe.model.dtype} on {devices}: "
        f"{size}, {counted(steps, 'step')}."
    )
    if plan:
        headline += f" Planned peak: {plan['peak_mib']:,.0f} MiB a rank."
    tell(headline)
    tell(f"Execution: {checked.job.execution.summary()}.")
    if plan:
        _announce_choice(recipe, plan)
        _announce_time(checked, plan, steps)
    if plan and "teacher" in plan:
        tell(
            f"The teacher is planned to peak at {plan['teacher']['peak_mib']:,.0f} MiB a rank, at "
            f"an estimated {plan['teacher']['tokens_per_second']:,.0f} tokens a second."
        )

    global_batch = recipe.train.global_batch
    if recipe.samples_per_step * recipe.zero.sequence_parallel < ranks.size:
        tell(
            f"train.global_batch is {global_batch}, too small to fill {ranks.size} ranks: "
            "the others idle. zero.sequence_parallel lets several share a long row."
        )
    if recipe.adapter.dropout and recipe.objective.without_dropout:
        tell(
            "The adapter's dropout is off, as the model's is. "
            "objective.disable_dropout=false keeps both."
        )
    if recipe.federated:
        tell("The federated clients are simulated: they train one after another on this cluster.")


def announce_result(checked: Checked, run: Run, peak_mib: float) -> None:
    """Say where the result is and how to use it, and show the samples before and after."""
    recipe = checked.job.recipe
    state = checked.state
    result = run.result(recipe)
    evaluations = run.read(EVALUATIONS)
    result_step = evaluations.get("result_step", state.step)

    if recipe.memory.meter:
        print(f"\nDone. A rank peaked at {peak_mib:,.0f} MiB. The result is in {result}.")
    else:
        print(f"\nDone. The result is in {result}.")
    at_its_best = _describe(recipe.criterion, recipe.criterion.as_loss(state.best_loss))
    if state.ends_on_best(recipe.train.patience):
        print(f"It is that of the best evaluation: step {result_step:,}, {at_its_best}.")
    elif state.stale_evaluations and state.best_loss is not None:
        print(f"An earlier evaluation was better, {at_its_best}: {run.folder / 'best'}.")
    print(how_to_use(recipe, result, checked.job.modality))

    for prompt in recipe.samples:
        shown = prompt.strip() if isinstance(prompt, str) else prompt
        print(f"\nPrompt: {shown!r}")
        answers = [
            answer for answer in evaluations.get("samples", ()) if answer["prompt"] == prompt
        ]
        by_step = {answer["step"]: answer for answer in answers}
        _print_answer("Before:", by_step.get(0))
        _print_answer("After:", by_step.get(result_step))


def _describe(criterion: Criterion, value: float) -> str:
    if criterion.name == "loss":
        return f"at a loss of {value:.4f}"
    return f"with {criterion.name} at {value:.4f}"


def _announce_choice(recipe: Recipe, plan: Plan) -> None:
    chosen = as_overrides(plan["chosen"])
    if recipe.memory.has_limit:
        tell(f"For memory.budget={recipe.memory.budget}, chose {chosen}.")
    elif plan["chosen"] and recipe.memory.budget == LEAN:
        tell(f"So that it fits, chose {chosen}.")
    elif plan["chosen"]:
        tell(f"For speed, chose {chosen}. memory.budget={LEAN} takes less memory.")


def _announce_time(checked: Checked, plan: Plan, steps: int) -> None:
    """Say how long the run should take on the rows that it has, which a plan does not know."""
    job = checked.job
    lengths = checked.data.train.lengths
    cost = StepCost.from_json(plan["step_cost"])
    target = Target(**plan["target"])
    timing = mean_step_timing(cost, job.execution.batching, target, job.recipe, lengths)
    run_time = timedelta(seconds=round(steps * timing.seconds + job.execution.compile_seconds))
    rows = f"rows of {lengths.mean():,.0f} tokens on average"
    if job.recipe.objective.samples_answers:
        rows += f", with completions of {job.recipe.objective.max_new_tokens:,}"
    if job.recipe.objective.has_server:
        rows += " and without the server's time"
    tell(
        f"Estimated for {rows}: "
        f"{timing.seconds:,.2f} s a step, {run_time} in all, bound by the {timing.bound_by}."
    )


def _print_answer(label: str, answer: Json | None) -> None:
    if answer is None:
        return
    line = f"{label:<8}{answer['answer']!r}"
    if answer.get("answer_cut"):
        line += CUT
    print(line)
