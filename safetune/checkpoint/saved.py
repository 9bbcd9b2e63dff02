"""Opens what a run has saved, and refuses a base or held-out rows that are no longer the run's."""

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from safetune.checkpoint.files import (
    CHECKPOINT_FILES,
    Identity,
    load_checkpoint,
    read_state,
)
from safetune.checkpoint.resume import (
    base_identity,
    other_rows,
    other_weights,
    read_data_of,
    start_identity,
)
from safetune.cluster.ranks import Ranks, target_of
from safetune.data.corpus import Corpus, Trained
from safetune.data.templates import own_template
from safetune.data.tokenizer import has_tokenizer, open_tokenizer
from safetune.errors import SafetuneError, UserError
from safetune.memory.exhaustion import explain_inference, is_out_of_memory, usage_now
from safetune.memory.meter import meter_for
from safetune.model.adapters.tensors import adapted_paths
from safetune.model.base import encoder_section
from safetune.model.fingerprint import digests_of
from safetune.model.weights.stored import open_file
from safetune.recipe.load import load_stored_recipe
from safetune.recipe.schema import Json, ModelSection, Recipe
from safetune.recipe.versions import Rules, rules_of
from safetune.resolve.inputs import read_data
from safetune.resolve.job import Job, resolve
from safetune.run import Run, is_checkpoint, open_run
from safetune.training.state import TrainState
from safetune.training.tuner import Tuner
from safetune.zero.state import WEIGHT


def with_targets_of(job: Job, checkpoint: Path, ranks: Ranks) -> Job:
    paths = ranks.first_only(
        lambda: sorted(adapted_paths(open_file(checkpoint / CHECKPOINT_FILES[WEIGHT])))
    )
    return replace(job, base=replace(job.base, adapted=frozenset(paths)))


class SavedRun:
    """A run's result, its `best`, or a checkpoint. Only the first rank reads a checkpoint or the run's records."""

    def __init__(self, recipe: Recipe, checkpoint: str | Path | None, ranks: Ranks) -> None:
        """Without a `checkpoint`, `recipe` loads the result itself. It has the opener's changes."""
        folder = Path(checkpoint or recipe.adapter.init_from or recipe.model.path)
        self.folder, self.ranks, self.checkpoint = folder, ranks, checkpoint
        self.run: Run | None = None  # for an adapter that no run of ours wrote
        with suppress(UserError):
            self.run = open_run(folder)[0]
        self.identity, own = ranks.first_only(lambda: self._records(recipe))
        self.own = Recipe.model_validate(own)
        if (
            recipe.zero.sequence_parallel == self.own.zero.sequence_parallel
        ):  # the run may have had other ranks
            recipe = recipe.changed(
                {"zero.sequence_parallel": math.gcd(recipe.zero.sequence_parallel, ranks.size)}
            )
        self.job = resolve(recipe, target_of(ranks))
        if (
            ranks.from_first(not self.run)
            and has_tokenizer(folder)
            and (new := self._added_tokens())
        ):
            self.job = resolve(recipe.changed({"model.new_tokens": new}), target_of(ranks))
        trained = Trained(
            self.identity.get("roles", ()),
            self.identity.get("labels_by_place", True),
            self.identity.get("has_reasoning", True),
        )
        self.job = replace(self.job, rules=rules_of(self.identity), trained=trained)
        if is_checkpoint(folder):
            self.job = with_targets_of(self.job, folder, ranks)
        if is_checkpoint(folder) or recipe.adapter.method != "none":
            ranks.first_only(self._check_base)

    def _records(self, recipe: Recipe) -> tuple[Identity, Json]:
        if (run := self.run) is None:
            return Identity(version=Rules.CURRENT.value), recipe.changed(
                {"adapter": {}, "data.eval": None}
            ).model_dump()
        found: list = (
            [read_state(self.folder)] if is_checkpoint(self.folder) else [run.read("identity.json")]
        )
        found += [Run(checkpoint).read("state.json") for checkpoint in run.checkpoints()]
        identity = next((record for record in found if "settings" in record), Identity())
        return identity, load_stored_recipe(run.folder / "recipe.yaml").model_dump()

    def _added_tokens(self) -> list[str]:
        """Those beyond the base's embedding, for which the adapter's own training made it larger."""
        ids = open_tokenizer(str(self.folder), self.job.recipe.model.trust_remote_code).get_vocab()
        new = sorted(ids.keys() - self.job.tokenizer.get_vocab().keys(), key=ids.__getitem__)
        return new if new and ids[new[-1]] >= self.job.base.text_config.vocab_size else []

    def _check_base(self) -> None:
        recipe = self.job.recipe
        if "settings" not in self.identity:
            return
        now = base_identity(recipe)
        changes = []
        for key in "model.path", "model.encoder":
            changes += self._differences_in(key, now)
        if changes:
            heading = f"{recipe.model.path} is not the base that {self.folder} was trained on. It differs in:"
            cure = "Put that base back, or say where it is with model.path=…"
            raise UserError("\n".join([heading, *changes, cure]))

    def _differences_in(self, key: str, now: Identity) -> list[str]:
        """Between the run's base and this one. A hub model may have been copied to a folder, or the other way round."""
        settings, model = self.identity["settings"], self.job.recipe.model
        name_then, name_now = settings.get(key), now["settings"][key]
        digests = self.identity.get("weights", {}).get(key)
        was_folder, is_folder = (
            str(name).startswith("a folder with") for name in (name_then, name_now)
        )
        renamed = [f"  {key}: {name_then} -> {name_now}"] if name_then != name_now else []
        if was_folder and is_folder:
            only_this = Identity(weights={key: digests} if digests else {})
            return other_weights(only_this, now) or renamed
        if not (name_then and name_now) or (was_folder and not digests):
            return renamed
        revision = settings.get("model.revision") if key == "model.path" else None
        section = model if key == "model.path" else encoder_section(model)
        if not renamed and revision == section.revision:
            return []
        try:
            digests = digests or digests_of(ModelSection(path=name_then, revision=revision))
        except SafetuneError as error:
            cure = f"A copy of {self.folder} outside its run is taken on trust."
            raise UserError(
                f"{section.path} cannot be compared with the run's base. {error} {cure}"
            ) from None
        if sorted(digests.values()) == sorted(digests_of(section).values()):
            return []
        return [f"  {key}: the weights are not those of {name_then}"]

    def as_trained(self) -> Job:
        """The job, with the tokenizer and chat template that training used."""
        job = self.job
        if not (self.run or has_tokenizer(self.folder)):
            job.tokenizer.chat_template = own_template(job.tokenizer)
            return job
        if not is_checkpoint(self.folder):
            tokenizer = open_tokenizer(str(self.folder), job.recipe.model.trust_remote_code)
            tokenizer.chat_template = own_template(tokenizer)
            return replace(job, tokenizer=tokenizer)
        job = replace(job, tokenizer=(tokenizer := copy.deepcopy(job.tokenizer)))
        if "template" in self.identity:
            tokenizer.chat_template = self.identity["template"]
        else:
            read_data(replace(job, recipe=self._with_own_data()), self.ranks.first)  # installs it
        return job

    def as_base(self, trained: Job | None = None) -> Job:
        """The model with no adapter, or before full fine-tuning, on the tokens that training used."""
        trained, own = trained or self.as_trained(), self.own
        if trained.recipe.objective.has_head:
            raise UserError(
                "--base: a reward model's or classifier's head is new, so its base gives no scores."
            )
        # A new LoRA changes nothing, and is the least that an engine can be built on.
        changes = {
            "adapter": {"r": 1} if own.model.pretrained else own.adapter.model_dump(),
            "federated": None,
        }
        changes |= {"model": own.model.model_dump()} if own.adapter.method == "none" else {}
        job = resolve(trained.recipe.changed(changes), target_of(self.ranks))
        job = replace(
            job, tokenizer=trained.tokenizer, rules=trained.rules, trained=trained.trained
        )
        return job.with_media(trained.modality.most_media)

    @contextmanager
    def loaded(self, job: Job, tuned: bool = True) -> Iterator[Tuner]:
        """The job's model, with the run's checkpoint if it is `tuned`. Running out of memory inside is explained."""
        job = job.proven(self.ranks)
        meter = meter_for(job.recipe.memory, self.ranks.device)
        with ExitStack() as stack:
            try:
                tuner = stack.enter_context(closing(Tuner(job, self.ranks, meter)))
                if tuned and self.checkpoint:
                    load_checkpoint(tuner, Path(self.checkpoint), TrainState(), weights_only=True)
                yield tuner
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                message = explain_inference(
                    job.recipe, self.ranks.rank, meter.phase, usage_now(meter)
                )
                raise SafetuneError(message) from None

    def at_start(self) -> Job:
        """The job with the weights that the run began with, which are its reference."""
        own, is_whole_model = (
            self.own,
            self.own.adapter.method == "none" and not is_checkpoint(self.folder),
        )
        changes = {"adapter": own.adapter.model_dump()} | (
            {"model": own.model.model_dump()} if is_whole_model else {}
        )
        job = resolve(self.job.recipe.changed(changes), target_of(self.ranks))
        if other := self.ranks.first_only(
            lambda: other_weights(self.identity, start_identity(job.recipe))
        ):
            raise UserError(
                "\n".join(
                    [
                        f"The reference of {self.folder} has changed. Put it back. It differs in:",
                        *other,
                    ]
                )
            )
        return job

    def _with_own_data(self) -> Recipe:
        """The opener may say where the training rows have moved to."""
        data = self.own.data.model_dump() | {"train": self.job.recipe.value("data.train")}
        if not isinstance(data["test"], float):
            data["test"] = None
        return self.job.recipe.changed({"data": data, "train.seed": self.own.train.seed})

    def _trained_prompts(self) -> np.ndarray | None:
        def read() -> str | None:
            hashes = self.run.prompts() if self.run else None
            return None if hashes is None else hashes[: len(hashes) // 8 * 8].hex()

        written = self.ranks.first_only(read)
        return None if written is None else np.frombuffer(bytes.fromhex(written), np.int64)

    def held_out(self) -> tuple[Job, Corpus]:
        """The rows of `data.eval`. A fraction is drawn again, so the data must be what it was."""
        data, own, progress = self.job.recipe.data, self.own.data, self.ranks.first
        kept = data.template == own.template
        job, fraction = self.as_trained() if kept else self.job, isinstance(data.eval, float)
        named_anew = (
            self.job.recipe.value("data.eval") != self.own.value("data.eval") and not fraction
        )
        if named_anew:  # version 0 refused no row, since it had to keep those that it had
            job = replace(job, rules=max(job.rules, Rules.VERSION_1))
        job = replace(job, trained=replace(job.trained, prompts=self._trained_prompts()))
        found = read_data(
            job, progress, keep_template=kept, only_eval=not fraction, new_files=named_anew
        )
        job, rows = job.with_media(found.most_media), found.eval
        assert rows is not None
        if not fraction:
            return job, rows
        cure = "Give data.eval=FILE with rows that it never saw."
        if not isinstance(own.eval, float):
            raise UserError(
                f"data.eval={data.eval} would draw rows that {self.folder} was trained on. {cure}"
            )
        trained = replace(job if kept else self.as_trained(), recipe=self._with_own_data())
        read = partial(read_data, trained, progress, keep_template=True)
        then, same = read_data_of(self.identity, read) if self.identity else (read(), True)
        if not same:
            raise UserError(
                f"data.train is not what {self.folder} was trained on, so its held-out rows cannot be drawn again. "
                f"It differs in {other_rows(self.identity, then.counts)}. Put the data back. Or: {cure}"
            )
        if seen := len(rows.places() & then.train.places()):
            raise UserError(
                f"With these settings, {seen:,} of the rows drawn were trained on. {cure}"
            )
        return job, rows
