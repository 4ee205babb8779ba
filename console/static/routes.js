// The addresses of the pages, which are all in the hash.

/** @param {string[]} path @param {{ [name: string]: Int | string | undefined }} [query] */
export function href(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return `#/${path.map(encodeURIComponent).join("/")}${search.size > 0 ? `?${search}` : ""}`;
}

/** A cursor has no page but its stream's. @param {{ kind: string, stream: string, name: string }} consumer */
export function consumerHref({ kind, stream, name }) {
  return href(kind === "group" ? ["groups", stream, name] : kind === "table" ? ["tables", name] : ["streams", stream]);
}

export function currentRoute() {
  const [path, ...search] = location.hash.replace(/^#\/?/, "").split("?");
  return { path: path.split("/").filter(Boolean).map(decoded), query: new URLSearchParams(search.join("?")) };
}

/** @param {string} part */
function decoded(part) {
  try {
    return decodeURIComponent(part);
  } catch {
    return part;
  }
}
