// A worker that does as a record's headers say. `hold`, `retry` or `reject` gives that verdict, with the header's
// value as the error, until the file that is its argument exists. `ms` is how long the work takes.

import { existsSync } from "node:fs";
import { createInterface } from "node:readline";

createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, headers = [], group } = JSON.parse(line);
  const said = Object.fromEntries(headers);
  const fails = (said.group ?? group) === group && !existsSync(process.argv[2]);
  const verdict = (fails && ["hold", "retry", "reject"].find((name) => name in said)) || "ack";
  setTimeout(() => console.log(JSON.stringify({ [verdict]: id, error: said[verdict] })), Number(said.ms ?? 0));
});
