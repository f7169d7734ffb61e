// Calls to a server: the one that this page came from, or a standby. The API key is kept for this
// tab alone.

const KEY = "pipeline-run key";
let key = "";
try {
  key = sessionStorage.getItem(KEY) ?? "";
} catch {} // storage is forbidden, so the key lasts until a reload

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY, value);
  } catch {}
}

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `HTTP status ${status}`);
    Object.assign(this, { status, code: error?.code });
  }
}

// `server` has a `url` and a `pass` if it is a standby.
export async function call(server, path, signal, body) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  if (server.pass) headers["X-Pipeline-Pass"] = server.pass;
  if (body) headers["Content-Type"] = "application/json";
  const [url, method] = [server.url ? `${server.url}/${path}` : path, body ? "POST" : "GET"];
  const response = await fetch(url, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

// The chunks of a streamed reply, as many at a time as have come. One that ends without its last
// event has been cut off.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let held = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const lines = (held + piece.value).split("\n");
    held = lines.pop();
    const events = lines
      .filter((line) => line.startsWith("data:"))
      .map((line) => line.slice("data:".length).trim());
    const parsed = events.filter((data) => data !== "[DONE]").map((data) => JSON.parse(data));
    yield parsed.filter((chunk) => !chunk.error);
    const failure = parsed.find((chunk) => chunk.error);
    if (failure) throw new Refusal(response.status, failure.error);
    if (events.includes("[DONE]")) return;
  }
  throw new Error("The reply was cut off.");
}
