"""Two-layer models with random weights, and transformers' own outputs for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)


def byte_tokenizer():
    """Every byte, the prefixes of WORDS after a space, and then <s> and </s>."""
    ids = {token: index for index, token in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    for word in ("\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" + word for word in WORDS):
        for end in range(2, len(word) + 1):
            if word[:end] not in ids:
                ids[word[:end]] = len(ids)
                merges.append((word[: end - 1], word[end - 1]))
    backend = Tokenizer(models.BPE(ids, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_tiny(folder, family="llama", *, seed=0, dtype=torch.float32, tokenizer=None, noise=0.0, **config):
    """Saves a model whose output depends on its context, and returns the folder's name.

    Models of one seed and shape differ only by `noise`, which makes a draft that is often right.
    """
    tokenizer = tokenizer or byte_tokenizer()
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
    if family == "opt":
        shape |= {"ffn_dim": 100, "word_embed_proj_dim": 64, "init_std": 0.2}
    elif family != "gpt2":
        shape |= {"intermediate_size": 100, "num_key_value_heads": 2, "head_dim": 16}
    shape |= {"vocab_size": len(tokenizer), "max_position_embeddings": 512, "pad_token_id": None}
    shape |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **(shape | config)))
    with torch.no_grad():
        for parameter in model.parameters():
            # Biases start as 0 and norms as 1, which would hide a kernel that ignores them.
            parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else 0)
        for name, parameter in model.named_parameters():
            _remember_for_long(name, parameter)
            parameter += torch.randn_like(parameter) * noise
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def _remember_for_long(name, parameter):
    """A new recurrent layer forgets in a token or two, which would hide a wrong state."""
    if name.endswith("A_log"):
        parameter.uniform_(-5, -2)
    elif name.endswith("dt_bias"):
        parameter.uniform_(-1, 1)
    elif name.endswith(("conv1d.weight", "conv.weight")):
        parameter.normal_(0, 0.5)


def reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def greedy_reference(model, prompt, max_tokens, **options):
    """The new tokens of transformers' `generate`."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()
