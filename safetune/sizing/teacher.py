"""The part of a plan that is the teacher's: where its weights are, its memory and its time."""

import math
from dataclasses import replace

from safetune.cluster.gpus import PROCESS_MIB
from safetune.cluster.ranks import ALONE
from safetune.data.batches import total_steps
from safetune.objectives.distill import Distill
from safetune.recipe.memory import LEAN
from safetune.recipe.schema import Changes
from safetune.resolve.teacher import teacher_to_run
from safetune.resolve.teacher_recipe import teacher_layout
from safetune.sizing.blank import work_of_teacher
from safetune.sizing.estimator import Estimator
from safetune.sizing.fastest import DEFAULT_SHARE_OF_MEMORY, DEFAULT_SLOWDOWN
from safetune.sizing.records import MIB, Plan, TeacherPlan
from safetune.sizing.search import MARGIN, PINNED_OVERHEAD, Search
from safetune.sizing.timing import step_timing

PLACES = (False, True, "disk")  # the values of `zero.offload_teacher`, from the fastest on


class TeacherSearch:
    """Tries layouts for a job's teacher. Each method takes changes to the student's recipe."""

    def __init__(self, student: Search) -> None:
        self.student = student
        self.recipe = student.recipe
        self.target = student.target
        self.is_beside = self.recipe.objective.samples_answers  # else it has a phase of its own
        teacher = teacher_to_run(student.job, ALONE)
        estimator = Estimator(
            student.estimator.cluster,
            student.estimator.gauge,
            length=min(student.estimator.length, teacher.positions),
            prompt_tokens=0,
            inference=work_of_teacher(student.job),
        )
        self.search = Search(teacher, self.target, estimator)
        self.search.room_mib = student.room_mib

    def choose_settings(self) -> Changes:
        """Return the fastest place that fits, and with memory to spare a larger micro-batch.

        A teacher that stays beside the student counts in the student's search from then on.
        """
        for place in self._places():
            fewest_tokens: Changes = {}
            if self._is_on_disk(place) and not self.recipe.memory.teacher_tokens:
                fewest_tokens = {"memory.teacher_tokens": self.search.estimator.length}
            if self._fits(place | fewest_tokens, margin=1):
                chosen = place | fewest_tokens | self._more_tokens(place, fewest_tokens)
                break
        else:
            chosen = {}
        self._put_beside_student(chosen)
        return chosen

    def add_to(self, plan: Plan, chosen: Changes) -> None:
        """Add the teacher to a plan of the student's training."""
        layout = self._layout(chosen)
        footprint = self.search.footprint(layout)
        length = self.search.estimator.length
        rows_at_once = self.search.job.changed(layout).recipe.train.global_batch
        tokens_per_second = rows_at_once * length / self.search.timing(layout).seconds
        # Like all of a plan, this takes every row to be the longest, and none to come twice.
        tokens = total_steps(self.recipe, 0) * self.recipe.samples_per_step * length
        bytes_per_token = 0
        objective = self.student.job.objective
        if isinstance(objective, Distill) and objective.table:
            bytes_per_token = objective.table.bytes_per_token

        plan["chosen"] |= chosen
        plan["teacher"] = TeacherPlan(
            peak_mib=round(footprint.peak_mib, 1),
            training_peak_mib=plan["peak_mib"],
            offloaded_mib=round(footprint.offloaded_mib, 1),
            weight_cache_mib=round(footprint.model.cached_bytes / MIB, 1),
            tokens_per_second=round(tokens_per_second, 1),
            store_bytes_per_token=bytes_per_token,
            hours=round(tokens / tokens_per_second / 3600, 3) if tokens else None,
            store_mib=round(tokens * bytes_per_token / MIB, 1) if tokens else None,
        )
        if not self.is_beside:
            self._add_phase(plan, layout)
        elif not plan["fits"]:
            plan["advice"].append(
                f"The teacher holds {footprint.resting.total / MIB:,.0f} MiB of that beside the "
                "student. A vLLM server as objective.teacher holds none."
            )

    def _add_phase(self, plan: Plan, layout: Changes) -> None:
        """Make the plan's peak, room and hours those of both phases."""
        footprint = self.search.footprint(layout)
        peak_mib = round(footprint.peak_mib, 1)
        headroom_mib = self.search.room_mib - self.search.peak_mib(layout)
        plan["phases"] = {"teacher": peak_mib} | plan["phases"]
        plan["headroom_mib"] = min(plan["headroom_mib"], round(headroom_mib))
        if plan["hours_per_run"]:
            hours = plan["hours_per_run"] + (plan["teacher"]["hours"] or 0)
            plan["hours_per_run"] = round(hours, 3)
        if self.target.gpu:
            host_mib = round(PROCESS_MIB["gpu"] + PINNED_OVERHEAD * footprint.offloaded_mib)
            ranks_on_node = min(self.target.ranks, self.target.per_node)
            plan["host_mib_per_rank"] = max(plan["host_mib_per_rank"], host_mib)
            plan["host_mib_per_node"] = max(plan["host_mib_per_node"], ranks_on_node * host_mib)
        if peak_mib > plan["peak_mib"]:
            plan["peak_mib"] = peak_mib
            plan["phase"] = "teacher"
            plan["parts"] = {name: round(mib, 1) for name, mib in footprint.parts_mib.items()}
            plan["allowance_mib"] = round(self.target.allowance_mib(peak_mib))
        if headroom_mib < 0:
            plan["fits"] = False
            plan["advice"].append(
                f"The teacher's pass does not fit: it peaks at {peak_mib:,.0f} MiB. Try "
                "objective.teacher_quantize=nf4, zero.offload_teacher=disk, or more GPUs."
            )

    def _fits(self, changes: Changes, margin: float) -> bool:
        if not self.is_beside:
            return self.search.fits(self._layout(changes), margin)
        self._put_beside_student(changes)
        return self.student.fits({}, margin)

    def _put_beside_student(self, changes: Changes) -> None:
        if not self.is_beside:
            return
        layout = self._layout(changes)
        footprint = self.search.footprint(layout)
        tokens = self.recipe.samples_per_step * self.search.estimator.length / self.target.ranks
        micro_batches = math.ceil(tokens / footprint.cost.worst_tokens)
        cost = replace(footprint.cost, update=footprint.cost.worst * micro_batches)
        self.student.estimator.beside = replace(footprint, cost=cost)

    def _layout(self, changes: Changes) -> Changes:
        return teacher_layout(self.recipe.changed(changes), self.target.ranks)

    def _is_on_disk(self, changes: Changes) -> bool:
        return self.recipe.changed(changes).zero.teacher_place == "disk"

    def _places(self) -> list[Changes]:
        """Return the recipe's place and, unless that is set, the slower ones."""
        zero = self.recipe.zero
        places: list[Changes] = [{}]
        if zero.offload_teacher is not None:
            return places
        for place in PLACES[PLACES.index(zero.teacher_place) + 1 :]:
            if place == "disk" or self.target.gpu:  # on a CPU the host is the device
                places.append({"zero.offload_teacher": place})
        return places

    def _more_tokens(self, place: Changes, fewest_tokens: Changes) -> Changes:
        """Return the smallest micro-batch that is nearly the fastest, or the largest to fit."""
        memory = self.recipe.memory
        is_lean = memory.budget == LEAN and not self._is_on_disk(place)
        if memory.teacher_tokens or is_lean:
            return {}
        smallest = self.search.job.changed(self._layout(place | fewest_tokens))
        cost = self.search.estimator.footprint(smallest).cost
        length = self.search.estimator.length
        global_batch = smallest.recipe.train.global_batch
        most_rows = math.ceil(global_batch / self.target.ranks)

        def seconds(changes: Changes) -> float:
            batching = self.search.batching(self._layout(place | changes))
            return step_timing(cost, batching, self.target, [length] * global_batch).seconds

        sizes = [fewest_tokens]
        rows = 1
        while rows < most_rows:
            rows = min(2 * rows, most_rows)
            sizes.append({"memory.teacher_tokens": rows * length})
        limit = DEFAULT_SLOWDOWN * min(map(seconds, sizes))
        wanted = next(index for index, size in enumerate(sizes) if seconds(size) <= limit)
        margin = MARGIN if memory.has_limit else DEFAULT_SHARE_OF_MEMORY
        for size in reversed(sizes[1 : wanted + 1]):
            if self._fits(place | size, margin):
                return size
        return {}
