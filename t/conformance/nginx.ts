// Real nginx with the module, in front of the fixture.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync, writeFileSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import { join } from "node:path";
import { setTimeout as pause } from "node:timers/promises";

export interface Nginx {
  url: string;
  /** Stops nginx, and returns the lines of its log that tell of a crash. */
  stop(): Promise<string[]>;
}

async function freePort(): Promise<number> {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address() as AddressInfo;
  await once(server.close(), "close");
  return port;
}

export async function startNginx(
  binary: string,
  module: string,
  prefix: string,
  fixturePort: number,
): Promise<Nginx> {
  const port = await freePort();
  const values: Record<string, unknown> = {
    MODULE: JSON.stringify(module),
    PORT: port,
    FIXTURE_PORT: fixturePort,
  };
  const template = readFileSync(join(import.meta.dirname, "nginx.conf"), "utf8");
  writeFileSync(
    join(prefix, "nginx.conf"),
    template.replace(/@(\w+)@/g, (whole, name) => String(values[name] ?? whole)),
  );

  const nginx = spawn(binary, ["-p", prefix, "-c", "nginx.conf", "-e", "error.log"], { stdio: "inherit" });
  const exited = once(nginx, "exit");
  process.on("exit", () => nginx.kill());

  const origin = `http://127.0.0.1:${port}`;
  while (!(await fetch(`${origin}/mcp`).catch(() => false))) {
    if (nginx.exitCode !== null || nginx.signalCode !== null) throw new Error("nginx did not start");
    await pause(50);
  }

  return {
    url: `${origin}/mcp`,
    async stop() {
      nginx.kill();
      await exited;
      const log = readFileSync(join(prefix, "error.log"), "utf8");
      return log.split("\n").filter((line) => /\[(crit|alert|emerg)\]|panicked/.test(line));
    },
  };
}
