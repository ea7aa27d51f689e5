// Changes what is shown as little as possible, so that focus, selection and scrolling stay put.

/** Nodes of one kind stand for the same thing, and are paired in order. */
const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

const isInUse = (node) => node.contains(document.activeElement) || getSelection().containsNode(node, true);

/** Makes the children of `parent` look like `wanted`, which it may take apart. */
export function patch(parent, wanted) {
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(kindOf(node))) spare.set(kindOf(node), []);
    spare.get(kindOf(node)).push(node);
  }
  const nodes = wanted.filter(Boolean).map((model) => {
    const node = spare.get(kindOf(model))?.shift();
    if (node) update(node, model);
    return node ?? model;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    // Moving a node takes focus and selection from it, so the others move around it.
    if (next !== node && node.parentNode === parent && isInUse(node)) {
      while (next !== node) {
        next = next.nextSibling;
        next.previousSibling.remove();
      }
    }
    if (next === node) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patch(node, [...model.childNodes]);
}
