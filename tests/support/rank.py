"""A rank of `jobs.on_ranks`. It makes the calls in order, and writes each result as a JSON line.

Its jobs are many and tiny, so it does only once the work that would be the same for each.
"""

import gc
import json
import os
import pkgutil
import sys
import traceback

from safetune.cluster.environment import configure, importing_libraries, quieten
from safetune.cluster.launch import leave_outcome, start_as_child

ADAPTER_KEYS_OF_A_PROOF = {
    "method",
    "targets",
    "target_pattern",
    "exclude",
    "modules_to_save",
    "expert_r",
}


def skip_reports():
    """Charts take longer than these jobs do. The tests of the command draw them."""
    from safetune.jobs import train

    assert hasattr(train, "write_report")
    train.write_report = lambda runs, path: None


def remember_proofs():
    """Prove each model once for each set of the keys that the proof reads."""
    from safetune.proof.prove import may_use_layer_major
    from safetune.resolve import job

    prove = job.prove
    verdicts = {}

    def remembered(recipe, base, modality):
        inputs = [
            recipe.model.path,
            recipe.model.attn_implementation,
            recipe.memory.checkpointing,
            recipe.adapter.model_dump(include=ADAPTER_KEYS_OF_A_PROOF),
            recipe.adapter.positions_taken,
            recipe.train.micro_batch == "auto",
            may_use_layer_major(recipe),
            recipe.keys_for_images(),
            base.config.problem_type,
            modality.most_media,
        ]
        key = str(inputs)
        if key not in verdicts:
            verdicts[key] = prove(recipe, base, modality)
        return verdicts[key]

    job.prove = remembered


def remember_costs_of_blank_images():
    """Each job looks for its heaviest image, by processing blank ones of up to 16 megapixels."""
    from safetune.modalities.blank_images import BlankImages

    measure = BlankImages.cost
    costs = {}

    def remembered(self, size):
        key = self._processor.recipe.model.path, self._processor.settings, size
        if key not in costs:
            costs[key] = measure(self, size)
        return costs[key]

    BlankImages.cost = remembered


def main():
    request = start_as_child()
    sys.path += request["path"]
    configure()
    quieten()
    with importing_libraries():
        from support import cards, forks, jobs

        skip_reports()
        remember_proofs()
        remember_costs_of_blank_images()
    forks.stand_in_for_processes()  # for the plans of a rank that was not forked itself

    results_file = jobs.results_file(request["folder"], os.environ["RANK"])
    for name, *arguments in request["calls"]:
        modules_before = len(sys.modules)
        try:
            result = json.dumps(pkgutil.resolve_name(name)(*arguments))
            cards.check_for_races()
        except BaseException:
            leave_outcome({"error": traceback.format_exc(), "code": 1})
            os._exit(1)
        with results_file.open("a") as file:
            print(result, file=file)
        if len(sys.modules) > modules_before:
            # A job collects garbage three times, and need not walk through what was imported.
            gc.collect()
            gc.freeze()
        jobs.ranks_here().gather(None)
    sys.stdout.flush()
    os._exit(0)  # tearing the libraries down takes seconds


if __name__ == "__main__":
    main()
