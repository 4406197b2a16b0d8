// The fixture's tools. The suite chooses their names, and checks the shapes that they return.

import { EventEmitter } from "node:events";
import { setTimeout as pause } from "node:timers/promises";
import { audio, embedded, image } from "./content.ts";
import { type Call, type Handler, type Json, object, RpcError, say, text } from "./protocol.ts";
import { elicitation, form, type Question, roundTripTools, sampling } from "./rounds.ts";

/** Tells every listening stream which list has changed. */
export const changes = new EventEmitter<{ list: [name: string] }>().setMaxListeners(0);

const changing = (list: string) => () => {
  changes.emit("list", list);
  return say(`The ${list} have changed.`);
};

const asking = (question: Question) => async (call: Call) =>
  say(JSON.stringify(await call.ask(question.method, question.params)));

const inSteps = (report: (call: Call, percent: number) => void) => async (call: Call) => {
  for (const percent of [0, 50, 100]) {
    report(call, percent);
    await pause(20);
  }
  return say("Done.");
};

const logging = inSteps((call, percent) => call.log(`${percent}% done`));

const titled = (...values: string[]) => values.map((value) => ({ const: value, title: value.toUpperCase() }));

const withDefaults: Json = {
  name: { type: "string", default: "John Doe" },
  age: { type: "integer", default: 30 },
  score: { type: "number", default: 95.5 },
  status: { type: "string", enum: ["active", "inactive", "pending"], default: "active" },
  verified: { type: "boolean", default: true },
};

const withChoices: Json = {
  untitledSingle: { type: "string", enum: ["option1", "option2"] },
  titledSingle: { type: "string", oneOf: titled("value1", "value2") },
  legacyEnum: { type: "string", enum: ["opt1", "opt2"], enumNames: ["One", "Two"] },
  untitledMulti: { type: "array", items: { type: "string", enum: ["option1", "option2"] } },
  titledMulti: { type: "array", items: { anyOf: titled("value1", "value2") } },
};

export const tools: Record<string, Handler> = {
  test_simple_text: () => say("Plain words."),
  test_image_content: () => ({ content: [image] }),
  test_audio_content: () => ({ content: [audio] }),
  test_embedded_resource: () => ({ content: [embedded("test://embedded-resource")] }),
  test_multiple_content_types: () => ({ content: [text("Three kinds:"), image, embedded("test://mixed")] }),
  test_error_handling: () => ({ ...say("This tool always fails."), isError: true }),

  test_tool_with_logging: logging,
  test_logging_tool: logging,
  test_tool_with_progress: inSteps((call, progress) => {
    const { progressToken } = object(call.params._meta);
    if (progressToken !== undefined)
      call.notify("notifications/progress", { progressToken, progress, total: 100 });
  }),

  test_sampling: asking(sampling("Say something.")),
  test_elicitation: asking(form("username")),
  test_elicitation_sep1034_defaults: asking(elicitation("Check these.", withDefaults)),
  test_elicitation_sep1330_enums: asking(elicitation("Pick some.", withChoices)),
  test_missing_capability: ({ capabilities }) => {
    if (capabilities.sampling) return say("The client can sample.");
    throw new RpcError(-32021, "This tool needs sampling", 400, { requiredCapabilities: { sampling: {} } });
  },

  test_trigger_tool_change: changing("tools"),
  test_trigger_prompt_change: changing("prompts"),
  ...roundTripTools,
};
