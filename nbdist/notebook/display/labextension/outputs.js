// Keeps nbdist's outputs true where JupyterLab alone would let them freeze. See replay.py.
//
// JupyterLab routes output only to cells that this page ran. So after a reload this takes the
// kernel's messages to their cells, in the notebook's model, which is what gets saved.

const OUTPUTS = ["display_data", "execute_result", "stream", "error"];
const BANNER = /^<div class="nbdist nbdist-gone">.*?<\/div>/;
const ENDINGS = {
  restarting: "the kernel was restarted",
  autorestarting: "the kernel died",
  terminating: "the kernel was shut down",
  dead: "the kernel ended",
};

const tagOf = (output) => output.metadata?.nbdist;
const outputsOf = (cell) => Array.from({ length: cell.outputs.length }, (_, i) => cell.outputs.get(i));

class Follower {
  #context;
  #adopted = new Map(); // By an earlier page's request: its cell, and its execution count.
  #live = new Set(); // The ids of the displays that this kernel keeps redrawing.
  #ending = null; // Why the kernel is going. Its last outputs may still come.

  constructor(context) {
    this.#context = context;
    const session = context.sessionContext;
    session.iopubMessage.connect((_, message) => this.#hear(message));
    session.statusChanged.connect((_, status) => {
      if (status in ENDINGS) this.#markNotLive((this.#ending = ENDINGS[status]));
    });
    session.connectionStatusChanged.connect((_, status) => {
      if (status !== "connected") this.#markNotLive(this.#ending ?? "this page lost the kernel");
      else if (this.#ending) this.#end();
      else this.#askForReplay();
    });
    session.kernelChanged.connect((_, { newValue }) => {
      this.#end();
      this.#watch(newValue);
    });
    this.#watch(this.#kernel);
  }

  get #kernel() {
    return this.#context.sessionContext.session?.kernel;
  }

  get #cells() {
    return this.#context.isDisposed ? [] : [...this.#context.model.cells].filter((c) => c.outputs);
  }

  #watch(kernel) {
    kernel?.anyMessage.connect((_, { direction, msg }) => {
      if (direction !== "send" || msg.header.msg_type !== "execute_request") return;
      for (const [request, { cell }] of this.#adopted) {
        if (cell.id === msg.metadata.cellId) this.#adopted.delete(request);
      }
    });
    if (kernel?.connectionStatus === "connected") this.#askForReplay();
  }

  /** A busy kernel hears only its control channel. Every kernel takes this type of message. */
  #askForReplay() {
    const kernel = this.#kernel;
    const header = {
      msg_id: `nbdist-${Math.random().toString(36).slice(2)}`,
      msg_type: "kernel_info_request",
      session: kernel.clientId,
      username: kernel.username,
      date: new Date().toISOString(),
      version: "5.3",
    };
    const request = { header, parent_header: {}, metadata: { nbdist: "replay" }, content: {} };
    kernel.sendControlMessage({ ...request, channel: "control", buffers: [] }, true).done.catch(() => {});
  }

  #hear({ header: { msg_type: kind }, parent_header: parent, content }) {
    if (kind === "nbdist_replay") {
      if (parent.session === this.#kernel?.clientId) content.cells.forEach((c) => this.#catchUp(c));
      return;
    }
    if (tagOf(content)) this.#noteLiveness(content);
    if (parent.session === this.#kernel?.clientId) return;
    const { cell, count } = this.#adopted.get(parent.msg_id) ?? {};
    if (kind === "update_display_data") {
      if (tagOf(content)) this.#rewrite(content);
    } else if (!cell || cell.isDisposed) {
      return;
    } else if (OUTPUTS.includes(kind)) {
      const { transient, ...output } = content;
      if (!(tagOf(output) && this.#rewrite(output))) cell.outputs.add({ ...output, output_type: kind });
    } else if (kind === "clear_output") {
      cell.outputs.clear(content.wait);
    } else if (kind === "status" && content.execution_state === "idle") {
      Object.assign(cell, { executionCount: count, executionState: "idle" });
    }
  }

  /** Bring a cell from how it was saved to how the kernel last drew it. */
  #catchUp({ id, request, session, count, running, outputs, error }) {
    outputs.forEach((output) => this.#noteLiveness(output));
    const last = outputs.map((output) => this.#rewrite(output)).lastIndexOf(true);
    const cell = this.#cells.find((cell) => cell.id === id);
    // The pages of a shared document would each add the same outputs.
    if (!cell || session === this.#kernel.clientId || this.#context.model.collaborative) return;
    if (last < 0 && !running) return;
    if (last < 0) {
      cell.outputs.clear(); // They are an earlier run's.
      cell.trusted = true;
    }
    for (const output of outputs.slice(last + 1)) cell.outputs.add({ ...output, output_type: "display_data" });
    if (error && !outputsOf(cell).some((output) => output.type === "error")) {
      cell.outputs.add({ ...error, output_type: "error" });
    }
    cell.executionCount = running ? null : count;
    cell.executionState = running ? "running" : "idle";
    this.#adopted.set(request, { cell, count });
  }

  #noteLiveness(output) {
    const { display_id: id, live } = tagOf(output);
    if (live) this.#live.add(id);
    else this.#live.delete(id);
  }

  /** Whether the notebook has an output with this one's display id. */
  #rewrite({ data, metadata }) {
    const found = this.#find(metadata.nbdist.display_id);
    if (found && JSON.stringify(found.output.data) !== JSON.stringify(data)) {
      found.cell.outputs.set(found.index, { output_type: "display_data", data, metadata });
    }
    return Boolean(found);
  }

  #find(id) {
    for (const cell of this.#cells) {
      const index = outputsOf(cell).findIndex((output) => tagOf(output)?.display_id === id);
      if (index >= 0) return { cell, index, output: cell.outputs.get(index).toJSON() };
    }
  }

  #end() {
    this.#markNotLive(this.#ending ?? "the notebook left its kernel");
    this.#ending = null;
    this.#live.clear();
    for (const { cell } of this.#adopted.values()) if (!cell.isDisposed) cell.executionState = "idle";
    this.#adopted.clear();
  }

  #markNotLive(why) {
    const now = new Date();
    const time = now.toLocaleTimeString("en-GB", { hour: "2-digit", minute: "2-digit", second: "2-digit", timeZoneName: "short" });
    const words = `Not live: ${why} at ${now.toLocaleDateString("sv-SE")} ${time}.`; // Year first.
    for (const id of this.#live) {
      const { data, metadata } = this.#find(id)?.output ?? {};
      if (!data) continue;
      const text = (data["text/plain"] ?? "").replace(/^Not live: .*\n/, "");
      const marked = { "text/plain": `${words}\n${text}` };
      if (data["text/html"]) {
        const picture = data["text/html"].replace(BANNER, "").replaceAll('"nbdist-mount ', '"');
        marked["text/html"] = `<div class="nbdist nbdist-gone"><b>■ ${words}</b></div>${picture}`;
      }
      this.#rewrite({ data: marked, metadata });
    }
  }
}

const followers = new WeakMap(); // A notebook may be open in several panels.

export default {
  id: "nbdist:outputs",
  description: "Keeps nbdist's outputs true across a page's reload and a kernel's end.",
  autoStart: true,
  activate(app) {
    app.docRegistry.addWidgetExtension("Notebook", {
      createNew(panel, context) {
        if (!followers.has(context)) followers.set(context, new Follower(context));
      },
    });
  },
};
