"""The tokenizer and the templates that a checkpoint's files give, against transformers'."""

import json

import pytest
import tokenizers
from llguidance import LLTokenizer
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoProcessor, AutoTokenizer
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from baton.checkpoint import hub
from baton.checkpoint.tokenizer import Tokenizer, tokenizer_digest
from baton.checkpoint.tokenizer_classes import _REGISTERED
from baton.core.errors import BatonError
from tests.support.checkpoints import REAL_MODEL
from tests.support.multimodal import write_vision_model

TEXTS = [
    "Hello world, it's 12345 o'clock  7 . HelloWorld/\n",
    " a leading space\n\n  and cafe\u0301 or café ☃",
    "<s>one</s> two <new> three<old>four  <pad>  five<|endoftext|> <image> x▁<PRE>",
]
CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def train(kind):
    """Returns a small BPE tokenizer whose pipeline is like that of no class in transformers."""
    is_bytes = kind == "bytes"
    tokenizer = tokenizers.Tokenizer(models.BPE(byte_fallback=not is_bytes))
    if is_bytes:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if is_bytes else [*"<>|/"],
        show_progress=False,
    )
    tokenizer.train_from_iterator(["Hello world, it's 12345 o'clock  7 . HelloWorld café"], trainer)
    if is_bytes:
        digits = pre_tokenizers.Digits(individual_digits=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    stored = json.loads(tokenizer.to_str())
    vocab = stored["model"]["vocab"]
    if not is_bytes:
        vocab |= {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(stored))
    tokenizer.add_tokens(["<old>"])
    return tokenizer.to_str()


STORED = {kind: train(kind) for kind in ("bytes", "pieces")}


def write(folder, kind="bytes", model_type="llama", others=None, **config):
    contents = {
        "tokenizer.json": STORED[kind],
        "tokenizer_config.json": config,
        "config.json": {"model_type": model_type},
    }
    for name, content in (contents | (others or {})).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return folder


def listed(*tokens):
    return {str(1000 + at): token for at, token in enumerate(tokens)}


def assert_as_in_transformers(folder, theirs=None):
    ours, theirs = Tokenizer(folder), theirs or AutoTokenizer.from_pretrained(folder)
    assert ours.backend.get_vocab() == theirs.get_vocab()
    assert ours.named_tokens == theirs.special_tokens_map
    for text in TEXTS:
        for flag in (False, True):
            ids = theirs.encode(text, add_special_tokens=flag)
            assert ours.encode(text, add_special_tokens=flag) == ids
            expected = theirs.decode(ids, skip_special_tokens=flag)
            assert ours.decode(ids, skip_special_tokens=flag) == expected


NEW = {"content": "<new>", "special": True, "normalized": False}
PAD = {"content": "<pad>", "lstrip": True, "rstrip": True, "normalized": False}
TOKEN_CASES = {
    "listed only in the config": {"added_tokens_decoder": listed(NEW, {"content": "<image>"})},
    "listed with other flags": {"added_tokens_decoder": listed(PAD | {"content": "<old>"})},
    "listed and named": {"added_tokens_decoder": listed(PAD), "pad_token": "<pad>"},
    "only named": {"pad_token": PAD | {"__type": "AddedToken"}, "sep_token": "<new>"},
    "named by the model": {"image_token": "<image>", "extra_special_tokens": {"x_token": "<new>"}},
    "extra": {"extra_special_tokens": ["<new>"], "additional_special_tokens": ["<pad>"]},
    "additional": {"extra_special_tokens": {}, "additional_special_tokens": ["<pad>", "<new>"]},
    "no default": {"eos_token": None, "unk_token": None, "bos_token": "<new>"},
    "older files": {
        "eos_token": "<s>",
        "others": {
            "special_tokens_map.json": {
                "eos_token": "</s>",
                "pad_token": PAD,
                "additional_special_tokens": ["<image>"],
            },
            "added_tokens.json": {"<new>": 1000},
        },
    },
    "older files overruled": {
        "added_tokens_decoder": {},
        "others": {
            "special_tokens_map.json": {"eos_token": "</s>"},
            "added_tokens.json": {"<new>": 1000},
        },
    },
    "split special tokens": {"split_special_tokens": True, "bos_token": "<s>"},
    "bos and eos flags": {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"},
    "clean-up, skipped for BPE": {"clean_up_tokenization_spaces": True},
}


@pytest.mark.parametrize("name", ["PreTrainedTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("case", TOKEN_CASES)
def test_added_and_special_tokens_are_those_of_transformers(tmp_path, case, name):
    assert_as_in_transformers(write(tmp_path, tokenizer_class=name, **TOKEN_CASES[case]))


@pytest.mark.parametrize("add_prefix_space", [False, True])
@pytest.mark.parametrize(
    ("kind", "model_type", "name", "options"),
    [
        ("pieces", "llama", "LlamaTokenizer", {}),
        ("pieces", "llama", "LlamaTokenizerFast", {"legacy": True}),
        ("pieces", "llama", "CodeLlamaTokenizer", {}),
        ("pieces", "llama", None, {}),
        ("pieces", "mistral", "LlamaTokenizer", {}),
        ("pieces", "ernie4_5", "LlamaTokenizer", {}),
        ("pieces", "ernie4_5_moe", "Ernie4_5_Tokenizer", {}),
        ("pieces", "gemma3_text", "GemmaTokenizer", {}),
        ("pieces", "gemma3", None, {}),
        ("pieces", "mixtral", "LlamaTokenizer", {}),
        ("bytes", "granitemoe", "GPT2Tokenizer", {}),
        ("bytes", "minimax_m2", "GPT2Tokenizer", {}),
        ("bytes", "deepseek_v3", "LlamaTokenizerFast", {}),
        ("bytes", "llama", "GPT2TokenizerFast", {}),
        ("bytes", "llama", "GPTNeoXTokenizer", {}),
        ("bytes", "qwen2", "LlamaTokenizerFast", {}),
        ("bytes", "qwen2", "PreTrainedTokenizerFast", {}),
        ("bytes", "qwen3", "LlamaTokenizerFast", {}),
        ("bytes", "qwen3", "PreTrainedTokenizerFast", {}),
        ("bytes", "qwen3", "GPT2Tokenizer", {}),
        ("bytes", "qwen3_moe", None, {}),
        ("bytes", "qwen3_next", None, {}),
        ("bytes", "qwen3_5", "Qwen2Tokenizer", {}),
        ("bytes", "qwen3_5_text", "Qwen2Tokenizer", {}),
        ("pieces", "phi3", "LlamaTokenizer", {}),
        ("bytes", "cohere2", "CohereTokenizerFast", {}),
        ("bytes", "gpt2", None, {}),
        ("bytes", "olmo2", "GPT2Tokenizer", {}),
        ("bytes", "granitemoehybrid", "GPT2Tokenizer", {}),
        ("bytes", "phi", "CodeGenTokenizer", {}),
    ],
)
def test_the_tokenizers_class_decides_the_pipeline(
    tmp_path, kind, model_type, name, options, add_prefix_space
):
    options = options | {"tokenizer_class": name, "add_prefix_space": add_prefix_space}
    assert_as_in_transformers(write(tmp_path, kind, model_type, **options))


def test_each_model_type_has_the_class_that_transformers_registers():
    known = _REGISTERED.keys() & TOKENIZER_MAPPING_NAMES.keys()
    assert {name: _REGISTERED[name] for name in known} == {
        name: TOKENIZER_MAPPING_NAMES[name] for name in known
    }


def test_each_decoder_whose_declared_class_transformers_overrules_is_listed():
    # An architecture that is usually refused may run with another config.
    decoders = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - _REGISTERED.keys()
    assert not {
        each for each in decoders if TOKENIZER_MAPPING_NAMES.get(each) == "TokenizersBackend"
    }


def test_grammars_can_spell_with_a_rebuilt_llama_tokenizer(tmp_path):
    folder = write(tmp_path, "pieces", tokenizer_class="LlamaTokenizer")
    vocabulary = LLTokenizer(Tokenizer(folder).backend.to_str())
    assert vocabulary.decode_str(vocabulary.tokenize_str("Hello world ☃")) == "Hello world ☃"


def test_mistrals_pattern_is_fixed_where_the_config_asks(tmp_path):
    tokenizer = tokenizers.Tokenizer.from_str(STORED["bytes"])
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(r" ?\S+"), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"].pop()
    vocab = stored["model"]["vocab"]
    vocab |= {f"w{at}": at for at in range(len(vocab), 100_001)}
    others = {"tokenizer.json": stored}
    assert_as_in_transformers(write(tmp_path, "bytes", "mistral", others, fix_mistral_regex=True))


@pytest.mark.model
def test_a_published_tokenizer_is_that_of_transformers():
    assert_as_in_transformers(hub.fetch_metadata(REAL_MODEL, None))


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "BertTokenizer"},
        {"sanitize_control_tokens": True},
        {"fast_tokenizer_files": ["tokenizer.4.0.json"]},
        {
            "clean_up_tokenization_spaces": True,
            "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
        },
    ],
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, config):
    with pytest.raises(BatonError, match=f"tokenizer_config.json: {next(iter(config))}"):
        Tokenizer(write(tmp_path, **config))


def test_the_digest_follows_what_ids_mean_and_not_the_template(tmp_path):
    cases = [
        {},
        {"added_tokens_decoder": listed(NEW)},
        {"others": {"added_tokens.json": {"<image>": 1000}}},
        {"others": {"special_tokens_map.json": {"pad_token": "<pad>"}}},
        {"tokenizer_class": "GPT2Tokenizer"},
        {"chat_template": "{{ messages }}", "pad_token": "</s>"},
    ]
    *different, same = (
        tokenizer_digest(write(tmp_path / str(at), **case)) for at, case in enumerate(cases)
    )
    assert len(set(different)) == len(different)
    assert same == different[0]


NAMED = [{"name": name, "template": f"config's {name}"} for name in ("default", "tool_use")]
FOR_TOOLS = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    "others",
    [
        {},
        {"chat_template.jinja": "{{ image_token }} {{ sep_token }}"},
        {"chat_template.jinja": "file", FOR_TOOLS: "file for tools"},
        {"additional_chat_templates/default.jinja": "folder's"},
        {"chat_template.json": {"chat_template": "only a processor reads this"}},
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_the_template_is_the_one_that_transformers_takes(tmp_path, others, tools):
    tokens = {"image_token": "<image>", "sep_token": "</s>"}
    folder = write(tmp_path, others=others, chat_template=NAMED, **tokens)
    theirs = AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(CHAT, tools, tokenize=False)
    assert Tokenizer(folder).render_chat({"messages": CHAT, "tools": tools}) == expected


def test_a_wrapper_that_is_served_for_text_has_its_processors_template(tmp_path):
    others = {"chat_template.json": {"chat_template": "the processor's"}}
    others["config.json"] = {"model_type": "mistral3", "text_config": {}}
    folder = write(tmp_path, others=others)
    assert Tokenizer(folder).render_chat({"messages": CHAT}) == "the processor's"


def test_a_vision_model_has_its_processors_template_and_tokens(tmp_path):
    folder = write_vision_model(tmp_path)
    (folder / "tokenizer.json").write_text(STORED["bytes"])
    for name in ("chat_template.json", "processor_config.json"):
        (folder / name).write_text(json.dumps({"chat_template": f"from {name}"}))
        theirs = AutoProcessor.from_pretrained(folder)
        assert Tokenizer(folder).render_chat({"messages": CHAT}) == theirs.apply_chat_template(CHAT)
    assert_as_in_transformers(folder, theirs.tokenizer)
