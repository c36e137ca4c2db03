export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The path is relative, so that the pages also work under a proxy's prefix.
export function send(path, { key, body, signal }) {
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body === undefined) return fetch(path, { headers, signal });
  headers["content-type"] = "application/json";
  return fetch(path, { method: "POST", headers, body, signal });
}

export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new ApiError(failure?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

// Yields the chunks of a streamed answer.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new ApiError("The answer was cut short.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
