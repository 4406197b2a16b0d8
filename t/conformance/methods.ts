// The methods that both eras have.

import { prompts, read, resources, template } from "./content.ts";
import { type Handler, RpcError } from "./protocol.ts";
import { tools } from "./tools.ts";

export const serverInfo = { name: "conformance-fixture", version: "1.0.0" };

export const capabilities = {
  tools: { listChanged: true },
  prompts: { listChanged: true },
  resources: { subscribe: true },
  completions: {},
  logging: {},
};

function named<T>(table: Record<string, T>, name: unknown): T {
  if (!Object.hasOwn(table, String(name))) throw new RpcError(-32602, `Nothing is called ${name}`);
  return table[String(name)];
}

/** The eras differ here only in the code for a resource that doesn't exist. */
export const sharedMethods = (missingResource: number): Record<string, Handler> => ({
  "tools/list": () => ({
    tools: Object.keys(tools).map((name) => ({ name, description: name, inputSchema: { type: "object" } })),
  }),
  "tools/call": (call) => named(tools, call.params.name)(call),

  "prompts/list": () => ({
    prompts: Object.entries(prompts).map(([name, prompt]) => ({
      name,
      description: name,
      arguments: prompt.arguments?.map((argument) => ({ name: argument, required: true })),
    })),
  }),
  "prompts/get": (call) => named(prompts, call.params.name).get(call),
  "completion/complete": () => ({ completion: { values: ["paris", "park"], hasMore: false } }),

  "resources/list": () => ({
    resources: Object.entries(resources).map(([uri, { mimeType }]) => ({
      uri,
      mimeType,
      name: uri,
      description: uri,
    })),
  }),
  "resources/templates/list": () => ({ resourceTemplates: [template] }),
  "resources/read": ({ params: { uri } }) => {
    const result = read(String(uri));
    if (!result) throw new RpcError(missingResource, "No such resource", 200, { uri });
    return result;
  },
});
