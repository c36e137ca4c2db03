export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

// The path is relative, so that the pages also work under a proxy's prefix.
export async function send(path, { key, body, signal }) {
  if (/[^ -~]/.test(key ?? "")) {
    throw new ApiError("The API key is not valid: it holds a character that no key has, perhaps an invisible one.", 401);
  }
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  if (body !== undefined) headers["content-type"] = "application/json";
  return fetch(path, { method: body === undefined ? "GET" : "POST", headers, body, signal }).catch(unreachable);
}

// Browsers report every network failure as a TypeError, each in words of its own.
function unreachable(error) {
  throw error instanceof TypeError ? new ApiError("The server cannot be reached. Is it still running?") : error;
}

// Yields a response's text as it arrives.
export async function* texts(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (;;) {
    const { value, done } = await reader.read().catch(unreachable);
    if (done) return;
    yield value;
  }
}

export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new ApiError(failure?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

// Yields the chunks of a streamed answer.
export async function* chunks(response) {
  let pending = "";
  for await (const text of texts(response)) {
    const lines = (pending + text).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
  throw new ApiError("The answer was cut short.");
}
