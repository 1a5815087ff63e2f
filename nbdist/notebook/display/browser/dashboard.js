// The live dashboard. The kernel writes the HTML, and sends the pieces of it that change.

/** Make `node`'s children like `model`'s in place, so that focus and open stacks survive. */
function morph(node, model) {
  const wanted = [...model.childNodes];
  while (node.childNodes.length > wanted.length) node.lastChild.remove();
  wanted.forEach((next, index) => {
    const child = node.childNodes[index];
    if (!child) node.append(next);
    else if (child.nodeName !== next.nodeName) child.replaceWith(next);
    else if (child.isEqualNode(next)) return;
    else if (child.nodeType === Node.TEXT_NODE) child.data = next.data;
    else {
      for (const name of child.getAttributeNames()) {
        if (name !== "open" && !next.hasAttribute(name)) child.removeAttribute(name);
      }
      for (const { name, value } of next.attributes) child.setAttribute(name, value);
      morph(child, next);
    }
  });
}

export class Dashboard {
  element = document.createElement("div");
  #pieces = [];
  #scrolled = 0;

  constructor() {
    this.element.className = "nbdist-live";
    this.element.addEventListener("click", ({ target }) => this.#goToRow(target));
    const remember = ({ target }) => {
      if (target === this.#table) this.#scrolled = target.scrollTop;
    };
    this.element.addEventListener("scroll", remember, true);
  }

  get #table() {
    return this.element.querySelector(".nbdist-scroll");
  }

  update({ length, changed }) {
    this.#pieces.length = length;
    for (const [index, piece] of changed) this.#pieces[index] = piece;
    const template = document.createElement("template");
    template.innerHTML = this.#pieces.join("");
    morph(this.element, template.content);
  }

  refresh() {
    this.#table?.scrollTo(0, this.#scrolled);
  }

  #goToRow(target) {
    const tile = target.closest(".nbdist-tiles > span");
    const row = tile && this.element.querySelector(`.nbdist-rank-${tile.lastChild.data}`);
    if (row) this.#table.scrollTo(0, row.offsetTop - this.#table.querySelector("thead").offsetHeight);
  }
}
