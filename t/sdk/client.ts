// The tour of README.md on the official TypeScript SDK.
//
// Usage: node client.ts URL ERA PREFIX...

import { setTimeout as pause } from "node:timers/promises";
import { Client, type RequestOptions, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";

const [url, era, ...prefixes] = process.argv.slice(2);

const client = new Client(
  { name: "tour", version: "1.0.0" },
  {
    capabilities: { elicitation: { form: {} } },
    versionNegotiation: { mode: era === "session" ? "legacy" : "auto" },
  },
);
client.setRequestHandler("elicitation/create", () => ({ action: "accept", content: { name: "Ada" } }));

let changes = 0;
client.setNotificationHandler("notifications/tools/list_changed", () => void changes++);

const textOf = (part: object) => ("text" in part ? String(part.text) : JSON.stringify(part));

async function visit(prefix: string) {
  const call = async (tool: string, args = {}, options?: RequestOptions) =>
    textOf((await client.callTool({ name: prefix + tool, arguments: args }, options)).content[0]);
  const read = async (uri: string) => textOf((await client.readResource({ uri })).contents[0]);

  const whoami = await call("whoami");
  // Before any change is announced: the SDK drops a list that a notice overtakes, and this call needs one.
  const echo = await call("echo", { text: " Grüße, 世界" });
  const [label, backendEra] = whoami.split(" ");
  const prompt = { type: "ref/prompt" as const, name: `${prefix}visit` };

  const hanging = new AbortController();
  await call("hang", {}, { signal: hanging.signal, onprogress: () => hanging.abort() }).catch((error) => {
    if (!hanging.signal.aborted) throw error;
  });

  // Nothing tells a session client when its stream has reached the backend.
  for (const before = changes; changes === before; await pause(50)) await call("announce");

  return {
    whoami,
    echo,
    add: (await client.callTool({ name: `${prefix}add`, arguments: { a: 2, b: 3 } })).structuredContent,
    ask: backendEra === era ? await call("ask") : null,
    hang: await call("await_cancel"),
    prompt: textOf(
      (await client.getPrompt({ name: prompt.name, arguments: { city: "Oslo" } })).messages[0].content,
    ),
    completion: (await client.complete({ ref: prompt, argument: { name: "city", value: "Par" } })).completion
      .values,
    resource: await read(`memo://${label}/today`),
    template: await read(`memo://${label}/notes/7`),
  };
}

await client.connect(new StreamableHTTPClientTransport(new URL(url)));
if (era === "stateless") await client.listen({ toolsListChanged: true });

const report = {
  version: client.getNegotiatedProtocolVersion(),
  tools: (await client.listTools()).tools.map(({ name }) => name).sort(),
  prompts: (await client.listPrompts()).prompts.map(({ name }) => name).sort(),
  resources: (await client.listResources()).resources.map(({ uri }) => uri).sort(),
  visits: [] as unknown[],
};
for (const prefix of prefixes) report.visits.push(await visit(prefix));

await client.close();
console.log(JSON.stringify(report));
