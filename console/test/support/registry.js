// A schema registry on loopback, and the bytes of the Avro records that name its schemas.

import { once } from "node:events";
import { createServer } from "node:http";

export class Registry {
  /** While this is true, every request gets the status 503. */
  isDown = false;
  #listener = createServer((request, response) => this.#answer(request, response));

  /** `schemas` has an Avro schema for each id. A test may add to the registry's copy. */
  static async start(schemas) {
    const registry = new Registry();
    registry.schemas = { ...schemas };
    registry.#listener.listen(0, "127.0.0.1");
    await once(registry.#listener, "listening");
    registry.url = `http://127.0.0.1:${registry.#listener.address().port}`;
    return registry;
  }

  #answer(request, response) {
    const send = (status, body) => {
      response.writeHead(status, { "Content-Type": "application/json" });
      response.end(JSON.stringify(body));
    };
    const schema = this.schemas[request.url.match(/^\/schemas\/ids\/(\d+)/)?.[1]];
    if (this.isDown) send(503, { message: "Down for maintenance" });
    else if (schema) send(200, { schema: JSON.stringify(schema) });
    else send(404, { error_code: 40403, message: "Schema not found" });
  }

  close() {
    this.#listener.close();
    this.#listener.closeAllConnections();
  }
}

/** Encodes a record's fields after a registry's frame. Each number and each string's length must be below 64. */
export function avro(schemaId, ...fields) {
  const encode = (field) => {
    return typeof field === "number" ? [field * 2] : [Buffer.byteLength(field) * 2, ...Buffer.from(field)];
  };
  return Buffer.from([0, 0, 0, 0, schemaId, ...fields.flatMap(encode)]);
}
