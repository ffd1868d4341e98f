// Calls the server. Every address is relative to the page's, so --api-prefix and proxies work.

import { setting } from "./settings.js";

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function call(path, { headers, ...options } = {}) {
  const key = setting("apiKey");
  const authorization = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers: { ...authorization, ...headers } });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ServerError(message, response.status);
}

export async function get(path) {
  return (await call(path, { signal: AbortSignal.timeout(10000), cache: "no-store" })).json();
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

// Yields a chat completion's chunks. By `session`, a balancer keeps a conversation with its cache.
export async function* streamChat(request, session, signal) {
  const response = await call("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", "X-Session-ID": session },
    body: JSON.stringify({
      ...request,
      stream: true,
      return_progress: true,
      timings_per_token: true,
    }),
    signal,
  });
  for await (const line of linesOf(response)) {
    if (line === "data: [DONE]") return;
    if (!line.startsWith("data: ")) continue;
    const chunk = JSON.parse(line.slice("data: ".length));
    if (chunk.error) throw new ServerError(chunk.error.message, chunk.error.code);
    yield chunk;
  }
  throw new ServerError("The connection ended before the reply did.");
}
