"""A tokenizer's files, as publishers and training tools write them, give the ids of their own library."""

import json

import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from hybridserve.text.tokenizer import load_tokenizer

PATTERN = r" ?[\p{L}\p{M}]+|\p{N}|\s+|."
"""Unlike the pattern of transformers' class, it keeps vowel signs in their words."""
TEXTS = "नमस्ते दुनिया", "สวัสดีชาวโลก", "مَرْحَبًا بِالْعَالَم", "Hello 12"


def save(folder, **config):
    trained = Tokenizer(models.BPE())
    cuts = pre_tokenizers.Split(Regex(PATTERN), "isolated")
    trained.pre_tokenizer = pre_tokenizers.Sequence([cuts, pre_tokenizers.ByteLevel(False, use_regex=False)])
    trained.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<|endoftext|>"], initial_alphabet=alphabet)
    trained.train_from_iterator(TEXTS, trainer)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>", **config}))
    return trained


def ids(tokenizer):
    return [tokenizer.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("named", ["Qwen2Tokenizer", "Qwen2TokenizerFast", "GPT2Tokenizer", "LlamaTokenizer"])
def test_tokenizer_json_decides_whatever_class_is_named(tmp_path, named):
    trained = save(tmp_path, tokenizer_class=named)
    trained.save(str(tmp_path / "tokenizer.json"))
    assert ids(load_tokenizer(tmp_path).backend_tokenizer) == ids(trained)


def test_a_vocabulary_without_tokenizer_json_is_cut_by_the_configs_pattern(tmp_path):
    trained = save(tmp_path, tokenizer_class="Qwen2Tokenizer", pretokenize_regex=PATTERN)
    trained.model.save(str(tmp_path))
    assert ids(load_tokenizer(tmp_path).backend_tokenizer) == ids(trained)


def test_dropout_left_from_training_is_off(tmp_path):
    trained = save(tmp_path, tokenizer_class="PreTrainedTokenizerFast")
    wanted, trained.model.dropout = ids(trained), 0.5
    trained.save(str(tmp_path / "tokenizer.json"))
    assert ids(load_tokenizer(tmp_path).backend_tokenizer) == wanted


def test_a_processors_template_is_used_where_the_tokenizer_has_none(tmp_path):
    save(tmp_path, tokenizer_class="PreTrainedTokenizerFast").save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "older"}))
    assert load_tokenizer(tmp_path).chat_template == "older"
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert load_tokenizer(tmp_path).chat_template == "newer"
