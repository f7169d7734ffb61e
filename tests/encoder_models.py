"""Tiny random models that embed or rerank, and what transformers makes of a text with them."""

import json
import string

import gguf
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests import tiny_models

CONTEXT = 48
SPECIALS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
PIECES = [*SPECIALS, *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase), "cat"]
TEXTS = ["a cat", "Two Cats sat", "", "x [PAD] y, é", "the quick brown fox jumps over it"]


def encoder(folder, family="bert", scores=False, modules=("mean", "Normalize"), **files):
    """Saves one in `folder`, and returns a function from one text, or two, to its rows or score."""
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=96,
        vocab_size=len(PIECES),
        pad_token_id=1,
        num_labels=1,
        max_position_embeddings=CONTEXT + 2 * (family != "bert"),
        type_vocab_size=2 if family == "bert" else 1,
    )
    maker = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
    model, generator = maker.from_config(config).eval(), torch.Generator().manual_seed(0)
    for name, weight in tiny_models.weights(model).items():
        noise = torch.randn(weight.shape, generator=generator)
        spread = 0.2 if weight.ndim == 1 else 1.5 / weight.shape[-1] ** 0.5
        weight.copy_(spread * noise + name.endswith("LayerNorm.weight"))
    model.save_pretrained(folder)
    ids = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = tokenizers.BertWordPieceTokenizer(ids)
    if family != "bert":
        tokenizer.post_processor = tokenizers.processors.RobertaProcessing(
            ("[SEP]", 2), ("[CLS]", 0)
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer.enable_truncation(CONTEXT)
    if not scores:
        add_modules(folder, *modules, **files)

    def reference(*texts):
        encoded = tokenizer.encode(*texts)
        given = {"token_type_ids": torch.tensor([encoded.type_ids])} if family == "bert" else {}
        with torch.no_grad():
            return model(torch.tensor([encoded.ids]), **given)[0][0].numpy()

    return reference


def add_modules(folder, pooling, *rest, **files):
    """sentence-transformers' files. `pooling` is a mode or a whole config, and `files` are JSON."""
    kinds = ["Transformer", "Pooling", *rest]
    listed = [
        {"path": f"{at}_{kind}" if at else "", "type": f"sentence_transformers.models.{kind}"}
        for at, kind in enumerate(kinds)
    ]
    config = pooling if isinstance(pooling, dict) else {"pooling_mode": pooling}
    for name, value in ({"modules": listed, "1_Pooling/config": config} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.json").write_text(json.dumps(value))


def add_dense(folder, rows, columns):
    """The files of a module 2 that is Dense. Returns the function that it stands for."""
    (home := folder / "2_Dense").mkdir()
    weight, bias = torch.randn(rows, columns) / columns, torch.randn(rows)
    save_file({"linear.weight": weight, "linear.bias": bias}, home / "model.safetensors")
    config = {"out_features": rows, "activation_function": "torch.nn.modules.activation.Tanh"}
    (home / "config.json").write_text(json.dumps(config))
    return lambda x: np.tanh(weight.numpy() @ x + bias.numpy())


def decoder(folder, pooling="lasttoken", **files):
    """As Qwen3-Embedding is saved: with no head, and with a token that ends each text."""
    model = tiny_models.build("qwen3", num_hidden_layers=4, tie_word_embeddings=False)
    tiny_models.save_safetensors(model.model, folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", tiny_models.BOS_ID)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    add_modules(folder, pooling, "Normalize", **files)

    def reference(text):
        with torch.no_grad():
            return model.model(torch.tensor([tokenizer.encode(text).ids]))[0][0].numpy()

    return reference


def as_gguf(folder, path):
    """A BERT of `encoder`, under the names that gguf-py gives llama.cpp's converter."""
    model = transformers.AutoModel.from_pretrained(folder)
    writer, config = gguf.GGUFWriter(path, "bert"), model.config
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    pieces = [piece[2:] if piece[0] == "#" else f"▁{piece}" for piece in PIECES[len(SPECIALS) :]]
    writer.add_token_list(SPECIALS + pieces)
    writer.add_token_types([gguf.TokenType.CONTROL] * 4 + [gguf.TokenType.NORMAL] * len(pieces))
    writer.add_bos_token_id(0)
    writer.add_sep_token_id(2)
    writer.add_unk_token_id(3)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config.num_hidden_layers)
    for name, weight in tiny_models.weights(model).items():
        if not name.startswith("pooler"):
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), weight.numpy())
    return tiny_models.finish(writer, path)


def unit(vector):
    return vector / np.linalg.norm(vector)
