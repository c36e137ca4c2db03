import { call, chunks } from "./api.js";
import { byId, element } from "./dom.js";

const COLOURS = 5; // the classes source-0 and up in style.css
const NOTHING = "–";

let models = [];
let running = null;
const sources = [];

const part = (pane, selector) => byId(pane).querySelector(selector);
const key = () => byId("key").value.trim();

function colour(source) {
  const known = sources.includes(source);
  if (!known) sources.push(source);
  const className = `drafted source-${sources.indexOf(source) % COLOURS}`;
  if (!known) byId("legend").append(element("span", { className }, source));
  byId("legend").hidden = false;
  return className;
}

function show(pane, choice) {
  const output = part(pane, ".output");
  const following = output.scrollHeight - output.scrollTop - output.clientHeight < 8;
  if (choice.delta?.reasoning) {
    output.append(element("span", { className: "reasoning" }, choice.delta.reasoning));
  }
  for (const { text, source } of choice.spans) {
    output.append(source ? element("span", { className: colour(source), title: source }, text) : text);
  }
  if (following) output.scrollTop = output.scrollHeight;
}

function showSpeed(pane, speed) {
  part(pane, ".speed").textContent = speed ? `${speed.toFixed(1)} tokens/s` : "";
  const bars = [part("off", "progress"), part("on", "progress")];
  part(pane, "progress").dataset.speed = speed;
  const fastest = Math.max(...bars.map((bar) => Number(bar.dataset.speed ?? 0)));
  for (const bar of bars) bar.value = fastest ? Number(bar.dataset.speed ?? 0) / fastest : 0;
}

function request() {
  const model = models.find((each) => each.id === byId("model").value);
  const prompt = byId("prompt").value;
  const prediction = byId("prediction").value;
  const body = {
    model: model?.id,
    temperature: byId("temperature").valueAsNumber,
    max_tokens: byId("max-tokens").valueAsNumber,
    seed: byId("seed").valueAsNumber,
    prediction: prediction ? { type: "content", content: prediction } : null,
    stream: true,
    return_token_ids: true,
  };
  return model?.has_chat_template
    ? { path: "v1/chat/completions", body: { ...body, messages: [{ role: "user", content: prompt }] } }
    : { path: "v1/completions", body: { ...body, prompt } };
}

async function generate(pane, { path, body }, signal) {
  const own = {
    speculation: { enabled: pane === "on", return_spans: true },
    // Otherwise the second run would find the first one's prompt in the cache.
    cache_salt: crypto.getRandomValues(new Uint32Array(4)).join("-"),
  };
  const result = { tokens: [], speed: 0 };
  const sent = performance.now();
  let first = null;
  byId(pane).ariaBusy = "true";
  // On a narrow screen the panes are below the form, one under the other.
  if (matchMedia("(max-width: 48rem)").matches) byId(pane).scrollIntoView({ block: "nearest" });
  try {
    const response = await call(path, { key: key(), body: JSON.stringify({ ...body, ...own }), signal });
    for await (const chunk of chunks(response)) {
      const now = performance.now();
      result.speculation = chunk.speculation;
      for (const choice of chunk.choices) {
        show(pane, choice);
        if (!choice.token_ids.length) continue;
        result.tokens.push(...choice.token_ids);
        first ??= { time: now, tokens: result.tokens.length };
        if (now > first.time) result.speed = (1000 * (result.tokens.length - first.tokens)) / (now - first.time);
        showSpeed(pane, result.speed);
        const waited = Math.round(first.time - sent);
        part(pane, ".facts").textContent = `${result.tokens.length} tokens · the first after ${waited} ms`;
      }
    }
  } finally {
    byId(pane).ariaBusy = "false";
  }
  return result;
}

function judge(off, on) {
  byId("speed-up").textContent = off.speed && on.speed ? `${(on.speed / off.speed).toFixed(2)}×` : NOTHING;
  const longer = off.tokens.length > on.tokens.length ? off.tokens : on.tokens;
  const differing = longer.findIndex((_, index) => off.tokens[index] !== on.tokens[index]);
  byId("sameness").textContent = differing < 0 ? "Identical" : `Differ at token ${differing + 1}`;
  byId("sameness").className = differing < 0 ? "good" : "bad";
  const { rounds, drafted_tokens: drafted, accepted_tokens: accepted } = on.speculation;
  byId("drafted").textContent = `${Math.round((100 * accepted) / on.tokens.length)}%`;
  part("on", ".facts").append(` · ${accepted} of ${drafted} draft tokens accepted in ${rounds} rounds`);
}

function clear() {
  byId("error").hidden = byId("legend").hidden = true;
  sources.length = 0;
  for (const entry of byId("legend").querySelectorAll(".drafted")) entry.remove();
  for (const id of ["speed-up", "sameness", "drafted"]) {
    Object.assign(byId(id), { textContent: NOTHING, className: "" });
  }
  for (const pane of ["off", "on"]) {
    part(pane, ".output").replaceChildren();
    part(pane, ".facts").replaceChildren();
    showSpeed(pane, 0);
  }
}

function report(error) {
  if (error.name === "AbortError") return;
  Object.assign(byId("error"), { textContent: error.message, hidden: false });
  byId("error").scrollIntoView({ block: "nearest" });
  if (error.status === 401) {
    byId("key-field").hidden = false;
    byId("key").focus();
  }
}

async function loadModels() {
  models = (await (await call("v1/models", { key: key() })).json()).data;
  const chosen = byId("model").value;
  byId("model").replaceChildren(...models.map(({ id }) => new Option(id, id, false, id === chosen)));
}

function setRunning(controller) {
  running = controller;
  byId("run").disabled = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function compare() {
  clear();
  setRunning(new AbortController());
  try {
    await loadModels();
    const shared = request();
    // One after the other: in one batch, each would wait for the other's share of every step.
    const off = await generate("off", shared, running.signal);
    judge(off, await generate("on", shared, running.signal));
  } catch (error) {
    report(error);
  } finally {
    setRunning(null);
  }
}

byId("form").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) return;
  if (byId("prompt").value.trim()) return compare();
  report(new Error("Write a prompt first."));
  byId("prompt").focus();
});
byId("form").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("form").requestSubmit();
});
// Stop appears where Compare was, so it can get the second click of a double click.
byId("stop").addEventListener("click", (event) => event.detail < 2 && running?.abort());
byId("run").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
loadModels().catch(report);
