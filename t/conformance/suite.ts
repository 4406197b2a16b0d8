// Runs the official suite, and scores its reports.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, openSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";

const SUITE = join(import.meta.dirname, "../sdk/node_modules/@modelcontextprotocol/conformance");

interface Check {
  id: string;
  status: string;
  errorMessage?: string;
}

/** The scenarios that count for a revision: the `server` list of the suite's requirements. */
function scoredScenarios(revision: string): string[] {
  const requirements = readFileSync(join(SUITE, "requirements", `${revision}.yaml`), "utf8");
  const list = /^server:\n((?: +- .*\n)+)/m.exec(requirements)?.[1] ?? "";
  return [...list.matchAll(/- (\S+)/g)].map((item) => item[1]);
}

/** A warning is a broken SHOULD. The fixture alone earns none, so it counts against the router. */
function faults(reports: string, scenario: string): string[] {
  const folder = readdirSync(reports).find((name) => new RegExp(`^server-${scenario}-\\d{4}-`).test(name));
  const checks: Check[] = folder
    ? JSON.parse(readFileSync(join(reports, folder, "checks.json"), "utf8"))
    : [];
  const failed = checks.filter(({ status }) => status === "FAILURE" || status === "WARNING");
  if (failed.length === 0 && !checks.some(({ status }) => status === "SUCCESS")) return ["no check passed"];
  return failed.map(({ id, errorMessage }) => `${id}: ${errorMessage}`);
}

/** Prints the score for one revision, after whatever failed. Returns whether the marks are full. */
export async function score(url: string, revision: string, outOf: number, folder: string): Promise<boolean> {
  const reports = join(folder, revision);
  mkdirSync(reports);
  const output = openSync(join(reports, "output.log"), "w");
  const options = ["--url", url, "--requirements", revision, "--output-dir", reports];
  const suite = spawn(process.execPath, [join(SUITE, "dist/index.js"), "server", ...options], {
    stdio: ["ignore", output, output],
  });
  const [exitCode] = await once(suite, "exit");

  let passed = 0;
  for (const scenario of scoredScenarios(revision)) {
    const found = faults(reports, scenario);
    for (const fault of found) console.error(`${revision} ${scenario}: ${fault}`);
    if (found.length === 0) passed++;
  }
  console.log(`${revision}: ${passed}/${outOf}`);
  return passed === outOf && exitCode === 0;
}
