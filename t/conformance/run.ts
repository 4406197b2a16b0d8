// Scores the fixture behind nginx, or with no NGINX and MODULE the fixture alone.
//
// Usage: node run.ts FOLDER [NGINX MODULE]

import { mkdirSync, rmSync } from "node:fs";
import type { AddressInfo } from "node:net";
import { startFixture } from "./fixture.ts";
import { startNginx } from "./nginx.ts";
import { score } from "./suite.ts";

const FULL_MARKS = { "2025-11-25": 30, "2026-07-28": 37 };

// Without these, a signal would skip the exit handler that stops nginx.
for (const signal of ["SIGINT", "SIGTERM"]) process.on(signal, () => process.exit(1));

const [folder, binary, module] = process.argv.slice(2);
rmSync(folder, { recursive: true, force: true });
mkdirSync(folder, { recursive: true });

const { port } = (await startFixture()).address() as AddressInfo;
const nginx = binary ? await startNginx(binary, module, folder, port) : undefined;

let passed = true;
for (const [revision, outOf] of Object.entries(FULL_MARKS)) {
  passed = (await score(nginx?.url ?? `http://127.0.0.1:${port}/mcp`, revision, outOf, folder)) && passed;
}

for (const crash of (await nginx?.stop()) ?? []) {
  console.error(crash);
  passed = false;
}
if (!passed) console.error(`The reports and nginx's log are in ${folder}`);
process.exit(passed ? 0 : 1);
