"""Tiny random checkpoints, saved by transformers, and transformers' own answers."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast


def save_tiny_llama(folder, dtype=torch.float32, shard_size="1GB", **overrides):
    sizes = {"vocab_size": 263, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 512}
    config = LlamaConfig(**sizes | heads | {"initializer_range": 0.2, "eos_token_id": 256} | overrides)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    return folder


def expected_logprobs(model, token_ids):
    """[tokens, vocabulary], in fp32."""
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        return reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def logprob_errors(result, prompt, expected):
    """How far each of the result's logprobs is from transformers', over the prompt and the answer."""
    entries = [*result.prompt_logprobs[1:], *result.logprobs]
    assert [entry.token_id for entry in entries] == [*prompt[1:], *result.token_ids]
    return torch.tensor([abs(e.logprob - float(expected[i, e.token_id])) for i, e in enumerate(entries)])
