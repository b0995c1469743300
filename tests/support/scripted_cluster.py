"""A real cluster with a 32k context, whose answers a test writes."""

import json
import os
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

from tests.support.checkpoints import REAL_MODEL, write_random
from tests.support.equipped import KEY
from tests.support.server import Server

CONTEXT = 32_768
NAME = "my-model"
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}{% for call in m.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}"
    "</tool_call>{% endfor %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def call(name, **arguments):
    """Returns a call as the model writes it, which is also how the template shows it later."""
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class ScriptedCluster(Server):
    """Has tiny random weights and a real tokenizer. No flag names its formats."""

    def __init__(self, folder):
        self._folder, model = folder, folder / "model"
        sizes = {"vocab_size": 49_152, "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
        write_random(model, eos_token_id=2, **sizes)
        shutil.copyfile(hf_hub_download(REAL_MODEL, "tokenizer.json"), model / "tokenizer.json")
        config = {"eos_token": "<|im_end|>", "chat_template": _TEMPLATE}
        (model / "tokenizer_config.json").write_text(json.dumps(config))
        paths = [Path(__file__).parent / "scripted_model", os.environ.get("PYTHONPATH")]
        super().__init__(
            model,
            f"--served-model-name {NAME} --api-key {KEY} --admin-key {KEY}",
            admin_key=KEY,
            PYTHONPATH=":".join(map(str, filter(None, paths))),
            SCRIPT=str(folder),
            OMP_NUM_THREADS="1",
        )

    def script(self, answers):
        """Maps texts to answers. A prompt gets the answer of the first text that it contains."""
        (self._folder / "answers.json").write_text(json.dumps(list(answers.items())))
        (self._folder / "requests.jsonl").write_text("")

    def requests(self):
        """Returns the `prompt` and the record of each request since `script`."""
        lines = (self._folder / "requests.jsonl").read_text().splitlines()
        return [each | self.get(f"/requests/{each['id']}") for each in map(json.loads, lines)]
