// Questions for the client, and the tools that ask them over several round trips.

import { createHmac, randomBytes } from "node:crypto";
import { type Handler, isObject, type Json, object, RpcError, say, text } from "./protocol.ts";

export type Question = { method: string; params: Json };

export const elicitation = (message: string, properties: Json): Question => ({
  method: "elicitation/create",
  params: { message, requestedSchema: { type: "object", properties } },
});

export const form = (field: string, type = "string") =>
  elicitation(`Fill in ${field}.`, { [field]: { type } });

export const sampling = (prompt: string): Question => ({
  method: "sampling/createMessage",
  params: { messages: [{ role: "user", content: text(prompt) }], maxTokens: 100 },
});

const roots: Question = { method: "roots/list", params: {} };

const inputRequired = (inputRequests: Json, requestState?: string) => ({
  resultType: "input_required",
  inputRequests,
  requestState,
});

/** Asks until every question has an answer, and keeps no state. */
export function needing(questions: Json, done = (answers: Json) => say(JSON.stringify(answers))): Handler {
  return ({ params }) => {
    const answers = object(params.inputResponses);
    return Object.keys(questions).every((key) => isObject(answers[key]))
      ? done(answers)
      : inputRequired(questions);
  };
}

const key = randomBytes(32);
const seal = (round: number) => `${round}.${createHmac("sha256", key).update(`${round}`).digest("hex")}`;

/** Asks one set of questions per round, and counts the rounds in a signed state. */
function inRounds(...rounds: Json[]): Handler {
  return ({ params: { requestState } }) => {
    const round = requestState === undefined ? 0 : Number.parseInt(String(requestState), 10);
    if (requestState !== undefined && requestState !== seal(round)) {
      throw new RpcError(-32602, "requestState is not one of ours");
    }
    return round < rounds.length ? inputRequired(rounds[round], seal(round + 1)) : say("state-ok");
  };
}

export const roundTripTools: Record<string, Handler> = {
  test_input_required_result_elicitation: needing({ user_name: form("name") }),
  test_input_required_result_sampling: needing({ capital_question: sampling("Name a capital.") }),
  test_input_required_result_list_roots: needing({ client_roots: roots }),
  test_input_required_result_request_state: inRounds({ confirm: form("ok", "boolean") }),
  test_input_required_result_tampered_state: inRounds({ confirm: form("ok", "boolean") }),
  test_input_required_result_multi_round: inRounds({ step1: form("name") }, { step2: form("color") }),
  test_input_required_result_multiple_inputs: inRounds({
    user_name: form("name"),
    greeting: sampling("Greet me."),
    client_roots: roots,
  }),
  test_input_required_result_capabilities: (call) =>
    needing({
      ...(call.capabilities.sampling ? { greeting: sampling("Greet me.") } : {}),
      ...(call.capabilities.elicitation ? { user_name: form("name") } : {}),
    })(call),
  test_streaming_elicitation: needing({ user_name: form("name") }),
};
