"""On PYTHONPATH, this makes a real cluster write the answers that a test chooses.

$SCRIPT/answers.json lists pairs of a text and an answer. The first pair whose text is in the prompt
gives the answer, which replaces the grammar that the nodes get. The router parses it as it would a
model's own. Each request's id and prompt are added to $SCRIPT/requests.jsonl.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path


def follow_script(parser_type, folder):
    from llguidance import LLMatcher

    original = parser_type.prepare

    async def prepare(self, *arguments):
        body, prepared = await original(self, *arguments)
        [request], tokenizer = prepared.requests, self._processor.model.tokenizer
        prompt = tokenizer.decode(request.token_ids, skip_special_tokens=False)
        with (folder / "requests.jsonl").open("a") as log:
            print(json.dumps({"id": prepared.id, "prompt": prompt}), file=log)
        pairs = json.loads((folder / "answers.json").read_text())
        answer = next(answer for text, answer in pairs if text in prompt)
        grammar = LLMatcher.grammar_from_lark(f"start: {json.dumps(answer)}")
        params = replace(request.params, grammar=grammar, reasoning=None)
        return body, replace(prepared, requests=[replace(request, params=params)])

    parser_type.prepare = prepare


if "baton_cli.launch.entrypoints.router" in sys.orig_argv:
    from router.api.request_parser import RequestParser

    follow_script(RequestParser, Path(os.environ["SCRIPT"]))
