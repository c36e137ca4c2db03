export const byId = (id) => document.getElementById(id);

// Strings become text nodes, so nothing that a model or a user wrote is ever read as markup.
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}
