// A real server on loopback, with a folder of its own, and real workers for it.

import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

const WORKER = fileURLToPath(new URL("worker.js", import.meta.url));
const PATIENCE_MS = 20_000;

function binary() {
  if (!process.env.WEIRGATE) throw new Error("set WEIRGATE to the path of the weirgate binary");
  return process.env.WEIRGATE;
}

export async function until(what, isSo) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await isSo())) {
    if (Date.now() > deadline) throw new Error(`gave up waiting until ${what}`);
    await sleep(25);
  }
}

async function freePort() {
  const listener = createServer().listen(0, "127.0.0.1");
  await once(listener, "listening");
  const { port } = listener.address();
  await new Promise((closed) => listener.close(closed));
  return port;
}

async function kill(child) {
  if (child.exitCode === null && child.signalCode === null && child.kill("SIGKILL")) await once(child, "exit");
}

/** Text and bytes go as they are, null as null, and anything else as JSON. */
function base64(data) {
  if (data === null || data === undefined) return undefined;
  const isBytes = typeof data === "string" || Buffer.isBuffer(data);
  return Buffer.from(isBytes ? data : JSON.stringify(data)).toString("base64");
}

export class Server {
  #folder;
  #flags = [];
  #secret;
  #process;
  #workers = [];

  /** `tokens` has a secret for each role. The server's own calls use the admin's. */
  static async start({ tokens, registry } = {}) {
    const server = new Server();
    server.#folder = await mkdtemp(join(tmpdir(), "weirgate-console-"));
    server.port = await freePort();
    server.url = `http://127.0.0.1:${server.port}`;
    if (tokens) {
      const file = join(server.#folder, "tokens.toml");
      const entry = ([role, secret]) => `[[token]]\nname = "${role}"\nsecret = "${secret}"\nroles = ["${role}"]\n`;
      await writeFile(file, Object.entries(tokens).map(entry).join("\n"), { mode: 0o600 });
      server.#flags = ["--tokens", file];
      server.#secret = tokens.admin;
    }
    if (registry) server.#flags.push("--schema-registry", registry.url);
    await server.up().catch(async (error) => {
      await server.close();
      throw error;
    });
    return server;
  }

  async up() {
    const flags = ["--data", join(this.#folder, "data"), "--listen", `127.0.0.1:${this.port}`, ...this.#flags];
    this.#process = spawn(binary(), ["serve", ...flags], { stdio: ["ignore", "ignore", "pipe"] });
    let log = "";
    this.#process.stderr.on("data", (text) => (log += text));
    await until("the server is ready", () => {
      if (this.#process.exitCode !== null) throw new Error(`the server exited: ${log}`);
      return fetch(`${this.url}/readyz`).then(({ ok }) => ok, () => false);
    });
  }

  down() {
    return kill(this.#process);
  }

  async close() {
    await Promise.all([...this.#workers, this.#process].map(kill));
    await rm(this.#folder, { recursive: true, force: true });
  }

  async call(method, request = {}) {
    const response = await fetch(`${this.url}/weirgate.v1.${method}`, {
      method: "POST",
      headers: this.#secret ? { Authorization: `Bearer ${this.#secret}` } : {},
      body: JSON.stringify(request),
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if (!response.ok) throw new Error(`${method}: ${await response.text()}`);
    return response.json();
  }

  command(...words) {
    const token = this.#secret ? ["--token", this.#secret] : [];
    return promisify(execFile)(binary(), [...words, "--server", this.url, ...token], { timeout: PATIENCE_MS });
  }

  produce(stream, records, partition) {
    const encoded = records.map(({ key, value, timestamp, headers = [] }) => ({
      key: base64(key),
      value: base64(value),
      timestamp,
      headers: headers.map(([name, bytes]) => ({ name, value: base64(bytes) })),
    }));
    return this.call("Streams/Produce", { stream, records: encoded, partition, create: true });
  }

  group(stream, group) {
    return this.call("Groups/GetGroup", { stream, group, top_keys: 10 });
  }

  /** Starts `worker.js`, and waits until the group's progress has the figures in `awaited`. */
  async work(stream, group, awaited = {}, flags = []) {
    const command = ["work", stream, "--group", group, "--server", this.url, "--workers", "1", ...flags];
    const worker = [process.execPath, WORKER, join(this.#folder, "fixed")];
    this.#workers.push(spawn(binary(), [...command, "--", ...worker], { stdio: "ignore" }));
    await until(`${group} has ${JSON.stringify(awaited)}`, async () => {
      const status = await this.group(stream, group).catch(() => undefined);
      return status?.readers > 0 && Object.entries(awaited).every(([name, value]) => status.progress[name] === value);
    });
  }

  /** From now on the workers ack every record. */
  fix() {
    return writeFile(join(this.#folder, "fixed"), "");
  }
}
