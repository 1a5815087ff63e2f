// One run of a cell that another page began. It does for it what JupyterLab does for its own.

export const outputsOf = (cell) => Array.from({ length: cell.outputs.length }, (_, i) => cell.outputs.get(i));

export class Adopted {
  running = false;
  code; // What ran, once that has begun.
  #kernel;
  #panels;
  #displays = []; // Each display id, and an output that has it.
  #prompt = null;

  constructor(cell, kernel, panels) {
    this.cell = cell;
    this.#kernel = kernel;
    this.#panels = panels;
  }

  /** Clear what an earlier run left. With no `code`, it is only queued. */
  begin(code) {
    if (this.cell.isDisposed) return;
    this.dropPrompt();
    this.clear(false);
    this.cell.trusted = true;
    this.code = code;
    if (code !== undefined && code !== this.cell.sharedModel.getSource()) {
      const text = `This output is from other code than the cell now holds:\n\n${code}\n`;
      this.add({ output_type: "stream", name: "stderr", text });
    }
  }

  stand({ running, count, prompt }) {
    this.running = running;
    if (this.cell.isDisposed) return;
    this.cell.executionCount = running ? null : count;
    this.cell.executionState = running ? "running" : "idle";
    this.dropPrompt();
    if (prompt) this.#ask(prompt);
  }

  add({ transient, ...output }) {
    if (this.cell.isDisposed) return;
    const last = this.cell.outputs.add(output) - 1;
    if (transient?.display_id && !output.metadata?.nbdist) {
      this.#displays.push({ id: transient.display_id, shown: this.cell.outputs.get(last) });
    }
  }

  update({ transient, data, metadata }) {
    for (const display of this.#displays) {
      if (display.id !== transient?.display_id || this.cell.isDisposed) continue;
      const index = outputsOf(this.cell).indexOf(display.shown);
      if (index < 0) continue;
      this.cell.outputs.set(index, { output_type: "display_data", data, metadata });
      display.shown = this.cell.outputs.get(index);
    }
  }

  clear(wait) {
    this.#displays = [];
    if (!this.cell.isDisposed) this.cell.outputs.clear(wait);
  }

  dropPrompt() {
    this.#prompt?.dispose();
    this.#prompt = null;
  }

  /** A kernel takes the answer to a prompt from any page. */
  #ask(content) {
    const widgets = this.#panels.flatMap((panel) => (panel.isDisposed ? [] : panel.content.widgets));
    const area = widgets.find((widget) => widget.model === this.cell)?.outputArea;
    if (!area) return;
    area.onInputRequest({ header: {}, content }, this.#kernel);
    this.#prompt = area.widgets.at(-1);
  }
}
