// An MCP server of both eras that offers what the conformance suite asks for.

import { once } from "node:events";
import { createServer, type IncomingMessage, type Server, type ServerResponse } from "node:http";
import { json } from "node:stream/consumers";
import { object, RpcError, reserved, SESSION_VERSIONS } from "./protocol.ts";
import { Reply } from "./reply.ts";
import { serveSession } from "./session.ts";
import { serveStateless } from "./stateless.ts";

const LOCAL_ORIGIN = /^http:\/\/(127\.0\.0\.1|localhost)(:\d+)?$/;

async function serve(request: IncomingMessage, response: ServerResponse) {
  const message = object(await json(request).catch(() => undefined));
  const reply = new Reply(response, message.id);
  const { origin, "mcp-protocol-version": header } = request.headers;
  const version = object(object(message.params)._meta)[reserved("protocolVersion")] ?? header;

  try {
    if (origin && !LOCAL_ORIGIN.test(origin)) throw new RpcError(-32600, "Origin is not allowed", 403);
    if (version === undefined || SESSION_VERSIONS.includes(String(version))) {
      await serveSession(request, message, reply);
    } else {
      await serveStateless(request.headers, message, reply);
    }
  } catch (error) {
    if (!(error instanceof RpcError)) throw error;
    reply.error(error);
  }
}

/** Starts the fixture on a free loopback port. */
export async function startFixture(): Promise<Server> {
  const server = createServer(serve).listen(0, "127.0.0.1");
  await once(server, "listening");
  return server;
}
