"""A tool loop in each agent library, through each protocol that it speaks, whole and streamed.

The libraries are imported where they are used, because `make test` collects this file without them.
"""

import asyncio
import json
from typing import Literal

import pytest

from tests.support.equipped import KEY
from tests.support.scripted_cluster import CONTEXT, NAME, call

pytestmark = [pytest.mark.clients, pytest.mark.filterwarnings("ignore::UserWarning:pydantic")]

QUESTION = "What is the weather in Oslo?"
City = Literal["Oslo", "Århus"]
WEATHER = {
    "name": "weather",
    "description": "Returns a city's weather.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Århus"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
SHORT = {"temperature": 0, "max_tokens": 100, "parallel_tool_calls": False}
LITELLM_MODELS = {
    "chat": (f"openai/{NAME}", "/v1"),
    "responses": (f"openai/responses/{NAME}", "/v1"),
    "messages": (f"anthropic/{NAME}", ""),
}


async def in_openai_agents(url, protocol, streams, weather, forces):
    import agents
    from openai import AsyncOpenAI

    kinds = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as client:
        agent = agents.Agent(
            name="forecaster",
            instructions="Be brief.",
            model=kinds[protocol](NAME, client),
            tools=[agents.function_tool(weather)],
            model_settings=agents.ModelSettings(
                **({"tool_choice": "required", **SHORT} if forces else {})
            ),
        )
        if not streams:
            return (await agents.Runner.run(agent, QUESTION)).final_output
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def in_pydantic_ai(url, protocol, streams, weather, forces):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if protocol == "messages":
        model = AnthropicModel(NAME, provider=AnthropicProvider(base_url=url, api_key=KEY))
    else:
        kind = OpenAIChatModel if protocol == "chat" else OpenAIResponsesModel
        model = kind(NAME, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    options = {"tools": [weather]}
    if forces:  # it forces a call if the agent's output is a function's result
        options = {"output_type": weather, "model_settings": {"temperature": 0}}
    agent = Agent(model, instructions="Be brief.", **options)

    async def read_events(context, events):
        async for _ in events:
            pass

    return (await agent.run(QUESTION, event_stream_handler=read_events if streams else None)).output


async def in_litellm(url, protocol, streams, weather, forces):
    import litellm

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    for choice in ("required", "none") if forces else ("auto", "auto"):
        answer = litellm.completion(
            **litellm_options(url, protocol),
            **(SHORT if forces else {}),
            messages=messages,
            tools=[{"type": "function", "function": WEATHER}],
            tool_choice=choice,
            stream=streams,
        )
        if streams:
            answer = litellm.stream_chunk_builder(list(answer))
        messages.append(message := answer.choices[0].message)
        for each in message.tool_calls or ():
            result = weather(**json.loads(each.function.arguments))
            messages.append({"role": "tool", "tool_call_id": each.id, "content": result})
    return message.content


def litellm_options(url, protocol):
    model, path = LITELLM_MODELS[protocol]
    return {"model": model, "api_base": url + path, "api_key": KEY}


@pytest.fixture(
    params=[
        (in_openai_agents, "chat"),
        (in_openai_agents, "responses"),
        *((loop, protocol) for loop in (in_pydantic_ai, in_litellm) for protocol in LITELLM_MODELS),
    ],
    ids=lambda param: f"{param[0].__name__}-{param[1]}",
)
def run_loop(request, streams):
    loop, protocol = request.param

    def run(server, forces):
        """Returns the final answer, and the cities that the tool was called with."""
        cities = []

        def weather(city: City) -> str:
            """Returns a city's weather."""
            cities.append(city)
            return f"Sleet in {city}"

        return asyncio.run(loop(server.url, protocol, streams, weather, forces)), cities

    return run


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streams(request):
    return request.param


def test_a_model_thinks_calls_twice_and_answers(scripted, run_loop):
    calls = call("weather", city="Oslo") + call("weather", city="Århus")
    scripted.script(
        {"Sleet": "<think>Wet.</think>Take a coat.", "": f"<think>Hm.</think>Wait.{calls}"}
    )
    answer, cities = run_loop(scripted, forces=False)
    assert (answer, sorted(cities)) == ("Take a coat.", ["Oslo", "Århus"])
    first, second = scripted.requests()
    assert second["prompt"].startswith(first["prompt"])
    turn = second["prompt"].removeprefix(first["prompt"])
    assert turn.count("<tool_call>") == turn.count("tool\nSleet in ") == 2
    assert turn.count("Wait.") == 1
    assert second["cached_tokens"] >= first["prompt_tokens"] // 16 * 16


def test_a_real_model_makes_a_forced_call(real, run_loop):
    answer, cities = run_loop(real, forces=True)
    assert cities[0] == "Oslo"
    assert answer


@pytest.mark.parametrize("protocol", LITELLM_MODELS)
def test_litellm_recognizes_a_full_context(scripted, protocol, streams):
    import litellm

    options = litellm_options(scripted.url, protocol)
    messages = [{"role": "user", "content": "a " * CONTEXT}]
    with pytest.raises(litellm.ContextWindowExceededError):
        list(litellm.completion(**options, messages=messages, stream=streams))
