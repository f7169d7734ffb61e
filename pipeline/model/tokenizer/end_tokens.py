"""The names of tokens that end a reply, whether or not a model's files list them as such."""

END_OF_TURN = frozenset(
    {
        "</s>",
        "<|endoftext|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|eot|>",
        "<|im_end|>",
        "<|end|>",
        "<|EOT|>",
        "<|END_OF_TURN_TOKEN|>",
        "<end_of_turn>",
        "<eos>",
        "<｜end▁of▁sentence｜>",
    }
)
# After one of these, a code model goes on with another file.
END_OF_FILE = frozenset(
    {
        "<|file_sep|>",
        "<|file_separator|>",
        "<file_sep>",
        "<|repo_name|>",
        "<repo_name>",
        "<reponame>",
        "<|fim_pad|>",
        "<fim_pad>",
        "<fim-pad>",
        "<EOT>",
        "▁<EOT>",
    }
)
