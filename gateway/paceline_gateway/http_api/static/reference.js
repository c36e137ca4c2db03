import { call, send, texts } from "./api.js";
import { byId, element } from "./dom.js";

const nameOf = (reference) => reference.$ref.split("/").pop();
const either = (options) => options.flatMap((option, index) => (index ? [" | ", ...option] : option));

// The nodes and strings that spell a schema's type.
function typeOf(schema) {
  if (schema.$ref) return [element("a", { href: `#${nameOf(schema)}` }, nameOf(schema))];
  if (schema.anyOf) return either(schema.anyOf.map(typeOf));
  if ("const" in schema) return [JSON.stringify(schema.const)];
  if (schema.enum) return either(schema.enum.map((value) => [JSON.stringify(value)]));
  if (schema.items) return ["[", ...typeOf(schema.items), "]"];
  return [schema.type ?? "any"];
}

function schemaCard([name, schema]) {
  const isRequired = (field) => schema.required?.includes(field) ?? false;
  const fields = Object.entries(schema.properties).sort(([a], [b]) => isRequired(b) - isRequired(a));
  const rows = fields.map(([field, property]) => {
    const notes = [isRequired(field) ? "Required." : "", property.description ?? ""];
    const cells = [[field], typeOf(property)].map((code) => element("td", {}, element("code", {}, ...code)));
    return element("tr", {}, ...cells, element("td", {}, notes.join(" ")));
  });
  const about = element("p", {}, schema.description ?? "");
  const title = element("h3", {}, name);
  return element("section", { id: name, className: "card" }, title, about, element("table", {}, ...rows));
}

function trial(path, example) {
  const text = JSON.stringify(example, null, 2);
  const input = example && element("textarea", { value: text, rows: text.split("\n").length, ariaLabel: "Body" });
  const output = element("pre", { className: "output" });
  let latest = null;
  async function onclick() {
    latest?.abort();
    const { signal } = (latest = new AbortController());
    Object.assign(output, { textContent: "", ariaBusy: "true" });
    try {
      const response = await send(`.${path}`, { key: byId("key").value.trim(), body: input?.value, signal });
      if (response.status === 401) byId("key-field").hidden = false;
      let body = "";
      for await (const text of texts(response)) {
        signal.throwIfAborted();
        output.textContent = `${response.status}\n${(body += text)}`;
      }
      if (response.headers.get("content-type")?.startsWith("application/json")) {
        output.textContent = `${response.status}\n${JSON.stringify(JSON.parse(body), null, 2)}`;
      }
    } catch (error) {
      if (!signal.aborted) output.append(output.textContent && "\n", error.message);
    } finally {
      if (!signal.aborted) output.ariaBusy = "false";
    }
  }
  const button = element("button", { onclick }, "Send");
  return element("details", {}, element("summary", {}, "Try it"), input ?? "", button, output);
}

function operationCard(path, method, operation, schemas) {
  const json = (message) => message?.content["application/json"].schema;
  const body = json(operation.requestBody);
  const gives = ["Gives ", ...typeOf(json(operation.responses["200"]))];
  const fails = [", or ", ...typeOf(json(operation.responses.default)), "."];
  return element(
    "section",
    { className: "card" },
    element("h3", {}, element("span", { className: "method" }, method), element("code", {}, path)),
    element("p", {}, operation.description, " ", ...(body ? ["Takes ", ...typeOf(body), ". "] : []), ...gives, ...fails),
    operation.parameters ? "" : trial(path, body && schemas[nameOf(body)].examples[0]),
  );
}

try {
  const { paths, components } = await (await call("openapi.json", {})).json();
  for (const [path, methods] of Object.entries(paths)) {
    for (const [method, operation] of Object.entries(methods)) {
      byId("operations").append(operationCard(path, method, operation, components.schemas));
    }
  }
  byId("schemas").append(...Object.entries(components.schemas).map(schemaCard));
  // The browser looked for the fragment before these sections existed.
  byId(location.hash.slice(1))?.scrollIntoView();
} catch (error) {
  Object.assign(byId("error"), { textContent: error.message, hidden: false });
}
