"""The tour of README.md on the official Python SDK.

Usage: python client.py URL ERA PREFIX...
"""

import json
import sys
from contextlib import AsyncExitStack
from typing import Any

import anyio
from mcp import Client
from mcp.types import ElicitResult, PromptReference, ToolListChangedNotification

url, era, *prefixes = sys.argv[1:]
changes: list[object] = []


async def answer(context: Any, params: Any) -> ElicitResult:
    return ElicitResult(action="accept", content={"name": "Ada"})


async def on_message(message: object) -> None:
    if isinstance(message, ToolListChangedNotification):
        changes.append(message)


def text_of(part: Any) -> str:
    return str(part.text)


async def visit(client: Client, prefix: str) -> dict[str, Any]:
    async def call(tool: str, **arguments: Any) -> str:
        return text_of((await client.call_tool(prefix + tool, arguments)).content[0])

    async def read(uri: str) -> str:
        return text_of((await client.read_resource(uri)).contents[0])

    whoami = await call("whoami")
    label, backend_era = whoami.split()
    prompt = PromptReference(name=f"{prefix}visit")

    with anyio.CancelScope() as hanging:

        async def give_up(progress: float, total: float | None, message: str | None) -> None:
            hanging.cancel()

        await client.call_tool(f"{prefix}hang", progress_callback=give_up)

    # Nothing tells a session client when its stream has reached the backend.
    changes.clear()
    while not changes:
        await call("announce")
        await anyio.sleep(0.05)

    return {
        "whoami": whoami,
        "echo": await call("echo", text=" Grüße, 世界"),
        "add": (await client.call_tool(f"{prefix}add", {"a": 2, "b": 3})).structured_content,
        "ask": await call("ask") if backend_era == era else None,
        "hang": await call("await_cancel"),
        "prompt": text_of((await client.get_prompt(prompt.name, {"city": "Oslo"})).messages[0].content),
        "completion": (await client.complete(prompt, {"name": "city", "value": "Par"})).completion.values,
        "resource": await read(f"memo://{label}/today"),
        "template": await read(f"memo://{label}/notes/7"),
    }


async def main() -> None:
    mode = "legacy" if era == "session" else "auto"
    client = Client(url, mode=mode, elicitation_callback=answer, message_handler=on_message)
    async with client, AsyncExitStack() as listening:
        if era == "stateless":
            await listening.enter_async_context(client.listen(tools_list_changed=True))
        report = {
            "version": client.protocol_version,
            "tools": sorted(tool.name for tool in (await client.list_tools()).tools),
            "prompts": sorted(prompt.name for prompt in (await client.list_prompts()).prompts),
            "resources": sorted(resource.uri for resource in (await client.list_resources()).resources),
            "visits": [await visit(client, prefix) for prefix in prefixes],
        }
    print(json.dumps(report))


anyio.run(main)
