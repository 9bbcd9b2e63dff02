"""The optimizations that a model may use once the start-up proof has shown them to be exact."""

from enum import StrEnum


class Optimization(StrEnum):
    """A way to save memory or time that must leave the loss and the gradients as they are."""

    # The logits are computed for a few supervised tokens at a time.
    CHUNKED_LOSS = "chunked_loss"
    # Attention is told where each row begins, and never builds a mask of the row's length squared.
    MASK_FREE_ATTENTION = "mask_free_attention"
    # Padding follows the real tokens, where causality hides it, so it needs no mask either.
    MASK_FREE_PADDING = "mask_free_padding"
    # Norms, rotary embeddings and gated activations save and move little, and adapters that read
    # the same input share one product.
    FUSED_LAYERS = "fused_layers"
    # `torch.compile` fuses the operations of each of those, and of the cross-entropy.
    COMPILED_KERNELS = "compiled_kernels"
    # A layer's experts run in grouped products, on weights that may stay quantized.
    GROUPED_EXPERTS = "grouped_experts"
    # A block with no checkpoint recomputes its norms and activation function, and keeps the rest.
    LEAN_PLAIN_BLOCKS = "lean_plain_blocks"
    # A block keeps only its input, and backward recomputes the rest.
    CHECKPOINTING = "checkpointing"
    # An MLP takes a long micro-batch a tile of tokens at a time.
    MLP_TILES = "mlp_tiles"
    # A recompute leaves out the products whose outputs backward does not read.
    RECOMPUTE_SKIPPING = "recompute_skipping"
    # A checkpoint also keeps attention's output, so that a recompute runs no attention.
    KEPT_ATTENTION = "kept_attention"
    # The rows of a micro-batch lie end to end in one sequence.
    PADDING_FREE = "padding_free"
    # All rows of a large micro-batch go through a block, a few at a time, on one gather.
    LAYER_MAJOR = "layer_major"
    # A block takes a long row a tile of tokens at a time.
    TOKEN_TILES = "token_tiles"
    # Several ranks share a row, and each takes a part of its tokens.
    CONTEXT_PARALLEL = "context_parallel"
    # The vision and audio towers are sharded like the rest of the model.
    SHARDED_TOWERS = "sharded_towers"

    @property
    def description(self) -> str:
        """Its name in a sentence for users."""
        return _DESCRIPTIONS[self]


_DESCRIPTIONS = {
    Optimization.CHUNKED_LOSS: "the chunked loss",
    Optimization.MASK_FREE_ATTENTION: "attention without a mask",
    Optimization.MASK_FREE_PADDING: "padding without a mask",
    Optimization.FUSED_LAYERS: "fused norms and adapters",
    Optimization.COMPILED_KERNELS: "compiled kernels",
    Optimization.GROUPED_EXPERTS: "grouped experts",
    Optimization.LEAN_PLAIN_BLOCKS: "recomputing norms in blocks with no checkpoint",
    Optimization.CHECKPOINTING: "checkpointing",
    Optimization.MLP_TILES: "MLP tiling",
    Optimization.RECOMPUTE_SKIPPING: "skipping unneeded products",
    Optimization.KEPT_ATTENTION: "keeping attention's output",
    Optimization.PADDING_FREE: "padding-free batches",
    Optimization.LAYER_MAJOR: "layer-major execution",
    Optimization.TOKEN_TILES: "tiles of a long row",
    Optimization.CONTEXT_PARALLEL: "context parallelism",
    Optimization.SHARDED_TOWERS: "sharding its towers",
}
