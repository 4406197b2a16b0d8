// The fixture's side of the stateless era, 2026-07-28.

import type { IncomingHttpHeaders } from "node:http";
import { capabilities, serverInfo, sharedMethods } from "./methods.ts";
import {
  type Handler,
  isObject,
  type Json,
  object,
  RpcError,
  reserved,
  STATELESS_VERSION,
} from "./protocol.ts";
import type { Reply } from "./reply.ts";
import { changes } from "./tools.ts";

const methods: Record<string, Handler> = {
  ...sharedMethods(-32602),
  "server/discover": () => ({ supportedVersions: [STATELESS_VERSION], capabilities }),
};

const isCacheable = (method: string) => /\/(list|read|discover)$/.test(method);

function validate(headers: IncomingHttpHeaders, method: string, params: Json) {
  const meta = object(params._meta);
  const requested = meta[reserved("protocolVersion")];
  if (typeof requested !== "string" || !isObject(meta[reserved("clientCapabilities")])) {
    throw new RpcError(-32602, "_meta lacks the version or the capabilities", 400);
  }

  const mirrored = {
    "mcp-protocol-version": requested,
    "mcp-method": method,
    "mcp-name": params.name ?? params.uri,
  };
  for (const [name, value] of Object.entries(mirrored)) {
    if (headers[name] !== value) throw new RpcError(-32020, `${name} differs from the body`, 400);
  }

  if (requested !== STATELESS_VERSION) {
    throw new RpcError(-32022, "Unsupported version", 400, { requested, supported: [STATELESS_VERSION] });
  }
}

function listen(wanted: Json, reply: Reply) {
  const _meta = { [reserved("subscriptionId")]: reply.id };
  const lists = ["tools", "prompts"].filter((list) => wanted[`${list}ListChanged`]);
  const notifications = Object.fromEntries(lists.map((list) => [`${list}ListChanged`, true]));
  reply.event({ method: "notifications/subscriptions/acknowledged", params: { _meta, notifications } });

  const relay = (list: string) => {
    if (lists.includes(list))
      reply.event({ method: `notifications/${list}/list_changed`, params: { _meta } });
  };
  changes.on("list", relay);
  reply.response.on("close", () => changes.off("list", relay));
}

export async function serveStateless(headers: IncomingHttpHeaders, message: Json, reply: Reply) {
  if (message.id === undefined) return reply.empty(202);

  const method = String(message.method);
  const params = object(message.params);
  validate(headers, method, params);
  if (method === "subscriptions/listen") return listen(object(params.notifications), reply);

  const handler = methods[method];
  if (!handler) throw new RpcError(-32601, "No such method", 404);

  const meta = object(params._meta);
  const result = await handler({
    params,
    capabilities: object(meta[reserved("clientCapabilities")]),
    log: (data) => {
      if (meta[reserved("logLevel")])
        reply.event({ method: "notifications/message", params: { level: "info", data } });
    },
    notify: (method, params) => reply.event({ method, params }),
    ask: () => Promise.reject(new RpcError(-32603, "This tool needs a session")),
  });
  reply.result({
    resultType: "complete",
    ...(isCacheable(method) ? { ttlMs: 60_000, cacheScope: "public" } : {}),
    ...result,
    _meta: { [reserved("serverInfo")]: serverInfo },
  });
}
