// The fixture's prompts and resources. The suite chooses their names and URIs.

import { type Handler, type Json, object, text } from "./protocol.ts";
import { form, needing } from "./rounds.ts";

const PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==";
const SILENCE = "UklGRiQAAABXQVZFZm10IBAAAAABAAEAQB8AAEAfAAABAAgAZGF0YQAAAAA=";

export const image = { type: "image", mimeType: "image/png", data: PIXEL };
export const audio = { type: "audio", mimeType: "audio/wav", data: SILENCE };
export const embedded = (uri: unknown) => ({
  type: "resource",
  resource: { uri, mimeType: "text/plain", text: "Carried inside a message." },
});

const fromUser = (...blocks: Json[]) => ({ messages: blocks.map((content) => ({ role: "user", content })) });

export const prompts: Record<string, { arguments?: string[]; get: Handler }> = {
  test_simple_prompt: { get: () => fromUser(text("Say hello.")) },
  test_prompt_with_image: { get: () => fromUser(image, text("Describe the picture.")) },
  test_prompt_with_arguments: {
    arguments: ["arg1", "arg2"],
    get: ({ params }) => fromUser(text(`Compare ${Object.values(object(params.arguments)).join(" and ")}.`)),
  },
  test_prompt_with_embedded_resource: {
    arguments: ["resourceUri"],
    get: ({ params }) => fromUser(embedded(object(params.arguments).resourceUri), text("Sum this up.")),
  },
  test_input_required_result_prompt: {
    get: needing({ user_context: form("context") }, (answers) => fromUser(text(JSON.stringify(answers)))),
  },
};

export const resources: Record<string, Json & { mimeType: string }> = {
  "test://static-text": { mimeType: "text/plain", text: "Words that never change." },
  "test://static-binary": { mimeType: "image/png", blob: PIXEL },
  "test://watched-resource": { mimeType: "text/plain", text: "Words worth watching." },
};

export const template = { uriTemplate: "test://template/{id}/data", name: "record", description: "A record" };

export function read(uri: string): Json | undefined {
  const id = /^test:\/\/template\/([^/]+)\/data$/.exec(uri)?.[1];
  const body = id ? { mimeType: "application/json", text: JSON.stringify({ id }) } : resources[uri];
  return body && { contents: [{ uri, ...body }] };
}
