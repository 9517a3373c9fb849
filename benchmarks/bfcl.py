"""Scores a server's tool calls on the Berkeley Function Calling Leaderboard, with the leaderboard's own checker.

    pip download --no-deps bfcl-eval
    python benchmarks/bfcl.py bfcl_eval-*.whl URL --replies ours.json [--compare theirs.json]

Any server of chat completions will do. Replies are kept in the file, and a case that it has is not asked again.
"""

import argparse
import json
import random
import sys
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import httpx

CATEGORIES = ("simple_python", "multiple", "parallel")
TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}


class Case(NamedTuple):
    id: str
    category: str
    messages: list[dict[str, str]]
    functions: list[dict[str, Any]]
    answers: list[dict[str, Any]]


def cases(wheel: Path, each: int, skip: int) -> Iterator[Case]:
    """The same sample of each category every time."""
    for category in CATEGORIES:
        questions, answers = (
            map(json.loads, zipfile.Path(wheel, f"bfcl_eval/{folder}/BFCL_v4_{category}.json").read_text().splitlines())
            for folder in ("data", "data/possible_answer")
        )
        pairs = list(zip(questions, answers, strict=True))
        random.Random(0).shuffle(pairs)
        for question, answer in pairs[skip : skip + each]:
            yield Case(question["id"], category, question["question"][0], question["function"], answer["ground_truth"])


def as_json_schema(schema: Any) -> Any:
    """The data names its types as Python does."""
    if not isinstance(schema, dict):
        return schema
    return {
        key: TYPES.get(value, value) if key == "type" and isinstance(value, str) else as_json_schema(value)
        for key, value in schema.items()
    }


def ask(client: httpx.Client, case: Case) -> dict[str, Any]:
    """OpenAI allows no dot in a tool's name, so the leaderboard writes an underscore."""
    tools = [
        {"type": "function", "function": as_json_schema(function) | {"name": function["name"].replace(".", "_")}}
        for function in case.functions
    ]
    body = {"messages": case.messages, "tools": tools, "parallel_tool_calls": True, "temperature": 0, "max_tokens": 512}
    response = client.post("/v1/chat/completions", json=body)
    if not response.is_success:
        return {"error": response.text, "calls": []}
    choice = response.json()["choices"][0]
    calls = [
        [call["function"]["name"], call["function"]["arguments"]] for call in choice["message"].get("tool_calls") or ()
    ]
    return {"calls": calls, "content": choice["message"].get("content"), "finish_reason": choice["finish_reason"]}


def checker(wheel: Path) -> Callable[[Case, list[dict[str, Any]]], bool]:
    """Its table of models would import every provider's SDK, and the checker reads only one flag from it."""
    sys.path.append(str(wheel))
    models = defaultdict(lambda: SimpleNamespace(underscore_to_dot=True))
    sys.modules["bfcl_eval.constants.model_config"] = SimpleNamespace(MODEL_CONFIG_MAPPING=models)  # type: ignore[assignment]
    check = import_module("bfcl_eval.eval_checker.ast_eval.ast_checker").ast_checker
    python = import_module("bfcl_eval.constants.enums").Language.PYTHON
    return lambda case, calls: check(case.functions, calls, case.answers, python, case.category, "model")["valid"]


def parsed(reply: dict[str, Any]) -> list[dict[str, Any]] | None:
    try:
        return [{name: json.loads(arguments)} for name, arguments in reply["calls"]]
    except ValueError:
        return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("url")
    parser.add_argument("--replies", type=Path, required=True)
    parser.add_argument("--compare", type=Path, help="another run's replies")
    parser.add_argument("--each", type=int, default=100, help="cases of each category")
    parser.add_argument("--skip", type=int, default=0, help="cases of each category to pass over first")
    parser.add_argument("--concurrency", type=int, default=16)
    options = parser.parse_args()

    sample, is_right = list(cases(options.wheel, options.each, options.skip)), checker(options.wheel)
    replies = json.loads(options.replies.read_text()) if options.replies.exists() else {}
    missing = [case for case in sample if case.id not in replies]
    with httpx.Client(base_url=options.url, timeout=None) as client, ThreadPoolExecutor(options.concurrency) as pool:
        for case, reply in zip(missing, pool.map(lambda case: ask(client, case), missing), strict=True):
            replies[case.id] = reply
            options.replies.write_text(json.dumps(replies, indent=1))

    def right(run: dict[str, Any]) -> set[str]:
        return {case.id for case in sample if (calls := parsed(run[case.id])) and is_right(case, calls)}

    ours = right(replies)
    for category in CATEGORIES:
        ids = {case.id for case in sample if case.category == category}
        print(f"{category}: {len(ids & ours)} of {len(ids)}")
    print(f"all: {len(ours)} of {len(sample)}")
    print("replies with arguments that do not parse:", sum(parsed(replies[case.id]) is None for case in sample))
    print(
        "replies with a call left as text:",
        sum("<tool_call>" in (replies[case.id].get("content") or "") for case in sample),
    )
    print("requests that failed:", sum("error" in replies[case.id] for case in sample))
    if options.compare:
        other = json.loads(options.compare.read_text())
        print("the same calls as the other run:", sum(parsed(replies[c.id]) == parsed(other[c.id]) for c in sample))
        print("right only here:", sorted(ours - right(other)))
        print("right only there:", sorted(right(other) - ours))


if __name__ == "__main__":
    main()
