// The fixture's side of the session era, up to 2025-11-25.

import { randomUUID } from "node:crypto";
import type { IncomingMessage } from "node:http";
import { capabilities, serverInfo, sharedMethods } from "./methods.ts";
import { type Call, type Handler, type Json, object, RpcError, SESSION_VERSIONS } from "./protocol.ts";
import type { Reply } from "./reply.ts";

interface Session {
  capabilities: Json;
  /** Whoever waits for the answer to each question; the index is the question's id. */
  waiting: ((answer: Json) => void)[];
}

const sessions = new Map<string, Session>();

const methods: Record<string, Handler> = {
  ...sharedMethods(-32002),
  ping: () => ({}),
  "logging/setLevel": () => ({}),
  "resources/subscribe": () => ({}),
  "resources/unsubscribe": () => ({}),
};

function initialize(params: Json, reply: Reply) {
  const id = randomUUID();
  sessions.set(id, { capabilities: object(params.capabilities), waiting: [] });
  const protocolVersion =
    SESSION_VERSIONS.find((known) => known === params.protocolVersion) ?? SESSION_VERSIONS[0];
  reply.response.setHeader("Mcp-Session-Id", id);
  reply.result({ protocolVersion, capabilities, serverInfo });
}

function callOn(session: Session, params: Json, reply: Reply): Call {
  return {
    params,
    capabilities: session.capabilities,
    log: (data) => reply.event({ method: "notifications/message", params: { level: "info", data } }),
    notify: (method, params) => reply.event({ method, params }),
    ask: (method, params) => {
      const needed = method.split("/")[0];
      if (!session.capabilities[needed]) throw new RpcError(-32603, `The client did not declare ${needed}`);
      return new Promise((resolve) => reply.event({ id: session.waiting.push(resolve) - 1, method, params }));
    },
  };
}

export async function serveSession(request: IncomingMessage, message: Json, reply: Reply) {
  const params = object(message.params);
  if (message.method === "initialize") return initialize(params, reply);

  const id = request.headers["mcp-session-id"];
  if (typeof id !== "string") throw new RpcError(-32600, "Mcp-Session-Id is missing", 400);
  const session = sessions.get(id);
  if (!session) throw new RpcError(-32600, "No such session", 404);

  if (request.method === "GET") return reply.empty(405);
  if (request.method === "DELETE") {
    sessions.delete(id);
    return reply.empty(200);
  }
  if (message.method === undefined) session.waiting[Number(message.id)]?.(object(message.result));
  if (message.method === undefined || message.id === undefined) return reply.empty(202);

  const handler = methods[String(message.method)];
  if (!handler) throw new RpcError(-32601, "No such method");
  reply.openStream();
  reply.result(await handler(callOn(session, params, reply)));
}
