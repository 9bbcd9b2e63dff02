"""The keys of TRL's distillation and GKD trainers, and of Axolotl's plugin for distillation."""

from typing import Any

from safetune.recipe.convert.grpo import DEFAULT_NEW_TOKENS, LACKING, NEEDLESS, convert_sampler
from safetune.recipe.convert.source_file import SourceFile, is_off

OFFLINE = "distill"
ON_POLICY = "on_policy_distill"
TRL_TEACHER_KEYS = ("teacher_model_name_or_path", "teacher_model_server_url")
GKD_KEYS = ("lmbda", "seq_kd", "max_new_tokens")  # the distillation trainer has none of these
GKD_DEFAULTS = {
    "beta": 0.5,
    "lmbda": 0.5,
    "temperature": 0.9,
    "max_new_tokens": 128,
    "disable_dropout": True,
    "learning_rate": 2e-5,
}
AXOLOTL_PLUGIN = "KDPlugin"
AXOLOTL_ROWS = "axolotl.integrations.kd.chat_template"


def is_trl_distillation(file: SourceFile) -> bool:
    """Whether a TRL file names a teacher."""
    return any(file.given.get(key) for key in TRL_TEACHER_KEYS)


def convert_trl_distillation(file: SourceFile) -> str:
    """Set the recipe's `objective` keys, and return the kind of objective."""
    is_gkd = any(key in file.given for key in GKD_KEYS) or "gkd" in file.path.stem.lower()
    _convert_trl_teacher(file)
    if is_gkd:
        file.given = GKD_DEFAULTS | file.given
    beta = file.take("beta", float, 1.0)
    temperature = file.take("temperature", float, 1.0)
    file.carry("objective.disable_dropout", "disable_dropout", bool, default=False)
    own_share = file.take("lmbda", float, 1.0)  # of the batches that the student writes itself
    if file.take("seq_kd", bool) and own_share < 1:
        file.refuse(
            "seq_kd",
            "the teacher writes no rows here. Write them with `safetune generate`",
            settled_by="data.train",
        )

    kind = _trl_kind(file, own_share, beta)
    file.recipe["objective.kind"] = kind
    if kind == ON_POLICY:
        _convert_trl_sampling(file)
    else:
        _convert_beta(file, beta)
        file.pass_over("max_new_tokens|top_p|use_vllm|vllm_.*", "no answers are drawn")
        file.remarks.append("TRL supervises only a chat's last answer, and this all its answers.")

    # GKD only samples at its temperature, and takes its loss at 1.
    if temperature != 1 and (kind == ON_POLICY or not is_gkd):
        file.recipe["objective.temperature"] = temperature
        if is_gkd:
            file.remarks.append("GKD takes its loss at temperature 1, and this at the sampled one.")
    return kind


def convert_axolotl_distillation(file: SourceFile) -> None:
    """Set the recipe's `objective` keys, and leave the file's other keys as those of SFT."""
    file.recipe["objective.kind"] = OFFLINE
    file.refuse(
        "kd_trainer",
        "Axolotl reads a teacher's top log-probabilities from the rows or from a server, and "
        "safetune runs the teacher itself",
        settled_by="objective.teacher",
    )
    _convert_beta(file, file.take("kd_beta", float, 0.0))
    file.carry("objective.temperature", "kd_temperature", float)
    file.recipe["objective.disable_dropout"] = False
    divergence_weight = file.take("kd_alpha", float, 1.0)
    label_weight = file.take("kd_ce_alpha", float, 0.0)
    total = divergence_weight + label_weight
    if label_weight:
        file.recipe["objective.label_share"] = label_weight / total
    if round(total, 9) != 1:
        file.remarks.append(f"The loss is divided by {total:g}, so that its weights add up to 1.")
    file.pass_over(
        "kd_(normalize_topk|online_.*)", "the teacher's whole distribution is computed here"
    )

    plugins = file.take("plugins", list[str], [])
    file.given["plugins"] = [name for name in plugins if not name.endswith(AXOLOTL_PLUGIN)]
    for entry in (*file.given.get("datasets", ()), *file.given.get("test_datasets", ())):
        if entry.get("type", "") in (AXOLOTL_ROWS, f"{AXOLOTL_ROWS}.load_legacy"):
            entry["type"] = "chat_template"
        # These describe the log-probabilities in the rows, which are not read.
        entry.pop("logprobs_field", None)
        entry.pop("temperature", None)


def _convert_trl_teacher(file: SourceFile) -> None:
    if isinstance(file.given.get("teacher_model_name_or_path"), dict):
        del file.given["teacher_model_name_or_path"]
        file.refuse("several teachers", "a run has one", settled_by="objective.teacher")
    server = file.take("teacher_model_server_url", str)
    file.carry("objective.teacher", "teacher_model_name_or_path", str)
    if server:
        file.recipe["objective.teacher"] = server
    options = file.take("teacher_model_init_kwargs", dict, {})
    file.carry("objective.teacher_revision", "teacher_model_revision", str, options.get("revision"))
    for key, value in options.items():
        if key not in ("revision", "dtype", "torch_dtype", "attn_implementation", "use_cache"):
            file.given[f"teacher_model_init_kwargs.{key}"] = value  # judged with the leftover keys
    if options:
        file.remarks.append("The teacher runs in model.dtype, as the student does.")


def _trl_kind(file: SourceFile, own_share: float, beta: float) -> str:
    kind = ON_POLICY
    if own_share == 0:
        kind = OFFLINE
    if 0 < own_share < 1:
        file.refuse(
            f"lmbda: {own_share:g}",
            f"a run learns from the rows' answers ({OFFLINE}), or from its own ({ON_POLICY})",
            settled_by="objective.kind",
        )
    elif kind == ON_POLICY and beta != 1:
        file.refuse(
            f"beta: {beta:g}",
            f"on its own answers ({ON_POLICY}) a student learns by the reverse KL, which is beta "
            f"1. On the rows' answers ({OFFLINE}) it can learn by any",
            settled_by="objective.kind",
        )
    return file.overrides.get("objective.kind", kind)


def _convert_trl_sampling(file: SourceFile) -> None:
    file.carry(
        "objective.max_new_tokens", "max_completion_length max_new_tokens", int, DEFAULT_NEW_TOKENS
    )
    convert_sampler(file, prefix="")
    for name, without_effect in (LACKING | {"top_p": 1}).items():
        value = file.take(name, Any)
        if not (is_off(value) or value == without_effect):
            file.refuse(name, "answers are drawn from the student itself, at a temperature")
    for reason, pattern in NEEDLESS.items():
        file.pass_over(pattern, reason)
    file.remarks.append(
        "TRL sums the reverse KL over the vocabulary, and this estimates it from each drawn token."
    )


def _convert_beta(file: SourceFile, beta: float) -> None:
    if beta == 1:
        file.recipe["objective.divergence"] = "reverse_kl"
    elif beta != 0:
        file.recipe["objective.divergence"] = "jsd"
        file.recipe["objective.jsd_beta"] = beta
