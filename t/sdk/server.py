"""The backends of README.md on the official Python SDK. Prints its port."""

import socket
from contextlib import AsyncExitStack
from typing import Annotated, Any

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from mcp.types import Completion, CompletionArgument
from pydantic import BaseModel, Field
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

STATELESS = "2026-07-28"
VERSION_HEADER = (b"mcp-protocol-version", STATELESS.encode())


class Sum(BaseModel):
    sum: int


class Person(BaseModel):
    name: str


def ask_who() -> Elicit[Person]:
    return Elicit("Who?", Person)


def add_tools(server: MCPServer, label: str) -> None:
    cancelled = anyio.Event()

    @server.tool()
    def whoami(context: Context) -> str:
        return f"{label} {'stateless' if context.protocol_version == STATELESS else 'session'}"

    @server.tool()
    def echo(text: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Text"})]) -> str:
        return text

    @server.tool()
    def add(a: int, b: int) -> Sum:
        return Sum(sum=a + b)

    @server.tool()
    def ask(person: Annotated[Person, Resolve(ask_who)]) -> str:
        return f"Hello, {person.name}"

    @server.tool()
    async def hang(context: Context) -> None:
        try:
            await context.report_progress(1)
            await anyio.sleep_forever()
        finally:
            cancelled.set()

    @server.tool()
    async def await_cancel() -> str:
        await cancelled.wait()
        return "cancelled"

    @server.tool()
    async def announce(context: Context) -> str:
        if context.protocol_version == STATELESS:
            await context.notify_tools_changed()
        else:
            await context.session.send_tool_list_changed()
        return "announced"


def backend(label: str) -> MCPServer:
    server = MCPServer(label, log_level="WARNING")
    add_tools(server, label)

    @server.prompt()
    def visit(city: str) -> str:
        return f"{label} visits {city}"

    async def complete(_ref: Any, argument: CompletionArgument, _context: Any) -> Completion:
        return Completion(values=[f"{argument.value}is"])

    server.completion()(complete)  # type: ignore[no-untyped-call]

    @server.resource(f"memo://{label}/today")
    def today() -> str:
        return f"{label} today"

    @server.resource(f"memo://{label}/notes/{{id}}")
    def note(id: str) -> str:
        return f"{label} note {id}"

    return server


async def main() -> None:
    servers = {f"/{label}": backend(label) for label in ("session", "stateless", "both")}
    apps = {path: server.streamable_http_app(streamable_http_path=path) for path, server in servers.items()}

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        """The SDK always speaks both eras, and tells them apart by one header."""
        path, headers = scope["path"], scope["headers"]
        if path == "/stateless" and VERSION_HEADER not in headers:
            error = {"code": -32022, "message": "Unsupported version", "data": {"supported": [STATELESS]}}
            return await JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)(
                scope, receive, send
            )
        if path == "/session":
            scope["headers"] = [header for header in headers if header != VERSION_HEADER]
        await apps[path](scope, receive, send)

    async with AsyncExitStack() as running:
        for server in servers.values():
            await running.enter_async_context(server.session_manager.run())
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        await uvicorn.Server(uvicorn.Config(route, lifespan="off", log_level="warning")).serve([listener])


anyio.run(main)
