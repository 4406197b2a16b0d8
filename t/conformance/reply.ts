// The HTTP answer to one request: plain JSON, until something has to go before the result.

import type { ServerResponse } from "node:http";
import type { Json, RpcError } from "./protocol.ts";

export class Reply {
  readonly response: ServerResponse;
  readonly id: unknown;

  constructor(response: ServerResponse, id: unknown) {
    this.response = response;
    this.id = id;
  }

  openStream() {
    if (this.response.headersSent) return;
    this.response.writeHead(200, { "Content-Type": "text/event-stream", "Cache-Control": "no-cache" });
    this.response.flushHeaders();
  }

  event(message: Json) {
    this.openStream();
    this.response.write(`event: message\ndata: ${JSON.stringify({ jsonrpc: "2.0", ...message })}\n\n`);
  }

  result(result: Json) {
    this.finish(200, { result });
  }

  error({ status, code, message, data }: RpcError) {
    this.finish(status, { error: { code, message, data } });
  }

  empty(status: number) {
    this.response.writeHead(status).end();
  }

  private finish(status: number, outcome: Json) {
    const message = { jsonrpc: "2.0", id: this.id, ...outcome };
    if (this.response.headersSent) {
      this.event(message);
      this.response.end();
    } else {
      this.response.writeHead(status, { "Content-Type": "application/json" }).end(JSON.stringify(message));
    }
  }
}
