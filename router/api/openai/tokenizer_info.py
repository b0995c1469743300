"""The response of vLLM's /tokenizer_info."""

from baton.checkpoint import files
from baton.checkpoint.template_files import given_template, stored_templates
from baton.checkpoint.tokenizer_config import CONFIG_FILE
from router.api.body import JsonObject
from router.api.json_encoding import Json
from router.inputs.served_model import ServedModel


def describe_tokenizer(model: ServedModel) -> Json:
    """Returns tokenizer_config.json, with the special tokens and the template that are in use."""
    folder, given = model.config.folder, model.settings.chat_template
    stored = files.read(JsonObject, folder / CONFIG_FILE, if_missing="{}")
    templates = {"default": given_template(given)} if given else stored_templates(folder)
    template = templates.get("default") if templates.keys() <= {"default"} else templates
    return {
        **{key: value for key, value in stored.items() if not key.endswith(("_file", "_path"))},
        **model.tokenizer.named_tokens,
        "tokenizer_class": stored.get("tokenizer_class") or "PreTrainedTokenizerFast",
        "chat_template": template,
    }
