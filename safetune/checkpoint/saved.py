"""Opens what a run has saved, for `eval`, `generate`, `merge` and `gguf`."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from safetune.checkpoint.base_check import check_same_base
from safetune.checkpoint.files import CHECKPOINT_FILES, Identity, load_weights, read_state
from safetune.checkpoint.identity import changed_weights, describe_changed_data, start_identity
from safetune.checkpoint.resume import read_data_of
from safetune.cluster.ranks import ALONE, Ranks, target_of
from safetune.cluster.topology import tell
from safetune.data.corpus import Corpus, TrainingSummary
from safetune.data.templates import own_template
from safetune.data.tokenizer import has_tokenizer, open_tokenizer
from safetune.disk import read_json
from safetune.errors import UserError
from safetune.memory.exhaustion import explain_inference, explaining_out_of_memory
from safetune.memory.meter import meter_for
from safetune.model.adapters.tensors import adapted_paths
from safetune.model.weights.files import open_file
from safetune.recipe.adapter_folder import HAS_REASONING, SETTINGS_FILE
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.schema import Changes, Json, Recipe
from safetune.recipe.versions import Rules, rules_of
from safetune.resolve.inputs import read_data
from safetune.resolve.job import Job, resolve
from safetune.run import Run, is_checkpoint, open_run
from safetune.training.tuner import Tuner
from safetune.zero.state import WEIGHT

HASH_BYTES = 8  # of a trained prompt
GIVE_UNSEEN_ROWS = "Give data.eval=FILE with rows that it never saw."


def with_targets_of(job: Job, checkpoint: Path, ranks: Ranks) -> Job:
    """Return the job with its adapters on exactly the layers that the checkpoint has them on."""
    file = checkpoint / CHECKPOINT_FILES[WEIGHT]
    paths = ranks.first_only(lambda: sorted(adapted_paths(open_file(file))))
    return replace(job, base=replace(job.base, adapted=frozenset(paths)))


class SavedRun:
    """A run's result, its best/ or one of its checkpoints, or a lone adapter or model.

    Every rank makes the same calls, and only the first reads the run's records.
    """

    def __init__(self, recipe: Recipe, checkpoint: str | Path | None, ranks: Ranks) -> None:
        """`recipe` has the user's overrides. Without a `checkpoint`, it names the result itself."""
        self.folder = Path(checkpoint or recipe.adapter.init_from or recipe.model.path)
        self.checkpoint = checkpoint
        self.ranks = ranks
        self.run: Run | None = None  # stays None for a folder that is in no run
        with suppress(UserError):
            self.run = open_run(self.folder)[0]
        self.identity, run_recipe = ranks.first_only(lambda: self._read_records(recipe))
        self.run_recipe = Recipe.model_validate(run_recipe)  # as the run trained with it

        self.job = self._resolve(recipe)
        if is_checkpoint(self.folder) or recipe.adapter.method != "none":
            ranks.first_only(lambda: check_same_base(self.job.recipe, self.identity, self.folder))

    @property
    def is_lone_model(self) -> bool:
        """Whether this is a whole model that is in no run, such as a merged one."""
        has_adapter = self.checkpoint or self.job.recipe.adapter.init_from
        return not has_adapter and self.run_recipe.adapter.method != "none"

    def as_trained(self) -> Job:
        """Return the job with the tokenizer and the chat template that training used."""
        job = self.job
        if not (self.run or has_tokenizer(self.folder)):
            job.tokenizer.chat_template = own_template(job.tokenizer)
            return job
        if not is_checkpoint(self.folder):
            tokenizer = open_tokenizer(str(self.folder), job.recipe.model.trust_remote_code)
            tokenizer.chat_template = own_template(tokenizer)
            return replace(job, tokenizer=tokenizer)

        job = replace(job, tokenizer=copy.deepcopy(job.tokenizer))
        if "template" in self.identity:
            job.tokenizer.chat_template = self.identity["template"]
        else:  # the oldest checkpoints did not record it, and reading the data installs it
            read_data(replace(job, recipe=self._with_run_data()), self.ranks.first)
        return job

    def as_base(self, trained: Job | None = None) -> Job:
        """Return the job of the untrained model, with the tokens that training used."""
        self._refuse_a_lone_model("--base")
        trained = trained or self.as_trained()
        if trained.recipe.objective.has_head:
            raise UserError(
                "--base: a reward model's or classifier's head is new, so its base gives no scores."
            )
        # A new LoRA changes nothing, and is the least that an engine can be built on.
        changes: Changes = {"adapter": {"r": 1}, "federated": None}
        if not self.run_recipe.model.pretrained:
            changes["adapter"] = self.run_recipe.adapter.model_dump()
        if self.run_recipe.adapter.method == "none":
            changes["model"] = self.run_recipe.model.model_dump()
        job = resolve(trained.recipe.changed(changes), target_of(self.ranks))
        job = replace(
            job, tokenizer=trained.tokenizer, rules=trained.rules, trained=trained.trained
        )
        return job.with_media(trained.modality.most_media)

    def at_start(self) -> Job:
        """Return the job with the weights that the run began with, which are its reference."""
        self._refuse_a_lone_model(f"objective.kind: {self.job.recipe.objective.kind}")
        changes: Changes = {"adapter": self.run_recipe.adapter.model_dump()}
        if self.run_recipe.adapter.method == "none" and not is_checkpoint(self.folder):
            changes["model"] = self.run_recipe.model.model_dump()
        job = resolve(self.job.recipe.changed(changes), target_of(self.ranks))

        differences = self.ranks.first_only(
            lambda: changed_weights(self.identity, start_identity(job.recipe))
        )
        if differences:
            heading = f"The reference of {self.folder} has changed. Put it back. It differs in:"
            raise UserError("\n".join([heading, *differences]))
        return job

    @contextmanager
    def loaded(self, job: Job, tuned: bool = True) -> Iterator[Tuner]:
        """Load the job's model, and with `tuned` the checkpoint's weights too.

        Running out of memory inside the block becomes an error that says what to change.
        """
        job = job.proven(self.ranks)
        meter = meter_for(job.recipe.memory, self.ranks.device)
        message_for = partial(explain_inference, job.recipe, self.ranks.rank)
        # The stack is outermost, so that the model is freed only after its memory is read.
        with ExitStack() as stack, explaining_out_of_memory(meter, message_for):
            tuner = stack.enter_context(closing(Tuner(job, self.ranks, meter)))
            if tuned and self.checkpoint:
                load_weights(tuner, Path(self.checkpoint, CHECKPOINT_FILES[WEIGHT]))
            yield tuner

    def held_out(self) -> tuple[Job, Corpus]:
        """Return the rows of `data.eval`, and the job that reads them."""
        recipe = self.job.recipe
        keeps_template = recipe.data.template == self.run_recipe.data.template
        job = self.as_trained() if keeps_template else self.job

        is_fraction = isinstance(recipe.data.eval, float)
        is_run_eval = recipe.value("data.eval") == self.run_recipe.value("data.eval")
        is_new_file = not (is_fraction or is_run_eval)
        if is_new_file:  # the oldest rules refuse no row, since a run had to keep those that it had
            job = replace(job, rules=max(job.rules, Rules.VERSION_1))
        if not is_fraction:  # a fraction comes with the training rows themselves
            job = replace(
                job, trained=replace(job.trained, prompts=self._trained_prompts(is_new_file))
            )

        data = read_data(
            job,
            self.ranks.first,
            keep_template=keeps_template,
            only_eval=not is_fraction,
            new_files=is_new_file,
        )
        assert data.eval is not None
        job = job.with_media(data.most_media)
        if is_fraction:
            self._check_never_trained_on(data.eval, job if keeps_template else self.as_trained())
        return job, data.eval

    def _refuse_a_lone_model(self, option: str) -> None:
        if self.is_lone_model:
            raise UserError(
                f"{option} needs the model from before training, and {self.folder} is a whole "
                "model that no longer has it. Give the run."
            )

    def _check_never_trained_on(self, rows: Corpus, trained: Job) -> None:
        """A held-out fraction is drawn again, so the data must be what it was."""
        if not isinstance(self.run_recipe.data.eval, float):
            raise UserError(
                f"data.eval={self.job.recipe.data.eval} would draw rows that {self.folder} was "
                f"trained on. {GIVE_UNSEEN_ROWS}"
            )
        job = replace(trained, recipe=self._with_run_data())
        read = partial(read_data, job, self.ranks.first, keep_template=True)
        if self.identity:
            run_data, is_same_data = read_data_of(self.identity, read)
            if not is_same_data:
                raise UserError(
                    f"data.train is not what {self.folder} was trained on, so its held-out rows "
                    "cannot be drawn again. It differs in "
                    f"{describe_changed_data(self.identity, run_data.counts)}. "
                    f"Put the data back. Or: {GIVE_UNSEEN_ROWS}"
                )
        else:
            run_data = read()

        overlap = rows.places() & run_data.train.places()
        if overlap:
            raise UserError(
                f"With these settings, {len(overlap):,} of the rows drawn were trained on. "
                f"{GIVE_UNSEEN_ROWS}"
            )

    def _read_records(self, recipe: Recipe) -> tuple[Identity, Json]:
        """Return what the run recorded of itself, and its recipe."""
        if self.run is None:
            without_run = recipe.changed({"adapter": {}, "data.eval": None})
            has_reasoning = read_json(self.folder / SETTINGS_FILE).get(HAS_REASONING) is not False
            lone = Identity(version=Rules.CURRENT.value, has_reasoning=has_reasoning)
            return lone, without_run.model_dump()

        records: list = []
        if is_checkpoint(self.folder):
            records.append(read_state(self.folder))
        else:
            records.append(self.run.read("identity.json"))
        # The oldest runs have no identity.json.
        records += [Run(folder).read("state.json") for folder in self.run.checkpoints()]
        identity = next((record for record in records if "settings" in record), Identity())
        return identity, load_stored_recipe(self.run.folder / "recipe.yaml").model_dump()

    def _resolve(self, recipe: Recipe) -> Job:
        """Resolve the recipe for these ranks, with what the run's data and weights dictate."""
        target = target_of(self.ranks)
        context_parallel_size = recipe.zero.sequence_parallel
        if context_parallel_size == self.run_recipe.zero.sequence_parallel:
            # The user has not set it, and the run may have had other ranks.
            divisor = math.gcd(context_parallel_size, self.ranks.size)
            recipe = recipe.changed({"zero.sequence_parallel": divisor})
        job = resolve(recipe, target)

        is_from_elsewhere = self.ranks.from_first(self.run is None)
        if is_from_elsewhere and has_tokenizer(self.folder):
            new_tokens = self._added_tokens(job)
            if new_tokens:
                job = resolve(recipe.changed({"model.new_tokens": new_tokens}), target)

        trained = TrainingSummary(
            self.identity.get("roles", ()),
            self.identity.get("labels_by_place", True),
            self.identity.get("has_reasoning", True),
        )
        job = replace(job, rules=rules_of(self.identity), trained=trained)
        if is_checkpoint(self.folder):
            job = with_targets_of(job, self.folder, self.ranks)
        return job

    def _added_tokens(self, job: Job) -> list[str]:
        """Return the adapter's own tokens, if its training made the embedding larger for them."""
        tokenizer = open_tokenizer(str(self.folder), job.recipe.model.trust_remote_code)
        ids = tokenizer.get_vocab()
        added = sorted(ids.keys() - job.tokenizer.get_vocab().keys(), key=ids.__getitem__)
        if added and ids[added[-1]] >= job.base.text_config.vocab_size:
            return added
        return []

    def _with_run_data(self) -> Recipe:
        """Return the recipe with the run's data keys. The user may say where its rows now are."""
        data = self.run_recipe.data.model_dump()
        data["train"] = self.job.recipe.value("data.train")
        if not isinstance(data["test"], float):  # only a fraction takes rows from training
            data["test"] = None
        return self.job.recipe.changed({"data": data, "train.seed": self.run_recipe.train.seed})

    def _trained_prompts(self, is_new_file: bool) -> np.ndarray | None:
        """Return the hashes of the prompts that the run trained on, if they can be known."""

        def read_as_hex() -> str | None:
            if self.run is None:
                return None
            if self.run_recipe.data.streaming and is_new_file:
                tell(
                    f"Warning: {self.folder} streamed its rows, so data.eval is checked only "
                    "against the first of them."
                )
            content = self.run.prompts()
            if content is None:  # runs before version 2 did not store them
                content = self._hash_training_rows()
            if content is None:
                return None
            whole_hashes = len(content) // HASH_BYTES
            return content[: whole_hashes * HASH_BYTES].hex()

        as_hex = self.ranks.first_only(read_as_hex)  # what ranks share goes as JSON
        if as_hex is None:
            return None
        return np.frombuffer(bytes.fromhex(as_hex), np.int64)

    def _hash_training_rows(self) -> bytes | None:
        """Return the hashes of the training prompts from the files, or None if those are gone."""
        recipe = self._with_run_data()
        job = replace(self.as_trained(), recipe=recipe)
        read = partial(read_data, progress=True, keep_template=True)
        try:
            if "data" in self.identity:
                data, is_same_data = read_data_of(self.identity, partial(read, job))
            else:
                data = read(job)
                is_same_data = True
        except UserError:
            is_same_data = False
            # It may be only the run's own eval file that is gone. This copy is not validated,
            # since keys such as train.eval_every would ask for that file.
            only_train = recipe.data.model_copy(update={"eval": None})
            try:
                data = read(replace(job, recipe=recipe.model_copy(update={"data": only_train})))
            except UserError as error:
                tell(
                    f"Warning: the rows that {self.folder} was trained on cannot be read, so "
                    "data.eval is not checked against them. Say where they are with "
                    f"data.train=FILE. {error}"
                )
                return None
        if not is_same_data:
            tell(
                f"Warning: the data of {self.folder} has changed since it was trained, so "
                "data.eval is checked against data.train as it is now."
            )
        assert data.trained.prompts is not None
        return data.trained.prompts.tobytes()


def open_saved(recipe: Recipe, folder: Path) -> SavedRun:
    """Open a result or a checkpoint in this process alone, for a command that runs no model."""
    if is_checkpoint(folder):
        return SavedRun(recipe, folder, ALONE)
    if recipe.adapter.method == "none":
        return SavedRun(recipe.changed({"model": {"path": str(folder)}}), None, ALONE)
    return SavedRun(recipe.changed({"adapter.init_from": str(folder)}), None, ALONE)
