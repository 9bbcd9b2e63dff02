"""The `model` section of a recipe."""

from typing import Literal

from safetune.recipe.section import Json, Section


class ModelSection(Section):
    """The base model, and the form in which its weights are held."""

    path: str
    """The base model, as a Hugging Face Hub id or a local folder."""
    encoder: str | None = None
    """An image encoder, as a Hub id or a folder. It is joined to the language model in `path` by
    new cross-attention layers."""
    pretrained: bool = True
    """Whether to load the model's weights. With `false`, only the config and the tokenizer come
    from `path`, and training starts from seeded random weights."""
    revision: str | None = None
    """The branch, tag or commit to load from the Hub. If unset, the main branch is used. A run
    records the commit that it loaded."""
    trust_remote_code: bool = False
    """Whether to run the Python files that come with the model."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The precision of the weights and activations. `auto` is bf16 on GPUs that support it, fp16
    on other GPUs, and fp32 on a CPU."""
    attn_implementation: str = "auto"
    """The attention kernel, by its name in transformers, such as `sdpa`, `eager` or
    `flash_attention_2`. `auto` uses the model family's default, and builds no attention mask where
    that is known to be safe."""
    kernels: Literal["auto", "compiled", "torch", "liger"] = "auto"
    """Whether `torch.compile` fuses the kernels of norms, rotary embeddings, gated activations and
    the loss in training. `auto` compiles them on a GPU, if the run is long enough to gain by it.
    `compiled` always does and `torch` never. `liger` is a former name for `compiled`."""
    quantize: Literal["none", "nf4", "fp4"] = "none"
    """The 4-bit format in which the frozen linear layers are held (QLoRA). `none` does not
    quantize them."""
    quantize_experts: bool = True
    """Whether `quantize` also applies to the routed experts of a mixture of experts."""
    double_quant: bool = True
    """Whether `quantize` also quantizes the scales of the 4-bit blocks, which saves about 0.4 bits
    per weight."""
    new_tokens: list[str] = []
    """Tokens to add to the vocabulary. Their embedding rows are trained, and the other rows stay
    frozen along with the base."""
    config: Json = {}
    """Values that override the model's `config.json`, such as `{attn_pdrop: 0.0}`. The entry
    `num_experts_per_tok: null`, which `safetune convert` may write, overrides nothing: it refuses
    a model that has routed experts."""
    processor: Json = {}
    """Values that override the settings of a vision-language model's processor, such as
    `{do_image_splitting: false}`. They are saved with the result."""
    shape: Json | None = None
    """A copy of the model's `config.json`, so that a job can be planned with no download. If it
    has an entry `of: MODEL`, it is used only while `path` is that model."""

    def named_code(self) -> str | None:
        """Return the setting that would have transformers fetch and run code, if there is one."""
        for key, value in {"attn_implementation": self.attn_implementation, **self.config}.items():
            names_a_hub_kernel = "implementation" in key and "/" in str(value)
            if key == "auto_map" or names_a_hub_kernel:
                return f"{key} is {value}"
        return None
