// The few protocol words that every part of the fixture needs.

export type Json = Record<string, unknown>;

export const SESSION_VERSIONS = ["2025-11-25", "2025-06-18", "2025-03-26"];
export const STATELESS_VERSION = "2026-07-28";

/** A `_meta` key that the specification reserves. */
export const reserved = (name: string) => `io.modelcontextprotocol/${name}`;

export const isObject = (value: unknown): value is Json =>
  typeof value === "object" && value !== null && !Array.isArray(value);

/** Reads a member that should be an object, so that a missing one needs no special case. */
export const object = (value: unknown): Json => (isObject(value) ? value : {});

export const text = (words: string) => ({ type: "text", text: words });
export const say = (words: string): Json => ({ content: [text(words)] });

export class RpcError extends Error {
  readonly code: number;
  readonly status: number;
  readonly data?: Json;

  constructor(code: number, message: string, status = 200, data?: Json) {
    super(message);
    this.code = code;
    this.status = status;
    this.data = data;
  }
}

/** One request, as a tool or a prompt sees it in either era. */
export interface Call {
  params: Json;
  capabilities: Json;
  log(message: string): void;
  notify(method: string, params: Json): void;
  /** Puts a question to the client in the middle of the call, which only a session can. */
  ask(method: string, params: Json): Promise<Json>;
}

export type Handler = (call: Call) => Json | Promise<Json>;
