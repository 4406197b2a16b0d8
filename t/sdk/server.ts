// The backends of README.md on the official TypeScript SDK. Prints its port.

import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import type { AddressInfo } from "node:net";
import { toNodeHandler } from "@modelcontextprotocol/node";
import {
  acceptedContent,
  completable,
  createMcpHandler,
  inputRequired,
  isLegacyRequest,
  McpServer,
  ResourceTemplate,
  type ServerContext,
  WebStandardStreamableHTTPServerTransport,
} from "@modelcontextprotocol/server";
import { z } from "zod";

const say = (text: string) => ({ content: [{ type: "text" as const, text }] });

async function report(context: ServerContext, progress: number) {
  const progressToken = context.mcpReq._meta?.progressToken;
  if (progressToken === undefined) return;
  await context.mcpReq.notify({ method: "notifications/progress", params: { progressToken, progress } });
}

class Backend {
  readonly label: string;
  readonly cancelled = Promise.withResolvers<void>();
  readonly sessions = new Map<string, WebStandardStreamableHTTPServerTransport>();
  readonly stateless = createMcpHandler(() => this.server("stateless"), { legacy: "reject" });

  constructor(label: string) {
    this.label = label;
  }

  async fetch(request: Request): Promise<Response> {
    const inSession =
      this.label === "both" ? await isLegacyRequest(request.clone()) : this.label === "session";
    if (!inSession) return this.stateless.fetch(request);

    const known = this.sessions.get(request.headers.get("mcp-session-id") ?? "");
    if (known) return known.handleRequest(request);

    const transport = new WebStandardStreamableHTTPServerTransport({
      sessionIdGenerator: randomUUID,
      onsessioninitialized: (id) => void this.sessions.set(id, transport),
    });
    await this.server("session").connect(transport);
    return transport.handleRequest(request);
  }

  server(era: string): McpServer {
    const server = new McpServer({ name: this.label, version: "1.0.0" });
    this.addTools(server, era);

    const city = completable(z.string(), (start) => [`${start}is`]);
    server.registerPrompt("visit", { argsSchema: z.object({ city }) }, ({ city }) => ({
      messages: [{ role: "user", content: { type: "text", text: `${this.label} visits ${city}` } }],
    }));

    const memo = (uri: URL, text: string) => ({ contents: [{ uri: uri.href, text }] });
    const notes = new ResourceTemplate(`memo://${this.label}/notes/{id}`, { list: undefined });
    server.registerResource("today", `memo://${this.label}/today`, {}, (uri) =>
      memo(uri, `${this.label} today`),
    );
    server.registerResource("note", notes, {}, (uri, { id }) => memo(uri, `${this.label} note ${id}`));
    return server;
  }

  addTools(server: McpServer, era: string) {
    server.registerTool("whoami", {}, () => say(`${this.label} ${era}`));

    const text = z.string().meta({ "x-mcp-header": "Text" });
    server.registerTool("echo", { inputSchema: z.object({ text }) }, ({ text }) => say(text));

    server.registerTool(
      "add",
      { inputSchema: z.object({ a: z.int(), b: z.int() }), outputSchema: z.object({ sum: z.int() }) },
      ({ a, b }) => ({ ...say(`${a + b}`), structuredContent: { sum: a + b } }),
    );

    server.registerTool("ask", {}, (context) => {
      const answer = acceptedContent(context.mcpReq.inputResponses, "who");
      if (answer) return say(`Hello, ${answer.name}`);
      const who = inputRequired.elicit({ message: "Who?", requestedSchema: z.object({ name: z.string() }) });
      return inputRequired({ inputRequests: { who } });
    });

    server.registerTool("hang", {}, async (context) => {
      const aborted = once(context.mcpReq.signal, "abort");
      await report(context, 1);
      await aborted;
      this.cancelled.resolve();
      return say("too late");
    });
    server.registerTool("await_cancel", {}, () => this.cancelled.promise.then(() => say("cancelled")));

    server.registerTool("announce", {}, () => {
      if (era === "session") server.sendToolListChanged();
      this.stateless.notify.toolsChanged();
      return say("announced");
    });
  }
}

const backends = new Map(["session", "stateless", "both"].map((label) => [`/${label}`, new Backend(label)]));
const fetch = async (request: Request) =>
  backends.get(new URL(request.url).pathname)?.fetch(request) ?? new Response(null, { status: 404 });

const http = createServer(toNodeHandler({ fetch })).listen(0, "127.0.0.1");
await once(http, "listening");
console.log((http.address() as AddressInfo).port);
